"""Classifiers that predict several labels at once.

Their probabilities don't add up to one, so each label is an output, as a regressor's would be.
"""

from typing import Any

import numpy as np

from whyphi.models.adapters.scikit_learn import structure
from whyphi.models.naming import as_label
from whyphi.schemas.base import Label


def is_multilabel(estimator: Any) -> bool:
    final = structure.stages(estimator)[-1]
    if not structure.kind(final) or not hasattr(final, "classes_"):
        return False
    binarizer = getattr(final, "label_binarizer_", None) or getattr(final, "_label_binarizer", None)
    return bool(np.ndim(final.classes_[0])) or "multilabel" in getattr(binarizer, "y_type_", "")


def classes_by_label(classifier: Any) -> list[Any]:
    if np.ndim(classifier.classes_[0]):
        return list(classifier.classes_)
    binarizer = getattr(classifier, "label_binarizer_", None) or classifier._label_binarizer
    return [np.array([0, 1])] * len(binarizer.classes_)


def outputs_of(classifier: Any) -> list[tuple[int, int]]:
    """The label and the class behind each output: the second of two classes, or else each one."""
    return [
        (label, place)
        for label, classes in enumerate(classes_by_label(classifier))
        for place in ([1] if len(classes) == 2 else range(len(classes)))
    ]


def output_names(classifier: Any) -> list[Label]:
    """A label's position, such as 2, or for one that has more classes such as "2=high"."""
    classes = classes_by_label(classifier)
    return [
        label if len(classes[label]) == 2 else f"{label}={as_label(classes[label][place])}"
        for label, place in outputs_of(classifier)
    ]


def has_member_margins(classifier: Any) -> bool:
    """Whether each label has a model of its own, with two classes and a margin."""
    return structure.kind(classifier) in ("MultiOutputClassifier", "OneVsRestClassifier") and all(
        len(getattr(member, "classes_", ())) == 2 and structure.margin_scale(member) == "raw"
        for member in classifier.estimators_
    )
