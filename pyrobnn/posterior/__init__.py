"""What every inference method returns, and what it predicts."""

from pyrobnn.posterior import layer_sources  # noqa: F401 (registers its kinds for `load`)
from pyrobnn.posterior.posterior import Posterior, load, prior_predictive
from pyrobnn.posterior.prediction import Prediction

__all__ = ["Posterior", "Prediction", "load", "prior_predictive"]
