"""Preconditioners, which give each direction of the posterior a step size of its own.

A preconditioner is a positive definite matrix that multiplies the gradient and shapes the noise.
Pass one as the `preconditioner` of a kernel. Those that are fitted need a warm-up of at least 100
steps. They stay fixed afterwards, so they add no bias.
"""

from pyrobnn.preconditioners.kinds import Diagonal, Fixed, Kronecker, LastLayer, LowRank, Riemannian

__all__ = ["Diagonal", "Fixed", "Kronecker", "LastLayer", "LowRank", "Riemannian"]
