"""Kernels: the methods by which Markov chain Monte Carlo moves from one state to the next.

Pass a kernel to `pyrobnn.MCMC`, or to `pyro.infer.MCMC`. Every kernel samples from a density
proportional to exp(-U / T). Here T is the temperature, and the potential U is minus the log joint
density of the data and the unknowns, after constrained unknowns have been mapped to real numbers.
"""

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
