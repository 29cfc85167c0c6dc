"""Numbers and labels as people read them, the same in charts and in pages."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, TypeVar

from whyphi.schemas.base import Cell
from whyphi.schemas.decisions import DecisionRule
from whyphi.schemas.explanations import (
    BackgroundLabel,
    ExplainerLabel,
    Explanation,
    Interactions,
    ModelLabel,
    OutputLabel,
)

MINUS = "\N{MINUS SIGN}"

# An error below this share of its value comes from arithmetic, and not from sampling.
_ROUNDING_NOISE = 1e-9
# A contribution below this share of the largest is what rounding left of terms that cancel.
_RESIDUE = 1e-14

T = TypeVar("T")


def number(value: float, digits: int = 3, *, whole_digits: int = 7) -> str:
    """To `digits` significant ones. A whole part of up to `whole_digits` is written in full."""
    if value == 0:
        return "0"
    mantissa, power = f"{value:.{digits - 1}e}".split("e")
    exponent = int(power)
    if -4 <= exponent < max(whole_digits, digits):
        text = f"{value:,.{max(digits - 1 - exponent, 0)}f}"
    else:
        text = f"{mantissa}e{exponent}"
    return text.replace("-", MINUS)


def trimmed(text: str) -> str:
    """A number without the zeros at the end of its decimals."""
    mantissa, mark, power = text.partition("e")
    return (mantissa.rstrip("0").removesuffix(".") if "." in mantissa else mantissa) + mark + power


def signed(value: float, error: float | None = None) -> str:
    """As `estimate`, with a plus sign before what is above 0."""
    return ("+" if value > 0 else "") + estimate(value, error)


def estimate(value: float, error: float | None) -> str:
    """The error to two digits, and the value to the same decimal place: 0.14156 ± 0.00017."""
    if not error or error < _ROUNDING_NOISE * abs(value):
        return number(value)
    return f"{to_precision(value, error)} ± {number(error, 2)}"


def to_precision(value: float, error: float) -> str:
    """A value, down to the decimal place of the error's second digit."""
    decimals = 1 - _exponent(error, 2)
    kept = round(float(value), max(decimals, 0) if abs(value) < 1e7 else decimals)
    if kept == 0:
        zero = f"{0:.{decimals}f}" if 0 < decimals < 7 else "0"
        return MINUS + zero if value < 0 else zero
    return number(kept, max(_exponent(kept, 15) + 1 + decimals, 1))


def rounded(value: float, error: float) -> str:
    """As `signed`, with no more digits than the error allows, but without the error itself."""
    return signed(value, error).partition(" ± ")[0]


def interval(low: float, high: float) -> str:
    """Both ends, with enough digits to show how far apart they are."""
    error = (high - low) / 2
    if error <= _ROUNDING_NOISE * abs(high):
        return signed(high)
    return f"{rounded(low, error)} to {rounded(high, error)}"


def _exponent(value: float, digits: int) -> int:
    """The power of ten of a number's first digit, once it is rounded to `digits`."""
    return int(f"{value:.{digits - 1}e}".partition("e")[2])


def digits_between(one: float, other: float) -> int:
    """How many significant digits show the difference between two numbers."""
    if one == other:
        return 3
    ratio = max(abs(one), abs(other)) / abs(one - other)
    return min(max(3, math.floor(math.log10(ratio)) + 3), 15)


def told_apart(one: float, other: float) -> tuple[str, str]:
    digits = digits_between(one, other)
    return number(one, digits), number(other, digits)


def percent(probability: float) -> str:
    """Never 0% or 100% for what is merely close to them."""
    if 0.9995 <= probability < 1:
        return "over 99.9%"
    if 0 < probability < 0.0005:
        return "under 0.1%"
    return f"{probability:.1%}"


def cell(value: Cell, digits: int = 6) -> str:
    """Without separators, since a number may be a year or a postcode."""
    if value is None:
        return "missing"
    if not (isinstance(value, float) and math.isfinite(value)):
        return str(value)
    return trimmed(number(value, digits, whole_digits=15)).replace(",", "").replace(MINUS, "-")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def without_residue(values: Collection[float]) -> list[float]:
    """The values, with 0 for any that is only rounding beside the largest."""
    floor = _RESIDUE * max(map(abs, values), default=0.0)
    return [0.0 if abs(value) < floor else value for value in values]


def by_size(phi: Mapping[str, float]) -> dict[str, float]:
    """The contributions to show: the largest first, and 0 for any that is only rounding."""
    shown = zip(phi, without_residue(phi.values()), strict=True)
    return dict(sorted(shown, key=lambda item: -abs(item[1])))


def split_off_others(items: list[T], most: int) -> tuple[list[T], list[T]]:
    """The first `most` items, and the rest, which share one line. A lone extra item is kept."""
    return (items, []) if len(items) <= most + 1 else (items[:most], items[most:])


def pairs(interactions: Interactions) -> list[tuple[str, str]]:
    """The players and the index of each pair that isn't 0."""
    values = without_residue([pair.value for pair in interactions.pairs])
    return [
        (" and ".join(pair.players), signed(value, pair.sampling_error))
        for pair, value in zip(interactions.pairs, values, strict=True)
        if value
    ]


def player_value(
    player: str, values: Mapping[str, Cell], groups: Mapping[str, Sequence[str]], digits: int = 6
) -> str:
    if player in groups:
        return ", ".join(f"{member} {cell(values[member], digits)}" for member in groups[player])
    return cell(values[player], digits) if player in values else "a group of features"


def quantity(output: OutputLabel) -> str:
    """What the numbers measure, as in: log-odds of “bad”."""
    return output.unit if output.target is None else f"{output.unit} of “{output.target}”"


def score_and_cutoff(explanation: Explanation) -> tuple[str, str] | None:
    """With enough digits to tell which is the larger. None if there was no decision rule."""
    score, cutoff = explanation.decision_score, explanation.cutoff
    if score is None or cutoff is None or explanation.decision_output is None:
        return None
    factor, sign = (100, "%") if explanation.decision_output.scale == "probability" else (1, "")
    score, cutoff = factor * score, factor * cutoff
    digits = next((n for n in range(3, 12) if number(score, n) != number(cutoff, n)), 3)
    return trimmed(number(score, digits)) + sign, trimmed(number(cutoff, digits)) + sign


def outcome(explanation: Explanation) -> str | None:
    """The outcome and its ground, as a sentence or two. None if the record has no outcome."""
    if explanation.outcome is None:
        return None
    compared = score_and_cutoff(explanation)
    if compared is None or explanation.decision_output is None:
        return f"Outcome: {explanation.outcome}, as the caller stated."
    is_overridden = any(each.code == "outcome_overridden" for each in explanation.warnings)
    how = ", as the caller stated against the rule" if is_overridden else ""
    return (
        f"Outcome: {explanation.outcome}{how}. The {quantity(explanation.decision_output)} is "
        f"{compared[0]}, and the cutoff is {compared[1]}."
    )


def rule(stated: DecisionRule) -> str:
    """As in: Adverse where the probability of “bad” is at least 0.35."""
    measure = "prediction" if stated.adverse_class is None else "probability"
    measure = f"{stated.scale} score" if stated.scale in ("raw", "response") else measure
    target = stated.output if stated.adverse_class is None else stated.adverse_class
    relations = (
        ("below", "at most") if stated.adverse_direction == "lower" else ("above", "at least")
    )
    return (
        f"Adverse where the {measure}{'' if target is None else f' of “{target}”'} is "
        f"{relations[stated.at_cutoff != 'favourable']} {cell(stated.cutoff, 15)}."
    )


def reasons_heading(explanation: Explanation) -> str:
    """Says which way the reasons push, so that they aren't taken for grounds of a refusal."""
    if explanation.catalogue_revision is None:
        return "Reasons that raised or lowered the prediction"
    if explanation.outcome == "adverse":
        return "Reasons for the adverse outcome"
    if explanation.outcome == "favourable":
        return "What counted against this case, though its outcome was favourable"
    return "Reasons that pushed toward the adverse outcome"


def background_size(background: BackgroundLabel) -> str:
    summary = f", a {background.summary.method} summary" if background.summary else ""
    return counted(background.rows, "row") + summary


def accuracy(explainer: ExplainerLabel) -> str:
    if explainer.exact:
        how = "by full enumeration" if explainer.type == "exact" else "exact"
        is_observed = explainer.structure == "observed"
        return f"{how}, given the dependencies observed" if is_observed else how
    if explainer.type in ("deep", "gradient"):
        return "approximate"
    return f"estimated from {counted(explainer.evaluations, 'model evaluation')}"


def caption(
    model: ModelLabel | None, background: BackgroundLabel, explainer: ExplainerLabel
) -> list[str]:
    """Two sentences, without which a chart's numbers can't be read. In process, `model` is None."""
    named = f"Model {model.name}, version {model.version}. " if model else ""
    return [
        f"{named}Explainer: {explainer.type}, {accuracy(explainer)}.",
        f"Background ({background_size(background)}): {background.description}",
    ]


class SideBySide(NamedTuple):
    """A contribution is None where an explanation has no such player."""

    player: str
    one: float | None
    other: float | None
    one_error: float
    other_error: float

    @property
    def change(self) -> float:
        return (self.other or 0.0) - (self.one or 0.0)

    def worded_change(self) -> str:
        if self.one is None or self.other is None:
            return "only in B" if self.one is None else "only in A"
        # Two samples may share a seed, so the sum of their errors is the safe bound.
        return signed(self.change, self.one_error + self.other_error)


def pair_up(one: Explanation, other: Explanation) -> list[SideBySide]:
    """The largest change first."""
    errors = [each.sampling_error or {} for each in (one, other)]
    first, second = by_size(one.phi), by_size(other.phi)
    pairs = [
        SideBySide(name, first.get(name), second.get(name), *(e.get(name, 0.0) for e in errors))
        for name in one.phi | other.phi
    ]
    return sorted(pairs, key=lambda pair: (-abs(pair.change), -abs(pair.one or 0.0)))
