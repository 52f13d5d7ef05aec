"""The curvature of a site's prior."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch import distributions as td

from pyrobnn.core.devices import precise
from pyrobnn.distributions import CorrelatedFilterNormal
from pyrobnn.primitives import sites
from pyrobnn.primitives.sites import Site
from pyrobnn.target import layout


def independent_precision(site: Site) -> Tensor | None:
    """Each entry's, if the prior is a Gaussian with independent entries."""
    prior = sites.base_distribution(site["fn"])
    return prior.scale.expand(site["value"].shape) ** -2 if isinstance(prior, td.Normal) else None


def block_precisions(site: Site) -> Tensor | None:
    """(blocks, k, k), if the prior is a Gaussian with independent runs of k correlated entries."""
    prior = sites.base_distribution(site["fn"])
    if not isinstance(prior, td.MultivariateNormal | CorrelatedFilterNormal):
        return None
    root = precise(prior.scale_tril.detach())
    size, batch = root.shape[-1], site["value"].shape[:-1]
    blocks = torch.cholesky_inverse(root)
    blocks = blocks if blocks.dim() == 2 else blocks.expand(*batch, size, size).flatten(0, -3)
    return blocks.expand(site["value"].numel() // size, size, size)


class Expansion(NamedTuple):
    log_density: float
    slope: Tensor
    precision: Tensor  # the diagonal of minus the Hessian, which heavy tails make negative


@torch.enable_grad()
def expansion(site: Site, free: Tensor) -> Expansion:
    """Of the prior over the site's unconstrained values, at `free`."""
    bijection, free = layout.bijection(site["fn"].support), free.detach().requires_grad_()
    value = bijection(free)
    term = sites.log_density({**site, "value": value})
    term = term + bijection.log_abs_det_jacobian(free, value).sum()
    (slope,) = torch.autograd.grad(term + 0 * free.square().sum(), free, create_graph=True)
    if (blocks := block_precisions(site)) is None:
        precision = -precise(torch.autograd.grad(slope.sum(), free)[0])
    else:
        precision = blocks.diagonal(0, 1, 2).reshape(free.shape)
    return Expansion(float(term.detach()), precise(slope.detach()), precision)
