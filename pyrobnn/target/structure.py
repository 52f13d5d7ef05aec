"""What one careful run of a model tells: its sites, their starting values, its data's format."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import pyro
import torch
from pyro import poutine
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyrobnn.core import checks, data
from pyrobnn.core.calls import Call, Model, declared_targets
from pyrobnn.core.data import TensorFormat
from pyrobnn.core.randomness import forked_random_state
from pyrobnn.engine.reachable import reachable_modules
from pyrobnn.errors import warn
from pyrobnn.primitives import sites
from pyrobnn.primitives.sites import Site
from pyrobnn.target import inputs, layout, pyro_modules, roles
from pyrobnn.target.enumeration import Summed
from pyrobnn.target.frozen import evaluating
from pyrobnn.target.initial_values import Start, StartAt, default_start, prior_draw
from pyrobnn.target.trial_runs import check_data


class Outline(NamedTuple):
    """What a fit must remember of its model for a posterior to be made without the data."""

    observed: tuple[str, ...]
    param_names: tuple[str, ...]
    # Summed out, but shared by rows: what the data say of them is kept as draws.
    shared_discrete: tuple[str, ...] = ()
    # For each latent site of `obs_mask`, a checksum of the rows that its values belong to.
    row_checksums: Mapping[str, str] = {}
    inputs: Any = None  # as `inputs.described` gives them


@dataclass(frozen=True)
class Structure:
    latents: dict[str, Site]  # each at its starting value
    observed: dict[str, Site]
    subsamples: dict[str, Site]  # by the name of their plate
    param_names: tuple[str, ...]
    trace: Any
    # Latent too, but with a value for each row that only its guide knows.
    attention: dict[str, Site]
    summed: Summed  # latent too, but left out of `latents`
    call: Call
    model: Model

    @property
    def weights(self) -> list[str]:
        """The latent sites that are parameters of a `BayesianNet`."""
        return [
            name
            for name, site in self.latents.items()
            if site["infer"].get(sites.IS_WEIGHT) and not site["infer"].get(sites.IS_PYRO_SAMPLE)
        ]

    @property
    def samples(self) -> dict[str, Site]:
        return dict(sites.sample_sites(self.trace))

    @property
    def outline(self) -> Outline:
        found = self.samples
        shared = tuple(n for n in self.summed.discrete if not roles.is_local(found[n], found))
        given = inputs.described(self.model, self.call, self.observed.values())
        checksums = roles.row_checksums(found)
        return Outline(tuple(self.observed), self.param_names, shared, checksums, given)

    def starts(self) -> dict[str, Tensor]:
        return {name: site["value"].detach() for name, site in self.latents.items()}

    def layout(self) -> layout.Layout:
        return layout.Layout(
            {name: site["value"].shape for name, site in self.latents.items()},
            {name: site["fn"].support for name, site in self.latents.items()},
        )

    def frame(self, plate: str) -> Any:
        frames = (sites.plate_frame(site, plate) for _, site in sites.sample_sites(self.trace))
        return next(filter(None, frames), None)

    def draws_own_subsample(self, plate: str) -> bool:
        site = self.subsamples.get(plate)
        return site is not None and getattr(site["fn"], "subsample_size", None) is not None

    def require_local_sums(self, plate: str) -> None:
        """The log of a sum over all rows has no unbiased estimate from some of them."""
        for name in self.summed.discrete:
            if not sites.plate_frame(self.samples[name], plate):
                raise ValueError(
                    f"The discrete site {name!r} is shared by the rows of the plate {plate!r}, so "
                    "it cannot be summed out one batch at a time. Use the whole data set at once."
                )

    def require_continuous(self, method: str) -> None:
        """Refuse latent sites that have no fixed map to the real line."""
        if self.attention:
            raise ValueError(
                f"{method} cannot infer the random attention at {list(self.attention)}. Use "
                "guides.AutoAttention, or a Transformer with attention=None."
            )
        if not self.latents:
            raise ValueError(
                f"{method} needs a model with at least one latent site; this has none"
                f"{' that is continuous' * bool(self.summed.discrete)}."
            )
        for name, site in self.latents.items():
            support = site["fn"].support
            if support.is_discrete:
                raise ValueError(
                    f"{name!r} is discrete, and {method} cannot sum it out: that needs finitely "
                    "many values, and data that depend on them. If it is the target, pass the "
                    "observations; otherwise sum it out in the model."
                )
            if site["value"].element_size() < 4:
                warn(
                    f"The site {name!r} is {site['value'].dtype}, in which small updates round "
                    "away and the posterior comes out wrong. Give its prior float32 parameters."
                )
            if any(getattr(b, "requires_grad", False) for b in layout.bounds(support).values()):
                raise ValueError(
                    f"The support of {name!r} depends on another unknown, which {method} cannot "
                    "follow. Sample it on a fixed interval and rescale it in the model."
                )


def inspect_model(model: Model, call: Call, start: Start = default_start) -> Structure:
    """Run the model once, without touching its state, and check its observations."""
    targets, modules = declared_targets(model), reachable_modules(model).values()
    with evaluating(modules):
        with (
            poutine.block(),
            torch.enable_grad(),
            pyro.validation_enabled(False),
            poutine.trace() as tracer,
            # A user's rule, such as the prior's mean, may not suit a site that is summed out.
            StartAt(lambda s: (prior_draw if s["fn"].support.is_discrete else start)(s), targets),
            pyro_modules.MarkWeights(modules),
        ):
            call(model)
        trace = tracer.trace
        samples = dict(sites.sample_sites(trace))
        fixed, summed = roles.of(partial(call, model), samples, targets)
    attention = {n: samples.pop(n) for n, s in list(samples.items()) if sites.SCORES in s["infer"]}
    left_out = {*targets, *summed.names}
    return Structure(
        {n: s for n, s in samples.items() if not s["is_observed"] and n not in left_out},
        {n: s for n, s in samples.items() if sites.is_data(s) and n not in fixed},
        {n: s for n, s in trace.nodes.items() if site_is_subsample(s)},
        tuple(n for n, s in trace.nodes.items() if s["type"] == "param"),
        trace,
        attention,
        summed,
        call,
        model,
    )


def data_format(model: Model, call: Call) -> TensorFormat:
    """The format of the model's networks or, if it has none, of its latent values."""
    if found := TensorFormat.of_modules(reachable_modules(model).values()):
        return found
    as_given = call.map(lambda value, name: data.map_arrays(data.as_tensor, value, name))
    # Data of the wrong type may stop the run, but only after the values they meet are drawn.
    with (
        forked_random_state(),
        pyro.get_param_store().scope(pyro.get_param_store().get_state()),
        poutine.block(),
        checks.skipped(),
        pyro.validation_enabled(False),
        poutine.trace() as tracer,
        StartAt(default_start, ()),
        suppress(RuntimeError, ValueError, TypeError),
    ):
        as_given(model)
    values = [
        site["value"]
        for site in tracer.trace.nodes.values()
        if site["type"] == "param" or (site["type"] == "sample" and not site["is_observed"])
    ]
    values = [value for value in values if value.is_floating_point()]
    if not values:
        return TensorFormat.default()
    return TensorFormat(reduce(torch.promote_types, (v.dtype for v in values)), values[0].device)


def convert(model: Model, call: Call, tensor_format: TensorFormat) -> Call:
    """The call with its arrays as tensors in `tensor_format`."""

    if not call.kwargs and all(map(tensor_format.holds, call.args)):
        return call

    def converted(value: Any, name: str) -> Any:
        # A hand-written model may want its lists as they are.
        is_table = isinstance(value, Tensor) or (
            data.is_nested_numbers(value) and declared_targets(model)
        )
        return tensor_format.tensor(value, name) if is_table else tensor_format.convert(value, name)

    return call.map(converted)


def prepare(model: Model, call: Call, tensor_format: TensorFormat | None = None) -> Call:
    """The call with its arrays as tensors in the model's format, and checked."""
    call = convert(model, call, tensor_format or data_format(model, call))
    check_data(model, call)
    return call
