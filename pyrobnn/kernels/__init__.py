"""MCMC kernels, for `pyrobnn.MCMC` and `pyro.infer.MCMC` alike. See docs/explanation/samplers.md."""

from pyrobnn.kernels.constant_sgd import ConstantSGD
from pyrobnn.kernels.custom import Custom, Inputs, State, Transition
from pyrobnn.kernels.ggmc import GGMC
from pyrobnn.kernels.gibbs import Gibbs
from pyrobnn.kernels.hmc import HMC
from pyrobnn.kernels.mala import MALA
from pyrobnn.kernels.mclmc import MCLMC
from pyrobnn.kernels.nuts import NUTS
from pyrobnn.kernels.random_walk import RandomWalk
from pyrobnn.kernels.sghmc import SGHMC
from pyrobnn.kernels.sgld import SGLD

__all__ = [
    "GGMC",
    "HMC",
    "MALA",
    "MCLMC",
    "NUTS",
    "SGHMC",
    "SGLD",
    "ConstantSGD",
    "Custom",
    "Gibbs",
    "Inputs",
    "RandomWalk",
    "State",
    "Transition",
]
