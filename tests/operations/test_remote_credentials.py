"""A credential reaches only the model servers that it is bound to."""

import json
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from tests.jobs.support import finish, start
from tests.models.adapters.test_remote import FRAME, SECRET, running
from tests.support.server import Server, ok, problem
from whyphi.jobs.worker import WorkerConfig, _settings_key
from whyphi.models.formats import read_archive
from whyphi.models.policy import ModelPolicy
from whyphi.models.runtimes.remote.connection import Connection
from whyphi.records.record import IdHasher
from whyphi.schemas.errors import InvalidInput
from whyphi.schemas.specs import RemoteSpec
from whyphi.service.settings import read_settings

ours, theirs = pytest.fixture(running, name="ours"), pytest.fixture(running, name="theirs")
QUESTION = {"model": "remote", "row": FRAME.iloc[30].to_dict()}


def bound_to(*hosts):
    return {"team": {"authorization": SECRET, "headers": {"X-Key": "5ecret too"}, "hosts": hosts}}


def spec(remote):
    return {"url": remote.url, "protocol": "kserve_v1", "credential": "team"}


@contextmanager
def local_workers():
    yield {"job_workers": 1}


@contextmanager
def dask_workers():
    from distributed import LocalCluster

    with LocalCluster(n_workers=1, host="127.0.0.1", dashboard_address=None) as cluster:
        yield {"dask_address": cluster.scheduler_address}


@pytest.mark.parametrize(
    "workers", [local_workers, pytest.param(dask_workers, marks=pytest.mark.soak)]
)
def test_registration_requests_and_jobs_keep_to_the_hosts(tmp_path, ours, theirs, workers):
    settings = {
        "remote_hosts": f"{ours.host},{theirs.host}",
        "remote_credentials": json.dumps(bound_to(ours.host)),
    }
    with workers() as pool, Server(tmp_path / "data", **settings, **pool) as server:
        refused = server.register("remote", None, FRAME[:10], remote=spec(theirs))
        problem(refused, 422, "remote_credential_not_allowed")
        ok(server.register("remote", None, FRAME[:10], remote=spec(ours)), 201)
        answer = server.explain(**QUESTION)
        assert finish(server.http, start(server.http, QUESTION))["result"]["phi"] == answer["phi"]
        sent = {(headers["Authorization"], headers["X-Key"]) for _, headers, _ in ours.calls}
        assert sent == {(SECRET, "5ecret too")}
        for path in filter(Path.is_file, tmp_path.rglob("*")):  # the store, packages and the log
            data = path.read_bytes()
            members = read_archive(data, 100).values() if data.startswith(b"PK") else ()
            assert not any(b"5ecret" in each for each in (data, *members)), path

        # A version that is already stored is bound too.
        server.settings["remote_credentials"] = json.dumps(bound_to(theirs.host))
        server.restart()
        ours.calls.clear()
        for headers in ({}, {"Prefer": "respond-async"}):
            refused = server.http.post("/explain", json=QUESTION, headers=headers)
            problem(refused, 422, "remote_credential_not_allowed")
        assert ours.calls == theirs.calls == []


def test_every_call_is_checked(ours, theirs):
    policy = ModelPolicy(remote_hosts=["127.0.0.1"], remote_credentials=bound_to(ours.host))
    with pytest.raises(InvalidInput, match="may not be sent"):
        Connection(RemoteSpec(**spec(ours)), policy).call(httpx.URL(theirs.url), {})
    assert theirs.calls == []


def test_a_credential_for_https_is_not_sent_in_clear(ours):
    credentials = bound_to(f"https://{ours.host}")
    with pytest.raises(InvalidInput, match="may not be sent to http://"):
        ours.register(credential="team", policy={"remote_credentials": credentials})
    assert ours.calls == []


def test_a_shared_worker_keeps_models_apart_that_have_other_bindings():
    policies = [ModelPolicy(remote_credentials=bound_to(host)) for host in ("a", "a", "b")]
    first, same, other = (
        _settings_key(WorkerConfig(each, IdHasher(b"k"), 1, 1)) for each in policies
    )
    assert first == same != other


@pytest.mark.parametrize(
    "given", [SECRET, {"authorization": SECRET}, {"authorization": SECRET, "hosts": []}]
)
def test_a_credential_without_hosts_is_refused_unquoted(monkeypatch, given):
    monkeypatch.setenv("WHYPHI_REMOTE_HOSTS", "a,b")
    monkeypatch.setenv("WHYPHI_REMOTE_CREDENTIALS", json.dumps({"team": given}))
    with pytest.raises(InvalidInput, match="WHYPHI_REMOTE_CREDENTIALS") as caught:
        read_settings()
    assert "5ecret" not in caught.value.detail


def test_the_only_permitted_host_need_not_be_repeated(monkeypatch):
    monkeypatch.setenv("WHYPHI_REMOTE_HOSTS", "a:1")
    monkeypatch.setenv("WHYPHI_REMOTE_CREDENTIALS", json.dumps({"team": SECRET}))
    assert read_settings().model_policy().remote_credentials["team"].hosts == ("a:1",)
