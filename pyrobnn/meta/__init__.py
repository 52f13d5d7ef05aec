"""Learning a prior from related tasks. See docs/how-to/learn-a-prior.md."""

from pyrobnn.meta.learned_prior import LearnedPrior, load_prior
from pyrobnn.meta.pacoh import PACOH

__all__ = ["PACOH", "LearnedPrior", "load_prior"]
