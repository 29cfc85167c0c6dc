import asyncio

import httpx
import pandas as pd
import pytest

import whyphi
from tests.support.examples import APPLICANT, credit, neighbours
from tests.support.server import ADMIN_KEY, ok
from whyphi.schemas.errors import Conflict, InvalidInput

AS_JOB = {"Prefer": "respond-async"}


class Watcher(httpx.HTTPTransport):
    """Calls `on_poll` before each look at a job, which waits no time."""

    def __init__(self, on_poll):
        super().__init__()
        self.on_poll = on_poll

    def handle_request(self, request):
        if "wait" in request.url.params:
            self.on_poll(request.url.path.rpartition("/")[2])
            request.url = request.url.copy_set_param("wait", 0)
        return super().handle_request(request)


def endless(client):
    rows = pd.concat([neighbours().rows] * 50, ignore_index=True)
    return client.explain_batch("neighbours", rows.add(rows.index, axis=0), explainer="exact")


def test_a_job_gives_what_the_inline_call_would(client, any_server, tmp_path):
    rows = credit().rows[:5]
    rows.to_csv(tmp_path / "rows.csv")
    expected = client.explain_batch("credit", rows).to_frame().filter(like="phi_")
    with whyphi.Client(any_server.url, ADMIN_KEY, headers=AS_JOB) as patient:
        frame = patient.explain_batch("credit", rows).to_frame()
        patient.explain_file("credit", tmp_path / "rows.csv", tmp_path / "out.csv")
    pd.testing.assert_frame_equal(frame.filter(like="phi_"), expected)
    written = pd.read_csv(tmp_path / "out.csv")
    assert written.filter(like="phi_").to_numpy() == pytest.approx(expected.to_numpy())

    [job] = client.jobs(limit=1).items
    assert client.job(job.id).status == "succeeded"
    assert [result.id for result in client.wait(job.id).results] == written.id.tolist()
    client.save_result(job.id, tmp_path / "again.csv")
    assert (tmp_path / "again.csv").read_bytes() == (tmp_path / "out.csv").read_bytes()


def test_the_async_client_follows_a_job(client, any_server, tmp_path):
    async def ask():
        async with whyphi.AsyncClient(any_server.url, ADMIN_KEY, headers=AS_JOB) as patient:
            return await patient.explain("credit", APPLICANT)

    assert asyncio.run(ask()).phi == pytest.approx(client.explain("credit", APPLICANT).phi)
    [job] = client.jobs(limit=1).items
    with pytest.raises(InvalidInput, match="Only a batch"):
        client.save_result(job.id, tmp_path / "out.csv")


def test_an_interrupt_cancels_the_job_and_clears_the_bar(client, any_server, capsys):
    polls = []

    def interrupt_the_second(job_id):
        polls.append(job_id)
        if len(polls) == 2:
            raise KeyboardInterrupt

    network = Watcher(interrupt_the_second)
    with (
        whyphi.Client(any_server.url, ADMIN_KEY, transport=network, progress=True) as watched,
        pytest.raises(KeyboardInterrupt),
    ):
        endless(watched)
    assert client.job(polls[0]).status == "cancelled"
    _, bar, blank, _ = capsys.readouterr().err.split("\r")
    assert "----]" in bar
    assert blank == " " * len(bar)


def test_a_job_that_someone_cancels_is_an_error(any_server, capsys):
    network = Watcher(lambda job_id: ok(any_server.http.delete(f"/jobs/{job_id}")))
    with (
        whyphi.Client(any_server.url, ADMIN_KEY, transport=network) as watched,
        pytest.raises(Conflict, match="cancelled"),
    ):
        endless(watched)
    assert capsys.readouterr().err == ""
