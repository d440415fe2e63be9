"""Accuracy and VOC07's mean average precision, from scores and labels [N, classes]."""

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import precision_recall_curve

from .dataset import DIFFICULT, PRESENT

_RECALL_LEVELS = np.arange(11) / 10


def compute_metrics(
    scores: NDArray[np.floating], labels: NDArray[np.int8], multilabel: bool
) -> dict[str, float]:
    """Returns percentages. Means over classes exclude those without a positive sample."""
    is_present = labels == PRESENT
    class_indices = np.flatnonzero(is_present.any(0))
    if multilabel:
        precisions = [compute_average_precision(scores[:, k], labels[:, k]) for k in class_indices]
        return {"map": 100 * float(np.mean(precisions))}
    is_correct = scores.argmax(1) == labels.argmax(1)
    class_accuracies = [is_correct[is_present[:, k]].mean() for k in class_indices]
    return {
        "accuracy": 100 * float(is_correct.mean()),
        "class_accuracy": 100 * float(np.mean(class_accuracies)),
    }


def compute_objective(
    scores: NDArray[np.floating], labels: NDArray[np.int8], multilabel: bool
) -> float:
    return compute_metrics(scores, labels, multilabel)["map" if multilabel else "accuracy"]


def compute_average_precision(scores: NDArray[np.floating], labels: NDArray[np.int8]) -> float:
    """Computes one class's 11-point interpolated average precision, without DIFFICULT labels."""
    is_scored = labels != DIFFICULT
    precision, recall, _ = precision_recall_curve(labels[is_scored] == PRESENT, scores[is_scored])
    # Drop the last point (recall 0, precision 1), which corresponds to no threshold.
    precision, recall = precision[:-1], recall[:-1]
    return float(np.mean([precision[recall >= level].max() for level in _RECALL_LEVELS]))
