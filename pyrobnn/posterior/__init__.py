"""Posteriors, which every inference method returns, and the predictions that they make."""

from pyrobnn.posterior.loading import load
from pyrobnn.posterior.methods import (
    attention,  # noqa: F401 (they register kinds for `load`)
    layer_sources,  # noqa: F401 (they register kinds for `load`)
)
from pyrobnn.posterior.mixture import Mixture
from pyrobnn.posterior.posterior import Posterior
from pyrobnn.posterior.prediction import Prediction
from pyrobnn.posterior.prior_draws import prior_predictive

__all__ = ["Mixture", "Posterior", "Prediction", "load", "prior_predictive"]
