"""Scores of a `Prediction` against held-out targets."""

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
    "accuracy",
    "calibration_error",
    "interval_coverage",
    "log_likelihood",
    "ood_auroc",
    "rmse",
    "scores",
]
