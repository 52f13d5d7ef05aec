"""Pyro's two common ELBOs as pure tensor functions: their own code reads values as it goes."""

from contextlib import suppress
from typing import Any

import pyro
from pyro.infer import Trace_ELBO, TraceMeanField_ELBO
from torch import Tensor
from torch.distributions import kl_divergence

from pyrobnn.core.calls import Call, Model
from pyrobnn.engine.recorder import UntraceableError
from pyrobnn.primitives import sites
from pyrobnn.svi.terms import Sites, checked_log_density, run_particle


def stock_loss(elbo: Any, model: Model, guide: Model, call: Call) -> Tensor:
    """What `elbo.differentiable_loss` gives from the same random numbers."""
    if type(elbo) not in (Trace_ELBO, TraceMeanField_ELBO):
        raise UntraceableError(
            f"its loss is {getattr(elbo, '__name__', type(elbo).__name__)}; only pyrobnn.ELBO, "
            "Trace_ELBO and TraceMeanField_ELBO compile"
        )
    repeats = elbo.num_particles
    if elbo.vectorize_particles and repeats > 1:
        plate = pyro.plate("num_particles_vectorized", repeats, dim=-elbo.max_plate_nesting)
        model, guide, repeats = plate(model), plate(guide), 1
    terms: list[Tensor] = []
    for _ in range(repeats):
        model_sites, guide_sites = run_particle(model, guide, call)
        for name, site in guide_sites.items():
            if not site["fn"].has_rsample:
                raise UntraceableError(f"the guide's site {name!r} is not reparameterised")
        terms += site_terms(model_sites, guide_sites, type(elbo) is TraceMeanField_ELBO).values()
    loss: Tensor = sum(terms[1:], terms[0]) / elbo.num_particles
    return loss


def site_terms(model_sites: Sites, guide_sites: Sites, uses_kl: bool) -> dict[str, Tensor]:
    terms = {}
    for name in {**model_sites, **guide_sites}:
        p, q = model_sites.get(name), guide_sites.get(name)
        if uses_kl and p and q and not p["is_observed"]:
            with suppress(NotImplementedError):
                terms[name] = sites.weighted_sum(q, kl_divergence(q["fn"], p["fn"]))
                continue
        terms[name] = (sites.log_density(q) if q else 0) - (checked_log_density(p) if p else 0)  # type: ignore[assignment]
    return terms
