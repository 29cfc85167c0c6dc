"""Shapley values become a short list of reasons."""

from collections.abc import Mapping, Sequence

import numpy as np

from whyphi.explain.prepared import Players
from whyphi.explain.result import Explanations, ReasonJSON, SolverStats
from whyphi.schemas.base import Cell
from whyphi.schemas.errors import did_you_mean, invalid_field
from whyphi.schemas.signature import Signature
from whyphi.schemas.specs import ReasonCatalogue
from whyphi.shapley.arrays import Floats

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
        signature.find_target(catalogue.adverse_class, "reasons.adverse_class")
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


def catalogued_reasons(
    result: Explanations, catalogue: ReasonCatalogue, count: int
) -> list[list[ReasonJSON]]:
    """For each row, the `count` codes that pushed most toward the adverse outcome.

    `result` explains the adverse class, or the other one of two, or a regressor's output.
    """
    if result.signature.task == "classification":
        is_toward = result.target_index[0] == result.signature.find_target(catalogue.adverse_class)
    else:
        is_toward = catalogue.adverse_direction == "higher"

    members: dict[str, list[int]] = {}
    for position, player in enumerate(result.players):
        members.setdefault(catalogue.codes[player].code, []).append(position)
    order = [position for positions in members.values() for position in positions]
    starts = np.cumsum([0, *map(len, members.values())])[:-1]
    players = [[result.players[at] for at in positions] for positions in members.values()]

    def by_code(numbers: Floats) -> Floats:
        summed: Floats = np.add.reduceat(numbers[..., order], starts, axis=-1)
        return summed

    def reason(names: list[str], push: float, certain: bool) -> ReasonJSON:
        entry = catalogue.codes[names[0]]
        return {
            "code": entry.code,
            "text": entry.text,
            "players": names,
            "phi": push,
            "certain": certain,
        }

    reasons = []
    pushes = by_code(result.phi if is_toward else -result.phi)
    for push, stats in zip(pushes, result.stats, strict=True):
        # The errors of one code's players may move together, so their sum is the safe bound.
        error = None if stats.standard_error is None else by_code(stats.standard_error)
        strongest = _strongest(push, error, stats, count)
        reasons.append([reason(players[at], float(push[at]), certain) for at, certain in strongest])
    return reasons


def plain_reasons(
    result: Explanations, players: Players, typical: Mapping[str, Cell], count: int
) -> list[list[ReasonJSON]]:
    """For each row, its `count` largest contributions in either direction, put in words."""

    def fact(feature: int, cell: Cell) -> str:
        name = result.signature.features[feature].name
        usually = f" (typically {_worded(typical[name])})" if name in typical else ""
        return f"{name} is {_worded(cell)}{usually}"

    def reason(player: int, phi: float, cells: list[Cell], certain: bool) -> ReasonJSON:
        features = np.flatnonzero(players.of_feature == player)[:5].tolist()
        facts = "; ".join(fact(feature, cells[feature]) for feature in features)
        text = f"{facts}, which {'raised' if phi > 0 else 'lowered'} the prediction"
        name = players.names[player]
        return {"code": name, "text": text, "players": [name], "phi": phi, "certain": certain}

    return [
        [
            reason(player, float(phi[player]), cells, certain)
            for player, certain in _strongest(np.abs(phi), stats.standard_error, stats, count)
        ]
        for phi, stats, cells in zip(result.phi, result.stats, result.values, strict=True)
    ]


def _strongest(
    strength: Floats, error: Floats | None, stats: SolverStats, count: int
) -> list[tuple[int, bool]]:
    """The `count` largest positive entries, each with whether it surely belongs among them."""
    floor = _NEGLIGIBLE * np.abs(strength).max()
    top = [i for i in np.argsort(-strength, kind="stable")[:count].tolist() if strength[i] > floor]
    if error is None or stats.approximate:
        return [(index, stats.exact) for index in top]
    lowest, highest = strength - _INTERVAL * error, strength + _INTERVAL * error
    # An entry's own highest value is counted too, so `count` in all still leaves it a place.
    return [
        (index, bool(lowest[index] > 0 and (highest >= lowest[index]).sum() <= count))
        for index in top
    ]


def _worded(cell: Cell) -> str:
    if cell is None:
        return "missing"
    if isinstance(cell, float):
        return f"{cell:.0f}" if 1e6 <= abs(cell) < 1e15 else f"{cell:.6g}"
    return str(cell)
