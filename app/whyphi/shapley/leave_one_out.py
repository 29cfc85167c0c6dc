"""The surrogate's weighted ridge regression, with each pair left out in turn."""

import numpy as np

from whyphi.shapley.arrays import Floats
from whyphi.shapley.compiled import compiled
from whyphi.shapley.strata import Strata

_RIDGE = 15.0  # on the terms of third order, divided by the number of pairs


@compiled(fastmath={"reassoc", "contract"})
def fit_without_each(
    terms: Floats, targets: Floats, strata: Strata, n_first_order: int
) -> tuple[Floats, Floats]:
    """Regress targets (pairs,) on terms (terms, pairs), of which the first-order ones lead.

    Returns each pair's residual under the fit without it, and each stratum's mean of those fits
    (strata, terms). They all follow from the one full fit, by Sherman and Morrison's formula.
    """
    n_terms, n_pairs = terms.shape
    roots, scaled_targets = np.empty(n_pairs), np.empty(n_pairs)
    pair = 0
    for stratum in range(len(strata.drawn)):
        root = np.sqrt(strata.weight[stratum] / strata.drawn[stratum])
        for _ in range(strata.drawn[stratum]):
            roots[pair], scaled_targets[pair] = root, root * targets[pair]
            pair += 1
    scaled = np.empty((n_terms, n_pairs))
    for term in range(n_terms):
        for pair in range(n_pairs):
            scaled[term, pair] = roots[pair] * terms[term, pair]

    gram = scaled @ scaled.T
    for term in range(n_first_order, n_terms):
        gram[term, term] += _RIDGE / n_pairs
    # The first-order terms sum to zero, so pin the sum of their coefficients.
    for term in range(n_first_order):
        for other in range(n_first_order):
            gram[term, other] += 1 / n_first_order
    whitening = _inverse_root(gram)
    basis = whitening @ scaled  # in which the regression is a projection
    fit = basis @ scaled_targets

    misses, leverage = scaled_targets, np.zeros(n_pairs)
    for term in range(n_terms):
        coefficient = fit[term]
        for pair in range(n_pairs):
            misses[pair] -= coefficient * basis[term, pair]
            leverage[pair] += basis[term, pair] * basis[term, pair]
    residuals = np.empty(n_pairs)
    for pair in range(n_pairs):
        misses[pair] /= max(1 - leverage[pair], 1e-9)
        residuals[pair] = misses[pair] / roots[pair]

    fits = np.empty((len(strata.drawn), n_terms))
    _average_fits(basis, misses, fit, strata, fits)
    return residuals, fits @ whitening


@compiled(_nrt=False, fastmath={"reassoc", "contract"})
def _average_fits(basis: Floats, misses: Floats, fit: Floats, strata: Strata, fits: Floats) -> None:
    stop = 0
    for stratum in range(len(strata.drawn)):
        start, stop = stop, stop + strata.drawn[stratum]
        theirs, share = misses[start:stop], 1 / (stop - start)
        for term in range(len(fit)):
            fits[stratum, term] = fit[term] - share * dot(theirs, basis[term][start:])


@compiled(fastmath={"reassoc", "contract"})
def _inverse_root(gram: Floats) -> Floats:
    """The inverse of the Cholesky factor. At these sizes LAPACK's calls cost several times more."""
    count = len(gram)
    inverse = np.zeros((count, count))
    for row in range(count):
        pivot = gram[row, row]
        for earlier in range(row):
            factor = 0.0
            for column in range(earlier + 1):
                factor += inverse[earlier, column] * gram[row, column]
            pivot -= factor * factor
            for column in range(earlier + 1):
                inverse[row, column] -= factor * inverse[earlier, column]
        inverse[row, row] = 1
        scale = 1 / np.sqrt(pivot)
        for column in range(row + 1):
            inverse[row, column] *= scale
    return inverse


@compiled(_nrt=False, forceinline=True, fastmath={"reassoc", "contract"})
def dot(first: Floats, second: Floats) -> float:
    """For vectors so short that a call to BLAS would be most of the cost."""
    total = 0.0
    for index in range(len(first)):
        total += first[index] * second[index]
    return total
