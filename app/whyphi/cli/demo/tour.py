"""What the demo does and says."""

import json
import os
import shlex
import shutil
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pandas as pd

from whyphi.cli.demo.examples import APPLICANT, Example, examples
from whyphi.cli.demo.server import DemoServer, running
from whyphi.cli.display import present
from whyphi.cli.terminal import say
from whyphi.client import Client, Explanation
from whyphi.client.access import DEFAULT_URL, find_data_dir
from whyphi.models.runtimes.worker.pool import require_code_allowed
from whyphi.schemas.errors import Conflict, ModelRefused
from whyphi.schemas.keys import ADMIN_KEY_FILE
from whyphi.service.settings import read_settings

_DECISION = "demo-1"
_HOURS, _PER_HOUR = 24, 45


def run(port: int, given_dir: Path | None) -> None:
    data_dir = find_data_dir(given_dir)
    with running(port, data_dir) as server:
        say(f"Starting the server at {server.url}, with its data and its log in {data_dir}.")
        fitted = examples(_may_run_code())
        server.wait_for("/healthz")
        say("Waiting for it to compile its kernels. Only the first start is slow.")
        server.wait_for("/readyz")
        key = os.environ.get("WHYPHI_ADMIN_KEY") or (data_dir / ADMIN_KEY_FILE).read_text()
        with Client(server.url, key) as client:
            _register(client, fitted)
            _record_incident(client, fitted["loans"].backgrounds[0].rows)
            say()
            say("Why is this applicant likely to default? (The loans are synthetic.)")
            say()
            present(client, _decision(client))
            _say_next_steps(server, data_dir, client.sign_in_link().url)
        server.serve()


def _may_run_code() -> bool:
    """The server has the same settings and the same machine, and so will find the same."""
    try:
        require_code_allowed(read_settings().model_policy())
    except ModelRefused as error:
        say(f"The model `loans` does without its ratio of debt to income. {error.detail}")
        return False
    return True


def _register(client: Client, fitted: dict[str, Example]) -> None:
    """Adds only what is missing, so a run that was cut short is completed by the next."""
    versions = {}
    for name in fitted.keys() & {listing.name for listing in client.models()}:
        earlier, first = client.model(name).versions, fitted[name].backgrounds[0]
        if earlier[0].backgrounds[0].description != first.description:
            raise Conflict(f"A model of yours is called {name}. Give the demo another --data-dir.")
        for each in reversed(earlier):  # another release's demo may have taken other columns
            if [feature.name for feature in each.features] == list(first.rows):
                versions[name] = each
    for name, (model, (first, *others), reasons, decision, explain_after) in fitted.items():
        if name not in versions:
            say(f"Registering {name}. {first.description}.")
            versions[name] = client.register(
                name,
                model,
                first.rows,
                description=first.description,
                background_name=first.name,
                reasons=reasons,
                decision=decision,
                explain_after=explain_after,
            )
            if "default" not in versions[name].aliases:
                client.set_alias(name, "default", versions[name].version)
        else:
            say(f"Already registered: {name}.")
            if decision and versions[name].decision is None:
                client.set_decision(name, decision, version=versions[name].version)
        version, known = versions[name].version, {each.name for each in versions[name].backgrounds}
        for other, description, rows in others:
            if other not in known:
                client.add_background(name, other, rows, description=description, version=version)


def _record_incident(client: Client, applicants: pd.DataFrame) -> None:
    """Record a day of decisions, once. In its last hour, a caller sends amounts in cents."""
    if client.search(decision_id="application-1", limit=1).items:
        return
    say("Recording a day of synthetic applications. Something goes wrong in its last hour.")
    now = datetime.now(UTC)
    onset = now.replace(minute=0, second=0, microsecond=0)
    healthy = _HOURS * _PER_HOUR
    times = [onset - timedelta(hours=(healthy - row) / _PER_HOUR) for row in range(healthy)]
    times += [onset + (now - onset) * row / _PER_HOUR for row in range(_PER_HOUR)]
    rows = applicants.sample(len(times), random_state=0, ignore_index=True)
    rows.loc[healthy:, "loan_amount"] *= 100
    ids = [f"application-{row + 1}" for row in rows.index]
    client.explain_batch("loans", rows, reasons=3, decision_id=ids, decided_at=times)


def _decision(client: Client) -> Explanation:
    """Made once, like a real one."""
    for record in client.search(decision_id=_DECISION, limit=1).items:
        if record.kind == "explanation":
            return record
    return client.explain("loans", APPLICANT, reasons=3, decision_id=_DECISION)


def _say_next_steps(server: DemoServer, data_dir: Path, link: str) -> None:
    key = f"$(cat {shlex.quote(str(data_dir.resolve() / ADMIN_KEY_FILE))})"
    if os.environ.get("WHYPHI_ADMIN_KEY"):
        key = "$WHYPHI_ADMIN_KEY"
    body = shlex.quote(json.dumps({"model": "loans", "row": APPLICANT, "reasons": 3}))
    headers = f'-H "Authorization: Bearer {key}" -H "Content-Type: application/json"'
    program = ["whyphi"] if shutil.which("whyphi") else [sys.executable, "-m", "whyphi"]
    command = [*program, "show", _DECISION, "--data-dir", str(data_dir.resolve())]
    if server.url != DEFAULT_URL:
        command += ["--url", server.url]
    for heading, line in (
        (
            "Ask the same from another terminal:",
            f"curl -s {server.url}/explain {headers} -d {body}",
        ),
        ("Find the decision again:", shlex.join(command)),
        (f"Open the console, and search for {_DECISION}. This link signs you in once:", link),
    ):
        say()
        say(heading)
        say(f"  {line}")
    say()
    say(f"Then find out why declines rose, at {server.url}/console/traffic/loans")
    say(f"The API is described at {server.url}/docs. Serving until Ctrl-C.")
