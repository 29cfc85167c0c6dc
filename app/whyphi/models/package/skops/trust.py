"""The types that the server itself loads from a skops file, beyond those that skops trusts.

To be listed, a type must be one whose state is only data, and whose methods touch no file, process
or network. A class is trusted only as an object to restore: as a function or a constructor, a
file could call it with arguments of its own, such as a path.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse
from scipy.interpolate import BSpline
from sklearn.base import BaseEstimator
from sklearn.ensemble._forest import BaseForest
from sklearn.ensemble._gb import BaseGradientBoosting
from sklearn.ensemble._hist_gradient_boosting.gradient_boosting import BaseHistGradientBoosting
from sklearn.ensemble._hist_gradient_boosting.predictor import TreePredictor
from sklearn.neighbors import BallTree, KDTree
from sklearn.tree import BaseDecisionTree
from sklearn.tree._tree import TREE_LEAF, Tree

from whyphi.models.formats import UnreviewedTypes
from whyphi.models.package.objects import objects_in
from whyphi.models.package.structure import check_tree_links, require, within
from whyphi.schemas.errors import ModelRefused

# These check the width of their input once, and then hand it to their trees unchecked.
_TREE_OWNERS = (BaseDecisionTree, BaseForest, BaseGradientBoosting, BaseHistGradientBoosting)


def _names(by_module: dict[str, str]) -> frozenset[str]:
    return frozenset(
        f"{module}.{name}" for module, names in by_module.items() for name in names.split()
    )


_OBJECTS = _names(
    {
        "catboost.core": "CatBoost CatBoostClassifier CatBoostRanker CatBoostRegressor",
        "lightgbm.basic": "Booster",
        "lightgbm.sklearn": "LGBMClassifier LGBMRanker LGBMRegressor",
        "scipy.interpolate._bsplines": "BSpline _BSpline",
        "sklearn._loss.loss": "HalfTweedieLoss HalfTweedieLossIdentity",
        "sklearn.calibration": "_CalibratedClassifier _SigmoidCalibration _TemperatureScaling",
        "sklearn.compose._column_transformer": "_RemainderColsList make_column_selector",
        "sklearn.ensemble._hist_gradient_boosting.predictor": "TreePredictor",
        "sklearn.gaussian_process._gpc": "_BinaryGaussianProcessClassifierLaplace",
        "sklearn.gaussian_process.kernels": (
            "CompoundKernel ConstantKernel DotProduct ExpSineSquared Exponentiation Matern "
            "Product RBF RationalQuadratic Sum WhiteKernel"
        ),
        "sklearn.impute._iterative": "IterativeImputer",
        "sklearn.metrics._dist_metrics": (
            "ChebyshevDistance64 EuclideanDistance64 ManhattanDistance64 MinkowskiDistance64"
        ),
        "sklearn.metrics._scorer": "_CurveScorer _MultimetricScorer _PassthroughScorer _Scorer",
        "sklearn.model_selection._search_successive_halving": (
            "HalvingGridSearchCV HalvingRandomSearchCV"
        ),
        "sklearn.model_selection._split": (
            "GroupKFold KFold LeaveOneOut RepeatedKFold RepeatedStratifiedKFold ShuffleSplit "
            "StratifiedGroupKFold StratifiedKFold StratifiedShuffleSplit TimeSeriesSplit"
        ),
        "sklearn.multiclass": "_ConstantPredictor",
        "sklearn.neighbors._ball_tree": "BallTree",
        "sklearn.neighbors._kd_tree": "KDTree",
        "sklearn.neural_network._stochastic_optimizers": "AdamOptimizer SGDOptimizer",
        "sklearn.utils._metadata_requests": "MetadataRequest MethodMetadataRequest",
        "xgboost.core": "Booster",
        "xgboost.sklearn": "XGBClassifier XGBRFClassifier XGBRFRegressor XGBRanker XGBRegressor",
    }
)
_FUNCTIONS = _names(
    {
        "numpy": "clip mean median nan_to_num",
        "scipy._lib.array_api_compat.numpy._aliases": "asarray",
        "sklearn.feature_selection._mutual_info": "mutual_info_classif mutual_info_regression",
        "sklearn.feature_selection._univariate_selection": "chi2 f_classif f_regression",
        "sklearn.metrics._classification": (
            "accuracy_score balanced_accuracy_score brier_score_loss f1_score log_loss "
            "cohen_kappa_score fbeta_score jaccard_score matthews_corrcoef precision_score "
            "recall_score"
        ),
        "sklearn.metrics._ranking": "average_precision_score roc_auc_score",
        "sklearn.metrics._regression": (
            "explained_variance_score mean_absolute_error mean_absolute_percentage_error "
            "mean_squared_error mean_squared_log_error median_absolute_error r2_score "
            "root_mean_squared_error root_mean_squared_log_error"
        ),
        "sklearn.utils.validation": "check_array",
    }
)
# Each reviewed type, under the one way in which skops may bring it back.
_REVIEWED = {
    "ObjectNode": _OBJECTS,
    "FunctionNode": _FUNCTIONS,
    "TreeNode": _names({"sklearn.tree._tree": "Tree"}),
    "SparseMatrixNode": _names(
        {"scipy.sparse._csr": "csr_array csr_matrix", "scipy.sparse._csc": "csc_array csc_matrix"}
    ),
    "DTypeNode": _names({"numpy": "dtype"}),
    "DictNode": _names({"sklearn.utils._bunch": "Bunch", "collections": "OrderedDict"}),
    "TupleNode": _names({"sklearn.impute._iterative": "_ImputerTriplet"}),
    "TypeNode": _names(
        {"builtins": "object", "collections": "OrderedDict", "numpy": "floating integer number"}
    ),
    "ConstructorFromReduceNode": _names({"builtins": "range"}),
    "PartialNode": _names({"functools": "partial"}),
}
_ALL_REVIEWED = frozenset[str]().union(*_REVIEWED.values())

# Trees with categorical features keep this function, with its options set.
_WRAPPED = "sklearn.utils.validation.check_array"


def trusted_in(schema: Any) -> set[str]:
    """The types to trust in this file: the reviewed ones that it uses rightly."""
    misused = set()
    for node in nodes_in(schema):
        name, loader = _name(node), node["__loader__"]
        if loader == "PartialNode" and _name(node["content"]["func"]) != _WRAPPED:
            raise UnreviewedTypes("The model holds a functools.partial.")
        if name not in _REVIEWED.get(loader, ()):
            misused.add(name)
    return set(_ALL_REVIEWED - misused)


def nodes_in(schema: Any) -> Iterator[dict[str, Any]]:
    waiting = [schema]
    while waiting:
        each = waiting.pop()
        if isinstance(each, dict):
            if isinstance(each.get("__loader__"), str):
                yield each
            waiting += each.values()
        elif isinstance(each, list):
            waiting += each


def _name(node: dict[str, Any]) -> str:
    return f"{node['__module__']}.{node['__class__']}"


def make_safe(fitted: Any) -> None:
    """Check a loaded model's native structures, and turn off its own pools and printing.

    Raises `ValueError` for a faulty structure.
    """
    for each in objects_in(fitted):
        if isinstance(each, _TREE_OWNERS):
            _check_trees_of(each)
        elif isinstance(each, KDTree | BallTree):
            _check_neighbour_tree(each)
        elif isinstance(each, BSpline):
            # The constructor checks the shapes. It would refuse a constant column's equal knots.
            BSpline(np.arange(each.t.size).reshape(each.t.shape), each.c, each.k)
        elif sparse.issparse(each):
            require(each.format in ("csr", "csc"), "a sparse matrix is neither CSR nor CSC")
            each.check_format(full_check=True)
        if isinstance(each, BaseEstimator):
            _tame(vars(each))


def _tame(settings: dict[str, Any]) -> None:
    if settings.get("input", "content") != "content":
        raise ModelRefused(
            "The model's vectorizer takes each value for the name of a file to read. Fit it with "
            "`input='content'`."
        )
    # A booster takes a lone string for the address of a file, and a call of `str` could make one.
    for name, value in settings.items():
        if isinstance(value, type) and issubclass(value, str | bytes) and name != "dtype":
            raise ModelRefused(
                f"A step of the model calls `{value.__name__}` on its whole input, which the next "
                "could take for the name of a file to read. Leave that step out."
            )
    # Threads would add up a forest's trees in another order each time.
    for name, off in (("n_jobs", 1), ("verbose", 0), ("memory", None)):
        if settings.get(name) and (name, settings[name]) != ("verbose", -1):
            settings[name] = off


def _check_trees_of(owner: Any) -> None:
    def is_part(each: Any) -> bool:
        return isinstance(each, BaseDecisionTree) or not isinstance(each, BaseEstimator)

    for each in objects_in(owner, is_part):
        if isinstance(each, Tree):
            _check_tree(each, min(owner.n_features_in_, each.n_features))
        elif isinstance(each, TreePredictor):
            _check_predictor(each, owner.n_features_in_)


def _check_tree(tree: Any, n_features: int) -> None:
    require(0 < tree.node_count <= tree.capacity, "a tree's count of nodes is wrong")
    is_split = tree.children_left != TREE_LEAF
    check_tree_links(tree.children_left, tree.children_right, is_split)
    require(within(tree.feature[is_split], n_features), "a tree splits on an absent feature")
    require(tree.value.size, "a tree has no values")


def _check_predictor(predictor: Any, n_features: int) -> None:
    nodes = predictor.nodes
    require(nodes.ndim == 1 and len(nodes), "a tree has no nodes")
    is_split = nodes["is_leaf"] == 0
    check_tree_links(nodes["left"], nodes["right"], is_split)
    splits = nodes[is_split]
    require(within(splits["feature_idx"], n_features), "a tree splits on an absent feature")
    sets = predictor.raw_left_cat_bitsets
    require(
        sets.shape[1:] == (8,)
        and within(splits["bitset_idx"][splits["is_categorical"] != 0], len(sets)),
        "a tree's category set is out of range",
    )


def _check_neighbour_tree(tree: Any) -> None:
    points, order, nodes, bounds = tree.get_arrays()
    children = 2 * np.flatnonzero(nodes["is_leaf"] == 0) + 2
    require(
        len(nodes)
        and within(order, len(points))
        and within(nodes["idx_start"], len(order) + 1)
        and within(nodes["idx_end"], len(order) + 1)
        and within(children, len(nodes))
        and bounds.shape == (2 if isinstance(tree, KDTree) else 1, len(nodes), points.shape[1]),
        "a neighbour index is out of range",
    )
