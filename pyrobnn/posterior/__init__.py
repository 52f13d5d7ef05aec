"""What every inference method returns, and what it predicts."""

from pyrobnn.posterior import attention, layer_sources  # noqa: F401 (they register kinds for `load`)
from pyrobnn.posterior.loading import load
from pyrobnn.posterior.mixture import Mixture
from pyrobnn.posterior.posterior import Posterior, prior_predictive
from pyrobnn.posterior.prediction import Prediction

__all__ = ["Mixture", "Posterior", "Prediction", "load", "prior_predictive"]
