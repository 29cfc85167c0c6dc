"""The interface of a library's adapter, and how its warnings are kept from the user."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import numpy as np

from whyphi.models.model import Model, Scorer
from whyphi.schemas.base import Scale
from whyphi.schemas.signature import Signature
from whyphi.schemas.specs import ModelFacts
from whyphi.shapley.arrays import Floats
from whyphi.tables.rows import Rows
from whyphi.tables.table import Table


class Hints(NamedTuple):
    """What is known about a model from outside its file."""

    facts: ModelFacts = ModelFacts()
    columns: tuple[str, ...] | None = None  # the background's, less its weights, if it names them
    n_columns: int | None = None  # how many it has, named or not
    text_columns: frozenset[int] = frozenset()  # the positions of those that hold text
    background: Table | None = None
    dtypes: Sequence[str | None] = ()  # of its columns, by position, where it shows them
    may_be: Mapping[int, tuple[str, ...]] = {}  # by position, see `Feature.may_be`


class NoFastPath(Exception):
    """The model has no portable form. The message is a sentence that tells the user why."""


class Source(Protocol):
    """A module that knows one library. `fitted` is that library's own object."""

    def signature(self, fitted: Any, hints: Hints) -> Signature:
        """Describe the model's features, outputs and scales.

        Raises `ModelRefused` if something is stated neither by the model nor by the hints.
        """

    def predict(self, fitted: Any, signature: Signature, rows: Rows, scale: Scale) -> Floats:
        """The library's own prediction, float64 (n, targets): the truth for every fast path."""

    def convert(self, fitted: Any, signature: Signature) -> dict[Scale, Scorer]:
        """Unverified fast paths, for some or all scales. Raises `NoFastPath` if there is none."""

    def check(self, fitted: Any, model: Model, hints: Hints, rows: Rows) -> None:
        """Raises if the background's `rows` show that we would call the model wrongly."""


_IS_QUIET = ContextVar("is_quiet", default=False)


class _MatchesWhileQuiet(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return _IS_QUIET.get()


class _QuietWarning(Warning, metaclass=_MatchesWhileQuiet):
    """As a filter's category, this matches every warning inside `quietly` and none outside it."""


@contextmanager
def quietly() -> Iterator[None]:
    """Ignore the warnings of this thread alone, even under `-W error`.

    Probe rows are odd on purpose, so what libraries say about them means nothing to a user.
    `catch_warnings` would silence every thread of the process.
    """
    if not warnings.filters or warnings.filters[0][2] is not _QuietWarning:
        warnings.simplefilter("ignore", _QuietWarning)
    token = _IS_QUIET.set(True)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        _IS_QUIET.reset(token)
