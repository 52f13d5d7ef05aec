"""Stochastic variational inference: the objective, the step and the training loop."""

from pyrobnn.run.options import History
from pyrobnn.svi.elbo import ELBO, linear_warmup
from pyrobnn.svi.fit import SVI

__all__ = ["ELBO", "SVI", "History", "linear_warmup"]
