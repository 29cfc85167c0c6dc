"""Names of features and classes, from the model where it has them and else from the user."""

from collections import Counter
from collections.abc import Sequence

from whyphi.models.source import Hints
from whyphi.schemas.base import Label
from whyphi.schemas.errors import ModelRefused, invalid_field


def feature_names(own: Sequence[str] | None, count: int, hints: Hints) -> tuple[str, ...]:
    """`own` is None for a model fitted without names, or with ones that its library made up."""
    names = hints.facts.features or own
    if names is None:
        if hints.n_columns not in (None, count):
            raise invalid_field(
                "features",
                f"The model takes {count} unnamed features, but the background has "
                f"{hints.n_columns} columns. List the model's features, in its order.",
            )
        names = hints.columns or [f"x{position}" for position in range(count)]
    _check("features", names, own, count)
    if not all(name.strip() for name in names):
        message = "One of the model's features has no name. List a name for each, in its order."
        raise invalid_field("features", message)
    return tuple(names)


def class_labels(own: Sequence[Label] | None, count: int, hints: Hints) -> tuple[Label, ...]:
    """A file without labels knows its classes by the numbers that it was trained on."""
    if own is not None and len(own) == 1:
        raise ModelRefused(f"The model knows only the class {own[0]!r}. Fit it on two or more.")
    labels: Sequence[Label] = hints.facts.classes or own or range(count)
    _check("classes", labels, own, count)
    return tuple(labels)


def _check(field: str, names: Sequence[Label], own: Sequence[Label] | None, count: int) -> None:
    verb = "takes" if field == "features" else "has"
    if len(names) != count:
        raise invalid_field(field, f"The model {verb} {count} {field}, not {len(names)}.")
    if own is not None and list(names) != list(own) and set(names) == set(own):
        raise invalid_field(field, f"The model {verb} these in another order: {list(own)}.")
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise invalid_field(field, f"{repeated[0]!r} appears more than once.")
