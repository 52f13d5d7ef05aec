"""A mixture of diagonal Gaussians over a whole tensor."""

from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor


def component_log_probs(value: Tensor, locs: Tensor, scales: Tensor) -> Tensor:
    """(..., components), for `locs` and `scales` of shape (components, *event)."""
    axes = locs.dim() - 1
    normal = dist.Normal(locs, scales, validate_args=False).to_event(axes)
    terms: Tensor = normal.log_prob(value.unsqueeze(-1 - axes))
    return terms


class GaussianMixture(dist.TorchDistribution):
    """torch's own mixture declares a support that has no map to the real line."""

    arg_constraints: Any = {}  # noqa: RUF012

    def __init__(self, logits: Tensor, locs: Tensor, scales: Tensor) -> None:
        self.log_shares, self.locs, self.scales = logits.log_softmax(-1), locs, scales
        super().__init__(logits.shape[:-1], locs.shape[1:], validate_args=False)

    @property
    def support(self) -> Any:
        return dist.constraints.independent(dist.constraints.real, len(self.event_shape))

    def expand(self, batch_shape: Any, _instance: Any = None) -> "GaussianMixture":
        return GaussianMixture(self.log_shares.expand(*batch_shape, -1), self.locs, self.scales)

    def log_prob(self, value: Tensor) -> Tensor:
        return (self.log_shares + component_log_probs(value, self.locs, self.scales)).logsumexp(-1)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        chosen = dist.Categorical(logits=self.log_shares).sample(sample_shape)
        return torch.normal(self.locs[chosen], self.scales[chosen])
