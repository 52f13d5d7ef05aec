"""A distribution with extra zeros."""

from typing import Any

import pyro.distributions as dist
import torch
from pyro.distributions import constraints
from torch import Tensor
from torch.nn.functional import logsigmoid


class ZeroInflated(dist.TorchDistribution):
    """Zero with probability sigmoid(`gate_logits`), and otherwise a draw of `base_dist`.

    Pyro's own adds a density to a probability where `base_dist` is continuous.
    """

    arg_constraints: Any = {"gate_logits": constraints.real}  # noqa: RUF012

    def __init__(self, base_dist: Any, gate_logits: Tensor, validate_args: Any = False) -> None:
        batch = torch.broadcast_shapes(base_dist.batch_shape, gate_logits.shape)
        self.base_dist = base_dist if base_dist.batch_shape == batch else base_dist.expand(batch)
        self.gate_logits = gate_logits.expand(batch)
        super().__init__(batch, validate_args=False)

    @property
    def support(self) -> Any:
        support = self.base_dist.support
        return constraints.nonnegative if support is constraints.positive else support

    def expand(self, batch_shape: Any, _instance: Any = None) -> "ZeroInflated":
        return ZeroInflated(self.base_dist, self.gate_logits.expand(batch_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        is_zero, closed = value == 0, logsigmoid(self.gate_logits)
        is_count = self.base_dist.support.is_discrete
        drawn = self.base_dist.log_prob(value if is_count else torch.where(is_zero, 1.0, value))
        drawn = drawn + logsigmoid(-self.gate_logits)
        return torch.where(is_zero, torch.logaddexp(closed, drawn) if is_count else closed, drawn)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        drawn = self.base_dist.sample(sample_shape)
        return torch.where(torch.rand_like(drawn) < self.gate_logits.sigmoid(), 0.0, drawn)

    @property
    def mean(self) -> Tensor:
        return (-self.gate_logits).sigmoid() * self.base_dist.mean

    @property
    def variance(self) -> Tensor:
        base, gate = self.base_dist, self.gate_logits.sigmoid()
        return (1 - gate) * (base.variance + gate * base.mean.square())
