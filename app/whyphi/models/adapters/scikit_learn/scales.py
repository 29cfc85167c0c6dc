"""The output scales that an estimator offers, and their units."""

from typing import Any

import numpy as np
from sklearn.base import is_classifier, is_regressor

from whyphi.models.adapters import source_for
from whyphi.models.adapters.scikit_learn import labels, structure
from whyphi.models.adapters.scikit_learn.prediction import is_outlier_detector
from whyphi.models.links import Link
from whyphi.models.source import Hints
from whyphi.schemas.base import Scale
from whyphi.schemas.errors import ModelRefused

_BOOSTED = ("GradientBoostingClassifier", "HistGradientBoostingClassifier", "AdaBoostClassifier")
_LOGISTIC = ("LogisticRegression", "LogisticRegressionCV")


def classifies(fitted: Any) -> bool:
    final = structure.stages(fitted)[-1]
    if not structure.kind(final):
        return np.size(getattr(final, "classes_", ())) > 1
    if not (is_classifier(final) or is_regressor(final) or is_outlier_detector(final)):
        raise ModelRefused(
            f"{type(final).__name__} is not a classifier, a regressor or an outlier detector, "
            "so it has no score to explain."
        )
    return bool(is_classifier(final))


def units(fitted: Any) -> dict[Scale, str]:
    final = structure.stages(fitted)[-1]
    if structure.is_booster(final):
        return source_for(final).signature(final, Hints()).units
    if structure.kind(final) == "IsolationForest":
        return {"raw": "decision function", "path_length": "mean path length"}
    if is_outlier_detector(final):
        return {"raw": "decision function"}
    if not classifies(fitted):
        if structure.has_target_inverse(final, np.expm1):
            return {"raw": "log of 1 + the prediction", "response": "prediction"}
        if has_log_link(final):
            return {"raw": "log of the prediction", "response": "prediction"}
        return {"raw": "prediction"}
    offered: dict[Scale, str] = {}
    if hasattr(fitted, "predict_proba"):
        offered["probability"] = "probability"
    if structure.kind(final) == "CalibratedClassifierCV":
        return offered | _uncalibrated_units(final)
    if labels.is_multilabel(final):
        return _multilabel_units(final, offered)
    if not hasattr(fitted, "decision_function"):
        return offered or {"raw": "1 if the class is predicted, else 0"}
    if structure.kind(final) in ("RFE", "RFECV"):
        final = final.estimator_
    raw: dict[Scale, str] = {"raw": _raw_unit(final)}
    return raw | offered if _defaults_to_raw(final) else offered | raw


def _uncalibrated_units(calibrated: Any) -> dict[Scale, str]:
    if not structure.members_know_all_classes(calibrated):
        return {}
    folds = structure.members(calibrated)
    unit = units(folds[0][0])[structure.margin_scale(folds[0][0])]
    mean = f", mean of {len(folds)} folds" if len(folds) > 1 else ""
    return {"raw": f"uncalibrated {unit}{mean}"}


def _multilabel_units(classifier: Any, offered: dict[Scale, str]) -> dict[Scale, str]:
    """As for one of its labels alone."""
    if labels.has_member_margins(classifier):
        return units(classifier.estimators_[0])
    if hasattr(classifier, "decision_function"):
        return offered | {"raw": "margin"}
    return offered or {"raw": "1 if the label is predicted, else 0"}


def links(estimator: Any) -> dict[Scale, Link]:
    """From the scores of the estimator's head to each scale that a link can reach."""
    if not is_classifier(estimator):
        if has_log_link(estimator):
            return {"raw": Link(), "response": Link("exp")}
        return {"raw": Link()}
    if labels.is_multilabel(estimator):
        if structure.kind(estimator) == "MLPClassifier":
            return {"probability": Link("sigmoid")}
        return {"raw" if hasattr(estimator, "decision_function") else "probability": Link()}
    is_binary = np.size(estimator.classes_) == 2
    if structure.kind(estimator) == "MLPClassifier":
        return {"probability": Link("logistic" if is_binary else "softmax")}
    if not hasattr(estimator, "decision_function"):
        return {"probability": Link()}
    found: dict[Scale, Link] = {"raw": Link("margin" if is_binary else "identity")}
    if link := _probability_link(estimator):
        found["probability"] = link
    return found


def has_log_link(regressor: Any) -> bool:
    if structure.has_target_inverse(regressor, np.exp):
        return True
    loss = getattr(regressor, "_base_loss", None) or getattr(regressor, "_loss", None)
    is_log = type(getattr(loss, "link", None)).__name__ == "LogLink"
    is_log |= structure.is_ebm(regressor) and regressor.link_ == "log"
    return is_log or getattr(regressor, "out_activation_", None) == "exp"


def _probability_link(classifier: Any) -> Link | None:
    """What turns `decision_function` into `predict_proba`, if that is a link."""
    name, count = structure.kind(classifier), len(classifier.classes_)
    slope, against_rest = 1.0, False
    if name in _LOGISTIC:
        # Up to scikit-learn 1.7, `multi_class` chose between the two ways.
        way = getattr(classifier, "multi_class", "auto")
        against_rest = way == "ovr" or (way != "multinomial" and classifier.solver == "liblinear")
        slope = 2.0 if way == "multinomial" and count == 2 else 1.0
    elif name == "SGDClassifier" and classifier.loss == "log_loss":
        against_rest = True
    elif name == "AdaBoostClassifier":
        slope = 1 / (count - 1)
    elif name in _BOOSTED:
        slope = 2.0 if classifier.loss == "exponential" else 1.0
    elif structure.is_ebm(classifier) and classifier.link_ in ("logit", "mlogit", "vlogit"):
        against_rest = classifier.link_ == "vlogit"
    elif name not in ("LinearDiscriminantAnalysis", "QuadraticDiscriminantAnalysis"):
        return None
    if count == 2:
        return Link("logistic", slope)
    return Link("one_vs_rest" if against_rest else "softmax", slope)


def _raw_unit(classifier: Any) -> str:
    link = _probability_link(classifier)
    if link is None or link.slope != 1.0 or structure.kind(classifier) == "AdaBoostClassifier":
        return "margin"
    return "log-odds" if link.kind == "logistic" else "logit"


def _defaults_to_raw(classifier: Any) -> bool:
    name = structure.kind(classifier)
    if name == "OneVsRestClassifier":
        return _defaults_to_raw(structure.stages(classifier.estimators_[0])[-1])
    if structure.is_ebm(classifier):
        return True
    family = type(classifier).__module__.split(".")[:2]
    is_linear_or_svm = family in (["sklearn", "linear_model"], ["sklearn", "svm"])
    return is_linear_or_svm or name in (*_BOOSTED, "LinearDiscriminantAnalysis")
