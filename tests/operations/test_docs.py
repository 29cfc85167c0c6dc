"""The docs state the settings, limits and metrics that the code has."""

import re
from pathlib import Path

from tests.support.examples import APPLICANT
from whyphi.api import connections
from whyphi.http import bodies
from whyphi.schemas.signature import MAX_FEATURES
from whyphi.service.settings import MB, Settings
from whyphi.tables import files, raw

DOCS = Path(__file__).parents[2] / "docs"
DEPLOYMENT = (DOCS / "deployment.md").read_text()


def test_every_setting_is_listed_with_its_default():
    rows = re.findall(r"^\| `WHYPHI_(\w+)` \|(.*?)\|", (DOCS / "settings.md").read_text(), re.M)
    listed = {name.lower(): default.strip(" `") for name, default in rows}
    assert listed.pop("kernel_cache")  # read before any settings are
    assert listed.keys() == Settings.model_fields.keys()
    assert listed.pop("job_workers") == "One for each core"
    for name, default in listed.items():
        assert default == str(Settings.model_fields[name].default or ""), name


def test_the_limits_are_those_of_the_code():
    for row in (
        f"headers | {connections.MAX_HEAD_BYTES // 1024} KB",
        f"Time to send them | {connections.MAX_HEAD_SECONDS} s",
        f"Connections to a worker | {connections.MAX_CONNECTIONS:,}",
        f"other JSON body | {bodies.MAX_JSON_BYTES // MB} MB",
        f"in a JSON body | {bodies.MAX_CONTAINERS:,} ",
        f"within a body | {bodies.MAX_PAUSE_SECONDS} s",
        f"Features of a model | {MAX_FEATURES:,} ",
    ):
        assert row in DEPLOYMENT
    data_files = (DOCS / "data-files.md").read_text()
    assert f"Columns in a file | {raw.MAX_COLUMNS:,} " in data_files
    assert f"background | {files.MAX_ROWS:,} rows; {raw.MAX_CELLS:,} cells" in data_files


def test_a_setting_has_its_default_on_one_page():
    for page in set(DOCS.rglob("*.md")) - {DOCS / "settings.md"}:
        for name in Settings.model_fields:
            assert not re.search(rf"^\| `(WHYPHI_)?{name}` \| \d", page.read_text(), re.M | re.I), (
                page
            )


def test_the_metrics_are_those_that_are_served(any_server):
    any_server.explain("credit", APPLICANT)
    served = re.findall(r"^# TYPE (whyphi_\w+)", any_server.http.get("/metrics").text, re.M)
    assert set(served) == set(re.findall(r"^\| `(whyphi_\w+)`", DEPLOYMENT, re.M))
