"""What the regressor and the classifier share: the table, the network, fitting and pickling."""

import copy
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor, nn

from pyrobnn.core import checks
from pyrobnn.core.calls import Call
from pyrobnn.core.devices import precise
from pyrobnn.core.randomness import seeded
from pyrobnn.engine.program import CompileMode, check_mode
from pyrobnn.errors import warn
from pyrobnn.estimators import columns, effects, files, networks
from pyrobnn.estimators.networks import Network
from pyrobnn.estimators.recipes import CONTINUABLE, SAMPLERS, Method, Recipe
from pyrobnn.estimators.rows import Rows, Targets
from pyrobnn.estimators.table_network import Basis, TableNetwork
from pyrobnn.likelihoods import Likelihood
from pyrobnn.models import BNN
from pyrobnn.posterior import Posterior, Prediction, loading, storage
from pyrobnn.posterior.evaluator import Request
from pyrobnn.posterior.module import FixedDraws, summaries

_MOST_RESULTS = 2**23  # numbers, in one prediction
_DIGITS_TO_SORT = 5
_STRAY_SHARE, _STRAY_ROWS, _ROUNDING = 0.03, 4, 1e-5  # a new sample strays this much by chance
_EFFORT_TO_GO_ON = 0.5  # as a share of a first fit's


class Encoded(NamedTuple):
    inputs: np.ndarray
    observed: np.ndarray
    weights: np.ndarray


class BNNEstimator(BaseEstimator, ABC):
    network: Network
    prior: Any
    method: Method
    effort: float
    random_state: Any
    verbose: bool
    posterior_: Posterior
    _encoder: columns.Encoder
    # These defaults are for earlier pickles.
    compile: CompileMode = "auto"
    warm_start: bool = False
    _dtype = torch.float32  # of the model while it is fitted
    _rows: Rows | None = None  # for `partial_fit`
    _first_rows = 0  # how many the encoder learned from, if that is known
    _target_names: list[str] | None = None
    _pickles_rows = False
    _promised: Targets | None = None  # the classes that `partial_fit` was told of

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the estimator to a table. If the fit fails, an earlier one stays as it was.

        Args:
            X: A pandas or Polars table, an array or a sparse matrix, of shape (rows, columns). It
                may hold numbers, categories, dates, free text and missing cells.
            y: The targets, of shape (rows,) or (rows, targets). None may be missing.
            sample_weight: A weight for each row, of shape (rows,). A row of weight w counts as w
                such rows. By default every row has the weight 1.

        Returns:
            The estimator itself.

        Raises:
            ValueError: If a column, a target, a weight or a setting cannot be used. The message
                names it.
            TypeError: If a column holds objects such as lists.
        """
        goes_on = self.warm_start and self.__sklearn_is_fitted__()
        if goes_on and self.method not in CONTINUABLE:
            raise ValueError(f"warm_start needs a method of {CONTINUABLE}; got {self.method!r}.")
        with self._all_or_nothing() as own:
            rows = own._read(X, y, sample_weight, goes_on)
            own._promised = None
            if goes_on and (cause := own._outgrown(rows)):
                warn(f"{cause}, which warm_start keeps. Fit without it, to learn them too.")
            own._fit(rows, None if goes_on else own._new_encoder(rows))
            own._pickles_rows = False
        return self

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Add rows, so that the posterior is that of all the rows so far.

        The estimator keeps those rows, and its chains go on from where they were. It starts afresh
        when the rows have doubled, or bring something new such as a category or a wider range.

        Args:
            X: A pandas or Polars table, an array or a sparse matrix, of shape (rows, columns). It
                may hold numbers, categories, dates, free text and missing cells.
            y: The targets, of shape (rows,) or (rows, targets). None may be missing.
            sample_weight: A weight for each row, of shape (rows,). A row of weight w counts as w
                such rows. By default every row has the weight 1.

        Returns:
            The estimator itself.

        Raises:
            ValueError: If the rows cannot be used, or the estimator was loaded from a file that
                lacks the earlier rows.
        """
        with self._all_or_nothing() as own:
            own._add(X, y, sample_weight)
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, which `pyrobnn.estimators.load` opens.

        Args:
            path: The file to write or replace.

        Raises:
            NotFittedError: If the estimator has not been fitted.
            TypeError: If a label or a column's name is neither text nor a number.
        """
        check_is_fitted(self)
        files.write(path, self)

    def column_importance(self, X: Any, mass: float = 0.9) -> pd.DataFrame:
        """How much each column moves the prediction, most important first.

        The importance is the standard deviation of the prediction as that column alone varies: the
        root of Sobol's total effect, in the target's units or as a probability.

        Args:
            X: Typical rows, such as the training table. At most 500 are used.
            mass: The posterior probability between `lower` and `upper`. The default is 0.9.

        Returns:
            A table with a row for each column of `X`, and `mean`, `lower` and `upper`. Several
            targets each have such rows, under an outer level of the index that counts them from 0.

        Raises:
            ValueError: If `X` has fewer than two rows.
        """
        return effects.importance(self._explained(X), mass)

    def column_effect(
        self, X: Any, column: Hashable, values: Any = None, mass: float = 0.9
    ) -> pd.DataFrame:
        """The average prediction if every row had the same value in one column.

        This is the partial dependence of Friedman (2001). It describes the model, not a cause.

        Args:
            X: Typical rows, such as the training table. At most 500 are used.
            column: The column's name, or for an array its number.
            values: The values to try. By default, 25 quantiles or the 25 commonest categories.
            mass: The posterior probability between `lower` and `upper`. The default is 0.9.

        Returns:
            A table with a row for each value, and `mean`, `lower` and `upper`. Several classes or
            targets each have such rows, under an outer level of the index.

        Raises:
            ValueError: If there is no such column, or `values` has a category that `fit` never saw.
        """
        return effects.effect(self._explained(X), column, values, mass)

    def encode(self, X: Any) -> np.ndarray:
        """Encode a table as the network sees it, which is the input of `posterior_`.

        Args:
            X: The rows, with the columns that `fit` saw, of shape (rows, columns).

        Returns:
            An array of shape (rows, the network's inputs).

        Raises:
            NotFittedError: If the estimator has not been fitted.
            ValueError: If the columns differ from those of `fit`, or a cell cannot be read as its
                column was.
        """
        numbers = self.as_numbers(X)
        return self._encoder.features(torch.from_numpy(numbers)).numpy()

    def as_numbers(self, X: Any) -> np.ndarray:
        """Turn a table into the numbers that the module of `as_module` takes.

        Numbers stay as they are, with NaN for a missing one. Times become seconds, and categories
        their codes. A column of free text is zero, and its topics follow the last column.

        Args:
            X: The rows, with the columns that `fit` saw, of shape (rows, columns).

        Returns:
            An array of float64, of shape (rows, columns + topics).

        Raises:
            NotFittedError: If the estimator has not been fitted.
            ValueError: If the columns differ from those of `fit`, or a cell cannot be read as its
                column was.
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
            seed: Chooses the draws, if it does not hold them all. By default the fit's own seed.

        Returns:
            A module that returns a dict with `mean`, `variance`, `epistemic` and `means`, and for a
            classifier `probs`.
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
        example = torch.zeros(2, len(self._encoder.sources), dtype=torch.float64)
        draws = FixedDraws(posterior, Request.of(num_samples), seed, read, encoded)
        return draws.module(Call((example,), {}, ("x",)))

    def _in_units(self, results: dict[str, Tensor]) -> dict[str, Tensor]:
        return results

    def predict_dist(self, X: Any) -> Prediction:
        """Predict the whole distribution of each row's target.

        Args:
            X: The rows, with the columns that `fit` saw, of shape (rows, columns).

        Returns:
            A `Prediction`, in the target's units or over `classes_`. It holds every draw for every
            row, so pass a large table in parts.

        Raises:
            NotFittedError: If the estimator has not been fitted.
            ValueError: If the columns differ from those of `fit`, or a cell cannot be read as its
                column was.
        """
        return self._prediction(self.encode(X))

    @contextmanager
    def _all_or_nothing(self) -> Iterator[Self]:
        """A copy to change, so that a fit which fails leaves an earlier one whole."""
        yield (own := copy.copy(self))
        self.__dict__ = own.__dict__

    def _read(self, X: Any, y: Any, sample_weight: Any, is_known: bool) -> Rows:
        table = columns.as_table(X)
        validate_data(self, table, reset=not is_known, skip_check_array=True)
        rows = Rows.of(table, y, sample_weight, type(self).__name__)
        if is_known:
            self._encoder.check_order(table)
            if len(rows.targets) != (known := self._num_targets()):
                raise ValueError(f"y has {len(rows.targets)} target(s), and had {known} before.")
            names = [name for name, _ in rows.targets]
            columns.require_order("targets", names, self._target_names or [])
        return rows

    def _add(self, X: Any, y: Any, sample_weight: Any) -> None:
        is_fitted = self.__sklearn_is_fitted__()
        if is_fitted and self._rows is None:
            raise ValueError(
                "partial_fit needs the earlier rows, which a file holds only if it is a pickle of "
                "an estimator that partial_fit has fitted. Set warm_start=True, and give fit all "
                "the rows."
            )
        rows = self._read(X, y, sample_weight, is_fitted)
        rows = self._rows.followed_by(rows) if self._rows else rows
        encoder = self._new_encoder(rows)
        goes_on = (
            is_fitted
            and self.method in CONTINUABLE
            and len(rows.table) < 2 * self._first_rows
            and self._encoder.reads_like(encoder)
            and self._knows_classes(rows)
            and not self._outgrown(rows)
        )
        self._fit(rows, None if goes_on else encoder)
        self._pickles_rows = True

    def _outgrown(self, rows: Rows) -> str | None:
        """What lies beyond the reach of the last fit's model."""
        net = self.posterior_.model.net.module  # type: ignore[attr-defined]
        if not isinstance(net, TableNetwork) or not net.ends.numel():
            return None
        least, most = net.ends.cpu().numpy()
        numbers = self._encoder(rows.table)[:, : len(least)]
        outside = (np.abs(numbers - numbers.clip(least, most)) > _ROUNDING).sum(0)
        if outside.max() <= max(_STRAY_SHARE * len(numbers), _STRAY_ROWS):
            return None
        name = self._encoder.names[self._encoder.features.places[outside.argmax()]]
        return f"In {outside.max()} rows the column {name!r} is outside its range in the first fit"

    @property
    def _is_default(self) -> bool:
        return self.network is None and self.prior is None and self.method == "auto"

    def _new_encoder(self, rows: Rows) -> columns.Encoder:
        return columns.Encoder(rows.table, self._is_default, rows.is_original)

    def _fit(self, rows: Rows, encoder: columns.Encoder | None) -> None:
        """Without a new `encoder`, it goes on from the last fit."""
        effort, start = checks.positive("effort", self.effort), None
        if encoder is None:
            effort, start = _EFFORT_TO_GO_ON * effort, self.posterior_
            self._encoder.check(rows.table)
        else:
            self._learn_targets(rows)
            self._target_names = [name for name, _ in rows.targets]
            self._encoder, self._first_rows = encoder, len(rows.table)
            self.column_kinds_ = dict(zip(encoder.names, encoder.kinds, strict=True))
        observed = self._observed(rows.targets)
        data = Encoded(self._encoder(rows.table), observed, self._weights(observed, rows.weights))
        if not callable(self.method):  # so that the order of the rows does not change the result
            keys = np.column_stack(data).astype(np.float32).round(_DIGITS_TO_SORT)
            order = np.lexsort(keys.T)
            data = Encoded(*(part[order] for part in data))
        mode = check_mode(self.compile)
        recipe = Recipe(len(observed), data.inputs.shape[1], effort, self.verbose, mode, start)
        self._seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        with seeded(self._seed), torch.enable_grad():
            self._infer(recipe, data)
        self._rows = rows.copied()

    @abstractmethod
    def _learn_targets(self, rows: Rows) -> None: ...

    @abstractmethod
    def _observed(self, found: Targets) -> np.ndarray:
        """What the model observes."""

    @abstractmethod
    def _num_targets(self) -> int: ...

    def _knows_classes(self, rows: Rows) -> bool:
        return True

    def _weights(self, observed: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return weights

    @abstractmethod
    def _likelihood(self, for_default: bool) -> tuple[Likelihood, int]:
        """It, and the number of outputs that it needs."""

    def _infer(self, recipe: Recipe, data: Encoded) -> None:
        self._sample(recipe, self._model(recipe, data), data)

    def _model(self, recipe: Recipe, data: Encoded) -> BNN:
        """That of the last fit, if this one goes on from there."""
        if recipe.start:
            model: Any = copy.deepcopy(recipe.start.model)
            return model.to(self._dtype)
        likelihood, outputs = self._likelihood(self._is_default)
        if self._is_default:
            basis = Basis.of(data.inputs, self._encoder.layout)
            net: nn.Module = TableNetwork(basis, recipe.hidden_widths[0], outputs)
        else:
            network = recipe.hidden_widths if self.network is None else self.network
            is_sampled = recipe.resolved(self.method) in SAMPLERS
            net = networks.build(network, recipe.columns, outputs, is_sampled)
            networks.output_width(net, recipe.columns, [outputs])
        return networks.model_of(net, self.prior, likelihood)

    def _sample(self, recipe: Recipe, model: BNN, data: Encoded) -> None:
        like, named = model.net.tensor_format, {"X": data.inputs, "y": data.observed}
        named |= {} if (data.weights == 1).all() else {"sample_weight": data.weights}
        tensors = (like.tensor(value, name) for name, value in named.items())
        posterior, self._dtype = (
            recipe.fit(recipe.resolved(self.method), model, *tensors),
            like.dtype,
        )
        # In float64 a row's prediction does not depend on its batch, and suits any units.
        self.posterior_ = loading.rebuilt(posterior._described(), model.double())

    def _explained(self, X: Any) -> effects.Explained:
        self.as_numbers(X)  # for its checks
        table = columns.as_table(X).set_axis(self._encoder.names, axis=1)
        classes = getattr(self, "classes_", None)
        return effects.Explained(table, self._encoder, self._prediction, classes, self._seed)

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
        """A posterior goes as what its file would hold. Training rows go only for `partial_fit`."""
        state = dict(super().__getstate__())
        if not self._pickles_rows:
            state.pop("_rows", None)
        if posterior := state.get("posterior_"):
            state["posterior_"] = posterior.model, *posterior._described()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "posterior_" in state:
            model, *described = state["posterior_"]
            state = state | {"posterior_": loading.rebuilt(storage.Described(*described), model)}
        super().__setstate__(state)
