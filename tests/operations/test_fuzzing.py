"""schemathesis, against the document that a server of its own serves."""

import subprocess
import sys

import pytest

from tests.support.examples import APPLICANT, CATALOGUE, credit, register
from tests.support.server import ADMIN_KEY, Server, ok

CHECKS = (
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_schema_conformance",
    "ignored_auth",
)
# With names that exist, so that requests get past the 404.
CONFIG = """
[[operations]]
# The run may remove the default alias, and KServe's protocol says "not ready" with a 503.
include-name = "GET /v1/models/{{name}}"
checks.not_a_server_error.expected-statuses = ["2xx", "4xx", "503"]
[[operations]]
include-path-regex = "^/(v1/)?models/"
parameters = {{ "path.name" = "credit" }}
[[operations]]
include-path-regex = "^/explanations/"
parameters = {{ "path.id" = "{record}" }}
"""


def fuzz(tmp_path, database_url, *options):
    with Server(tmp_path / "data", database_url=database_url) as server:
        register(server, "credit", credit(), reasons=CATALOGUE)
        record = server.explain("credit", APPLICANT)["id"]
        (tmp_path / "schemathesis.toml").write_text(CONFIG.format(record=record))
        command = [
            *(sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"),
            *("--header", f"Authorization: Bearer {ADMIN_KEY}", "--checks", ",".join(CHECKS)),
            *("--request-timeout", "120", "--suppress-health-check", "all", "--no-color", *options),
        ]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout[-20_000:] + run.stderr
        assert ok(server.http.get("/audit/verify"))["ok"]


def test_a_short_run(tmp_path):
    fuzz(tmp_path, None, "--seed", "1", "--max-examples", "5", "--phases", "examples,fuzzing")


@pytest.mark.soak
@pytest.mark.timeout(3600)
def test_a_long_run(tmp_path, database_url):
    fuzz(tmp_path, database_url, "--max-examples", "100")
