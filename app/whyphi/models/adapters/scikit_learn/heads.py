"""Final estimators as heads: trees as a `Forest`; linear models, networks and SVMs as arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.ensemble._iforest import _average_path_length

from whyphi.models.adapters.scikit_learn import labels, preprocessing, structure
from whyphi.models.adapters.scikit_learn.columns import Column, ColumnSet
from whyphi.models.source import NoFastPath
from whyphi.models.trees import Tree, build_forest, float32_threshold
from whyphi.shapley.arrays import Floats
from whyphi.shapley.forest import LEAF, Forest
from whyphi.shapley.forms import Layer, Linear, Network, RbfMachine

LONE_TREES = (
    *("DecisionTreeClassifier", "DecisionTreeRegressor"),
    *("ExtraTreeClassifier", "ExtraTreeRegressor"),
)
_FORESTS = (
    *("RandomForestClassifier", "RandomForestRegressor"),
    *("ExtraTreesClassifier", "ExtraTreesRegressor"),
)
_BOOSTERS = ("GradientBoostingClassifier", "GradientBoostingRegressor")
HISTOGRAM_BOOSTERS = ("HistGradientBoostingClassifier", "HistGradientBoostingRegressor")
TREES = (*LONE_TREES, *_FORESTS, *_BOOSTERS, *HISTOGRAM_BOOSTERS)

_SPLIT_BY_SET, _SPLIT_BY_HASH = 1, 2

NETWORKS = ("MLPClassifier", "MLPRegressor")
KERNEL_MACHINES = ("SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM", "KernelRidge")
_CENTRING = ("PLSRegression", "PLSCanonical", "CCA")
_OTHER_LINEAR = ("LinearSVC", "LinearSVR", "LinearDiscriminantAnalysis", *_CENTRING)


def forest(estimator: Any, table: ColumnSet) -> tuple[tuple[Column, ...], Forest]:
    name = structure.kind(estimator)
    columns = _recoded(estimator, table)
    if name in HISTOGRAM_BOOSTERS:
        return columns, _histogram_booster(estimator)
    if name in _BOOSTERS:
        return columns, _booster(estimator)
    members = [estimator] if name in LONE_TREES else estimator.estimators_
    trees = [_tree(member.tree_, 1 / len(members)) for member in members]
    if labels.is_multilabel(estimator):  # a leaf has a share for each class of each label
        most = max(estimator.n_classes_)
        kept = [label * most + place for label, place in labels.outputs_of(estimator)]
        trees = [tree._replace(value=tree.value[:, kept]) for tree in trees]
    return columns, build_forest(trees, np.zeros(trees[0].value.shape[1]))


def path_lengths(isolation: Any) -> tuple[Forest, float]:
    """An isolation forest's mean path length, and the one that it expects of a typical row."""
    typical = float(_average_path_length([isolation._max_samples])[0])
    if not typical:
        raise NoFastPath("The isolation forest was fitted on one row.")
    trees = []
    for member, subset in zip(isolation.estimators_, isolation.estimators_features_, strict=True):
        tree = _tree(member.tree_, 1.0)
        if len(subset) < isolation.n_features_in_:
            tree = tree._replace(column=subset[np.maximum(tree.column, 0)])
        lengths = member.tree_.compute_node_depths() - 1.0
        lengths += _average_path_length(member.tree_.n_node_samples)
        trees.append(tree._replace(value=lengths / len(isolation.estimators_)))
    return build_forest(trees, 0.0), typical


def _recoded(estimator: Any, table: ColumnSet) -> tuple[Column, ...]:
    """The columns as the trees see them, after the model's own encoding of categories."""
    columns = dict(enumerate(table.separate()))
    if native := structure.native_encoder(estimator):
        encoder, positions = native
        coded = preprocessing.ordinal(encoder, table.take(positions)).separate()
        if structure.kind(estimator) in HISTOGRAM_BOOSTERS:
            return (*coded, *(columns[index] for index in columns if index not in positions))
        columns.update(zip(positions, coded, strict=True))
    return tuple(columns.values())


def _tree(tree: Any, weight: float, first_output: int = 0) -> Tree:
    return Tree(
        left=tree.children_left,
        right=tree.children_right,
        column=tree.feature,
        threshold=float32_threshold(tree.threshold),
        missing_left=tree.missing_go_to_left,
        value=weight * tree.value.reshape(tree.node_count, -1),
        left_categories=_left_categories(tree),
        first_output=first_output,
    )


def _left_categories(tree: Any) -> dict[int, NDArray[Any]]:
    """Categorical splits came with scikit-learn 1.10."""
    nodes = tree.__getstate__()["nodes"]
    if "split_kind" not in nodes.dtype.names:
        return {}
    sets = {}
    is_categorical = np.isin(nodes["split_kind"], (_SPLIT_BY_SET, _SPLIT_BY_HASH))
    for node in np.flatnonzero(is_categorical & (nodes["left_child"] != LEAF)):
        words = nodes["left_cat_bitset"][node]
        if nodes["split_kind"][node] == _SPLIT_BY_SET:
            sets[int(node)] = _members(words)
        else:
            codes = np.arange(tree._n_categories[nodes["feature"][node]], dtype=np.uint32)
            sets[int(node)] = np.flatnonzero(_lowbias32(codes ^ words[0]) & 1)
    return sets


def _lowbias32(values: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """The hash by which a randomised tree sends each category left or right."""
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1)):
        values = (values ^ (values >> np.uint32(shift))) * np.uint32(factor)
    return values


def _members(words: NDArray[Any]) -> NDArray[Any]:
    return np.flatnonzero(np.unpackbits(words.astype("<u4").view(np.uint8), bitorder="little"))


def _booster(booster: Any) -> Forest:
    start = booster.init_
    is_dummy = structure.kind(start).startswith("Dummy") and start.strategy != "stratified"
    if not (is_dummy or isinstance(start, str)):
        raise NoFastPath(f"The booster starts from a {type(start).__name__}, not from a constant.")
    trees = [
        _tree(member.tree_, booster.learning_rate, output)
        for stage in booster.estimators_
        for output, member in enumerate(stage)
    ]
    return build_forest(trees, booster._raw_predict_init(np.zeros((1, booster.n_features_in_)))[0])


def _histogram_booster(booster: Any) -> Forest:
    trees = [
        _histogram_tree(predictor, output)
        for stage in booster._predictors
        for output, predictor in enumerate(stage)
    ]
    return build_forest(trees, np.ravel(booster._baseline_prediction))


def _histogram_tree(predictor: Any, output: int) -> Tree:
    nodes = predictor.nodes
    is_leaf = nodes["is_leaf"].astype(bool)
    return Tree(
        left=np.where(is_leaf, LEAF, nodes["left"].astype(np.int64)),
        right=nodes["right"],
        column=nodes["feature_idx"],
        threshold=nodes["num_threshold"],
        missing_left=nodes["missing_go_to_left"],
        value=nodes["value"],
        left_categories={
            int(node): _members(predictor.raw_left_cat_bitsets[nodes["bitset_idx"][node]])
            for node in np.flatnonzero(nodes["is_categorical"].astype(bool) & ~is_leaf)
        },
        first_output=output,
    )


def is_linear(estimator: Any) -> bool:
    in_family = type(estimator).__module__.startswith("sklearn.linear_model.")
    return in_family or structure.kind(estimator) in _OTHER_LINEAR


def linear(estimator: Any, table: ColumnSet) -> tuple[tuple[Column, ...], Linear]:
    return folded(table, *linear_terms(estimator, len(table.columns)))


def linear_terms(estimator: Any, n_columns: int) -> tuple[Floats, Floats]:
    """The coefficients (columns, scores) and the intercept (scores,)."""
    coefficients = _array(estimator.coef_).reshape(-1, n_columns).T
    name = structure.kind(estimator)
    intercept = -estimator.offset_ if name == "SGDOneClassSVM" else estimator.intercept_
    if name in _CENTRING:
        intercept = intercept - estimator._x_mean @ coefficients
    return coefficients, np.zeros(coefficients.shape[1]) + np.ravel(intercept)


def network(estimator: Any, table: ColumnSet) -> tuple[tuple[Column, ...], Network]:
    activations = [estimator.activation] * (len(estimator.coefs_) - 1) + ["identity"]
    arrays = map(_array, estimator.coefs_), map(_array, estimator.intercepts_)
    return table.separate(), Network(tuple(map(Layer, *arrays, activations)))


def kernel_machine(
    machine: Any, table: ColumnSet
) -> tuple[tuple[Column, ...], Linear | RbfMachine]:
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
        return folded(table, support.T @ coefficients, intercept)
    return table.separate(), RbfMachine(support, coefficients, intercept, float(gamma))


def folded(
    table: ColumnSet, coefficients: Floats, intercept: Any
) -> tuple[tuple[Column, ...], Linear]:
    columns, weights, offsets = table.folded(
        coefficients, np.zeros(coefficients.shape[1]) + np.ravel(intercept)
    )
    return columns, Linear(_array(weights), offsets)


def _array(values: Any) -> Floats:
    return np.array(values.toarray() if sparse.issparse(values) else values, np.float64, order="C")
