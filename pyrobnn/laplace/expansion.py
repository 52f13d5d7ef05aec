"""The quadratic expansion of a model's unconstrained density around a mode.

    log Z = log p(data | z) + log p(z) + (D / 2) log 2π - ½ log |H|

Sites that are left out of z stay at the mode, and Z is conditional on them.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pyrobnn.curvature import information
from pyrobnn.curvature.measure import Measure, Sums
from pyrobnn.ensembles.fitter import Training
from pyrobnn.laplace.precision import Priors
from pyrobnn.posterior.methods.laplace import LaplaceDraws
from pyrobnn.posterior.storage import Contents
from pyrobnn.primitives import sites
from pyrobnn.primitives.sites import Site
from pyrobnn.target import layout
from pyrobnn.target.potential import Potential


def check_model(potential: Potential, names: Sequence[str], is_empirical: bool) -> None:
    structure, latents = potential.structure, potential.structure.latents
    if structure.summed.discrete:
        raise ValueError(
            f"Laplace cannot take the curvature of a sum over {list(structure.summed.discrete)}. "
            "Use a guide, a kernel or an Ensemble, or write the sum as a MixtureSameFamily."
        )
    masks = [sites.entries(site).mask for site in structure.observed.values()]
    if masks and all(mask is False for mask in masks):
        raise ValueError(
            "Masked with False, the observations give Laplace no curvature to measure."
        )
    for name, site in structure.samples.items():
        if name in structure.observed or sites.is_factor(site):
            information.check_likelihood(site, potential.plate, is_empirical)
        elif name not in structure.summed.unread and not sites.is_deterministic(site):
            _check_independent(site, latents)
    for name in names:
        prior = sites.base_distribution(latents[name]["fn"])
        is_plain = isinstance(prior, torch.distributions.Normal)
        if not is_plain and (prior.event_shape or layout.is_real(prior.support)):
            raise ValueError(
                f"Laplace needs independent Gaussian priors, and {name!r} has "
                f"{type(prior).__name__}. Use priors.Normal, or leave it out with subset=."
            )


def _check_independent(site: Site, latents: dict[str, Site]) -> None:
    density = site["fn"].log_prob(site["value"].detach()).sum()
    if not density.requires_grad:
        return
    values = [other["value"] for other in latents.values()]
    slopes = torch.autograd.grad(density, values, allow_unused=True, retain_graph=True)
    if parents := [name for name, slope in zip(latents, slopes, strict=True) if slope is not None]:
        raise ValueError(
            f"Laplace cannot use the hierarchical prior of {site['name']!r}, which depends on "
            f"{parents}: the joint mode says little of it. Use priors.Normal, and let "
            "selection.learn_prior choose its scale; of a learned mixture, use one of its "
            "components."
        )


def prior_terms(measure: Measure, names: Sequence[str]) -> tuple[Any, Priors]:
    """The log prior of these sites at the mode, and each one's precision there."""
    total, precisions = 0.0, {}
    for name in names:
        site, free = measure.sites[name], measure.free[name].detach().requires_grad_()
        bijection = layout.bijection(site["fn"].support)
        with torch.enable_grad():
            value = bijection(free)
            term = sites.log_density({**site, "value": value})
            term = term + bijection.log_abs_det_jacobian(free, value).sum()
            (slope,) = torch.autograd.grad(term + 0 * free.square().sum(), free, create_graph=True)
            precision = -torch.autograd.grad(slope.sum(), free)[0].double()
        is_uniform = bool((precision == precision.flatten()[0]).all())
        if not is_uniform and measure.curvature == "kfac" and name not in measure.others:
            raise ValueError(
                f"KFAC needs one prior scale for all of {name!r}. Use curvature='diagonal' or "
                "'full'."
            )
        total += float(term.detach())
        precisions[name] = precision.flatten()[0] if is_uniform else precision
    return total, precisions


def log_evidence(measure: Measure, log_joint: Any, log_determinant: Tensor) -> Tensor:
    size = sum(measure.free[name].numel() for name in measure.names)
    evidence: Tensor = log_joint + (size * math.log(2 * math.pi) - log_determinant) / 2
    return evidence


def contents(
    descent: Training, source: LaplaceDraws, sums: Sums, settings: dict[str, Any]
) -> Contents:
    """`settings` gains what tells one training set's targets from another's."""
    count, squares, *others = sums.target_fingerprint.tolist()
    targets = {"num_targets": int(count), "target_squares": squares, "target_sums": others}
    found = descent.members.contents(descent.values(), "laplace", source)
    return replace(found, settings=settings | targets)
