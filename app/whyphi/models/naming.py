"""Names of features, categories and classes: from the model where it has them, else the spec."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence, Set
from typing import TypeVar

import numpy as np

from whyphi.models.source import Hints
from whyphi.schemas.base import Label
from whyphi.schemas.errors import ModelRefused, did_you_mean, invalid_field
from whyphi.schemas.signature import Feature
from whyphi.tables.table import Table, column_name

Fact = TypeVar("Fact")


def feature_names(own: Sequence[str] | None, count: int, hints: Hints) -> tuple[str, ...]:
    """Name a model's features, from what the owner stated, the model or its background.

    `own` is None for a model fitted without names, or with ones that its library made up.
    """
    own = own and _without_levels(own, hints)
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


def _without_levels(names: Sequence[str], hints: Hints) -> Sequence[str]:
    """Each library spells the labels of MultiIndex columns in its own way."""
    columns = getattr(hints.background and hints.background.original, "columns", ())
    ours = {
        theirs: column_name(label)
        for label in columns
        if isinstance(label, tuple)
        for theirs in (str(label), " ".join(map(str, label)))
    }
    return [ours.get(name, name) for name in names]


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


def coded_features(
    names: Sequence[str],
    own_labels: Mapping[int, Sequence[Label]],
    hints: Hints,
    *,
    accepts_unknown: bool = False,
    reads_text: Set[int] = frozenset(),
) -> tuple[Feature, ...]:
    """A column whose labels neither the model nor the spec gives takes the codes, as numbers.

    `accepts_unknown` is what the library does for the columns in `own_labels`. Elsewhere an
    unlisted label has no code to pass to the model. The columns in `reads_text` need none.
    """
    stated = stated_categories(names, hints)
    holds_text = text_columns(names, hints) - reads_text
    features = []
    for column, name in enumerate(names):
        own = own_labels.get(column)
        labels = stated.get(column, own)
        if labels is None:
            if column in holds_text:
                raise invalid_field(
                    f"categories.{name}",
                    f"The background has text in {name!r}, but the model takes numbers there and "
                    "holds no labels for them. List the labels in the order of their codes.",
                )
            features.append(Feature(name=name))
            continue
        if own is not None and list(labels) != list(own):
            _check_renaming(name, labels, own)
        features.append(
            Feature(
                name=name,
                type="category",
                categories=tuple(labels),
                accepts_unknown=accepts_unknown and own is not None,
            )
        )
    return tuple(features)


def original_names(names: Sequence[str], hints: Hints, mangle: Callable[[str], str]) -> list[str]:
    """The spec's or the background's spelling of each name that a library has mangled."""
    spellings: dict[str, list[str]] = {}
    for column in hints.facts.features or hints.columns or ():
        spellings.setdefault(mangle(column), []).append(column)
    return [spellings[name][0] if len(spellings.get(name, ())) == 1 else name for name in names]


def without_spaces(name: str) -> str:
    """The name as LightGBM writes it, with underscores for spaces."""
    return name.replace(" ", "_")


def stated_categories(names: Sequence[str], hints: Hints) -> dict[int, list[Label]]:
    """The spec's categories, by the model's column."""
    for name, labels in hints.facts.categories.items():
        if not labels or len(set(labels)) != len(labels):
            message = "List each label once, in the order of the codes."
            raise invalid_field(f"categories.{name}", message)
    return by_column("categories", hints.facts.categories, names)


def by_column(key: str, stated: Mapping[str, Fact], names: Sequence[str]) -> dict[int, Fact]:
    """What the spec states under `key` for each feature's name, by the model's column."""
    columns = {name: column for column, name in enumerate(names)}
    for name in stated:
        if name not in columns:
            message = f"The model has no such feature.{did_you_mean(name, names)}"
            raise invalid_field(f"{key}.{name}", message)
    return {columns[name]: fact for name, fact in stated.items()}


def background_places(names: Sequence[str], hints: Hints) -> dict[int, int]:
    """For each of the model's columns that the background has, its place there."""
    if hints.columns is None:
        labels = {str(place): place for place in range(hints.n_columns or 0)}
        table = hints.background
        if table is not None and all(name in labels and name in table.aside for name in names):
            return {column: labels[name] for column, name in enumerate(names)}
        return {column: column for column in range(min(len(names), hints.n_columns or 0))}
    places = {name: place for place, name in enumerate(hints.columns)}
    header, taken = Table(hints.columns, (np.empty(0),) * len(places), 0), set(names)
    own = [header.find(name, taken) for name in names]
    return {column: places[name] for column, name in enumerate(own) if name is not None}


def text_columns(names: Sequence[str], hints: Hints) -> set[int]:
    """The model's columns for which the background holds text."""
    places = background_places(names, hints)
    return {column for column, place in places.items() if place in hints.text_columns}


def as_label(item: object) -> Label:
    """A NumPy scalar as the Python one, and anything else (an interval, a date) as its text."""
    if isinstance(item, np.datetime64):
        return str(item.astype("datetime64[us]").item())
    plain = item.item() if isinstance(item, np.generic) else item
    return plain if isinstance(plain, Label) else str(plain)


def _check_renaming(name: str, labels: Sequence[Label], own: Sequence[Label]) -> None:
    """The spec may rename a model's categories, but not move one to another code."""
    known = set(own)
    moved = (
        isinstance(new, str) and new != old and new in known
        for new, old in zip(labels, own, strict=True)
    )
    if len(labels) != len(own) or set(labels) == known or any(moved):
        raise invalid_field(f"categories.{name}", f"The model's codes stand for {list(own)}.")
