"""Running Markov chains: `MCMC`, and the methods and checks that are built on it."""

from pyrobnn.kernels.starts import Optimised
from pyrobnn.mcmc.mile import MILE
from pyrobnn.mcmc.runner import MCMC
from pyrobnn.mcmc.spread import check_spread
from pyrobnn.mcmc.sweep import TemperatureSweep, temperature_sweep

__all__ = ["MCMC", "MILE", "Optimised", "TemperatureSweep", "check_spread", "temperature_sweep"]
