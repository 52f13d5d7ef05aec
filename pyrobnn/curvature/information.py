"""The information in each row's observations, as a sum of outer products.

A column is a pair (s, w) with one entry for each row, and the information is Σ w² ∇s ∇sᵀ over
columns. In a family's natural parameter, Fisher's information is the generalised Gauss-Newton one.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch import distributions as td

from pyrobnn import sites
from pyrobnn.sites import Site

Column = tuple[Tensor, Tensor]

_FAMILIES = (td.Normal, td.Categorical, td.Bernoulli, td.Poisson)


def check_likelihood(site: Site, plate: str, is_empirical: bool) -> None:
    name, given = site["name"], site["fn"]
    if not sites.is_data(site) or sites.plate_frame(site, plate) is None:
        raise ValueError(
            f"Laplace cannot take the curvature of {name!r}: every observation must be inside the "
            f"plate {plate!r}, and none may be a factor."
        )
    while isinstance(given, td.Independent):
        given = given.base_dist
    if not is_empirical and not isinstance(given, _FAMILIES):
        raise ValueError(
            f"Laplace has no Gauss-Newton matrix for the {type(given).__name__.lstrip('_')} "
            f"likelihood at {name!r}; it has one for Normal, Categorical, Bernoulli and Poisson "
            "targets. information='empirical' takes any likelihood."
        )


def columns(observed: Iterable[Site], plate: str, is_empirical: bool) -> Iterator[Column]:
    total: Any = 0
    for site in observed:
        if is_empirical:
            terms = site["fn"].log_prob(site["value"])
            total = total + _by_row(site, terms * _root_of_weight(site, terms), plate).sum(1)
            continue
        for value, weight in _fisher(sites.base_distribution(site["fn"])):
            weight = weight * _root_of_weight(site, value)
            values, weights = (_by_row(site, part, plate).unbind(1) for part in (value, weight))
            yield from zip(values, weights, strict=True)
    if is_empirical:
        yield total, torch.ones_like(total)


def _fisher(family: Any) -> Iterator[Column]:
    if isinstance(family, td.Normal):
        yield family.loc, 1 / family.scale
        yield family.scale, math.sqrt(2) / family.scale
    elif isinstance(family, td.Poisson):
        yield family.rate, family.rate.rsqrt()
    elif isinstance(family, td.Bernoulli):
        yield family.logits, _root_of_variance(family.logits)
    else:
        # A choice of class is a chain of yes-or-no choices, which takes one column fewer.
        logits = family.logits
        for index in range(logits.shape[-1] - 1):
            own, later = logits[..., index], logits[..., index + 1 :].logsumexp(-1)
            yield own - later, ((own + later - logits[..., index:].logsumexp(-1)) / 2).exp()


def _root_of_variance(logits: Tensor) -> Tensor:
    half = (-logits.abs() / 2).exp()
    return half / (1 + half.square())


def _root_of_weight(site: Site, like: Tensor) -> Tensor:
    """Of the site's own scale and mask, in the shape of `like`."""
    batch = site["fn"].batch_shape
    weight: Tensor = dist.util.scale_and_mask(like.new_ones(batch), site["scale"], site["mask"])
    return weight.sqrt().reshape(*batch, *[1] * (like.dim() - len(batch))).expand_as(like)


def _by_row(site: Site, values: Tensor, plate: str) -> Tensor:
    rows_first = values.movedim(len(site["fn"].batch_shape) + sites.plate_frame(site, plate).dim, 0)
    return rows_first.reshape(len(rows_first), -1)
