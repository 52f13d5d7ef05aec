"""Estimators in scikit-learn's conventions. See docs/how-to/tables.md."""

from importlib.util import find_spec

if find_spec("sklearn") is None:
    raise ModuleNotFoundError("The estimators need scikit-learn: pip install scikit-learn pandas")

from pyrobnn.estimators.classifier import BNNClassifier
from pyrobnn.estimators.loading import load
from pyrobnn.estimators.regressor import BNNRegressor

__all__ = ["BNNClassifier", "BNNRegressor", "load"]
