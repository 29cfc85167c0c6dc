"""Shapley values become a short list of reasons."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import islice
from typing import NamedTuple

import numpy as np

from whyphi.explain.decision import check_adverse
from whyphi.explain.prepared import Players
from whyphi.explain.result import Explanations, ReasonJSON, SolverStats
from whyphi.schemas.base import Cell
from whyphi.schemas.errors import did_you_mean, invalid_field
from whyphi.schemas.signature import Feature, Signature, label_text
from whyphi.schemas.specs import ReasonCatalogue, ReasonCode, ReasonEntry
from whyphi.shapley.arrays import Floats, Integers

# The standard errors either side of a value within which its truth is taken to lie (95%).
_INTERVAL = 1.96
# A share of the row's largest value. Anything smaller is rounding, not a push.
_NEGLIGIBLE = 1e-12


def check_catalogue(catalogue: ReasonCatalogue, signature: Signature, players: Players) -> None:
    """Refuse a catalogue that could leave out a principal reason, or that contradicts itself."""
    check_adverse(catalogue, signature, "reasons")
    is_multiclass = signature.task == "classification" and len(signature.targets) > 2
    if is_multiclass and "probability" not in signature.units:
        message = "With more than two classes, reasons need a model that gives probabilities."
        raise invalid_field("reasons", message)
    text_of: dict[str, str] = {}
    features_of = dict(zip(players.names, _features_by_player(players), strict=True))
    for player, entry in catalogue.codes.items():
        field = f"reasons.codes.{player}"
        if player not in features_of:
            raise invalid_field(
                field, f"There is no such player.{did_you_mean(player, features_of)}"
            )
        _check_variants(entry, [signature.explained[at] for at in features_of[player]], field)
        # A variant may word its entry's code differently, but a code has one text of its own.
        for each in (entry, *(other for other in entry.variants if other.code != entry.code)):
            if text_of.setdefault(each.code, each.text) != each.text:
                raise invalid_field(field, f"The code {each.code!r} already has another text.")
    if unmapped := [player for player in players.names if player not in catalogue.codes]:
        message = f"Any player can be a principal reason, so each needs a code. Missing: {unmapped}"
        raise invalid_field("reasons.codes", message, code="unmapped_player")
    for code in set(catalogue.always_list or ()) - text_of.keys():
        message = f"There is no code {code!r}.{did_you_mean(code, text_of)}"
        raise invalid_field("reasons.always_list", message)


def _check_variants(entry: ReasonEntry, features: Sequence[Feature], field: str) -> None:
    """Refuse a variant that could never apply."""
    if (entry.above or entry.below) and [each.type for each in features] != ["number"]:
        raise invalid_field(field, "`above` and `below` are for a player that is one number.")
    if entry.categories and len(features) > 1:
        raise invalid_field(field, "`categories` is for a player that is one feature.")
    known = {label_text(label) for label in features[0].categories}
    for label in entry.categories or ():
        if features[0].type == "category" and label_text(label) not in known:
            message = f"The model has no category {label!r}.{did_you_mean(label, known)}"
            raise invalid_field(f"{field}.categories", message)


def _features_by_player(players: Players) -> list[list[int]]:
    features: list[list[int]] = [[] for _ in players.names]
    for feature, player in enumerate(players.of_feature.tolist()):
        features[player].append(feature)
    return features


def catalogued_reasons(
    result: Explanations,
    catalogue: ReasonCatalogue,
    players: Players,
    typical: Sequence[Cell],
    count: int,
) -> list[list[ReasonJSON]]:
    """For each row, the `count` codes that pushed most toward the adverse outcome.

    Codes in the catalogue's `always_list` follow them if they pushed that way at all. `result`
    explains the adverse class, or the other one of two, or a regressor's output.
    """
    signature, names = result.signature, result.players
    if signature.task == "classification":
        is_toward = result.target_index[0] == signature.find_target(catalogue.adverse_class)
    else:
        is_toward = catalogue.adverse_direction == "higher"
    entries, features_of = [catalogue.codes[name] for name in names], _features_by_player(players)
    varying = [player for player, entry in enumerate(entries) if _has_other_codes(entry)]

    def wording(player: int, cells: list[Cell], raw: list[Cell]) -> tuple[str, str]:
        """The code and the text that are true of this player's value."""
        entry, own = entries[player], features_of[player]
        if all(cells[at] is None or cells[at] == signature.missing for at in own):
            if entry.missing is not None:
                return entry.missing.code, entry.missing.text
            # A step can make a gap of values that were all given, as in 0 / 0.
            if any(cell in (None, signature.missing) for cell in raw):
                return entry.code, f"No value was provided for {names[player]}"
            return entry.code, entry.text
        variant = _variant(entry, cells[own[0]], typical[own[0]]) or entry
        return variant.code, variant.text

    pushes = result.phi if is_toward else -result.phi
    provided = _provided_values(result)
    sent = result.values if signature.engineered else provided
    # Rows are ranked together if their players have the same codes.
    rows_by_codes = defaultdict(list)
    for row, (cells, raw) in enumerate(zip(provided, sent, strict=True)):
        rows_by_codes[tuple([wording(player, cells, raw)[0] for player in varying])].append(row)

    reasons: list[list[ReasonJSON]] = [[] for _ in provided]
    codes, always_list = [entry.code for entry in entries], catalogue.always_list or ()
    for varied, rows in rows_by_codes.items():
        for player, code in zip(varying, varied, strict=True):
            codes[player] = code
        grouping, stats = _Grouping.of(codes), [result.stats[row] for row in rows]
        # The errors of one code's players may move together, so their sum is the safe bound.
        errors = [
            None if each.standard_error is None else grouping.sum(each.standard_error[None])[0]
            for each in stats
        ]
        always = [at for at, code in enumerate(grouping.codes) if code in always_list]
        summed = grouping.sum(pushes.take(rows, axis=0))
        for place, listed in enumerate(_strongest(summed, errors, stats, count, always)):
            row = rows[place]
            for at, certain in listed:
                members = grouping.members[at]
                leader = max(members, key=pushes[row].item) if len(members) > 1 else members[0]
                code, text = wording(leader, provided[row], sent[row])
                reasons[row].append(
                    {
                        "code": code,
                        "text": text,
                        "players": [names[player] for player in members],
                        "phi": summed.item(place, at),
                        "certain": certain,
                    }
                )
    return reasons


def _has_other_codes(entry: ReasonEntry) -> bool:
    return any(variant.code != entry.code for variant in entry.variants)


def _variant(entry: ReasonEntry, cell: Cell, typical: Cell) -> ReasonCode | None:
    if cell is None:  # one feature of a group
        return None
    for label, variant in (entry.categories or {}).items():
        if label_text(label) == label_text(cell):
            return variant
    if isinstance(cell, int | float) and isinstance(typical, int | float) and cell != typical:
        return entry.above if cell > typical else entry.below
    return None


class _Grouping(NamedTuple):
    """The players that share each code."""

    codes: list[str]
    members: list[list[int]]
    code_of: Integers  # for each player, the place of its code

    @classmethod
    def of(cls, code_by_player: Sequence[str]) -> "_Grouping":
        members: dict[str, list[int]] = {}
        for player, code in enumerate(code_by_player):
            members.setdefault(code, []).append(player)
        places = {code: place for place, code in enumerate(members)}
        code_of = np.array([places[code] for code in code_by_player])
        return cls(list(members), list(members.values()), code_of)

    def sum(self, by_player: Floats) -> Floats:
        """(rows, players) to (rows, codes)."""
        bins = self.code_of + len(self.codes) * np.arange(len(by_player))[:, None]
        sums = np.bincount(bins.ravel(), by_player.ravel())
        return np.asarray(sums, float).reshape(-1, len(self.codes))


def plain_reasons(
    result: Explanations, players: Players, typical: Mapping[str, Cell], count: int
) -> list[list[ReasonJSON]]:
    """For each row, its `count` largest contributions in either direction, put in words."""

    @cache
    def phrases(player: int) -> list[tuple[int, str, str]]:
        """A player's first features, each with the words before and after its value."""
        found = []
        for feature in np.flatnonzero(players.of_feature == player)[:5].tolist():
            name = result.signature.explained[feature].name
            usually = f" (typically {_worded(typical[name])})" if name in typical else ""
            found.append((feature, f"{name} is ", usually))
        return found

    def reason(player: int, phi: float, cells: list[Cell], certain: bool) -> ReasonJSON:
        facts = [before + _worded(cells[at]) + after for at, before, after in phrases(player)]
        text = f"{'; '.join(facts)}, which {'raised' if phi > 0 else 'lowered'} the prediction"
        name = players.names[player]
        return {"code": name, "text": text, "players": [name], "phi": phi, "certain": certain}

    errors = [each.standard_error for each in result.stats]
    strongest = _strongest(np.abs(result.phi), errors, result.stats, count)
    return [
        [reason(player, result.phi.item(row, player), cells, certain) for player, certain in listed]
        for row, (listed, cells) in enumerate(zip(strongest, result.explained_values, strict=True))
    ]


def _strongest(
    strengths: Floats,
    errors: Sequence[Floats | None],
    stats: Sequence[SolverStats],
    count: int,
    always: Sequence[int] = (),
) -> Iterator[list[tuple[int, bool]]]:
    """Each row's `count` largest positive entries, with whether each surely belongs among them.

    `strengths` is (rows, entries). Those in `always` are listed if positive, whatever their rank.
    """
    floor = _NEGLIGIBLE * np.abs(strengths).max(axis=1, keepdims=True)
    ranked = (-strengths).argsort(axis=1, kind="stable")[:, : None if always else count]
    is_listed = strengths[np.arange(len(ranked))[:, None], ranked] > floor
    if always:
        is_listed[:, count:] &= (ranked[:, count:, None] == always).any(axis=2)
    entries = iter(ranked[is_listed].tolist())
    for row, size in enumerate(is_listed.sum(axis=1).tolist()):
        top, error = [*islice(entries, size)], errors[row]
        if error is None or stats[row].approximate:
            yield [(at, stats[row].exact) for at in top]
            continue
        lowest, highest = strengths[row] - _INTERVAL * error, strengths[row] + _INTERVAL * error
        # An entry's own highest value is counted too, so `count` in all still leaves it a place.
        keeps_place = {at: at in always or (highest >= lowest[at]).sum() <= count for at in top}
        yield [(at, bool(lowest[at] > 0 and keeps_place[at])) for at in top]


def _worded(cell: Cell) -> str:
    if cell is None:
        return "missing"
    if isinstance(cell, float):
        return f"{cell:.0f}" if 1e6 <= abs(cell) < 1e15 else f"{cell:.6g}"
    return str(cell)


def _provided_values(result: Explanations) -> list[list[Cell]]:
    """Each row's explained values, where a gap that a step has filled in is still a gap.

    A column stands for the raw feature whose name it has, with or without a step's `prefix__`.
    """
    signature, explained = result.signature, result.explained_values
    if not signature.engineered:
        return explained
    places = {feature.name: place for place, feature in enumerate(signature.features)}
    sources = [
        places.get(column.name, places.get(column.name.rpartition("__")[2]))
        for column in signature.engineered
    ]
    return [
        [
            None if source is not None and raw[source] in (None, signature.missing) else cell
            for source, cell in zip(sources, cells, strict=True)
        ]
        for raw, cells in zip(result.values, explained, strict=True)
    ]
