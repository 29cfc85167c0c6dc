"""Logs, metrics and headers."""

import json
import subprocess
import sys
import uuid

from tests.operations.support import log_of, metric
from tests.support.examples import APPLICANT, neighbours
from tests.support.server import ADMIN_KEY, eventually, ok, problem


def test_a_request_is_logged_under_its_id_without_anything_personal(any_server):
    secret, request_id = f"ann-{uuid.uuid4().hex}", uuid.uuid4().hex
    key = any_server.new_key("investigator")
    http = any_server.client(key["key"])
    body = {"model": "credit", "row": {**APPLICANT, "salary": 987654321}, "subject_id": secret}
    for response in (
        http.post("/explain", json={**body, "row": {**APPLICANT, "home": secret, "debt": secret}}),
        http.get("/explanations", params={"decision_id": secret}),
        http.get(f"/{secret}"),
        http.get("/healthz", headers={"X-Request-ID": f"{secret} and spaces"}),
        any_server.http.delete(f"/subjects/{secret}"),
        any_server.client(secret).get("/models"),
    ):
        assert len(response.headers["x-request-id"]) == 24
    answer = http.post("/explain", json=body, headers={"X-Request-ID": request_id})
    assert answer.headers["x-request-id"] == request_id

    [line] = eventually(
        lambda: [e for e in log_of(any_server) if e.get("request_id") == request_id]
    )
    expected = {"route": "/explain", "status": 200, "explainer": "tree", "key_id": key["id"]}
    assert expected.items() <= line.items()
    for text in (any_server.log_path.read_text(), any_server.http.get("/metrics").text):
        assert "/subjects/{subject_id}" in text
        for private in (secret, "987654321", key["key"], ADMIN_KEY):
            assert private not in text


def test_no_message_of_an_exception_or_another_library_is_logged():
    script = """
import logging, threading, warnings
from whyphi.api.logs import start_logging
start_logging()
def fail():
    try:
        int("private")
    except ValueError as error:
        raise KeyError("private") from error
logging.getLogger("asyncio").error("private")
warnings.warn("a value: private")
thread = threading.Thread(target=fail)
thread.start(), thread.join()
fail()
"""
    log = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "private" not in log
    library, warning, *failures = map(json.loads, log.splitlines())
    assert library["logger"] == "asyncio"
    assert warning["message"].endswith("UserWarning")
    assert len(failures) == 2
    for failure in failures:
        assert [each["type"] for each in failure["exceptions"]] == ["KeyError", "ValueError"]
        assert failure["exceptions"][1]["frames"] == ["<string>:7 in fail"]


def test_metrics_count_rows_evaluations_and_latency(any_server):
    problem(any_server.client(None).get("/metrics"), 401)
    http = any_server.client_as("explainer")

    def counts():
        return [
            metric(http, "whyphi_explanations_total", explainer="permutation"),
            metric(http, "whyphi_evaluations_total", explainer="permutation"),
            metric(http, "whyphi_request_seconds_count", route="/explain", explainer="permutation"),
            metric(http, "whyphi_request_seconds_count", explainer="permutation"),
        ]

    before, row = counts(), neighbours().row(0)
    question = {"model": "neighbours", "explainer": "permutation"}
    answers = [
        ok(http.post("/explain", json={**question, "row": row})),
        ok(http.post("/explain/batch", json={**question, "rows": [row, {}, row]})),
    ]
    evaluations = sum(answer["explainer"]["evaluations"] for answer in answers)
    assert [b - a for a, b in zip(before, counts(), strict=True)] == [3, evaluations, 1, 2]
    assert metric(http, "whyphi_cache_bytes") > 0
    assert metric(http, "whyphi_queue_depth", queue="light") >= 1  # the scrape itself


def test_every_answer_has_the_security_headers(any_server):
    for path in ("/healthz", "/nowhere", "/docs", "/models"):
        headers = any_server.http.get(path).headers
        assert headers["x-content-type-options"] == "nosniff"
        assert headers["cache-control"] == "no-store"
        assert "server" not in headers
