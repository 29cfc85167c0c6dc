"""What each source library's module provides."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from whyphi.models.model import Scorer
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


class NoFastPath(Exception):
    """The model has no portable form. The message is a sentence that tells the user why."""


class Source(Protocol):
    """A module that knows one library. `fitted` is that library's own object."""

    def signature(self, fitted: Any, hints: Hints) -> Signature:
        """Raises `ModelRefused` if something is stated neither by the model nor by the hints."""

    def predict(self, fitted: Any, signature: Signature, rows: Rows, scale: Scale) -> Floats:
        """The library's own prediction, float64 (n, targets): the truth for every fast path."""

    def convert(self, fitted: Any, signature: Signature) -> dict[Scale, Scorer]:
        """Unverified fast paths, for some or all scales. Raises `NoFastPath` if there is none."""
