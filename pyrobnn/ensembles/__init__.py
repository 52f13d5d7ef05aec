"""Posteriors that come from optimisation: ensembles, SVGD and SWAG."""

from pyrobnn.ensembles.ensemble import Ensemble
from pyrobnn.ensembles.repulsion import Repulsion
from pyrobnn.ensembles.swag import SWAG

__all__ = ["SWAG", "Ensemble", "Repulsion"]
