"""The values at which a model's latent sites start."""

import math
from collections.abc import Callable, Iterable

import torch
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyrobnn.primitives import sites
from pyrobnn.primitives.observations import CheckObservations
from pyrobnn.primitives.sites import Site
from pyrobnn.target import layout, roles

Start = Callable[[Site], Tensor]

_DRAWS_PER_MEDIAN = 5


def default_start(site: Site) -> Tensor:
    """The model's own suggestion, such as a network's weights, or else a typical prior value."""
    suggestion = site["infer"].get(sites.START)
    if suggestion is None:
        return typical_value(site)
    start = suggestion.detach().expand(site["fn"].shape()).clone()
    support = site["fn"].support
    if layout.is_real(support):
        return start
    bijection = layout.bijection(support)
    inside = layout.base_support(support).check(start)
    if bijection.codomain.event_dim:
        return start if inside.all() else typical_value(site)
    inside &= bijection.inv(start).isfinite()
    return torch.where(inside, start, typical_value(site).to(start))


def shuffled_start(site: Site) -> Tensor:
    """A new initialisation of a weight, from whatever scheme gave the network its own."""
    start = default_start(site)
    if not site["infer"].get(sites.IS_WEIGHT) or not layout.is_real(site["fn"].support):
        return start
    return shuffled(start)


def fresh_start(site: Site) -> Tensor:
    """As `shuffled_start`, but up to 2.5 times as large, within the prior's scale and He's.

    Fits from torch's small weights end in much the same mode. A weight whose prior comes from an
    earlier fit keeps its value.
    """
    if site["infer"].get(sites.IS_TRAINED):
        return default_start(site)
    start, scale = shuffled_start(site), getattr(sites.base_distribution(site["fn"]), "scale", None)
    is_weight = site["infer"].get(sites.IS_WEIGHT) and layout.is_real(site["fn"].support)
    if not is_weight or not isinstance(scale, Tensor) or start.min() * start.max() >= 0:
        return start
    limit = float(scale.detach().median())
    if start.dim() > 1:
        limit = min(limit, math.sqrt(2 / start[0].numel()))
    return start * (limit / start.square().mean().sqrt()).clamp(1, 2.5)


def shuffled(tensor: Tensor) -> Tensor:
    """Zeros keep their places: they may be a row of padding, or pruned."""
    order, is_set = torch.randperm(tensor.numel(), device=tensor.device), tensor != 0
    return tensor.masked_scatter(is_set, tensor.take(order)[is_set.take(order)])


def typical_value(site: Site) -> Tensor:
    """The median of a few prior draws: random, on the prior's scale, and out of its tails."""
    return _from_prior(site, _DRAWS_PER_MEDIAN)


def prior_draw(site: Site) -> Tensor:
    return _from_prior(site, 1)


def _from_prior(site: Site, draws: int) -> Tensor:
    prior = site["fn"]
    if prior.support.is_discrete:
        return prior.sample()
    bijection = layout.bijection(prior.support)
    try:
        free = bijection.inv(prior.sample((draws,))).median(0).values
    except NotImplementedError:  # an improper prior
        free = torch.rand(bijection.inverse_shape(prior.shape())) * 4 - 2
    return bijection(free.nan_to_num(0.0, 0.0, 0.0))


class StartAt(roles.MarkConditioned, CheckObservations):
    def __init__(self, start: Start, targets: Iterable[str]) -> None:
        super().__init__()
        self._start, self._targets = start, set(targets)

    def _pyro_sample(self, msg: Site) -> None:
        super()._pyro_sample(msg)
        if msg["value"] is None and not site_is_subsample(msg) and msg["name"] not in self._targets:
            with torch.no_grad():
                value = self._start(msg).detach().clone()
            # A gradient marks everything that is computed from a latent value.
            msg["value"] = value.requires_grad_(value.is_floating_point())
