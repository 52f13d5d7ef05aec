"""What the regressor and the classifier share: the table, the network, fitting and pickling."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor, nn

from pyrobnn import models
from pyrobnn.core import checks
from pyrobnn.core.calls import Call
from pyrobnn.core.devices import precise
from pyrobnn.core.randomness import seeded
from pyrobnn.engine.program import CompileMode, check_mode
from pyrobnn.estimators import columns, networks, targets
from pyrobnn.estimators.networks import Network
from pyrobnn.estimators.recipes import SAMPLERS, Method, Recipe
from pyrobnn.likelihoods import Likelihood
from pyrobnn.posterior import Posterior, Prediction, loading, storage
from pyrobnn.posterior.evaluator import Request
from pyrobnn.posterior.module import FixedDraws, summaries

Targets = list[tuple[str, pd.Series]]

_MOST_RESULTS = 2**23  # numbers, in one prediction


class BNNEstimator(BaseEstimator, ABC):
    network: Network
    prior: Any
    method: Method
    effort: float
    random_state: Any
    verbose: bool
    compile: CompileMode = "auto"  # also of an estimator that was pickled without one
    posterior_: Posterior

    def fit(self, X: Any, y: Any) -> Self:
        """Fit a table with a row for each example to one target, or to a table of them."""
        fitted = copy.copy(self)  # so that a fit which fails leaves an earlier one whole
        fitted._fit(X, y)
        self.__dict__ = fitted.__dict__
        return self

    def encode(self, X: Any) -> np.ndarray:
        """The table as the network sees it, which is what `posterior_` takes as its input."""
        numbers = self.as_numbers(X)
        return self._encoder.features(torch.from_numpy(numbers)).numpy()

    def as_numbers(self, X: Any) -> np.ndarray:
        """The table as `as_module` takes it, with one column of float64 for each of its own.

        Numbers stay as they are, with NaN for a missing one. Times become seconds, and categories
        their codes.
        """
        check_is_fitted(self)
        table = columns.as_table(X)
        validate_data(self, table, reset=False, skip_check_array=True)
        self._encoder.check(table)
        return self._encoder.numbers(table)

    def as_module(self, num_samples: int | None = None, seed: int | None = None) -> nn.Module:
        """The fitted estimator as a plain torch module, as `Posterior.as_module` makes one.

        Its input is a tensor of `as_numbers(X)`, which for a table of numbers is the table itself.
        The scaling is inside, so its results are in the target's units, in float64.

        Args:
            num_samples: How many draws it holds; by default those that `predict` uses.
            seed: Chooses the draws, if it does not hold them all.
        """
        check_is_fitted(self)
        # ONNX Runtime has several functions for float32 alone.
        model = copy.deepcopy(self.posterior_.model).float()  # type: ignore[attr-defined]
        posterior, features = (
            loading.rebuilt(self.posterior_._described(), model),
            self._encoder.features,
        )

        def encoded(call: Call) -> Call:
            return call.map(
                lambda table, _: features(table, torch.float32).to(posterior._format.device)
            )

        def read(prediction: Prediction) -> dict[str, Tensor]:
            return self._in_units({n: precise(v) for n, v in summaries(prediction).items()})

        seed = self._seed if seed is None else seed
        example = torch.zeros(2, self.n_features_in_, dtype=torch.float64)
        draws = FixedDraws(posterior, Request.of(num_samples), seed, read, encoded)
        return draws.module(Call((example,), {}, ("x",)))

    def _in_units(self, results: dict[str, Tensor]) -> dict[str, Tensor]:
        return results

    def predict_dist(self, X: Any) -> Prediction:
        """The whole predictive distribution, in the target's units or over `classes_`."""
        return self._prediction(self.encode(X))

    def _fit(self, X: Any, y: Any) -> None:
        effort, table = checks.positive("effort", self.effort), columns.as_table(X)
        validate_data(self, table, skip_check_array=True)
        observed = self._learn_targets(targets.columns_of(y, len(table), type(self).__name__))
        self._encoder = columns.Encoder(table)
        self.column_kinds_ = dict(zip(table.columns, self._encoder.kinds, strict=True))
        inputs = self._encoder(table)
        recipe = Recipe(
            len(inputs), inputs.shape[1], effort, self.verbose, check_mode(self.compile)
        )
        self._seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        with seeded(self._seed), torch.enable_grad():
            self._infer(recipe, inputs, observed)

    @abstractmethod
    def _learn_targets(self, found: Targets) -> np.ndarray:
        """What the model observes."""

    @abstractmethod
    def _infer(self, recipe: Recipe, inputs: np.ndarray, observed: np.ndarray) -> None:
        """Set `posterior_`."""

    def _fitted(
        self, recipe: Recipe, likelihood: Likelihood, outputs: int, x: np.ndarray, y: np.ndarray
    ) -> Posterior:
        method = recipe.resolved(self.method)
        network = recipe.hidden_widths if self.network is None else self.network
        net = networks.build(network, recipe.columns, outputs, method in SAMPLERS)
        networks.output_width(net, recipe.columns, [outputs])
        model = models.BNN(net, networks.full_prior(net, self.prior), likelihood)
        model._has_checked_scale = True  # what is still large after encoding is an outlier
        like = model.net.tensor_format
        posterior = recipe.fit(method, model, like.tensor(x, "X"), like.tensor(y, "y"))
        # In float64 a row's prediction does not depend on its batch, and suits any units.
        return loading.rebuilt(posterior._described(), model.double())

    def _prediction(self, inputs: np.ndarray) -> Prediction:
        mode: CompileMode = self.compile and "auto"
        return self.posterior_.predict(inputs, seed=self._seed, compile=mode)

    def _by_blocks(self, X: Any, read: Callable[[Prediction], Any]) -> Iterator[np.ndarray]:
        """Each array that `read` gives. A prediction holds every draw of every row in it."""
        inputs = self.encode(X)
        draws = self.posterior_._total_draws(None)
        rows = max(_MOST_RESULTS // (draws * self._outputs()), 1)
        blocks = np.split(inputs, range(rows, len(inputs), rows))
        parts = [read(self._prediction(block)) for block in blocks]
        return (torch.cat(column).cpu().numpy() for column in zip(*parts, strict=True))

    @abstractmethod
    def _outputs(self) -> int:
        """About how many numbers one draw predicts for a row."""

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "posterior_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.target_tags.multi_output = True
        return tags

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__ = dict(self.__dict__)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """A posterior goes as what its file would hold, without its caches."""
        state = dict(super().__getstate__())
        if posterior := state.get("posterior_"):
            state["posterior_"] = posterior.model, *posterior._described()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "posterior_" in state:
            model, *described = state["posterior_"]
            state = state | {"posterior_": loading.rebuilt(storage.Described(*described), model)}
        super().__setstate__(state)
