"""Which of a model's outputs a question is about."""

from whyphi.schemas.base import Label, Scale
from whyphi.schemas.errors import did_you_mean, invalid_field
from whyphi.schemas.signature import Signature


def resolve_scale(signature: Signature, scale: Scale | None, field: str = "scale") -> Scale:
    if scale is None:
        return signature.default_scale
    if scale not in signature.units:
        offered = ", ".join(signature.units)
        message = f"This model has no scale {scale!r}. It has: {offered}."
        raise invalid_field(field, message, code="unknown_scale")
    return scale


def resolve_target(signature: Signature, target: Label | None, field: str = "target") -> int | None:
    """The target's position, or None for whichever class is predicted for each row."""
    is_classifier = signature.task == "classification"
    if target is None:
        if not is_classifier:
            return 0
        return 1 if len(signature.targets) == 2 else None
    # A query string or a CSV has only text, so a label also answers to how it is written.
    spellings: list[list[Label]] = [
        list(signature.targets),
        [_as_text(label) for label in signature.targets],
    ]
    if not is_classifier:
        spellings.append([str(index) for index in range(len(signature.targets) or 1)])
    for labels in spellings:
        for spelling in (target, _as_text(target)):
            if spelling in labels:
                return labels.index(spelling)
    if not signature.targets:
        message = "This model has one output, so leave the target out."
    else:
        kind = "class" if is_classifier else "output"
        listed = ", ".join(map(repr, signature.targets[:20]))
        hint = did_you_mean(target, signature.targets)
        message = f"This model has no {kind} {target!r}. It has: {listed}.{hint}"
    raise invalid_field(field, message, code="unknown_target")


def _as_text(label: Label) -> str:
    if isinstance(label, bool) or label in ("True", "False"):
        return str(label).lower()
    return str(label).removesuffix(".0") if isinstance(label, float) else str(label)
