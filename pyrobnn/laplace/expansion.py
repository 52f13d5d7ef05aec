"""The quadratic expansion of a model's unconstrained density around a mode.

    log Z = log p(data | z) + log p(z) + (D / 2) log 2π - ½ log |H|

Sites that are left out of z stay at the mode, and Z is conditional on them.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from pyrobnn.curvature import information, priors
from pyrobnn.curvature.measure import Measure, Sums
from pyrobnn.ensembles.fitter import Training
from pyrobnn.laplace.precision import Priors
from pyrobnn.posterior.methods.laplace import LaplaceDraws
from pyrobnn.posterior.storage import Contents
from pyrobnn.primitives import sites
from pyrobnn.primitives.sites import Site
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
        is_joint = prior.event_shape and priors.block_precisions(latents[name]) is None
        if is_joint or isinstance(prior, torch.distributions.Laplace | dist.AsymmetricLaplace):
            raise ValueError(
                f"Laplace needs a smooth prior, with independent entries or Gaussian blocks, and "
                f"{name!r} has {type(prior).__name__}. Use one such as priors.Normal or "
                "priors.StudentT, or leave it out with subset=."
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


def prior_terms(
    measure: Measure, names: Sequence[str], floored: bool = False
) -> tuple[float, Priors]:
    """The log prior of these sites at the mode, and each one's precision there.

    If `floored`, a heavy-tailed prior's precision is at least the square of its slope.
    """
    total, precisions = 0.0, {}
    for name in names:
        site = measure.sites[name]
        log_density, slope, precision = priors.expansion(site, measure.free[name])
        if not precision.isfinite().all():
            raise ValueError(f"The prior of {name!r} has no finite curvature at these weights.")
        is_uniform = bool((precision == precision.flatten()[0]).all())
        is_kronecker = measure.curvature == "kfac" and name not in measure.others
        if priors.independent_precision(site) is not None and is_kronecker and not is_uniform:
            raise ValueError(
                f"KFAC needs one prior scale for all of {name!r}. Use curvature='diagonal' or "
                "'full'."
            )
        if floored and (precision < 0).any():
            precision, is_uniform = precision.maximum(slope.square()), False
        total += log_density
        precisions[name] = precision.flatten()[0] if is_uniform else precision
    return total, precisions


def log_evidence(measure: Measure, log_joint: Tensor | float, log_determinant: Tensor) -> Tensor:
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
