"""A day of loan applications. In its last hour, a caller starts to send amounts in cents."""

from datetime import UTC, datetime, timedelta

import pandas as pd

from whyphi.cli.terminal import say
from whyphi.client import Client

_HOURS, _PER_HOUR = 24, 45
_FIRST_ID = "application-1"


def record_incident(client: Client, applicants: pd.DataFrame) -> None:
    """Record the day's decisions, unless an earlier run has."""
    if client.search(decision_id=_FIRST_ID, limit=1).items:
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
