"""The negative ELBO of one particle, site by site."""

from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.guide import GuideMessenger
from torch import Tensor
from torch.distributions import kl_divergence

from pyrobnn.core import checks, randomness
from pyrobnn.core.calls import Call, Model, unwrap
from pyrobnn.distributions.matrix_normal import MatrixNormal
from pyrobnn.models import BNN
from pyrobnn.primitives import sites
from pyrobnn.primitives.layer_rules import RuleCoverage
from pyrobnn.primitives.observations import check_observation
from pyrobnn.primitives.sites import Site
from pyrobnn.target import layout
from pyrobnn.target.enumeration import Enumerate, Summed
from pyrobnn.target.pyro_modules import traced_with_rules
from pyrobnn.target.structure import inspect_model
from pyrobnn.target.trial_runs import check_enumeration

Sites = dict[str, Site]

_MOST_PAIRS = 8  # of a model and a guide, which one loss serves in turn


def run_particle(
    model: Model, guide: Model, call: Call, inner: Any = None, coverage: RuleCoverage | None = None
) -> tuple[Sites, Sites]:
    """The sites of the model at the guide's draw and under the handler `inner`, and the guide's.

    With `coverage`, the guide's layer rules apply to the weights of a `PyroModule` too.
    """
    if isinstance(guide, GuideMessenger):  # it runs the model itself
        call(guide)
        model_trace, guide_trace = guide.get_traces()
    else:
        with poutine.trace() as guide_tracer:
            call(guide)
        guide_trace = guide_tracer.trace
        handlers = [poutine.replay(trace=guide_trace), inner or nullcontext()]
        has_rules = any(sites.LAYER_RULE in s["infer"] for _, s in sites.sample_sites(guide_trace))
        if coverage and has_rules and not isinstance(model, BNN):
            model_trace = traced_with_rules(model, call, handlers, coverage)
        else:
            with poutine.trace() as model_tracer, handlers[0], handlers[1]:
                call(model)
            model_trace = model_tracer.trace
    model_sites = dict(sites.sample_sites(model_trace))
    for name, site in model_sites.items():
        if sites.is_data(site):
            check_observation(name, site)
    return model_sites, dict(sites.sample_sites(guide_trace))


class Particle(NamedTuple):
    model_sites: Sites  # without those that are summed out
    guide_sites: Sites
    enumeration: Enumerate


@dataclass
class _Known:
    """What has been learned of one model with one guide."""

    pair: tuple[Model, Model]
    summed: Summed = field(default_factory=Summed)
    coverage: RuleCoverage = field(default_factory=RuleCoverage)


class Particles:
    """Runs a guide and its model, summing out the sites that the guide can leave to the model."""

    def __init__(self) -> None:
        self._known: deque[_Known] = deque(maxlen=_MOST_PAIRS)

    def __reduce__(self) -> Any:
        return Particles, ()

    def __call__(self, model: Model, guide: Model, call: Call) -> Particle:
        pair = model, unwrap(guide)
        if not any(known.pair == pair for known in self._known):
            self._known.append(_Known(pair))
        known = next(known for known in self._known if known.pair == pair)
        if not checks.are_immediate() or isinstance(guide, GuideMessenger):
            return _run(model, guide, call, known)
        random_state = randomness.global_states()
        particle = _run(model, guide, call, known)
        if not (missing := _missing(particle.model_sites, particle.guide_sites)):
            return particle
        summable = inspect_model(model, call).summed
        discrete, unread = (
            tuple(name for name in names if name not in particle.guide_sites)
            for names in (summable.discrete, summable.unread)
        )
        summed = Summed(discrete, unread, summable.nesting)
        if not missing.issubset(summed.names):
            return particle
        check_enumeration(model, call, summed)
        known.summed = summed
        randomness.restore(random_state)
        return _run(model, guide, call, known)


def _run(model: Model, guide: Model, call: Call, known: _Known) -> Particle:
    enumeration = Enumerate(known.summed)
    with checks.assigned(sites.in_own_loss, True):
        inner = enumeration if known.summed else None
        found, drawn = run_particle(model, guide, call, inner, known.coverage)
    left_out = {*enumeration.variables, *known.summed.unread} - drawn.keys()
    return Particle({n: s for n, s in found.items() if n not in left_out}, drawn, enumeration)


def loss_terms(
    particle: Particle, kl_weight: float | Tensor, temperature: float | Tensor | None
) -> dict[str, Tensor]:
    """Terms of -E log p(data | z) + kl_weight (KL + (1 - temperature) H).

    H is the guide's entropy over the unconstrained values. `None` stands for temperature 1.
    """
    model_sites, guide_sites, enumeration = particle
    check_pairing(model_sites, guide_sites)
    in_closed_form = set(_with_ordered_parents(model_sites, guide_sites))
    readers = {name: site for name, site in model_sites.items() if enumeration.is_read_by(site)}
    terms = {}
    for name in {**model_sites, **guide_sites}:
        p: Site = model_sites.get(name)
        q: Site = guide_sites.get(name)
        if p is not None and p["is_observed"]:
            is_idle = p["mask"] is False or p["infer"].get(sites.IS_CORRECTION)
            if not is_idle and name not in readers:
                terms[name] = -checked_log_density(p)
            continue
        if sites.STAND_IN in q["infer"]:
            stand_in, draw = q["infer"][sites.STAND_IN]
            q, p = {**q, "fn": stand_in, "value": draw}, {**p, "value": draw}
        if sites.IS_READ in q["infer"]:
            q = {**q, "mask": p["mask"]}
            if not q["infer"][sites.IS_READ]:
                # The guide of these missing values follows the fit, and tells it nothing.
                p = {**p, "fn": dist.util.detach(p["fn"])}
        if p is None or name in readers:  # the former: an auxiliary site or a factor of the guide
            divergence = sites.log_density(q)
        else:
            divergence = _divergence(q, p, name in in_closed_form)
        if temperature is not None and name != sites.BACKBONE_PRIOR:
            divergence = divergence + (1 - temperature) * _unconstrained_entropy(q, p)
        terms[name] = kl_weight * divergence
    for name, log_density in enumeration.log_densities(readers).items():
        weight = 1 if readers[name]["is_observed"] else kl_weight
        terms[name] = terms.get(name, 0) - weight * log_density
    return terms


def checked_log_density(site: Site) -> Tensor:
    """The log density, or NaN for probabilities out of range, which torch would clamp."""
    base = sites.base_distribution(site["fn"])
    given = next((key for key in vars(base) if key in ("probs", "logits")), None)
    term = sites.log_density(site)
    if given != "probs":
        return term
    return torch.where(((base.probs >= 0) & (base.probs <= 1)).all(), term, torch.nan)


def _missing(model_sites: Sites, guide_sites: Sites) -> set[str]:
    return {n for n, site in model_sites.items() if not site["is_observed"]} - guide_sites.keys()


def check_pairing(model_sites: Sites, guide_sites: Sites) -> None:
    latent = {name for name, site in model_sites.items() if not site["is_observed"]}
    if missing := _missing(model_sites, guide_sites):
        raise ValueError(
            f"The guide does not sample {sorted(missing)}. If these are targets, pass their "
            "observations. Only a site with finitely many values is summed out instead."
        )
    for name, site in guide_sites.items():
        if site["is_observed"]:
            continue
        if name not in latent and not site["infer"].get("is_auxiliary"):
            raise ValueError(
                f"The guide samples {name!r}, which is not a latent site of the model. If it is "
                "the target, the guide was first called without observations: make a new one."
            )
        if not site["fn"].has_rsample:
            raise ValueError(
                f"The guide's site {name!r} has no reparameterised sampler, which pyrobnn.ELBO "
                "needs. Leave a discrete site out of the guide, so that it is summed out, or use "
                "pyro.infer.TraceGraph_ELBO or TraceEnum_ELBO."
            )
        if name in latent and site["fn"].shape() != (shape := sites.plain_shape(model_sites[name])):
            raise ValueError(
                f"Site {name!r} has shape {tuple(shape)} in the model and "
                f"{tuple(site['fn'].shape())} in the guide."
            )


def _with_ordered_parents(model_sites: Sites, guide_sites: Sites) -> Iterator[str]:
    """Sites whose prior cannot depend on anything that the guide draws from them."""
    position, latest = {name: index for index, name in enumerate(guide_sites)}, -1
    for name, site in model_sites.items():
        if not site["is_observed"]:
            if position[name] > latest:
                yield name
            latest = max(latest, position[name])


def _divergence(q: Site, p: Site, may_be_exact: bool) -> Tensor:
    # Pyro's KL from a Delta drops the Jacobian that autoguides keep in its log density.
    is_point = isinstance(sites.base_distribution(q["fn"]), dist.Delta)
    same_weight = all(_same(q[key], p[key]) for key in ("scale", "mask"))
    if may_be_exact and same_weight and not is_point:
        try:
            return sites.weighted_sum(p, kl_divergence(q["fn"], p["fn"]))
        except NotImplementedError:
            pass  # no closed form: the sampled difference has the same expectation
    return sites.log_density(q) - sites.log_density(p)


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return first is second
    return bool(first == second)


def _unconstrained_entropy(q: Site, p: Site | None) -> Tensor:
    is_gaussian = type(sites.base_distribution(q["fn"])) in (dist.Normal, MatrixNormal)
    if is_gaussian and not isinstance(q["fn"], dist.MaskedDistribution):
        entropy = sites.weighted_sum(q, q["fn"].entropy())
    else:
        entropy = -sites.log_density(q)
    if p is None or layout.is_real(p["fn"].support):
        return entropy
    bijection = layout.bijection(p["fn"].support)
    jacobian = bijection.log_abs_det_jacobian(bijection.inv(q["value"]), q["value"])
    per_batch = dist.util.sum_rightmost(jacobian, jacobian.dim() - len(q["fn"].batch_shape))
    return entropy - sites.weighted_sum(q, per_batch)
