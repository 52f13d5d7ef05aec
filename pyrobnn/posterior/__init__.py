"""What every inference method returns, and what it predicts."""

from pyrobnn.posterior.posterior import Posterior, load, prior_predictive
from pyrobnn.posterior.prediction import Prediction

__all__ = ["Posterior", "Prediction", "load", "prior_predictive"]
