import json
import os
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import joblib
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression

from tests.support.examples import APPLICANT, credit, neighbours
from tests.support.server import ok

ROW = json.dumps(APPLICANT)


def test_one_row_as_a_table(run, any_server):
    phi = any_server.explain("coded", APPLICANT)["phi"]
    out = run("explain", "coded", ROW, "--reasons", 3, "--plot", "why.png").out
    lines = [line for line in out.splitlines() if "|" in line]
    assert [line.split()[0] for line in lines] == sorted(phi, key=lambda name: -abs(phi[name]))
    for line in lines:
        name, _, amount = line.split()[:3]
        assert float(amount) == pytest.approx(phi[name], rel=0.01)
        assert "█" not in line.split("|")[phi[name] < 0]
    assert lines[0].count("█") == 12
    assert "R01  Income too low" in out
    assert "Background (30 rows): Test rows" in out
    assert Path("why.png").read_bytes().startswith(b"\x89PNG")


def test_one_row_from_a_file(run):
    Path("row.csv").write_text("Home;id;salary;bonus;debt\r\nrent;7;21000;NA;14000,5\r\n")
    Path("row.json").write_text(json.dumps(APPLICANT, indent=2))
    for name in ("row.csv", "row.json"):
        assert json.loads(run("explain", "credit", name, "--json").out)["values"] == APPLICANT
    credit().rows.to_csv("rows.csv")
    assert "--output" in run("explain", "credit", "rows.csv", status=2).err


@pytest.mark.parametrize("name", ["out.csv", "out.parquet", "out.jsonl"])
def test_a_file_of_rows(run, name):
    rows = credit().rows[:40].assign(case=[f"c{i}" for i in range(40)])
    rows.to_csv("rows.csv")
    command = ("explain", "credit", "rows.csv", "-o", name, "--decision-id-column", "case")
    assert "40 of 40" in run(*command).out
    rows.assign(home=["rent", "own", "cas\ntle", "own"] * 10).to_csv("rows.csv")
    outcome = run(*command, status=7)
    assert "30 of 40" in outcome.out
    assert "Row 3: home" in outcome.err
    read = {"csv": pd.read_csv, "parquet": pd.read_parquet}.get(name[4:])
    written = read(name) if read else pd.read_json(name, lines=True)
    assert f"Warning: {written.warnings.count()} have" in outcome.out
    assert written.decision_id.tolist() == rows.case.tolist()
    [margin] = credit().model.decision_function(credit().rows[:1].assign(home="rent"))
    assert written.base_value[0] + written.filter(like="phi_").iloc[0].sum() == pytest.approx(
        margin
    )


def test_a_failure_leaves_files_as_they_were(run, tmp_path):
    Path("rows.csv").write_text("salary,debt\n1,2\n")
    Path("out.csv").write_text("old")
    for output, cause in (("out.csv", "bonus"), ("rows.csv", "Name another"), ("a.xlsx", ".csv")):
        assert cause in run("explain", "credit", "rows.csv", "-o", output, status=2).err
    contents = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert contents == {"rows.csv": "salary,debt\n1,2\n", "out.csv": "old"}


def test_stopping_a_long_file_cancels_its_job_and_leaves_no_draft(run, any_server, tmp_path):
    rows = pd.concat([neighbours().rows] * 50, ignore_index=True)
    rows.add(rows.index, axis=0).to_csv("rows.csv")
    arguments = ["explain", "neighbours", "rows.csv", "-o", "out.csv", "--explainer", "exact"]
    # The bar appears only on a terminal.
    screen, terminal = os.openpty()
    with subprocess.Popen([sys.executable, "-m", "whyphi", *arguments], stderr=terminal) as process:
        os.close(terminal)
        assert b"--]" in os.read(screen, 200)
        [job] = ok(any_server.http.get("/jobs", params={"limit": 1}))["items"]
        assert job["id"] in run("jobs").out
        process.send_signal(signal.SIGTERM)
    os.close(screen)
    assert process.returncode == 130
    assert [path.name for path in tmp_path.iterdir()] == ["rows.csv"]
    assert "cancelled" in run("jobs", "wait", job["id"], "-o", "out.csv", status=5).err


def test_a_job_is_picked_up_by_its_id(run, any_server):
    body, headers = {"model": "credit", "rows": [APPLICANT] * 3}, {"Prefer": "respond-async"}
    job = ok(any_server.http.post("/explain/batch", json=body, headers=headers), 202)
    assert "3 of 3" in run("jobs", "wait", job["id"], "-o", "out.csv").out
    assert "succeeded" in run("jobs", "cancel", job["id"]).out


def test_show_begins_with_the_decision_as_issued(run, any_server):
    decision = str(uuid.uuid4())  # shaped like a record's id
    issued = any_server.explain("credit", APPLICANT, decision_id=decision)
    later = any_server.explain("credit", {**APPLICANT, "debt": 1}, derived_from=issued["id"])
    out = run("show", decision, "--replay").out
    assert f"Explanation {issued['id']}" in out
    assert f"Also for this decision: {later['id']}" in out
    assert out.endswith("Replay: match.\n")
    assert json.loads(run("show", decision, "--json").out)["phi"] == issued["phi"]
    assert "not the decision as issued" in run("show", later["id"]).out
    assert "Records erased: 2." in run("erase", "--decision-id", decision, "--yes").out
    assert "erased" in run("show", issued["id"], status=4).err


def test_registering_and_users_text_stays_text(run):
    name, odd = uuid.uuid4().hex, "[/red]:smile:\x1b[2J\x9b\u202e"
    rows = pd.DataFrame({odd: [1.0, 2, 4], "b": [0.0, 5, 1], "c": [3.0, 1, 1]})
    joblib.dump(LinearRegression().fit(rows, rows[odd]), f"{name}.joblib")
    rows.to_parquet("rows.parquet")
    Path("spec.json").write_text(json.dumps({"groups": {"both": ["b", "c"]}}))
    register = ("register", f"{name}.joblib", "--background", "rows.parquet", "--description", odd)
    row = json.dumps({odd: 3, "b": 1, "c": 2})
    outputs = [
        run(*register, "--spec", "spec.json").out,
        run("models", "show", name).out,
        run("explain", name, row, "--decision-id", odd).out,
        run("explain", name, row.replace("3", '"x"'), status=2).err,
    ]
    for text in outputs:
        assert r"[/red]:smile:\x1b[2J\x9b\u202e" in text
        assert text.replace("\n", "").isprintable()
    assert "b 1, c 2" in outputs[2]
    assert run("explain", name, row, "--json").out.isascii()

    second = run(*register, "--summary", "mean", "--note", "Smaller").out
    assert "Note: Smaller" in second
    digest = second.partition("SHA-256: ")[2][:8]
    assert f"whyphi models alias {name} default 2" in second
    run("models", "alias", name, "default", 2)
    run("models", "add-background", name, "few", "rows.parquet", "--description", "Few")
    listed = [line.split()[1:] for line in run("models").out.splitlines() if name in line]
    assert listed[0][:3] == ["1", "linear", "default"]
    assert listed[1:] == [["2", "default", "linear", "default,", "few", digest, "Smaller"]]
    assert "Did you mean 'groups'" in run(*register, "--spec", '{"group": {}}', status=2).err


@pytest.mark.soak
@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_the_process_can_exit_at_once_after_reading_its_output(tmp_path, name):
    """Arrow's threads abort about one exit in fifty if they are given a Python file."""
    table = pd.DataFrame(
        {"error": ["", "bad"], "warnings": ["odd", ""], "line": [2, 3], "skipped_lines": ""}
    )
    getattr(table, f"to_{name[4:]}")(tmp_path / name)
    program = """if True:
        import os, pathlib, sys, pyarrow.csv, pyarrow.parquet, whyphi.cli.rows
        for _ in range(400):
            if not (child := os.fork()):
                sys.exit(whyphi.cli.rows.tally(pathlib.Path(sys.argv[1]))[0] != 2)
            assert os.waitpid(child, 0)[1] == 0
    """
    subprocess.run([sys.executable, "-c", program, tmp_path / name], check=True)
