"""A scikit-learn classifier."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
import pyro.distributions as dist
import torch
from sklearn.base import ClassifierMixin
from torch import Tensor
from torch.distributions import Distribution

from pyrobnn import likelihoods
from pyrobnn.core import checks
from pyrobnn.engine.program import CompileMode
from pyrobnn.estimators import targets
from pyrobnn.estimators.base import BNNEstimator
from pyrobnn.estimators.networks import Network
from pyrobnn.estimators.recipes import Method
from pyrobnn.estimators.rows import Rows, Targets
from pyrobnn.models.targets import checked_class_weights
from pyrobnn.posterior import Prediction

_IMPOSSIBLE = -1e9  # a logit


class _SeveralCategoricals(likelihoods.Likelihood):
    """The outputs are each target's logits in turn; targets with fewer classes are padded."""

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self.sizes = tuple(sizes)

    def distribution(self, output: Tensor, **latents: Tensor) -> Distribution:
        padded = [
            torch.nn.functional.pad(part, (0, max(self.sizes) - part.shape[-1]), value=_IMPOSSIBLE)
            for part in output.split(self.sizes, -1)
        ]
        return dist.Categorical(logits=torch.stack(padded, -2))


class BNNClassifier(ClassifierMixin, BNNEstimator):
    """A Bayesian neural network that predicts labels from a table, as a scikit-learn estimator.

    It scales and encodes the columns itself, and takes labels of any kind. At its defaults it
    samples a network with piecewise-linear inputs (Gorishniy et al. 2022) by adaptive SGHMC
    (Springenberg et al. 2016). With several targets, `classes_` and `predict_proba` are lists.

    Args:
        network: A list of hidden widths, a torch module, or a function `(inputs, outputs) ->
            module`, with one logit for each class as its output. By default it is a network made
            for tables.
        prior: Any prior that `BNN` takes. With a prior or a method but no network, the network is a
            plain perceptron with three hidden layers. The default suits the default network, and is
            otherwise `priors.Normal()`.
        method: "auto" (the default), "mclmc", "nuts", "ensemble", "laplace", "mean_field", or a
            function `(model, x, y) -> Posterior`.
        class_weight: A dict from labels to how many rows each of theirs counts as, or "balanced",
            which makes all classes count alike. For several targets, a list of those. The
            probabilities are then those of the reweighted rows. By default every row counts once.
        effort: A factor on the number of steps, and so on the time. The default is 1.
        warm_start: Whether `fit` goes on from the last fit, with its network and its encoding of
            the table. The default is False.
        random_state: An integer or a NumPy `RandomState` that makes the fit repeatable. By default
            NumPy's global generator gives the seed.
        verbose: Whether to show progress bars. The default is False.
        compile: "auto" (the default) compiles a fit that is long enough to repay it. True always
            compiles, "graph" only records, and False runs every step in Pyro.

    Attributes:
        classes_: The labels, sorted. A `Prediction` knows each by its place here.
        posterior_: The `Posterior`, whose input is `encode(X)`.
        column_kinds_: A dict from each column's name to how it was read, such as "number" or
            "category".
        n_features_in_: The number of columns.
        feature_names_in_: Their names, if all are text.

    Examples:
        >>> from sklearn.datasets import load_iris
        >>> from pyrobnn.estimators import BNNClassifier
        >>> flowers, species = load_iris(return_X_y=True)
        >>> BNNClassifier(effort=0.1, random_state=0).fit(flowers, species).predict(flowers[::50])
        array([0, 1, 2])
    """

    class_weight: Any = None

    def __init__(
        self,
        network: Network = None,
        prior: Any = None,
        method: Method = "auto",
        *,
        class_weight: Any = None,
        effort: float = 1.0,
        warm_start: bool = False,
        random_state: Any = None,
        verbose: bool = False,
        compile: CompileMode = "auto",
    ) -> None:
        self.network, self.prior, self.method = network, prior, method
        self.effort, self.random_state, self.verbose = effort, random_state, verbose
        self.class_weight, self.warm_start, self.compile = class_weight, warm_start, compile

    def partial_fit(  # type: ignore[override]  # scikit-learn's order of arguments
        self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None
    ) -> Self:
        """Add rows, so that the posterior is that of all the rows so far.

        The estimator keeps those rows, and its chains go on from where they were. It starts afresh
        when the rows have doubled, or bring something new such as a category or a wider range.

        Args:
            X: A pandas or Polars table, an array or a sparse matrix, of shape (rows, columns). It
                may hold numbers, categories, dates, free text and missing cells.
            y: The targets, of shape (rows,) or (rows, targets). None may be missing.
            classes: Every label that will occur, or a list of those for several targets. By default
                the classes are the labels so far.
            sample_weight: A weight for each row, of shape (rows,). A row of weight w counts as w
                such rows. By default every row has the weight 1.

        Returns:
            The estimator itself.

        Raises:
            ValueError: If the rows cannot be used, or the estimator was loaded from a file that
                lacks the earlier rows.
        """
        with self._all_or_nothing() as own:
            if classes is not None:
                lists = classes if np.ndim(next(iter(classes), 0)) else [classes]
                own._promised = [("The argument classes", pd.Series([*labels])) for labels in lists]
            own._add(X, y, sample_weight)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Predict the most probable label of each row.

        Args:
            X: The rows, with the columns that `fit` saw, of shape (rows, columns).

        Returns:
            An array of labels, of shape (rows,) or (rows, targets).

        Raises:
            NotFittedError: If the estimator has not been fitted.
            ValueError: If the columns differ from those of `fit`, or a cell cannot be read as its
                column was.
        """
        codes = next(self._by_blocks(X, lambda found: [found.probs.argmax(-1)]))
        if codes.ndim == 1:
            return np.asarray(self.classes_[codes])
        labels = [classes[own] for classes, own in zip(self.classes_, codes.T, strict=True)]
        is_mixed = len({column.dtype for column in labels}) > 1
        return np.stack(labels, 1, dtype=object if is_mixed else None)

    def predict_proba(self, X: Any) -> Any:
        """Predict the class probabilities, averaged over the posterior.

        Args:
            X: The rows, with the columns that `fit` saw, of shape (rows, columns).

        Returns:
            An array of shape (rows, classes), in the order of `classes_`, or a list of those for
            several targets.

        Raises:
            NotFittedError: If the estimator has not been fitted.
            ValueError: If the columns differ from those of `fit`, or a cell cannot be read as its
                column was.
        """
        return self._by_target(next(self._by_blocks(X, lambda found: [found.probs])))

    def predict_interval(self, X: Any, mass: float = 0.9) -> tuple[Any, Any]:
        """Predict a central credible interval for each class's probability.

        Args:
            X: The rows, with the columns that `fit` saw, of shape (rows, columns).
            mass: The posterior probability that the interval holds. The default is 0.9.

        Returns:
            The lower and the upper ends, each shaped as the result of `predict_proba`.

        Raises:
            NotFittedError: If the estimator has not been fitted.
            ValueError: If the columns differ from those of `fit`, or a cell cannot be read as its
                column was.
        """
        tail = (1 - checks.fraction("mass", mass)) / 2

        def ends(found: Prediction) -> Tensor:
            if found._weights is None:  # selecting is several times faster than sorting
                means = found.means.movedim(0, -1).contiguous()
                ranks = (math.ceil(level * found.num_samples - 1e-9) for level in (tail, 1 - tail))
                return torch.stack([means.kthvalue(max(rank, 1)).values for rank in ranks])
            options: Any = {"weights": found.weights.numpy(), "method": "inverted_cdf"}
            return torch.tensor(
                np.quantile(found.means.cpu().numpy(), [tail, 1 - tail], 0, **options)
            )

        lower, upper = map(self._by_target, self._by_blocks(X, ends))
        return lower, upper

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute the accuracy. With several targets, a row counts if all its labels are right.

        Args:
            X: The rows, with the columns that `fit` saw, of shape (rows, columns).
            y: The true labels, of shape (rows,) or (rows, targets).
            sample_weight: A weight for each row, of shape (rows,). By default all count alike.

        Returns:
            The share of rows that are predicted correctly.
        """
        if len(getattr(self, "_sizes", ())) < 2:
            return float(super().score(X, y, sample_weight))
        is_right = (self.predict(X) == np.asarray(y, dtype=object)).all(1)
        return float(np.average(is_right, weights=sample_weight))

    def _outputs(self) -> int:
        return len(self._sizes) * max(self._sizes)

    def _by_target(self, probs: np.ndarray) -> Any:
        if probs.ndim == 2:
            return probs
        return [probs[:, place, :size] for place, size in enumerate(self._sizes)]

    def _learn_targets(self, rows: Rows) -> None:
        given = rows.targets if self._promised is None else self._promised
        classes = [targets.classes_of(*named) for named in given]
        self.classes_: Any = classes[0] if len(rows.targets) == 1 else classes
        self._sizes = [len(labels) for labels in classes]

    @property
    def _classes(self) -> list[np.ndarray]:
        return [self.classes_] if len(self._sizes) == 1 else self.classes_

    def _observed(self, found: Targets) -> np.ndarray:
        pairs = zip(found, self._classes, strict=True)
        codes = [targets.codes_of(*named, classes) for named, classes in pairs]
        return codes[0] if len(found) == 1 else np.stack(codes, 1)

    def _num_targets(self) -> int:
        return len(self._sizes)

    def _knows_classes(self, rows: Rows) -> bool:
        pairs = zip(self._promised or rows.targets, self._classes, strict=True)
        return all(column.isin(classes).all() for (_, column), classes in pairs)

    def _weights(self, observed: np.ndarray, weights: np.ndarray) -> np.ndarray:
        if self.class_weight is None:
            return weights
        given = self.class_weight
        by_target = given if isinstance(given, list) else [given] * len(self._sizes)
        if len(by_target) != len(self._sizes):
            raise ValueError(
                f"class_weight needs one entry for each of {len(self._sizes)} target(s)."
            )
        each = zip(by_target, self._classes, observed.reshape(len(observed), -1).T, strict=True)
        factors = [
            _class_weights(own, labels, codes, weights)[codes] for own, labels, codes in each
        ]
        return np.asarray(weights * np.prod(factors, 0))

    def _likelihood(self, for_default: bool) -> tuple[likelihoods.Likelihood, int]:
        is_single = len(self._sizes) == 1
        likelihood = likelihoods.Categorical() if is_single else _SeveralCategoricals(self._sizes)
        return likelihood, sum(self._sizes)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


def _class_weights(
    given: Any, classes: np.ndarray, codes: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    if given == "balanced":
        totals = np.bincount(codes, weights, len(classes))
        return totals.sum() / np.count_nonzero(totals) / np.where(totals > 0, totals, np.inf)
    if not isinstance(given, Mapping):
        raise ValueError(f'class_weight must be "balanced" or a dict from labels; got {given!r}.')
    labels = pd.Index(classes).tolist()
    if unknown := [label for label in given if label not in labels]:
        raise ValueError(f"class_weight names {unknown}, but the classes are {labels}.")
    return checked_class_weights([given.get(label, 1.0) for label in labels]).numpy()
