"""The information in each row's observations, as a sum of outer products.

A column is a pair (s, w) with one entry for each row, and the information is Σ w² ∇s ∇sᵀ over
columns. In a family's natural parameter, Fisher's information is the generalised Gauss-Newton one.

`columns` gives it in closed form, `rooted_log_density` estimates it in one backward pass, and
`expected_loss` serves a family with a KL but no columns.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from pyro.distributions.util import detach, scale_and_mask
from torch import Tensor
from torch import distributions as td

from pyrobnn.primitives import sites
from pyrobnn.primitives.sites import Site

Column = tuple[Tensor, Tensor]

_FAMILIES = (td.Normal, td.Categorical, td.Bernoulli, td.Poisson)


def check_likelihood(site: Site, plate: str, is_empirical: bool) -> None:
    name, given = site["name"], _family(sites.entries(site).distribution)
    if sites.plate_frame(site, plate) is None:
        raise ValueError(
            f"Laplace cannot take the curvature of {name!r}: every observation and every factor "
            f"must be inside the plate {plate!r}, or the one that data_plate= names."
        )
    if not is_empirical and not isinstance(given, _FAMILIES):
        kind = "factor" if sites.is_factor(site) else f"{type(given).__name__} likelihood"
        raise ValueError(
            f"Laplace has no Gauss-Newton matrix for the {kind.lstrip('_')} at {name!r}; it has "
            "one for Normal, Categorical, Bernoulli and Poisson targets. information='empirical' "
            "takes any likelihood."
        )


def columns(observed: Iterable[Site], plate: str, is_empirical: bool) -> Iterator[Column]:
    total: Any = 0
    for site in observed:
        found = sites.entries(site)
        if is_empirical:
            terms = found.log_prob()
            total = total + _by_row(site, terms * _root_of_weight(site, terms), plate).sum(1)
            continue
        for value, weight in _fisher(_family(found.distribution)):
            weight = weight * _root_of_weight(site, value)
            values, weights = (_by_row(site, part, plate).unbind(1) for part in (value, weight))
            yield from zip(values, weights, strict=True)
    if is_empirical:
        yield total, torch.ones_like(total)


def projected(exact: Iterable[Column]) -> Iterator[Column]:
    """One column with the same information on average: their sum, with a random sign for each."""
    values, weights = (torch.stack(part) for part in zip(*exact, strict=True))
    signs = 2 * torch.randint_like(weights, 2) - 1
    total = (values * weights.detach() * signs).sum(0)
    yield total, torch.ones_like(total)


def rooted_log_density(site: Site, draws_labels: bool) -> Tensor:
    """The log density with the root of each entry's weight, so that squares have the weight."""
    found = sites.entries(site)
    if draws_labels and not sites.is_factor(site):
        family = _family(found.distribution)
        if isinstance(family, sites.Indirect):
            raise ValueError(
                "fisher='true' draws labels from the model, which does not say how they are "
                "censored. Use fisher='empirical'."
            )
        found = found._replace(distribution=family, value=family.sample())
    terms = found.log_prob()
    return (terms * _root_of_weight(site, terms)).sum()


def expected_loss(site: Site) -> Tensor:
    """A loss whose Hessian is the Fisher information, or else the observed information.

    It leaves out the factor that scales a batch up.
    """
    found, batch_factor = sites.entries(site), sites.plate_factor(site, sites.DATA_PLATE)
    try:
        terms = td.kl_divergence(detach(found.distribution), found.distribution)
    except NotImplementedError:
        return -sites.log_density(site) / batch_factor
    terms = terms if found.weights is None else terms * found.weights
    weighted: Tensor = scale_and_mask(terms, found.spread(site["scale"]), found.mask)
    return weighted.sum() / batch_factor


def input_weights(observed: Sequence[Site], plate: str, has_slope: Tensor) -> Tensor | None:
    """How much each of a layer's (rows, positions) counts, or `None` if they all count alike.

    A position counts as its row does, unless a mask has left it without a slope.
    """
    uneven = [
        site
        for site in observed
        if sites.plate_frame(site, plate) and sites.is_data(site) and site["mask"] is not False
    ]
    if not any(map(_is_uneven, uneven)) or any(_has_factor(s, plate) for s in observed):
        return None
    roots = (_root_of_weight(site, sites.entries(site).log_prob().detach()) for site in uneven)
    entries = torch.cat([_by_row(s, r, plate) for s, r in zip(uneven, roots, strict=True)], 1) ** 2
    shape = has_slope.shape
    if len(entries) != shape[0]:
        return None
    weights = (entries.sum(1) / (entries > 0).sum(1).clamp(min=1)).detach()[:, None].expand(shape)
    if entries.shape[1] == 1 or shape[1] == 1:
        return weights
    return weights * (has_slope | (entries > 0).all(1, keepdim=True))


def _is_uneven(site: Site) -> bool:
    found = sites.entries(site)
    has_scales = torch.is_tensor(site["scale"]) and site["scale"].numel() > 1
    return has_scales or any(map(torch.is_tensor, (found.mask, found.weights)))


def _has_factor(site: Site, plate: str) -> bool:
    return sites.is_factor(site) and bool(sites.plate_frame(site, plate))


def _family(distribution: Any) -> Any:
    while getattr(distribution, "has_fisher_of_base", False):
        distribution = distribution.base_dist
    return distribution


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
    """Of the site's scale, masks and weights, for `like` with an entry for each of its entries."""
    found = sites.entries(site)
    weights = torch.ones_like(like) * (1.0 if found.weights is None else found.weights)
    weighted: Tensor = scale_and_mask(weights, found.spread(site["scale"]), found.mask)
    return weighted.sqrt()


def _by_row(site: Site, values: Tensor, plate: str) -> Tensor:
    rows_first = values.movedim(len(site["fn"].batch_shape) + sites.plate_frame(site, plate).dim, 0)
    return rows_first.reshape(len(rows_first), -1)
