"""Likelihoods: from a network's output to a distribution of targets. See docs/likelihoods.md."""

from pyrobnn.likelihoods.augmented import Augmented
from pyrobnn.likelihoods.base import Likelihood
from pyrobnn.likelihoods.continuous import Gaussian, StudentT
from pyrobnn.likelihoods.discrete import Bernoulli, Categorical, NegativeBinomial, Poisson
from pyrobnn.likelihoods.evidential import Evidential
from pyrobnn.likelihoods.heteroscedastic import HeteroscedasticCategorical, HeteroscedasticGaussian
from pyrobnn.likelihoods.invariant import Invariant

__all__ = [
    "Augmented",
    "Bernoulli",
    "Categorical",
    "Evidential",
    "Gaussian",
    "HeteroscedasticCategorical",
    "HeteroscedasticGaussian",
    "Invariant",
    "Likelihood",
    "NegativeBinomial",
    "Poisson",
    "StudentT",
]
