"""The Laplace approximation and its evidence. See docs/explanation/laplace.md."""

from pyrobnn.laplace.fitter import Laplace

__all__ = ["Laplace"]
