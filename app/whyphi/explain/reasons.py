"""Shapley values become a short list of reasons."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from whyphi.explain.engine import Engine, Plan
from whyphi.explain.methods import RECIPES
from whyphi.explain.results import Effort, Explanations
from whyphi.explain.targets import resolve_target
from whyphi.schemas.base import Cell
from whyphi.schemas.errors import did_you_mean, invalid_field
from whyphi.schemas.signature import Signature
from whyphi.schemas.specs import ReasonCatalogue
from whyphi.shapley.arrays import Floats
from whyphi.tables.rows import ParsedRows

ReasonData = dict[str, Any]  # a `Reason`

# The standard errors either side of a value within which its truth is taken to lie (95%).
_INTERVAL = 1.96
# A share of the row's largest value. Anything smaller is rounding, not a push.
_NEGLIGIBLE = 1e-12


def check_catalogue(
    catalogue: ReasonCatalogue, signature: Signature, players: Sequence[str]
) -> None:
    """Refuse a catalogue that could leave out a principal reason, or that contradicts itself."""
    is_classifier = signature.task == "classification"
    needed, other = ("adverse_class", "adverse_direction")[:: 1 if is_classifier else -1]
    if getattr(catalogue, needed) is None or getattr(catalogue, other) is not None:
        message = f"A {signature.task} model declares `{needed}`, and not `{other}`."
        raise invalid_field(f"reasons.{needed}", message)
    if is_classifier:
        resolve_target(signature, catalogue.adverse_class, "reasons.adverse_class")
        if len(signature.targets) > 2 and "probability" not in signature.units:
            message = "With more than two classes, reasons need a model that gives probabilities."
            raise invalid_field("reasons", message)
    text_of: dict[str, str] = {}
    for player, entry in catalogue.codes.items():
        field = f"reasons.codes.{player}"
        if player not in players:
            raise invalid_field(field, f"There is no such player.{did_you_mean(player, players)}")
        if text_of.setdefault(entry.code, entry.text) != entry.text:
            raise invalid_field(field, f"The code {entry.code!r} already has another text.")
    if unmapped := [player for player in players if player not in catalogue.codes]:
        message = f"Any player can be a principal reason, so each needs a code. Missing: {unmapped}"
        raise invalid_field("reasons.codes", message, code="unmapped_player")


def adverse_plan(engine: Engine, plan: Plan, catalogue: ReasonCatalogue) -> Plan:
    """The question that catalogued reasons come from, where it is not the one that was asked."""
    if engine.signature.task != "classification":
        return plan
    adverse = resolve_target(engine.signature, catalogue.adverse_class)
    # A class's raw score can rise while its probability falls, unless there are only two.
    is_opposed = engine.is_mirrored(plan.scale)
    if is_opposed or (plan.scale == "probability" and plan.target == adverse):
        return plan
    scale = "probability" if "probability" in engine.signature.units else plan.scale
    return engine.plan(
        plan.options._replace(explainer="auto", scale=scale, target=catalogue.adverse_class)
    )


def catalogued_reasons(
    engine: Engine,
    plan: Plan,
    parsed: ParsedRows,
    result: Explanations,
    catalogue: ReasonCatalogue,
    count: int,
    threads: int,
) -> list[list[ReasonData]]:
    """For each row, the codes that pushed most toward the adverse outcome."""
    needed = adverse_plan(engine, plan, catalogue)
    source = result if needed is plan else engine.explain(needed, parsed, threads=threads)
    result.errors.update(source.errors | result.errors)
    if engine.signature.task == "classification":
        is_toward = needed.target == resolve_target(engine.signature, catalogue.adverse_class)
    else:
        is_toward = catalogue.adverse_direction == "higher"

    members: dict[str, list[int]] = {}
    for position, player in enumerate(source.players):
        members.setdefault(catalogue.codes[player].code, []).append(position)
    order = [position for positions in members.values() for position in positions]
    starts = np.cumsum([0, *map(len, members.values())])[:-1]
    headings = [
        {
            "code": code,
            "text": catalogue.codes[source.players[positions[0]]].text,
            "players": [source.players[position] for position in positions],
        }
        for code, positions in members.items()
    ]

    def by_code(numbers: Floats) -> Floats:
        summed: Floats = np.add.reduceat(numbers[..., order], starts, axis=-1)
        return summed

    reasons = []
    pushes = by_code(source.phi if is_toward else -source.phi)
    for push, effort in zip(pushes, source.efforts, strict=True):
        # The errors of one code's players may move together, so their sum is the safe bound.
        error = None if effort.standard_error is None else by_code(effort.standard_error)
        reasons.append(
            [
                {**headings[index], "phi": float(push[index]), "certain": certain}
                for index, certain in _strongest(push, error, effort, count)
            ]
        )
    return reasons


def plain_reasons(
    engine: Engine, phi: Floats, effort: Effort, cells: Sequence[Cell], count: int
) -> list[ReasonData]:
    """One row's largest contributions, either way, put in words."""
    reasons = []
    for player, certain in _strongest(np.abs(phi), effort.standard_error, effort, count):
        facts = "; ".join(
            _fact(engine, feature, cells[feature])
            for feature in np.flatnonzero(engine.players.of_feature == player)[:5].tolist()
        )
        name = engine.players.names[player]
        effect = "raised" if phi[player] > 0 else "lowered"
        reasons.append(
            {
                "code": name,
                "text": f"{facts}, which {effect} the prediction",
                "players": [name],
                "phi": float(phi[player]),
                "certain": certain,
            }
        )
    return reasons


def _strongest(
    strength: Floats, error: Floats | None, effort: Effort, count: int
) -> list[tuple[int, bool]]:
    """The `count` largest positive entries, each with whether it surely belongs among them."""
    floor = _NEGLIGIBLE * np.abs(strength).max()
    top = [i for i in np.argsort(-strength, kind="stable")[:count].tolist() if strength[i] > floor]
    if error is None or RECIPES[effort.method].kind == "approximate":
        return [(index, effort.exact) for index in top]
    lowest, highest = strength - _INTERVAL * error, strength + _INTERVAL * error
    # An entry's own highest value is counted too, so `count` in all still leaves it a place.
    return [
        (index, bool(lowest[index] > 0 and (highest >= lowest[index]).sum() <= count))
        for index in top
    ]


def _fact(engine: Engine, position: int, cell: Cell) -> str:
    name = engine.feature_names[position]
    fact = f"{name} is {_worded(cell)}"
    if name not in engine.anonymous_typical:
        return fact
    return f"{fact} (typically {_worded(engine.anonymous_typical[name])})"


def _worded(cell: Cell) -> str:
    if cell is None:
        return "missing"
    if isinstance(cell, float):
        return f"{cell:.0f}" if 1e6 <= abs(cell) < 1e15 else f"{cell:.6g}"
    return str(cell)
