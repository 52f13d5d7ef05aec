"""Checks of a fit, and the export to ArviZ. This package needs only NumPy arrays, not torch."""

from pyrobnn.diagnostics.arviz_versions import build_inference_data, ess_and_rhat, leave_one_out
from pyrobnn.diagnostics.diagnosis import (
    COVERAGE_MASS,
    FEWEST_DRAWS,
    Coverage,
    diagnose,
    has_a_tail,
)
from pyrobnn.diagnostics.findings import Diagnosis, Finding

__all__ = [
    "COVERAGE_MASS",
    "FEWEST_DRAWS",
    "Coverage",
    "Diagnosis",
    "Finding",
    "build_inference_data",
    "diagnose",
    "ess_and_rhat",
    "has_a_tail",
    "leave_one_out",
]
