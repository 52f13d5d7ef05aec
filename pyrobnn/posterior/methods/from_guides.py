"""From any guide to a source of draws."""

from collections.abc import Mapping
from contextlib import suppress
from contextvars import ContextVar
from operator import attrgetter
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.distributions import constraints
from pyro.infer import autoguide
from torch.utils.weak import WeakIdKeyDictionary

from pyrobnn.core import checks
from pyrobnn.core.calls import Call
from pyrobnn.diagnostics.losses import LossCourse
from pyrobnn.engine.batching import in_turn
from pyrobnn.engine.reachable import reachable_modules
from pyrobnn.posterior.sources import (
    GaussianDraws,
    NoSites,
    Parametric,
    Product,
    Source,
    StoredDraws,
)
from pyrobnn.primitives import sites
from pyrobnn.target.frozen import evaluating
from pyrobnn.target.layout import Layout
from pyrobnn.target.subsamples import (
    ChosenRows,
    Indices,
    over_all_rows,
    plate_axes,
    subsampled_frames,
    whole_shape,
)

_held_out: ContextVar[bool] = ContextVar("held_out", default=False)
_fits = WeakIdKeyDictionary()
_JOINT_GAUSSIANS = (
    autoguide.AutoDiagonalNormal,
    autoguide.AutoLowRankMultivariateNormal,
    autoguide.AutoMultivariateNormal,
)


def held_out_rows() -> Any:
    """A context in which the data are not training data: no guide may learn from them."""
    return checks.assigned(_held_out, True)


def are_rows_held_out() -> bool:
    return _held_out.get()


def note_fit(guide: Any, course: LossCourse, parameters: int) -> None:
    """So that the guide's posteriors can tell `diagnose` how its latest fit went."""
    with suppress(TypeError):  # nothing can refer to it weakly
        _fits[guide] = course, parameters


def fit_summary(guide: Any) -> dict[str, Any]:
    summary = {"components": guide.size} if hasattr(guide, "over_components") else {}
    if guide not in _fits:
        return summary
    course, parameters = _fits[guide]
    return {**summary, **course.summary(), "parameters": parameters}


def guide_source(guide: Any, call: Call, num_samples: int) -> Source:
    """The guide's own distribution where its form is known, and stored draws otherwise."""
    if isinstance(guide, autoguide.AutoGuide) and guide.prototype_trace is None:
        raise ValueError(
            "The guide has not been fitted: it has never seen its model run. If its parameters "
            "were loaded, pass some training rows: guide.posterior(x, y)."
        )
    if isinstance(guide, autoguide.AutoGuide) and call.flatten().tensors:
        for part in guide.modules():
            if hasattr(part, "see_training_data"):
                part.see_training_data(call)
    with torch.no_grad(), poutine.block():
        if hasattr(guide, "source_for"):
            source: Source = guide.source_for(call, num_samples)
            return source
        return _known_source(guide) or _stored_draws(guide, call, num_samples)


def _known_source(guide: Any) -> Source | None:
    if hasattr(guide, "source_for"):  # a part of a list, whose draws depend on the model
        return None
    if hasattr(guide, "draw_source"):
        source: Source = guide.draw_source()
        return source
    kind = type(guide)  # a subclass may sample something else
    if kind is autoguide.AutoGuideList:
        parts = [_known_source(part) for part in guide]
        known = [part for part in parts if isinstance(part, Parametric)]
        return Product(known) if len(known) == len(parts) else None
    if kind not in (autoguide.AutoNormal, autoguide.AutoDelta, *_JOINT_GAUSSIANS):
        return None
    latents = dict(guide.prototype_trace.iter_stochastic_nodes())
    if kind in _JOINT_GAUSSIANS and any(map(subsampled_frames, latents.values())):
        return None
    shapes = {
        name: whole_shape(site) if subsampled_frames(site) else site["value"].shape
        for name, site in latents.items()
    }
    if kind is autoguide.AutoDelta:
        layout = Layout(shapes, dict.fromkeys(shapes, constraints.real))
        loc = layout.flatten({name: attrgetter(name)(guide) for name in shapes})
        return GaussianDraws(layout, loc, torch.zeros_like(loc), None)
    layout = Layout(shapes, {name: site["fn"].support for name, site in latents.items()})
    if kind is autoguide.AutoNormal:
        loc, scale = (
            layout.flatten({name: attrgetter(name)(table) for name in shapes})
            for table in (guide.locs, guide.scales)
        )
        return GaussianDraws(layout, loc, scale, None)
    joint = guide.get_posterior()
    if kind is autoguide.AutoLowRankMultivariateNormal:
        return GaussianDraws(layout, joint.loc, joint.cov_diag.sqrt(), joint.cov_factor)
    if kind is autoguide.AutoMultivariateNormal:
        return GaussianDraws(layout, joint.loc, torch.zeros_like(joint.loc), joint.scale_tril)
    return GaussianDraws(layout, joint.mean, joint.stddev, None)


def _stored_draws(guide: Any, call: Call, count: int) -> Source:
    draws: dict[str, torch.Tensor] = {}
    with evaluating(reachable_modules(guide).values()), pyro.validation_enabled(False):
        for index in range(count):
            for name, value in _draw(guide, call).items():
                if index == 0:
                    draws[name] = value.new_empty(1, count, *value.shape)
                draws[name][0, index] = value
            if not draws:
                return NoSites()
    return StoredDraws(draws)


def _draw(guide: Any, call: Call) -> Mapping[Any, torch.Tensor]:
    """Of all rows, also where the guide's plates draw a subsample."""
    found = _latents(guide, call, plates := ChosenRows())
    axes = {name: plate_axes(site) for name, site in found.items()}
    shared = {n: s["value"] for n, s in found.items() if plates.blocks.keys().isdisjoint(axes[n])}

    def of_rows(rows: Indices) -> dict[str, torch.Tensor]:
        again = _latents(poutine.condition(guide, shared), call, ChosenRows(rows))
        return shared | {n: site["value"] for n, site in again.items() if n not in shared}

    return over_all_rows(of_rows, plates, axes, in_turn) if len(shared) < len(found) else shared


def _latents(guide: Any, call: Call, rows: ChosenRows) -> dict[str, sites.Site]:
    try:
        with rows:
            trace = poutine.trace(guide).get_trace(*call.args, **call.kwargs)
    except (TypeError, AttributeError, ValueError) as error:
        if call.args or any(value is not None for value in call.kwargs.values()):
            raise
        raise ValueError(
            "This guide needs its arguments: call Posterior.from_guide(model, guide, x, y)."
        ) from error
    return {
        name: site
        for name, site in sites.sample_sites(trace)
        if not site["is_observed"] and not site["infer"].get("is_auxiliary")
    }
