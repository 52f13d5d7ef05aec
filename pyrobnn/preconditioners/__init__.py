"""Preconditioners for the Langevin and Hamiltonian kernels. See docs/explanation/samplers.md."""

from pyrobnn.preconditioners.kinds import Diagonal, Fixed, Kronecker, LastLayer, LowRank, Riemannian

__all__ = ["Diagonal", "Fixed", "Kronecker", "LastLayer", "LowRank", "Riemannian"]
