"""Sampling variance, and the standard error that is reported for it."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri, stdtrit

from whyphi.shapley.arrays import Flags, Floats

_ROUNDING = 1e-8  # of the largest variance; a smaller one is noise in the arithmetic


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

    def standard_error(self, can_matter: Flags) -> Floats:
        """Errors (players,) such that 1.96 of them make a 95% interval, in a small sample too.

        Each is widened by Student's t. The degrees of freedom are Satterthwaite's: about the
        number of terms if the residuals are normal, and 3 if one term is the whole variance.
        Players that `can_matter` get at least the size of an effect that the sample could miss.
        """
        freedom = np.divide(
            3 * self.variance**2,
            self.fourth_powers,
            out=np.full_like(self.variance, 3),
            where=self.fourth_powers > 0,
        )
        error = np.sqrt(self.variance) * stdtrit(freedom, 0.975) / ndtri(0.975)
        return np.asarray(np.maximum(error, can_matter * _unseen_effect(self.variance, freedom)))


def _unseen_effect(variance: Floats, freedom: Floats) -> float:
    """How far one sample would move a value, if it met an effect that all the others missed.

    As in Good and Turing's estimate of unseen species, what was seen once stands for what was not
    seen. So this is the mean size of one term, over the players whose variance is about one term.
    """
    is_seen = variance > _ROUNDING * variance.max()
    share = np.minimum(3 / freedom[is_seen], 1)  # of the variance, that a typical term holds
    weights = share**2
    # The 1 takes the result towards 0 if every player has many terms, as in a smooth model.
    return float(weights @ np.sqrt(variance[is_seen] * share) / (weights.sum() + 1))
