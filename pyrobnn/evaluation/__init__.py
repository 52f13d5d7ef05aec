"""Scores of a `Prediction` against held-out targets, product matrices, and trained weights."""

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
from pyrobnn.evaluation.weights import WeightAnalysis, WeightFit, analyse_weights

__all__ = [
    "ProductMatrix",
    "WeightAnalysis",
    "WeightFit",
    "accuracy",
    "analyse_weights",
    "calibration_error",
    "interval_coverage",
    "local_product_matrix",
    "log_likelihood",
    "ood_auroc",
    "product_matrix",
    "rmse",
    "scores",
]
