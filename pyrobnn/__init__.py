"""Bayesian neural networks for Pyro."""

from importlib import import_module
from types import ModuleType

from pyrobnn import (
    active,
    distributions,
    evaluation,
    guides,
    kernels,
    likelihoods,
    meta,
    models,
    plots,
    preconditioners,
    priors,
    schedules,
    selection,
)
from pyrobnn.core import earlier_paths as _earlier_paths
from pyrobnn.diagnostics import Diagnosis
from pyrobnn.ensembles import SWAG, Ensemble, Repulsion
from pyrobnn.errors import NonFiniteError, PyrobnnWarning
from pyrobnn.laplace import Laplace
from pyrobnn.mcmc import MCMC, MILE, Optimised, TemperatureSweep, check_spread, temperature_sweep
from pyrobnn.models import BNN, BayesianNet
from pyrobnn.natural_gradient import IVON, VOGN, NoisyKFAC
from pyrobnn.pbp import PBP
from pyrobnn.posterior import Mixture, Posterior, Prediction, load, prior_predictive
from pyrobnn.svi import ELBO, SVI, History, linear_warmup

__version__ = "0.1.0"

_earlier_paths.register()

__all__ = [
    "BNN",
    "ELBO",
    "IVON",
    "MCMC",
    "MILE",
    "PBP",
    "SVI",
    "SWAG",
    "VOGN",
    "BayesianNet",
    "Diagnosis",
    "Ensemble",
    "History",
    "Laplace",
    "Mixture",
    "NoisyKFAC",
    "NonFiniteError",
    "Optimised",
    "Posterior",
    "Prediction",
    "PyrobnnWarning",
    "Repulsion",
    "TemperatureSweep",
    "active",
    "check_spread",
    "distributions",
    "evaluation",
    "guides",
    "kernels",
    "likelihoods",
    "linear_warmup",
    "load",
    "meta",
    "models",
    "plots",
    "preconditioners",
    "prior_predictive",
    "priors",
    "schedules",
    "selection",
    "temperature_sweep",
]


def __getattr__(name: str) -> ModuleType:
    if name not in ("botorch", "estimators"):  # they need an extra, so they load when asked for
        raise AttributeError(f"module 'pyrobnn' has no attribute {name!r}")
    return import_module(f"pyrobnn.{name}")
