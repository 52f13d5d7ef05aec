"""Tools to score, compare and recalibrate predictions, and to analyse a network's weights."""

from pyrobnn.evaluation.calibration import Reliability, reliability, temperature_scaled
from pyrobnn.evaluation.comparison import Comparison, Estimate, compare
from pyrobnn.evaluation.conformal import Conformal
from pyrobnn.evaluation.product_matrices import ProductMatrix, local_product_matrix, product_matrix
from pyrobnn.evaluation.scoring import (
    accuracy,
    brier_score,
    calibration_error,
    crps,
    interval_coverage,
    interval_width,
    log_likelihood,
    ood_auroc,
    rmse,
    scores,
)
from pyrobnn.evaluation.selective import RiskCoverage, risk_coverage
from pyrobnn.evaluation.shifts import ShiftResponse, shift_response, shifted
from pyrobnn.evaluation.weights import WeightAnalysis, WeightFit, analyse_weights

__all__ = [
    "Comparison",
    "Conformal",
    "Estimate",
    "ProductMatrix",
    "Reliability",
    "RiskCoverage",
    "ShiftResponse",
    "WeightAnalysis",
    "WeightFit",
    "accuracy",
    "analyse_weights",
    "brier_score",
    "calibration_error",
    "compare",
    "crps",
    "interval_coverage",
    "interval_width",
    "local_product_matrix",
    "log_likelihood",
    "ood_auroc",
    "product_matrix",
    "reliability",
    "risk_coverage",
    "rmse",
    "scores",
    "shift_response",
    "shifted",
    "temperature_scaled",
]
