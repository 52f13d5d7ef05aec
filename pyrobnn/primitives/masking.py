"""A distribution's density under masks and weights, whatever the masked entries hold.

Pyro computes a masked entry's density and then discards it, so a NaN or an impossible label there
spoils the gradient. Here such entries are replaced before the density is computed.
"""

import math
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from pyro.distributions import constraints
from torch import Tensor

Mask = Tensor | bool | None

_INDEPENDENT = (torch.distributions.Independent, dist.Independent)


class Weighted(dist.TorchDistribution):
    """`base_dist` with each entry's log density multiplied by its weight, for training alone."""

    arg_constraints: Any = {}  # noqa: RUF012

    def __init__(self, base_dist: Any, weights: Tensor) -> None:
        self.base_dist, self.weights = base_dist, weights
        super().__init__(base_dist.batch_shape, base_dist.event_shape, validate_args=False)

    @property
    def support(self) -> Any:
        return self.base_dist.support

    def expand(self, batch_shape: Any, _instance: Any = None) -> "Weighted":
        return Weighted(self.base_dist.expand(batch_shape), self.weights)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.weights * self.base_dist.log_prob(value)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.base_dist.sample(sample_shape)


class Entries(NamedTuple):
    """An observation, entry by entry. The mask and the weights fit the distribution's batch."""

    distribution: Any  # without `to_event`, `mask` or weights
    value: Tensor  # inside the support wherever it is masked
    mask: Mask
    weights: Tensor | None
    event_dims: int  # how many of the batch's last axes `to_event` has claimed

    def log_prob(self) -> Tensor:
        """One term for each entry, without its weight."""
        if self.mask is False:
            batch = self.value.shape[: self.value.dim() - len(self.distribution.event_shape)]
            shape = torch.broadcast_shapes(self.distribution.batch_shape, batch)
            return torch.zeros((), device=self.value.device).expand(shape)
        if isinstance(self.distribution, dist.NanMaskedMultivariateNormal):
            terms = _marginal_log_prob(self.distribution, self.value)
        else:
            terms = self.distribution.log_prob(self.value)
        return torch.where(self.mask, terms, 0.0) if isinstance(self.mask, Tensor) else terms

    def summed(self, terms: Tensor) -> Tensor:
        """From a term for each entry to one for each member of the site's own batch."""
        return dist.util.sum_rightmost(terms, self.event_dims)

    def spread(self, values: Any) -> Any:
        """The reverse of `summed`, for something that broadcasts."""
        return _padded(values, self.event_dims)

    def is_observed(self) -> Tensor:
        """For each number in the value, whether it is an observation."""
        seen = ~self.value.isnan().expand(
            torch.broadcast_shapes(self.value.shape, self.distribution.shape())
        )
        mask = True if self.mask is None else self.mask
        return seen & _padded(mask, len(self.distribution.event_shape))


def entries(distribution: Any, value: Tensor, mask: Mask = None) -> Entries:
    weights, event_dims = None, 0
    while True:
        if type(distribution) in _INDEPENDENT:
            dims = distribution.reinterpreted_batch_ndims
            mask, weights = _padded(mask, dims), _padded(weights, dims)
            event_dims += dims
        elif isinstance(distribution, dist.MaskedDistribution):
            mask = _both(mask, vars(distribution)["_mask"])
        elif isinstance(distribution, Weighted):
            weights = distribution.weights if weights is None else weights * distribution.weights
        else:
            break
        distribution = distribution.base_dist
    if isinstance(distribution, dist.NanMaskedNormal):
        mask, distribution = _both(mask, value.isfinite()), without_nan_mask(distribution)
    if isinstance(mask, Tensor) and not isinstance(distribution, dist.Unit | dist.Delta):
        by_number = _padded(mask, len(distribution.event_shape))
        value = torch.where(by_number, value, feasible_value(distribution, value))
    return Entries(distribution, value, mask, weights, event_dims)


def without_nan_mask(distribution: Any) -> Any:
    if isinstance(distribution, dist.NanMaskedNormal):
        return dist.Normal(distribution.loc, distribution.scale, validate_args=False)
    if isinstance(distribution, dist.NanMaskedMultivariateNormal):
        loc, root = distribution.loc, distribution.scale_tril
        return dist.MultivariateNormal(loc, scale_tril=root, validate_args=False)
    return distribution


def feasible_value(distribution: Any, like: Tensor) -> Tensor:
    """A value inside the support, with the dtype and the device of `like`."""
    if hasattr(distribution, "neutral_value"):
        return torch.tensor(distribution.neutral_value, dtype=like.dtype, device=like.device)
    support = distribution.support
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    zeros = torch.zeros(distribution.event_shape, dtype=like.dtype, device=like.device)
    if isinstance(support, type(constraints.one_hot)):
        return (torch.arange(zeros.shape[-1], device=like.device) == 0).to(like.dtype)
    if support is None or support.is_discrete:
        return zeros + getattr(support, "lower_bound", 0)
    try:
        return torch.distributions.transform_to(support)(zeros).detach().to(like.dtype)
    except NotImplementedError:
        return zeros


def _marginal_log_prob(normal: Any, value: Tensor) -> Tensor:
    """Without Pyro's loop over patterns: a missing number becomes a standard normal at zero."""
    seen = value.isfinite()
    residual = torch.where(seen, torch.where(seen, value, 0.0) - normal.loc, 0.0)
    identity = torch.eye(value.shape[-1], dtype=residual.dtype, device=residual.device)
    pairs = seen[..., :, None] & seen[..., None, :]
    root = torch.linalg.cholesky(torch.where(pairs, normal.covariance_matrix, identity))
    padded = dist.MultivariateNormal(torch.zeros_like(residual), scale_tril=root)
    return padded.log_prob(residual) + (~seen).to(residual).sum(-1) * (math.log(2 * math.pi) / 2)


def _padded(values: Any, dims: int) -> Any:
    return values[(..., *[None] * dims)] if isinstance(values, Tensor) else values


def _both(first: Mask, second: Mask) -> Mask:
    if first is False or second is False:
        return False
    if first is None or first is True:
        return second
    return first if second is None or second is True else first & second
