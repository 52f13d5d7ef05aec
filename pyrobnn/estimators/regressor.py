"""A scikit-learn regressor."""

from typing import Any

import numpy as np
from sklearn.base import RegressorMixin

from pyrobnn import checks, likelihoods
from pyrobnn.estimators import targets
from pyrobnn.estimators.base import BNNEstimator, Targets
from pyrobnn.estimators.networks import Network
from pyrobnn.estimators.noise import VaryingStudentT
from pyrobnn.estimators.recipes import Method
from pyrobnn.posterior import Prediction


class BNNRegressor(RegressorMixin, BNNEstimator):
    """A Bayesian neural network for real targets, on a table as pandas reads it.

    Args:
        network: Hidden widths, a torch module, or a function from the numbers of inputs and
            outputs to a module. By default, three hidden layers.
        prior: As in `BNN`.
        method: "auto", "mclmc", "nuts", "sghmc", "ensemble", "laplace", "mean_field", or a
            function from the model and its tensors `x` and `y` to a `Posterior`.
        noise: "varying" is a Student-t whose width depends on the input, and takes a second
            output for each target; "constant" is a Gaussian. "auto" is the first, except for
            Laplace and for a module with one output for each target.
        effort: A factor on the number of steps.
        random_state: As in scikit-learn.
        verbose: Whether to show progress bars.

    Attributes:
        posterior_: The `Posterior`, from `encode(X)` to `(y - y_centre_) / y_spread_`.
        column_kinds_: How each column was read.
    """

    def __init__(
        self,
        network: Network = None,
        prior: Any = None,
        method: Method = "auto",
        *,
        noise: str = "auto",
        effort: float = 1.0,
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self.network, self.prior, self.method, self.noise = network, prior, method, noise
        self.effort, self.random_state, self.verbose = effort, random_state, verbose

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The predictive mean, and perhaps the standard deviation, which includes the noise."""
        if return_std:
            return tuple(self._by_blocks(X, lambda found: (found.mean, found.stddev)))
        return next(self._by_blocks(X, lambda found: [found.mean]))

    def predict_interval(self, X: Any, mass: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """The central interval that holds `mass` of a new target, as (lower, upper)."""
        lower, upper = self._by_blocks(X, lambda found: found.interval(mass))
        return lower, upper

    def _learn_targets(self, found: Targets) -> np.ndarray:
        values = np.stack([targets.real_values(*named) for named in found], 1)
        self.y_centre_, self.y_spread_ = np.transpose([*map(targets.centre_and_spread, values.T)])
        observed = targets.standardised(values, self.y_centre_, self.y_spread_)
        self._floors = [*map(targets.least_noise, observed.T)]
        return observed[:, 0] if len(found) == 1 else observed

    def _output_widths(self) -> list[int]:
        count = len(self._floors)
        either = [count] if self.method == "laplace" else [2 * count, count]
        widths = {"auto": either, "varying": [2 * count], "constant": [count]}
        return widths[checks.one_of("noise", self.noise, list(widths))]

    def _likelihood(self, width: int) -> likelihoods.Likelihood:
        varies = width > len(self._floors)
        return VaryingStudentT(self._floors) if varies else likelihoods.Gaussian()

    def _prediction(self, inputs: np.ndarray) -> Prediction:
        return super()._prediction(inputs).rescale(self.y_centre_, self.y_spread_)
