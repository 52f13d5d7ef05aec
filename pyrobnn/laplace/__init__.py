"""The Laplace approximation of a posterior, and its estimate of the evidence."""

from pyrobnn.laplace.fitter import Laplace

__all__ = ["Laplace"]
