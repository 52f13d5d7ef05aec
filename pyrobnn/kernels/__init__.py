"""MCMC kernels, for `pyrobnn.MCMC` and `pyro.infer.MCMC` alike."""

from pyrobnn.kernels.nuts import NUTS
from pyrobnn.kernels.sgld import SGLD

__all__ = ["NUTS", "SGLD"]
