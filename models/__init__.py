"""Networks as Pyro models."""

from pyrobnn.models.bayesian_net import BayesianNet
from pyrobnn.models.bnn import BNN

__all__ = ["BNN", "BayesianNet"]
