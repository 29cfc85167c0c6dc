"""The types that a skops file may hold, beyond the estimators and ufuncs that skops trusts.

To be listed, a type must be one whose state is only data, and whose methods touch no file, process
or network. A class is trusted only as an object to restore: as a function or a constructor, a
file could call it with arguments of its own, such as a path.
"""

from collections.abc import Collection, Iterator
from typing import Any

from whyphi.schemas.errors import ModelRefused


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


def trusted_in(schema: Any, extra: Collection[str]) -> set[str]:
    """The types to trust in this file: the operator's, and the reviewed ones it uses rightly."""
    misused = set()
    for node in nodes_in(schema):
        name, loader = _name(node), node["__loader__"]
        if loader == "PartialNode":
            _check_partial(node["content"], extra)
        if name not in _REVIEWED.get(loader, ()):
            misused.add(name)
    return set(extra) | (_ALL_REVIEWED - misused)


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


def _check_partial(content: dict[str, Any], extra: Collection[str]) -> None:
    wrapped = _name(content["func"])
    if wrapped != _WRAPPED and wrapped not in extra:
        raise ModelRefused(
            f"The model holds a functools.partial around {wrapped[:200]}, which the server doesn't "
            "trust there. The operator can list that function in WHYPHI_TRUSTED_TYPES."
        )
