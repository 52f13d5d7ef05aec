"""Choosing priors, invariances and models by their evidence, without a validation set."""

from pyrobnn.selection.learning import Selection, learn_prior
from pyrobnn.selection.probing import probe
from pyrobnn.selection.ranking import Ranking, rank

__all__ = ["Ranking", "Selection", "learn_prior", "probe", "rank"]
