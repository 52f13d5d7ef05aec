"""Posteriors made by optimisation: ensembles, SVGD and SWAG. See docs/explanation/ensembles.md."""

from pyrobnn.ensembles.ensemble import Ensemble
from pyrobnn.ensembles.repulsion import Repulsion
from pyrobnn.ensembles.swag import SWAG

__all__ = ["SWAG", "Ensemble", "Repulsion"]
