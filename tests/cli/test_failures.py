import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from tests.support.examples import APPLICANT
from tests.support.server import free_port
from whyphi.cli import app
from whyphi.cli.failures import ExitCode

ROW = json.dumps(APPLICANT)
MANUAL = (Path(__file__).parents[2] / "docs/cli.md").read_text()


def test_help_loads_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "whyphi", "--help"]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert "typer" in loaded
    assert loaded & {"numpy", "pydantic", "httpx", "rich"} == set()


def test_every_command_has_help_and_is_in_the_manual(run):
    for name, command in typer.main.get_command(app).commands.items():
        assert f"`{name}" in MANUAL
        assert name in run().out
        assert "Usage" in run(name, "--help").out
        for inner in getattr(command, "commands", ()):
            assert "Usage" in run(name, inner, "--help").out


def test_the_manual_has_every_exit_code():
    assert list(map(int, re.findall(r"^\| (\d+) \|", MANUAL, re.MULTILINE))) == [0, *ExitCode]


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["explian"], 2, "No such command"),
        (["explain", "credit"], 2, "whyphi explain --help"),
        (["explain", "credit", "{salary: 1}"], 2, "not valid JSON"),
        (["explain", "credit", '{"debt": 1, "debt": 2}'], 2, "debt"),
        (["explain", "credit", ROW.replace("salary", "salry")], 2, "Did you mean 'salary'"),
        (["explain", "credit", "absent.csv"], 2, "absent.csv: No such file"),
        (["explain", "credit", "."], 2, "Is a directory"),
        (["explain", "credit", ROW, "--plot", "why.gif"], 2, ".png"),
        (["explain", "credit", ROW, "--subject-id-column", "a"], 2, "needs --output"),
        (["explain", "credit", ROW, "--scale", "odds"], 2, "'probability'"),
        (["explain", "credit", ROW, "--decision-id", "\udcff"], 2, "JSON"),
        (["show", "\udcff"], 2, "UTF-8"),
        (["models", "--key", "wrong"], 3, "unknown or revoked"),
        (["explain", "credti", ROW], 4, "Did you mean 'credit'"),
        (["show", "never-made"], 4, "no explanation or decision"),
        (["models", "retire", "credit", 1], 5, "alias"),
        (["erase", "--subject-id", "a"], 2, "--yes"),
        (["erase", "--yes"], 2, "Give one of"),
        (["audit", "verify", "--public-key", "abc"], 2, "64 hex digits"),
        (["audit", "verify", "--checkpoint", "absent.txt"], 2, "neither a checkpoint"),
        (["audit", "verify", "--data-dir", "absent"], 4, "no store"),
        (["audit", "verify", __file__], 2, "not a whole whyphi bundle"),
        (["audit", "export", "-o", "out.zip"], 2, "decision_id"),
        (["audit", "export", "-o", "absent/out.zip", "--subject-id", "a"], 2, "absent/out.zip"),
    ],
)
def test_a_failure_is_one_line_and_leaves_nothing(run, tmp_path, arguments, status, cause):
    outcome = run(*arguments, status=status)
    assert cause in outcome.err
    assert (outcome.out, list(tmp_path.iterdir())) == ("", [])


def test_no_server(run):
    assert "running there" in run("jobs", "--url", f"http://127.0.0.1:{free_port()}", status=6).err
