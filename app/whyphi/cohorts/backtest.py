"""A backtest: a cohort's rows as a job's input, and the job's records set against the decisions.

The job keeps a record of the kind `backtest` for each row, which derives from that row's decision
and so is erased with it. The result is worked out from those records each time that it is read.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import starmap
from typing import Any

from sqlalchemy import select

from whyphi.cohorts.columns import TableBuilder
from whyphi.cohorts.gaps import gap_between
from whyphi.cohorts.tally import Tally, tallies
from whyphi.plots.wording import counted
from whyphi.records.issuing import Chunk
from whyphi.records.record import PayloadReader
from whyphi.records.search import is_row_of
from whyphi.registry.reading import read_model
from whyphi.schemas.cohorts import Backtest, Flip, PlayerMove
from whyphi.store.database import Database
from whyphi.store.tables import records
from whyphi.tables.parser import RowParser

MOST_DECISIONS = 100_000

_MOST_FLIPS = 1000
_PAGE = 500

_Payload = Mapping[str, Any]


def read_rows(database: Database, positions: Sequence[int], parser: RowParser) -> Iterator[Chunk]:
    """The rows of the decisions at these positions, with the features that `parser` takes."""
    for start in range(0, len(positions), _PAGE):
        wanted = select(records.c.id, records.c.payload).where(
            records.c.position.in_(positions[start : start + _PAGE]), records.c.payload.is_not(None)
        )
        with database.read() as connection:
            stored = connection.execute(wanted.order_by(records.c.position)).all()
            answers = [*starmap(PayloadReader(connection).answer, stored)]
        if answers:
            rows = [[each["values"][f.name] for f in parser.features] for each in answers]
            yield Chunk(parser.parse(rows), [{"derived_from": each["id"]} for each in answers])


def read_result(database: Database, job_id: str, model: str, rows: int) -> Backtest:
    """The result of a job that has recorded its `rows`, less any that were erased since."""
    with database.read() as connection:
        features = {each.version: each.features for each in read_model(connection, model).versions}
    old, new = sides = Tally(), Tally()
    moved: dict[str, float] = defaultdict(float)
    outcomes: Counter[tuple[str | None, str | None]] = Counter()
    failures: Counter[str] = Counter()
    flips: list[Flip] = []
    for page in _pages(database, job_id, rows):
        failures.update(b["answer"]["error"]["code"] for _, b in page if "error" in b["answer"])
        pairs = [pair for pair in page if "error" not in pair[1]["answer"]]
        for tally, contents in zip(sides, zip(*pairs, strict=True), strict=False):
            builder = TableBuilder(features[contents[0]["answer"]["model"]["version"]])
            for content in contents:
                builder.add(0, content)
            for _, part in tallies(builder.table()):
                tally.add(part)
        for before, after in ((a["answer"], b["answer"]) for a, b in pairs):
            changes = {
                player: after["phi"].get(player, 0.0) - before["phi"].get(player, 0.0)
                for player in before["phi"] | after["phi"]
            }
            for player, change in changes.items():
                moved[player] += abs(change)
            outcomes[pair := (before.get("outcome"), after["outcome"])] += 1
            if set(pair) == {"adverse", "favourable"} and len(flips) < _MOST_FLIPS:
                flips.append(_flip(before, after, changes))

    parts = (*old.parts.values(), *new.parts.values())
    gap = gap_between(old, new, (parts[0], parts[1]) if parts else None)
    players = [
        PlayerMove(player=p.player, change=p.change, mean_abs_change=moved[p.player] / old.count)
        for p in gap.players
    ]
    players.sort(key=lambda each: -each.mean_abs_change)
    return Backtest(
        headline=_headline(outcomes, players, failures.total()),
        count=old.count,
        failures=failures,
        to_adverse=outcomes["favourable", "adverse"],
        to_favourable=outcomes["adverse", "favourable"],
        flips=flips,
        baseline=old.figures(),
        current=new.figures(),
        prediction_change=gap.prediction_change,
        base_value_change=gap.base_value_change,
        players=players,
    )


def _pages(database: Database, job_id: str, rows: int) -> Iterator[list[tuple[_Payload, _Payload]]]:
    """The payload of each decision, with that of its rerun."""
    for start in range(0, rows, _PAGE):
        within = is_row_of(job_id, start, start + _PAGE)
        live = records.c.payload.is_not(None)
        with database.read() as connection:
            read = PayloadReader(connection).content
            wanted = select(*records.c["derived_from", "id", "payload"]).where(within, live)
            stored = connection.execute(wanted.order_by(records.c.id)).all()
            reruns = {parent: read(*rerun) for parent, *rerun in stored}
            wanted = select(records.c.id, records.c.payload).where(records.c.id.in_(reruns), live)
            issued = {row.id: read(*row) for row in connection.execute(wanted).all()}
        yield [(issued[parent], rerun) for parent, rerun in reruns.items() if parent in issued]


def _flip(before: _Payload, after: _Payload, changes: dict[str, float]) -> Flip:
    return Flip(
        **{key: before[key] for key in ("id", "decision_id", "subject_id")},
        outcome=after["outcome"],
        predictions=(before["prediction"], after["prediction"]),
        changes=dict(sorted(changes.items(), key=lambda each: -abs(each[1]))[:3]),
    )


def _headline(
    outcomes: Counter[tuple[str | None, str | None]], players: list[PlayerMove], failed: int
) -> str:
    known = sum(count for pair, count in outcomes.items() if None not in pair)
    worse, better = outcomes["favourable", "adverse"], outcomes["adverse", "favourable"]
    sentences = []
    if known:
        sentences.append(
            f"{worse + better:,} of {counted(known, 'decision')} would flip: {worse:,} to adverse "
            f"and {better:,} to favourable."
        )
    if unknown := outcomes.total() - known:
        sentences.append(
            f"Flips can't be counted for {counted(unknown, 'decision')}: that takes a recorded "
            "outcome, and a decision rule on the version."
        )
    if players and players[0].mean_abs_change > 1e-12:
        sentences.append(f"{players[0].player} moves most.")
    if failed:
        sentences.append(f"The version refuses {counted(failed, 'row')}.")
    return " ".join(sentences) or "Every decision of this backtest has been erased."
