"""Distributions over weights that Pyro does not provide, for use in priors and programs."""

from pyrobnn.distributions.correlated_filters import CorrelatedFilterNormal
from pyrobnn.distributions.scale_mixture import NormalScaleMixture

__all__ = ["CorrelatedFilterNormal", "NormalScaleMixture"]
