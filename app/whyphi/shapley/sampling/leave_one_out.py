"""The surrogate's weighted ridge regression, with each pair left out in turn."""

from typing import NamedTuple

import numpy as np

from whyphi.shapley.arrays import Floats
from whyphi.shapley.native.compiled import compiled
from whyphi.shapley.native.matrices import add_product, add_row, dot, invert, padded_zeros
from whyphi.shapley.sampling.strata import Strata
from whyphi.shapley.sampling.terms import Design

_RIDGE = 15.0  # on the terms of third order, divided by the number of pairs


class Fits(NamedTuple):
    """Left at 0 for the single players, of which none is left to chance."""

    residuals: Floats  # (pairs,), each under the fit without that pair
    coefficients: Floats  # (strata, terms), padded; each stratum's mean of those fits


@compiled()
def fit_without_each(design: Design, strata: Strata) -> Fits:
    """All the fits follow from the one full fit, by Sherman and Morrison's formula."""
    terms, size = design.terms, strata.drawn[0]
    (n_pairs, width), n_terms = terms.shape, size + len(design.loads)
    fits = Fits(np.zeros(n_pairs), padded_zeros(len(strata.drawn), width))
    if n_pairs > size:
        system = padded_zeros(n_terms, width)
        _solve(terms, strata, padded_zeros(n_pairs, width), system)
        _leave_out(terms, strata, system, padded_zeros(n_pairs - size, width), fits)
    return fits


@compiled(_nrt=False)
def _solve(terms: Floats, strata: Strata, weighted: Floats, system: Floats) -> None:
    """Leave in `system` the inverse of the normal equations' matrix, and then the fit."""
    size, stop = strata.drawn[0], 0
    for stratum in range(len(strata.drawn)):
        start, stop = stop, stop + strata.drawn[stratum]
        weight = strata.weight[stratum] / strata.drawn[stratum]
        for pair in range(start, stop):
            add_row(weighted, pair, weight, terms, pair)
    for term in range(size, len(system)):
        system[term, term] = _RIDGE / len(terms)
    # The first-order terms sum to zero, so pin the sum of their coefficients.
    for term in range(size):
        for other in range(size):
            system[term, other] = 1 / size
    add_product(system, weighted.T, terms)
    invert(system)


@compiled(_nrt=False)
def _leave_out(terms: Floats, strata: Strata, system: Floats, pulls: Floats, fits: Fits) -> None:
    """`pulls` is room for how each drawn pair moves the fit, and then for its fitted value."""
    size, n_terms = strata.drawn[0], len(system)
    add_product(pulls, terms[size:], system)
    stop = size
    for stratum in range(1, len(strata.drawn)):
        drawn = strata.drawn[stratum]
        start, stop, weight = stop, stop + drawn, strata.weight[stratum] / drawn
        for pair in range(start, stop):
            contrast, fitted = terms[pair, n_terms], pulls[pair - size, n_terms]
            leverage = weight * dot(pulls[pair - size, :n_terms], terms[pair])
            residual = fits.residuals[pair] = (contrast - fitted) / max(1 - leverage, 1e-9)
            add_row(fits.coefficients, stratum, -weight * residual / drawn, pulls, pair - size)
        for term in range(n_terms):
            fits.coefficients[stratum, term] += system[term, n_terms]
