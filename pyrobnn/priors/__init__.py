"""Priors over a network's parameters, for the `prior` argument of `BNN` and `BayesianNet`."""

from pyrobnn.priors.base import Parameter, Prior
from pyrobnn.priors.from_posterior import FromPosterior
from pyrobnn.priors.hierarchical import Hierarchical, Horseshoe, MatrixNormal, NormalGamma
from pyrobnn.priors.independent import (
    Cauchy,
    Laplace,
    Logistic,
    LogUniform,
    Normal,
    ScaleMixture,
    StudentT,
)
from pyrobnn.priors.structured import CorrelatedFilters, Pretrained

__all__ = [
    "Cauchy",
    "CorrelatedFilters",
    "FromPosterior",
    "Hierarchical",
    "Horseshoe",
    "Laplace",
    "LogUniform",
    "Logistic",
    "MatrixNormal",
    "Normal",
    "NormalGamma",
    "Parameter",
    "Pretrained",
    "Prior",
    "ScaleMixture",
    "StudentT",
]
