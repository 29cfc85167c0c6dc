"""Sampling variance, and the standard error that is reported for it."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri, stdtrit

from whyphi.shapley.arrays import Floats


@dataclass(frozen=True)
class Spread:
    """A variance that is a sum of squared residuals, with a measure of how few dominate it.

    The arrays are (players,), or (references, players) until `total` is taken.
    """

    variance: Floats
    fourth_powers: Floats  # the sum of the squares of the terms of `variance`

    @classmethod
    def of_squares(cls, squares: Floats) -> "Spread":
        """From the terms (n, players) of a variance."""
        return cls(squares.sum(axis=0), (squares**2).sum(axis=0))

    def __add__(self, other: "Spread") -> "Spread":
        return Spread(self.variance + other.variance, self.fourth_powers + other.fourth_powers)

    def total(self, factors: Floats) -> "Spread":
        """Sum over the references, each one's variance times its factor."""
        return Spread(factors @ self.variance, factors**2 @ self.fourth_powers)

    def standard_error(self) -> Floats:
        """Widened by Student's t, so that 1.96 of them make a 95% interval in a small sample too.

        The degrees of freedom are Satterthwaite's: about the number of terms if the residuals
        are normal, and 3 if one term is the whole variance.
        """
        freedom = np.divide(
            3 * self.variance**2,
            self.fourth_powers,
            out=np.full_like(self.variance, 3),
            where=self.fourth_powers > 0,
        )
        return np.asarray(np.sqrt(self.variance) * stdtrit(freedom, 0.975) / ndtri(0.975))
