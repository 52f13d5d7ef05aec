"""A scikit-learn regressor."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from sklearn.base import RegressorMixin
from torch import Tensor, nn

from pyrobnn.core import checks
from pyrobnn.engine.program import CompileMode
from pyrobnn.errors import warn
from pyrobnn.estimators import networks, noise, targets
from pyrobnn.estimators.base import BNNEstimator, Encoded
from pyrobnn.estimators.networks import Network
from pyrobnn.estimators.recipes import Method, Recipe
from pyrobnn.estimators.rows import Rows, Targets
from pyrobnn.evaluation import Conformal
from pyrobnn.likelihoods import Likelihood
from pyrobnn.models import BNN
from pyrobnn.posterior import Posterior, Prediction

_ROWS_TO_CHECK, _DRAWS_TO_CHECK = 2000, 20


class BNNRegressor(RegressorMixin, BNNEstimator):
    """A Bayesian neural network that predicts numbers from a table, as a scikit-learn estimator.

    It scales and encodes the columns itself. At its defaults it samples a network with
    piecewise-linear inputs (Gorishniy et al. 2022) by adaptive SGHMC (Springenberg et al. 2016).

    Args:
        network: A list of hidden widths, a torch module, or a function `(inputs, outputs) ->
            module`. By default it is a network made for tables.
        prior: Any prior that `BNN` takes. With a prior or a method but no network, the network is a
            plain perceptron with three hidden layers. The default suits the default network, and is
            otherwise `priors.Normal()`.
        method: "auto" (the default), "mclmc", "nuts", "ensemble", "laplace", "mean_field", or a
            function `(model, x, y) -> Posterior`.
        noise: The distribution of a target around the network's output. "constant" is a Gaussian,
            "varying" a Student-t whose width depends on the input, and "mixture" several of those.
            "auto" (the default) chooses among these from the training rows. "count" is a negative
            binomial, and "positive" a gamma distribution.
        effort: A factor on the number of steps, and so on the time. The default is 1.
        warm_start: Whether `fit` goes on from the last fit, with its network and its encoding of
            the table. The default is False.
        random_state: An integer or a NumPy `RandomState` that makes the fit repeatable. By default
            NumPy's global generator gives the seed.
        verbose: Whether to show progress bars. The default is False.
        compile: "auto" (the default) compiles a fit that is long enough to repay it. True always
            compiles, "graph" only records, and False runs every step in Pyro.

    Attributes:
        posterior_: The `Posterior`, from `encode(X)` to `(y - y_centre_) / y_spread_`.
        y_centre_: What is subtracted from each target, of shape (targets,).
        y_spread_: What each target is then divided by, of shape (targets,).
        noise_: The noise that was used.
        column_kinds_: A dict from each column's name to how it was read, such as "number" or
            "category".
        n_features_in_: The number of columns.
        feature_names_in_: Their names, if all are text.

    Examples:
        >>> from sklearn.datasets import load_diabetes
        >>> from pyrobnn.estimators import BNNRegressor
        >>> X, y = load_diabetes(return_X_y=True)
        >>> regressor = BNNRegressor(effort=0.1, random_state=0).fit(X[:400], y[:400])
        >>> lower, upper = regressor.predict_interval(X[400:], 0.9)
        >>> bool(((lower < y[400:]) & (y[400:] < upper)).mean() > 0.75)
        True
    """

    def __init__(
        self,
        network: Network = None,
        prior: Any = None,
        method: Method = "auto",
        *,
        noise: str = "auto",
        effort: float = 1.0,
        warm_start: bool = False,
        random_state: Any = None,
        verbose: bool = False,
        compile: CompileMode = "auto",
    ) -> None:
        self.network, self.prior, self.method, self.noise = network, prior, method, noise
        self.effort, self.random_state, self.verbose = effort, random_state, verbose
        self.warm_start, self.compile = warm_start, compile

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Predict the mean of each row's target.

        Args:
            X: The rows, with the columns that `fit` saw, of shape (rows, columns).
            return_std: Whether to return the standard deviation too, which includes the noise. The
                default is False.

        Returns:
            An array of shape (rows,) or (rows, targets), or with `return_std` a pair of them.

        Raises:
            NotFittedError: If the estimator has not been fitted.
            ValueError: If the columns differ from those of `fit`, or a cell cannot be read as its
                column was.
        """
        if return_std:
            return tuple(self._by_blocks(X, lambda found: (found.mean, found.stddev)))
        return next(self._by_blocks(X, lambda found: [found.mean]))

    def predict_interval(
        self, X: Any, mass: float = 0.9, *, calibration: tuple[Any, Any] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Predict a central interval for each row's target.

        Args:
            X: The rows, with the columns that `fit` saw, of shape (rows, columns).
            mass: The probability that the interval should hold. The default is 0.9.
            calibration: A pair `(X, y)` of rows that `fit` has not seen. The interval is then
                conformal (Romano et al. 2019): it holds `mass` of such rows on average, even if the
                model is wrong. By default the interval is the model's own.

        Returns:
            The lower and the upper ends, each of shape (rows,) or (rows, targets).

        Raises:
            NotFittedError: If the estimator has not been fitted.
            ValueError: If the columns differ from those of `fit`, or a cell cannot be read as its
                column was.
        """
        margin = 0.0 if calibration is None else self._conformal_margin(calibration, mass)
        lower, upper = self._by_blocks(X, lambda found: found.interval(mass))
        middle = (lower + upper) / 2
        lower, upper = np.minimum(lower - margin, middle), np.maximum(upper + margin, middle)
        return (lower.clip(0) if self.noise_ in noise.UNSCALED else lower), upper

    def predict_quantiles(self, X: Any, levels: Any = (0.05, 0.5, 0.95)) -> np.ndarray:
        """Predict quantiles of each row's target.

        Args:
            X: The rows, with the columns that `fit` saw, of shape (rows, columns).
            levels: Probabilities, each between zero and one. The default is (0.05, 0.5, 0.95).

        Returns:
            An array of shape (rows, levels) or (rows, levels, targets).

        Raises:
            NotFittedError: If the estimator has not been fitted.
            ValueError: If the columns differ from those of `fit`, or a cell cannot be read as its
                column was.
        """
        wanted = [checks.fraction("Each of levels", own) for own in np.ravel(levels).tolist()]
        if not wanted:
            raise ValueError("levels is empty; give probabilities such as (0.1, 0.5, 0.9).")

        def quantiles(found: Prediction) -> list[Tensor]:
            return [torch.stack([found.quantile(level) for level in wanted], 1)]

        return next(self._by_blocks(X, quantiles))

    def _conformal_margin(self, calibration: Any, mass: float) -> np.ndarray:
        if not isinstance(calibration, tuple | list) or len(calibration) != 2:
            raise TypeError("calibration must be a pair (X, y) of rows that fit has not seen.")
        X, y = calibration
        inputs, observed = self.encode(X), self._observed(self._read(X, y, None, True).targets)
        options: dict[str, Any] = {"mass": mass, "score": "quantile", "seed": self._seed}
        threshold = Conformal(self.posterior_, inputs, observed, **options).threshold
        return np.asarray(threshold.cpu().numpy() * self.y_spread_.squeeze())

    def _learn_targets(self, rows: Rows) -> None:
        self.noise_ = checks.one_of("noise", self.noise, ["auto", *noise.KINDS])
        values = _values(rows.targets)
        self.y_centre_, self.y_spread_ = _scales(values, rows.weights)
        if self.noise_ in noise.UNSCALED:
            self.y_centre_, self.y_spread_ = np.transpose([(0.0, 1.0)] * len(rows.targets))
        observed = targets.standardised(values, self.y_centre_, self.y_spread_).T
        units = [*map(targets.has_repeated_integers, values.T)] / self.y_spread_
        self._floors = [*map(targets.least_noise, observed, units.tolist())]
        # The pair suits an atom alone, and the default's mixture any ties.
        has_ties = targets.has_ties if self._is_default else targets.has_atom
        self._is_tied = any(map(has_ties, observed)) or (self._is_default and units.any())

    def _observed(self, found: Targets) -> np.ndarray:
        values = _values(found)
        if self.noise_ in noise.UNSCALED:
            for named, own in zip(found, values.T, strict=True):
                targets.require_support(*named, own, self.noise_)
        else:
            values = targets.standardised(values, self.y_centre_, self.y_spread_)
        return values[:, 0] if len(found) == 1 else values

    def _num_targets(self) -> int:
        return len(self._floors)

    def _knows_targets(self, rows: Rows) -> bool:
        """Not if their scale has changed much, as when the first rows were all alike."""
        values, likelihood = _values(rows.targets), self.posterior_.model.likelihood  # type: ignore[attr-defined]
        if self.noise_ in noise.UNSCALED:
            return bool(likelihood.reaches(values))
        centres, spreads = _scales(values, rows.weights)
        shifts = (centres - self.y_centre_) / self.y_spread_
        return bool(np.abs([np.log2(spreads / self.y_spread_), shifts / 2]).max() < 1)

    def _outgrown(self, rows: Rows) -> str | None:
        if self._knows_targets(rows):
            return super()._outgrown(rows)
        return "The targets are far from their scale in the first fit"

    def _likelihood(self, for_default: bool) -> tuple[Likelihood, int]:
        likelihood = noise.of_kind(self.noise_, self._floors, for_default)
        return likelihood, likelihood.outputs * len(self._floors)

    def _infer(self, recipe: Recipe, data: Encoded) -> None:
        noises = [self.noise_] if recipe.start else self._noises_to_try(recipe.columns)
        checked = _typical_rows(data)

        def prediction(posterior: Posterior) -> Prediction:
            return posterior.predict(checked.inputs, seed=self._seed, num_samples=draws)

        def is_misfit(posterior: Posterior) -> bool:
            found, tests = prediction(posterior), (noise.misfit, noise.is_misshapen)
            verdicts.append(any(test(found, checked.observed) for test in tests))
            return verdicts[-1]

        draws = _DRAWS_TO_CHECK if self._is_default else None
        for self.noise_ in noises:
            verdicts: list[bool] = []  # of the default's first draws
            recipe = replace(recipe, is_misfit=None if self.noise_ == noises[-1] else is_misfit)
            model = self._model(replace(recipe, start=None) if noises[1:] else recipe, data)
            self._sample(recipe, model, data)
            if self.noise_ in noise.UNSCALED or verdicts == [False]:
                return
            misfit = (
                None if verdicts else noise.misfit(prediction(self.posterior_), checked.observed)
            )
            if not (verdicts or misfit):
                return
            start = self.posterior_ if self._is_default else None
            recipe = replace(recipe, effort=recipe.effort / 2, start=start)  # within the usual time
        warn(
            f"On the training rows, {misfit}. Try more effort, or another noise than "
            f"{self.noise_!r}."
        )

    def _model(self, recipe: Recipe, data: Encoded) -> BNN:
        model = super()._model(recipe, data)
        if isinstance(model.likelihood, noise.Counts | noise.Positive) and not recipe.start:
            model.likelihood.fitted_to(data.observed)
        return model

    def _noises_to_try(self, columns: int) -> list[str]:
        if self.noise != "auto":
            return [self.noise]
        if isinstance(self.network, nn.Module):
            names = {kind.outputs * len(self._floors): name for name, kind in noise.REAL.items()}
            return [names[networks.output_width(self.network, columns, list(names))]]
        if self.method == "laplace":
            return ["constant"]
        return ["mixture"] if self._is_tied else ["varying", "mixture"]

    def _outputs(self) -> int:
        return 10 * len(self._floors)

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
        found = super()._prediction(inputs)
        is_scaled = self.noise_ not in noise.UNSCALED
        return found.rescale(self.y_centre_, self.y_spread_) if is_scaled else found


def _values(found: Targets) -> np.ndarray:
    return np.stack([targets.real_values(*named) for named in found], 1)


def _scales(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each target's centre and spread, with each row counting by its weight."""
    if np.ptp(weights):
        levels, options = (np.arange(len(values)) + 0.5) / len(values), {"method": "inverted_cdf"}
        values = np.quantile(values, levels, 0, weights=weights, **options)  # type: ignore[call-overload]
    return np.transpose([*map(targets.centre_and_spread, values.T)])


def _typical_rows(data: Encoded) -> Encoded:
    """Evenly spaced by weight, and no more of them than the weights are worth."""
    worth = data.weights.sum() ** 2 / np.square(data.weights).sum()
    count, totals = min(round(worth), _ROWS_TO_CHECK), data.weights.cumsum()
    places = totals.searchsorted((np.arange(count) + 0.5) / count * totals[-1])
    return Encoded(*(part[places] for part in data))
