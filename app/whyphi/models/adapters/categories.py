"""The names and categories of a model's features, from its file and from the spec."""

from collections.abc import Callable, Mapping, Sequence, Set
from typing import TypeVar

import numpy as np

from whyphi.models.source import Hints
from whyphi.schemas.base import Label
from whyphi.schemas.errors import did_you_mean, invalid_field
from whyphi.schemas.signature import Feature
from whyphi.tables.table import Table

Fact = TypeVar("Fact")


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
    """As LightGBM writes a name."""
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
