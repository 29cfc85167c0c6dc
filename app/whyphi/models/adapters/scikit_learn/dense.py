"""Linear models, networks and kernel machines, as their arrays."""

from typing import Any

import numpy as np
from scipy import sparse

from whyphi.models.adapters.scikit_learn import structure
from whyphi.models.adapters.scikit_learn.columns import Column, Table
from whyphi.models.source import NoFastPath
from whyphi.shapley.arrays import Floats
from whyphi.shapley.forms import Layer, Linear, Network, RbfMachine

NETWORKS = ("MLPClassifier", "MLPRegressor")
KERNEL_MACHINES = ("SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM", "KernelRidge")
_CENTRING = ("PLSRegression", "PLSCanonical", "CCA")
_OTHER_LINEAR = ("LinearSVC", "LinearSVR", "LinearDiscriminantAnalysis", *_CENTRING)


def is_linear(estimator: Any) -> bool:
    in_family = type(estimator).__module__.startswith("sklearn.linear_model.")
    return in_family or structure.kind(estimator) in _OTHER_LINEAR


def linear(estimator: Any, table: Table) -> tuple[tuple[Column, ...], Linear]:
    coefficients = _array(estimator.coef_).reshape(-1, len(table.columns)).T
    name = structure.kind(estimator)
    intercept = -estimator.offset_ if name == "SGDOneClassSVM" else estimator.intercept_
    if name in _CENTRING:
        intercept = intercept - estimator._x_mean @ coefficients
    return _folded(table, coefficients, intercept)


def network(estimator: Any, table: Table) -> tuple[tuple[Column, ...], Network]:
    activations = [estimator.activation] * (len(estimator.coefs_) - 1) + ["identity"]
    arrays = map(_array, estimator.coefs_), map(_array, estimator.intercepts_)
    return table.separate(), Network(tuple(map(Layer, *arrays, activations)))


def kernel_machine(machine: Any, table: Table) -> tuple[tuple[Column, ...], Linear | RbfMachine]:
    if len(getattr(machine, "classes_", ())) > 2:
        raise NoFastPath("The scores of an SVM with over two classes count votes between pairs.")
    if machine.kernel not in ("linear", "rbf"):
        raise NoFastPath("Only the linear and the RBF kernel have a closed form.")
    if structure.kind(machine) == "KernelRidge":
        support = _array(machine.X_fit_)
        coefficients = _array(machine.dual_coef_).reshape(len(support), -1)
        intercept = np.zeros(coefficients.shape[1])
        gamma = 1 / support.shape[1] if machine.gamma is None else machine.gamma
    else:
        support = _array(machine.support_vectors_)
        coefficients = _array(machine.dual_coef_.T)
        intercept, gamma = _array(machine.intercept_), machine._gamma
    if machine.kernel == "linear":
        return _folded(table, support.T @ coefficients, intercept)
    return table.separate(), RbfMachine(support, coefficients, intercept, float(gamma))


def _folded(
    table: Table, coefficients: Floats, intercept: Any
) -> tuple[tuple[Column, ...], Linear]:
    columns, weights, offsets = table.folded(
        coefficients, np.zeros(coefficients.shape[1]) + np.ravel(intercept)
    )
    return columns, Linear(_array(weights), offsets)


def _array(values: Any) -> Floats:
    return np.array(values.toarray() if sparse.issparse(values) else values, np.float64, order="C")
