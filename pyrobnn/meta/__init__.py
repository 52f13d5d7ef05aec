"""Learning a prior from related tasks."""

from pyrobnn.meta.learned_prior import LearnedPrior, load_prior
from pyrobnn.meta.pacoh import PACOH

__all__ = ["PACOH", "LearnedPrior", "load_prior"]
