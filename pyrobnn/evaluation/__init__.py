"""Scores of a `Prediction` against held-out targets, and product matrices."""

from pyrobnn.evaluation.product_matrices import ProductMatrix, local_product_matrix, product_matrix
from pyrobnn.evaluation.scores import (
    accuracy,
    calibration_error,
    interval_coverage,
    log_likelihood,
    ood_auroc,
    rmse,
    scores,
)

__all__ = [
    "ProductMatrix",
    "accuracy",
    "calibration_error",
    "interval_coverage",
    "local_product_matrix",
    "log_likelihood",
    "ood_auroc",
    "product_matrix",
    "rmse",
    "scores",
]
