"""A model whose salaries went missing within the last hour."""

from datetime import UTC, datetime, timedelta

import pandas as pd

from tests.support.console import fresh
from tests.support.examples import credit, register
from tests.support.server import ok

RULE = {"adverse_class": "bad", "cutoff": 0.5}


def decide(server, name, rows, moment, headers=None, **more):
    """Explain a frame as decisions of one moment. Returns the response."""
    body = {
        "model": name,
        "rows": rows.astype(object).where(rows.notna(), None).to_dict("records"),
        "decided_at": [moment.isoformat()] * len(rows),
        **more,
    }
    return server.http.post("/explain/batch", json=body, headers=headers)


def incident(server, times=1, earlier=slice(40)):
    """Its name, and the answers: 40 healthy ones, and 60 an hour later, 40 with no salary.

    `times` multiplies each of those counts, and `earlier` picks the healthy rows.
    """
    name, rows, now = fresh("loans"), credit().rows, datetime.now(UTC)
    register(server, name, credit(), decision=RULE)
    broken = rows[150:210].assign(salary=rows.salary.where(rows.index % 3 == 0))
    broken = pd.concat([broken] * times)
    healthy = ok(decide(server, name, pd.concat([rows[earlier]] * times), now - timedelta(hours=1)))
    ids = [f"{name}-{row}" for row in range(len(broken))]
    return (
        name,
        healthy["results"],
        ok(decide(server, name, broken, now, decision_id=ids))["results"],
    )
