"""A scikit-learn classifier."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from sklearn.base import ClassifierMixin
from torch import Tensor
from torch.distributions import Distribution

from pyrobnn import likelihoods
from pyrobnn.core import checks
from pyrobnn.engine.program import CompileMode
from pyrobnn.estimators import targets
from pyrobnn.estimators.base import BNNEstimator, Targets
from pyrobnn.estimators.networks import Network
from pyrobnn.estimators.recipes import Method, Recipe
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
    """A Bayesian neural network for labels of any kind, on a table as pandas reads it.

    The arguments are those of `BNNRegressor`, and the network gives a logit for each class. With
    several targets, `classes_` and `predict_proba` are lists, as in scikit-learn.

    Attributes:
        classes_: The labels, sorted. A `Prediction` knows each by its place here.
        posterior_: The `Posterior`, whose input is `encode(X)`.
        column_kinds_: How each column was read.
    """

    def __init__(
        self,
        network: Network = None,
        prior: Any = None,
        method: Method = "auto",
        *,
        effort: float = 1.0,
        random_state: Any = None,
        verbose: bool = False,
        compile: CompileMode = "auto",
    ) -> None:
        self.network, self.prior, self.method = network, prior, method
        self.effort, self.random_state, self.verbose = effort, random_state, verbose
        self.compile = compile

    def predict(self, X: Any) -> np.ndarray:
        """The most probable label."""
        codes = next(self._by_blocks(X, lambda found: [found.probs.argmax(-1)]))
        if codes.ndim == 1:
            return np.asarray(self.classes_[codes])
        labels = [classes[own] for classes, own in zip(self.classes_, codes.T, strict=True)]
        is_mixed = len({column.dtype for column in labels}) > 1
        return np.stack(labels, 1, dtype=object if is_mixed else None)

    def predict_proba(self, X: Any) -> Any:
        """Class probabilities, averaged over the posterior."""
        return self._by_target(next(self._by_blocks(X, lambda found: [found.probs])))

    def predict_interval(self, X: Any, mass: float = 0.9) -> tuple[Any, Any]:
        """The central interval of each class's probability over the posterior: (lower, upper)."""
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
        """The accuracy; with several targets, the share of rows with every label right."""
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

    def _learn_targets(self, found: Targets) -> np.ndarray:
        classes, codes = zip(*(targets.classes_and_codes(*named) for named in found), strict=True)
        self.classes_: Any = classes[0] if len(found) == 1 else list(classes)
        self._sizes = [len(labels) for labels in classes]
        return codes[0] if len(found) == 1 else np.stack(codes, 1)

    def _infer(self, recipe: Recipe, inputs: np.ndarray, observed: np.ndarray) -> None:
        is_single = len(self._sizes) == 1
        likelihood = likelihoods.Categorical() if is_single else _SeveralCategoricals(self._sizes)
        self.posterior_ = self._fitted(recipe, likelihood, sum(self._sizes), inputs, observed)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags
