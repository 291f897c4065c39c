"""Scores that follow from a confusion matrix."""

import numpy
import torch
from numpy.typing import NDArray
from segmentation_models_pytorch import metrics

MEASURES = {"f1": metrics.f1_score, "iou": metrics.iou_score, "precision": metrics.precision, "recall": metrics.recall}


def by_class(confusion: NDArray[numpy.int64], measure: str) -> NDArray[numpy.float64]:
    matrix = torch.from_numpy(confusion).double()
    right = matrix.diagonal()
    extra, missed = matrix.sum(0) - right, matrix.sum(1) - right
    others = matrix.sum() - right - extra - missed
    values: NDArray[numpy.float64] = MEASURES[measure](right, extra, missed, others, zero_division=0).numpy()
    return values


def mean(confusion: NDArray[numpy.int64], measure: str) -> float:
    """Over the classes that occur or are predicted, each counting the same."""
    return float(by_class(confusion, measure)[confusion.sum(0) + confusion.sum(1) > 0].mean())


def table(
    confusion: NDArray[numpy.int64], classes: list[str], unit: str, **measures: str
) -> dict[str, dict[str, float]]:
    columns = {name: by_class(confusion, measure).tolist() for name, measure in measures.items()}
    columns[unit] = confusion.sum(1).tolist()
    present = (label for label in range(len(classes)) if columns[unit][label])
    return {classes[label]: {name: column[label] for name, column in columns.items()} for label in present}
