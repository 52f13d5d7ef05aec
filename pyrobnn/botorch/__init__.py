"""Bayesian neural networks as models for Bayesian optimisation with BoTorch."""

from importlib.util import find_spec

if find_spec("botorch") is None:
    raise ModuleNotFoundError("pyrobnn.botorch needs BoTorch: pip install botorch")

from pyrobnn.botorch.bnn_model import BNNModel
from pyrobnn.botorch.posterior_model import PosteriorModel

__all__ = ["BNNModel", "PosteriorModel"]
