"""Distributions over weights that Pyro lacks."""

from pyrobnn.distributions.correlated_filters import CorrelatedFilterNormal
from pyrobnn.distributions.scale_mixture import NormalScaleMixture

__all__ = ["CorrelatedFilterNormal", "NormalScaleMixture"]
