"""Plots of predictions and their uncertainty. They need matplotlib.

Each function draws on the axes `ax`, or on a new figure, and returns the axes.
"""

from pyrobnn.plots.columns import column_effect, column_importance
from pyrobnn.plots.curves import reliability, risk_coverage
from pyrobnn.plots.inputs import predictive_bands, uncertainty_map
from pyrobnn.plots.shifts import shift_curves, shift_probabilities

__all__ = [
    "column_effect",
    "column_importance",
    "predictive_bands",
    "reliability",
    "risk_coverage",
    "shift_curves",
    "shift_probabilities",
    "uncertainty_map",
]
