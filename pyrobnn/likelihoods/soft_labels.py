"""Targets that give each class a probability."""

from typing import Any

import pyro.distributions as dist
import torch
from pyro.distributions import constraints
from torch import Tensor
from torch.nn.functional import logsigmoid

from pyrobnn.core import checks
from pyrobnn.primitives import sites

_SLACK = 0.01  # in the sum of a row; probabilities are often rounded


class SoftLabels(dist.TorchDistribution, sites.Indirect):
    """Minus the cross-entropy from the given probabilities to a categorical or a Bernoulli."""

    arg_constraints: Any = {}  # noqa: RUF012
    has_fisher_of_base = True

    def __init__(self, base_dist: Any) -> None:
        self.base_dist, self._classes = base_dist, sites.base_distribution(base_dist)
        self.is_binary = isinstance(self._classes, torch.distributions.Bernoulli)
        event = () if self.is_binary else self._classes.param_shape[-1:]
        super().__init__(base_dist.batch_shape, torch.Size(event), validate_args=False)

    @property
    def support(self) -> Any:
        return constraints.unit_interval if self.is_binary else constraints.simplex

    def expand(self, batch_shape: Any, _instance: Any = None) -> "SoftLabels":
        return SoftLabels(self.base_dist.expand(batch_shape))

    def by_class(self, value: Tensor) -> Tensor:
        return torch.stack([1 - value, value], -1) if self.is_binary else value

    def log_prob(self, value: Tensor) -> Tensor:
        return self.of_shares(self.by_class(value))

    def of_shares(self, shares: Tensor) -> Tensor:
        logits = self._classes.logits
        logs = logsigmoid(torch.stack([-logits, logits], -1)) if self.is_binary else logits
        return (shares * logs.clamp(min=torch.finfo(logs.dtype).min)).sum(-1)

    def check(self, value: Tensor, subject: str) -> None:
        shares = self.by_class(value)

        def message(invalid: Tensor) -> str:
            index = checks.first_index(invalid)
            found = f"{subject} has {value[index].tolist()} at index {list(index)}"
            if self.is_binary:
                return f"{found}, but a soft label is a probability."
            return (
                f"{found}. Its shape {tuple(value.shape)} is that of soft labels, which are "
                f"probabilities that sum to 1; plain labels have shape {tuple(value.shape[:-1])}."
            )

        checks.require(
            lambda: (shares >= 0).all(-1) & ((shares.sum(-1) - 1).abs() <= _SLACK), message
        )


class Tilted(dist.TorchDistribution, sites.Penalised):
    """Soft labels with each class's share times its weight, and normalised again."""

    arg_constraints: Any = {}  # noqa: RUF012
    has_fisher_of_base = True

    def __init__(self, base_dist: SoftLabels, weights: Tensor) -> None:
        self.base_dist, self._weights = base_dist, weights
        super().__init__(base_dist.batch_shape, base_dist.event_shape, validate_args=False)

    @property
    def support(self) -> Any:
        return self.base_dist.support

    def expand(self, batch_shape: Any, _instance: Any = None) -> "Tilted":
        return Tilted(self.base_dist.expand(batch_shape), self._weights)

    def total_weight(self, value: Tensor) -> Tensor:
        return (self.base_dist.by_class(value) * self._weights).sum(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        total = self.total_weight(value).clamp(min=torch.finfo(value.dtype).tiny)
        shares = self.base_dist.by_class(value) * self._weights / total[..., None]
        terms: Tensor = self.base_dist.of_shares(shares)
        return terms
