"""A scikit-learn regressor."""

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import RegressorMixin
from torch import Tensor, nn

from pyrobnn.core import checks
from pyrobnn.engine.program import CompileMode
from pyrobnn.errors import warn
from pyrobnn.estimators import networks, noise, targets
from pyrobnn.estimators.base import BNNEstimator, Targets
from pyrobnn.estimators.networks import Network
from pyrobnn.estimators.recipes import Method, Recipe
from pyrobnn.posterior import Prediction

_ROWS_TO_CHECK = 2000


class BNNRegressor(RegressorMixin, BNNEstimator):
    """A Bayesian neural network for real targets, on a table as pandas reads it.

    Args:
        network: Hidden widths, a torch module, or a function from the numbers of inputs and
            outputs to a module. By default, three hidden layers.
        prior: As in `BNN`.
        method: "auto", "mclmc", "nuts", "ensemble", "laplace", "mean_field", or a
            function from the model and its tensors `x` and `y` to a `Posterior`.
        noise: "constant" is a Gaussian, "varying" a Student-t whose width depends on the input, and
            "mixture" two of those. "auto" chooses from the training rows.
        effort: A factor on the number of steps.
        random_state: As in scikit-learn.
        verbose: Whether to show progress bars.
        compile: As in `SVI`, for every stage of the fit.

    Attributes:
        posterior_: The `Posterior`, from `encode(X)` to `(y - y_centre_) / y_spread_`.
        noise_: The noise that was used.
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
        compile: CompileMode = "auto",
    ) -> None:
        self.network, self.prior, self.method, self.noise = network, prior, method, noise
        self.effort, self.random_state, self.verbose = effort, random_state, verbose
        self.compile = compile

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

    def _infer(self, recipe: Recipe, inputs: np.ndarray, observed: np.ndarray) -> None:
        rows = np.linspace(0, len(inputs) - 1, min(len(inputs), _ROWS_TO_CHECK), dtype=int)
        for name in self._noises_to_try(recipe.columns, observed):
            likelihood, self.noise_ = noise.KINDS[name](self._floors), name
            outputs = likelihood.outputs * len(self._floors)
            self.posterior_ = self._fitted(recipe, likelihood, outputs, inputs, observed)
            misfit = noise.misfit(super()._prediction(inputs[rows]), observed[rows])
            if misfit is None:
                return
            recipe = replace(recipe, effort=recipe.effort / 2)  # to keep within the usual time
        warn(
            f"On the training rows, {misfit}. Try more effort, or another noise than "
            f"{self.noise_!r}."
        )

    def _noises_to_try(self, columns: int, observed: np.ndarray) -> list[str]:
        if checks.one_of("noise", self.noise, ["auto", *noise.KINDS]) != "auto":
            return [self.noise]
        if isinstance(self.network, nn.Module):
            names = {kind.outputs * len(self._floors): name for name, kind in noise.KINDS.items()}
            return [names[networks.output_width(self.network, columns, list(names))]]
        if self.method == "laplace":
            return ["constant"]
        has_atom = any(map(targets.has_atom, observed.reshape(len(observed), -1).T))
        return ["mixture"] if has_atom else ["varying", "mixture"]

    def _outputs(self) -> int:
        return 5 * len(self._floors)

    def _in_units(self, results: dict[str, Tensor]) -> dict[str, Tensor]:
        like = results["mean"]
        centre, spread = (
            like.new_tensor(own).squeeze() for own in (self.y_centre_, self.y_spread_)
        )
        return {
            name: centre + spread * value if name.startswith("mean") else spread.square() * value
            for name, value in results.items()
        }

    def _prediction(self, inputs: np.ndarray) -> Prediction:
        return super()._prediction(inputs).rescale(self.y_centre_, self.y_spread_)
