"""Choosing priors, invariances and models by their evidence. See docs/how-to/learn-a-prior.md."""

from pyrobnn.selection.learning import Selection, learn_prior
from pyrobnn.selection.probing import probe
from pyrobnn.selection.ranking import Ranking, rank

__all__ = ["Ranking", "Selection", "learn_prior", "probe", "rank"]
