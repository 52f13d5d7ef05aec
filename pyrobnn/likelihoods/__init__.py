"""Likelihoods, which turn a network's output into a distribution of the targets."""

from pyrobnn.likelihoods.augmented import Augmented
from pyrobnn.likelihoods.base import Likelihood
from pyrobnn.likelihoods.censored import Censored
from pyrobnn.likelihoods.continuous import Gaussian, LogNormal, StudentT, Weibull
from pyrobnn.likelihoods.discrete import Bernoulli, Categorical, NegativeBinomial, Poisson
from pyrobnn.likelihoods.evidential import Evidential
from pyrobnn.likelihoods.heteroscedastic import HeteroscedasticCategorical, HeteroscedasticGaussian
from pyrobnn.likelihoods.invariant import Invariant
from pyrobnn.likelihoods.mixtures import MixtureDensity, ZeroInflated
from pyrobnn.likelihoods.ordinal import Ordinal

__all__ = [
    "Augmented",
    "Bernoulli",
    "Categorical",
    "Censored",
    "Evidential",
    "Gaussian",
    "HeteroscedasticCategorical",
    "HeteroscedasticGaussian",
    "Invariant",
    "Likelihood",
    "LogNormal",
    "MixtureDensity",
    "NegativeBinomial",
    "Ordinal",
    "Poisson",
    "StudentT",
    "Weibull",
    "ZeroInflated",
]
