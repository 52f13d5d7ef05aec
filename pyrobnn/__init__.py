"""Bayesian neural networks for Pyro."""

from pyrobnn import distributions, evaluation, guides, kernels, likelihoods, models, priors
from pyrobnn.diagnostics import Diagnosis
from pyrobnn.errors import NonFiniteError, PyrobnnWarning
from pyrobnn.mcmc import MCMC
from pyrobnn.models import BNN, BayesianNet
from pyrobnn.natural_gradient import IVON, VOGN, NoisyKFAC
from pyrobnn.posterior import Posterior, Prediction, load, prior_predictive
from pyrobnn.svi import ELBO, SVI, History, linear_warmup

__version__ = "0.1.0"

__all__ = [
    "BNN",
    "ELBO",
    "IVON",
    "MCMC",
    "SVI",
    "VOGN",
    "BayesianNet",
    "Diagnosis",
    "History",
    "NoisyKFAC",
    "NonFiniteError",
    "Posterior",
    "Prediction",
    "PyrobnnWarning",
    "distributions",
    "evaluation",
    "guides",
    "kernels",
    "likelihoods",
    "linear_warmup",
    "load",
    "models",
    "prior_predictive",
    "priors",
]
