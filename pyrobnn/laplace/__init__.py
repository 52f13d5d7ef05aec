"""The Laplace approximation and its evidence. See docs/laplace.md."""

from pyrobnn.laplace.fitter import Laplace

__all__ = ["Laplace"]
