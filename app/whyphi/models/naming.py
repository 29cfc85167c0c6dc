"""Names of features and classes, from the model where it has them and else from the user."""

from collections import Counter
from collections.abc import Sequence

from whyphi.models.source import Hints
from whyphi.schemas.base import Label
from whyphi.schemas.errors import invalid_field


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
    if len(names) != count:
        raise invalid_field("features", f"The model takes {count} features, not {len(names)}.")
    if own is not None and list(names) != list(own) and sorted(names) == sorted(own):
        raise invalid_field("features", f"The model takes these in another order: {list(own)}.")
    _refuse_repeats("features", names)
    return tuple(names)


def class_labels(own: Sequence[Label] | None, count: int, hints: Hints) -> tuple[Label, ...]:
    """A file without labels knows its classes by the numbers that it was trained on."""
    labels: Sequence[Label] = hints.facts.classes or own or range(count)
    if len(labels) != count:
        raise invalid_field("classes", f"The model has {count} classes, not {len(labels)}.")
    if own is not None and list(labels) != list(own) and set(labels) == set(own):
        raise invalid_field("classes", f"The model has these in another order: {list(own)}.")
    _refuse_repeats("classes", labels)
    return tuple(labels)


def _refuse_repeats(field: str, names: Sequence[Label]) -> None:
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise invalid_field(field, f"{repeated[0]!r} appears more than once.")
