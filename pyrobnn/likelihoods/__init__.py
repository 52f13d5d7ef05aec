"""Likelihoods: from a network's output to a distribution of targets. See docs/likelihoods.md."""

from pyrobnn.likelihoods.base import Likelihood
from pyrobnn.likelihoods.continuous import Gaussian, HeteroscedasticGaussian, StudentT
from pyrobnn.likelihoods.discrete import Bernoulli, Categorical, NegativeBinomial, Poisson

__all__ = [
    "Bernoulli",
    "Categorical",
    "Gaussian",
    "HeteroscedasticGaussian",
    "Likelihood",
    "NegativeBinomial",
    "Poisson",
    "StudentT",
]
