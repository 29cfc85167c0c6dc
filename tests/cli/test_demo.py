"""The demo, and the manual's examples run against it."""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil
import pytest

import whyphi
from tests.support.console import follow_link

DOCS = Path(__file__).parents[2] / "docs"
CLEAN = {name: value for name, value in os.environ.items() if not name.startswith("WHYPHI_")}


class Demo(NamedTuple):
    out: str
    url: str
    data_dir: Path

    def client(self):
        return whyphi.Client(self.url, (self.data_dir / "admin.key").read_text())


@contextmanager
def running_demo(data_dir, stop, **settings):
    command = [sys.executable, "-m", "whyphi", "demo", "--port", "0", "--data-dir", data_dir]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
    with subprocess.Popen(
        command, env=CLEAN | settings, start_new_session=True, **pipes
    ) as process:
        try:
            out = ""
            while "Serving until" not in out:
                line = process.stdout.readline()
                assert line, out
                out += line
            yield Demo(out, re.search(r"http://[\d.:]+", out)[0], data_dir)
        finally:
            children = psutil.Process(process.pid).children(recursive=True)
            stop(process)
        assert process.communicate(timeout=60)[0].strip() == "Stopped."
    assert process.returncode == 0
    _, alive = psutil.wait_procs(children, timeout=10)
    assert children
    assert [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []


def press_ctrl_c(process):
    os.killpg(process.pid, signal.SIGINT)


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    with running_demo(tmp_path_factory.mktemp("demo") / "it's data", press_ctrl_c) as demo:
        return demo


@pytest.fixture(scope="module")
def demo(first_run):
    with running_demo(first_run.data_dir, subprocess.Popen.terminate) as second_run:
        yield second_run


def shell(script, directory, **variables):
    """With `whyphi` and `python` as this interpreter's."""
    python = shlex.quote(sys.executable)
    start = f'python() {{ {python} "$@"; }}; whyphi() {{ python -m whyphi "$@"; }}\n'
    finished = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", start + script],
        cwd=directory,
        env={**CLEAN, "no_proxy": "127.0.0.1", **variables},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def test_a_second_run_registers_nothing_twice(first_run, demo):
    assert first_run.out.count("Registering") == demo.out.count("Already registered") == 4
    assert "R01  Income too low" in demo.out
    with demo.client() as client:
        issued = [each for each in client.records(decision_id="demo-1") if not each.derived_from]
        assert len(issued) == 1
        [loans] = client.model("loans").versions
        assert [each.name for each in loans.backgrounds] == ["all", "near-cutoff"]
        assert all("Synthetic" in each.description for each in loans.backgrounds)
        assert issued[0].engineered["debt_to_income"] == 13000 / 31000
        for name in ("diabetes", "wine", "breast-cancer"):
            [version] = client.model(name).versions
            assert client.explain(name, [1] * len(version.features)).explainer.exact


def test_it_runs_where_no_models_code_may(tmp_path):
    with running_demo(tmp_path, press_ctrl_c, WHYPHI_MODEL_CODE="forbidden") as demo:
        assert "does without its ratio" in demo.out
        with demo.client() as client:
            assert "debt" in client.search(decision_id="demo-1").items[0].phi


def test_what_it_prints_works_when_pasted(demo, tmp_path):
    curl, show, link = re.findall(r"^  (\S+ -s .*|.* show .*|http\S+)$", demo.out, re.MULTILINE)
    assert json.loads(shell(curl, tmp_path))["reasons"][0]["code"] == "R01"
    assert "decision demo-1" in shell(show, tmp_path)
    with httpx.Client(trust_env=False) as browser:
        assert [follow_link(browser, link).is_redirect for _ in range(2)] == [True, False]


def test_it_has_one_incident_to_find(first_run, demo):
    assert "Recording a day" in first_run.out
    assert "Recording a day" not in demo.out
    with demo.client() as client, httpx.Client(trust_env=False) as browser:
        follow_link(browser, client.sign_in_link().url)
        page = browser.get(re.search(r"http\S+/traffic/loans", demo.out)[0]).text
    assert re.search(r'headline bad"[^>]*>The median of loan_amount went', page)


@pytest.mark.parametrize(
    ("page", "role", "expected"),
    [
        ("guides/on-call.md", "investigator", "not the decision as issued"),
        ("guides/backend.md", "admin", "invalid_value ['income']"),
        ("guides/auditor.md", "auditor", "The bundle verifies."),
        ("cli.md", "admin", "Explained 4 of 4 rows"),
        ("client.md", "admin", "phi_age"),
    ],
)
def test_the_manuals_examples_run(demo, tmp_path, page, role, expected):
    blocks = re.findall(r"^```(sh|python)\n(.*?)^```", (DOCS / page).read_text(), re.M | re.S)
    script, program = ("".join(b for kind, b in blocks if kind == k) for k in ("sh", "python"))
    (tmp_path / "page.py").write_text(program)
    with demo.client() as client:
        key = client.create_key("reader", role).key
    assert expected in shell(
        f"{script}python page.py", tmp_path, WHYPHI_URL=demo.url, WHYPHI_KEY=key
    )


def test_a_busy_port_is_one_line(run, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        assert f"Port {port} can't be used" in run("demo", "--port", port, status=5).err
    assert list(tmp_path.iterdir()) == []
