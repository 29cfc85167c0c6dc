"""A real server, behind a network that misbehaves."""

import time
import uuid
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from functools import partial

import httpx
import pandas as pd
import pytest

import whyphi
from tests.support.examples import APPLICANT, credit
from tests.support.server import ADMIN_KEY, free_port
from whyphi.schemas.errors import Overloaded, RemoteFailure, Unavailable, WhyphiError


class Network(httpx.HTTPTransport):
    """Each fault spoils one request: a response in its place, or a word for how it is lost."""

    def __init__(self, *faults):
        super().__init__()
        self.faults, self.sent = list(faults), 0

    def handle_request(self, request):
        self.sent += 1
        fault = self.faults.pop(0) if self.faults else None
        if isinstance(fault, httpx.Response):
            return fault
        if fault == "refused":
            raise httpx.ConnectError("refused")
        response = super().handle_request(request)
        if fault is None:
            return response
        body = response.read()
        if fault == "answer lost":
            raise httpx.ReadError("reset")

        def half():
            yield body[: len(body) // 2]
            raise httpx.ReadError("reset")

        return httpx.Response(200, content=half())


@pytest.fixture(autouse=True)
def pauses(monkeypatch, any_server):
    taken = []
    monkeypatch.setattr(time, "sleep", taken.append)
    return taken


@pytest.fixture
def through(any_server):
    return lambda network, **more: whyphi.Client(
        any_server.url, ADMIN_KEY, transport=network, **more
    )


def test_a_lost_answer_makes_no_second_record(through, client):
    decision = uuid.uuid4().hex
    network = Network("answer lost", httpx.Response(502, text="Bad gateway"), "refused")
    with through(network) as flaky:
        explanation = flaky.explain("credit", APPLICANT, decision_id=decision)
    assert network.sent == 4
    assert [record.id for record in client.records(decision_id=decision)] == [explanation.id]


def test_a_callers_own_key_repeats_the_first_answer(client):
    key, rows = uuid.uuid4().hex, credit().rows[:3]
    ask = partial(client.explain, "credit", APPLICANT)
    assert ask(idempotency_key=key) == ask(idempotency_key=key) != ask()
    first, again = (client.explain_batch("credit", rows, idempotency_key=key) for _ in range(2))
    assert first.results == again.results


def test_a_download_that_breaks_starts_again_or_leaves_the_old_file(through, client, tmp_path):
    subject, source, output = uuid.uuid4().hex, tmp_path / "rows.csv", tmp_path / "out.csv"
    credit().rows[:50].assign(who=subject).to_csv(source)
    output.write_text("old")
    output.chmod(0o600)
    with through(Network("cut short"), retries=0) as flaky, pytest.raises(Unavailable):
        flaky.explain_file("credit", source, output)
    assert output.read_text() == "old"
    with through(Network("cut short")) as flaky:
        flaky.explain_file("credit", source, output, subject_id_column="who")
    assert set(pd.read_csv(output).id) == {each.id for each in client.records(subject_id=subject)}
    assert len(pd.read_csv(output)) == 50
    assert output.stat().st_mode & 0o777 == 0o600
    assert set(tmp_path.iterdir()) == {source, output}


@pytest.mark.parametrize("fault", ["answer lost", httpx.Response(504)])
def test_what_is_not_safe_to_repeat_is_sent_once(through, fault):
    network = Network(fault)
    with through(network) as flaky, pytest.raises(Unavailable, match="may have taken effect"):
        flaky.create_key("once", "explainer")
    assert network.sent == 1


def test_what_was_never_acted_on_is_sent_again(through, client):
    name = uuid.uuid4().hex
    with through(Network("refused", httpx.Response(429))) as flaky:
        flaky.create_key(name, "explainer")
    assert [key.name for key in client.list_keys()].count(name) == 1


def test_retry_after_is_honoured(through, pauses):
    date = format_datetime(datetime.now(UTC) + timedelta(seconds=50), usegmt=True)
    busy = [httpx.Response(429, headers={"Retry-After": each}) for each in ("7", date, "soon")]
    with through(Network(*busy)) as flaky:
        flaky.models()
    assert [7 < pauses[0] < 8, 20 < pauses[1] < 51, 0 < pauses[2] <= 1] == [True] * 3
    network = Network(httpx.Response(429, headers={"Retry-After": "3600"}))
    with through(network) as flaky, pytest.raises(Overloaded):
        flaky.models()
    assert network.sent == 1


def test_a_failure_of_the_remote_model_is_not_retried(through):
    network = Network(httpx.Response(502, json=RemoteFailure("Down.").problem().model_dump()))
    with through(network) as flaky, pytest.raises(RemoteFailure):
        flaky.explain("credit", APPLICANT)
    assert network.sent == 1


@pytest.mark.parametrize("status", [200, 302, 404])
def test_another_service_at_the_address(through, status):
    with (
        through(Network(httpx.Response(status, text="<html>"))) as lost,
        pytest.raises(WhyphiError, match="Check the URL"),
    ):
        lost.models()


def test_no_server(pauses):
    url = f"http://127.0.0.1:{free_port()}"
    with whyphi.Client(url, "key") as alone, pytest.raises(Unavailable, match=url):
        alone.models()
    assert len(pauses) == 3
