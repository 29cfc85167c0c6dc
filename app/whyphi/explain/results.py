"""What the engine gives back for some rows."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from whyphi.schemas.base import Label, Method, Scale
from whyphi.schemas.errors import WhyphiError
from whyphi.schemas.signature import Signature
from whyphi.shapley.arrays import Flags, Floats, Integers

if TYPE_CHECKING:
    import pandas as pd


class Effort(NamedTuple):
    """How one row's values were reached."""

    method: Method
    exact: bool = True
    evaluations: int = 0
    converged: bool = True
    seed: int | None = None
    standard_error: Floats | None = None  # (players,)


@dataclass(slots=True)
class Explanations:
    """Shapley values for n rows. Every array has one entry, or one line, for each row."""

    signature: Signature
    players: tuple[str, ...]
    scale: Scale
    explainer: Method
    target_index: Integers
    prediction: Floats
    probability: Floats | None  # of the target, where the model has one
    base_value: Floats
    phi: Floats  # (n, players)
    efforts: list[Effort]
    errors: dict[int, WhyphiError]  # the rows that have no answer; their numbers mean nothing

    def __len__(self) -> int:
        return len(self.phi)

    @property
    def unit(self) -> str:
        return self.signature.units[self.scale]

    @property
    def target(self) -> list[Label | None]:
        labels = self.signature.targets or (None,)
        return [labels[index] for index in self.target_index.tolist()]

    @property
    def additivity_error(self) -> Floats:
        gap: Floats = np.abs(self.base_value + self.phi.sum(axis=1) - self.prediction)
        return gap

    @property
    def sampling_error(self) -> Floats | None:
        """(n, players) standard errors, or None if nothing was sampled."""
        errors = [effort.standard_error for effort in self.efforts]
        if all(error is None for error in errors):
            return None
        none = np.zeros(len(self.players))
        return np.array([none if error is None else error for error in errors])

    @property
    def exact(self) -> Flags:
        return np.array([effort.exact for effort in self.efforts])

    @property
    def evaluations(self) -> Integers:
        return np.array([effort.evaluations for effort in self.efforts])

    @property
    def converged(self) -> Flags:
        return np.array([effort.converged for effort in self.efforts])

    def to_frame(self) -> "pd.DataFrame":
        """phi, with a column for each player."""
        import pandas as pd

        return pd.DataFrame(self.phi, columns=list(self.players))
