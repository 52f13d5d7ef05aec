"""What to keep from a run of the model at one draw."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from pyrobnn.core.calls import Call
from pyrobnn.core.randomness import forked_random_state
from pyrobnn.distributions.family import Family
from pyrobnn.engine.batching import Mapper, PerMemberNoise
from pyrobnn.posterior import pointwise
from pyrobnn.posterior.families import elementwise, rewrapped, tempered
from pyrobnn.posterior.plan import Plan
from pyrobnn.posterior.prediction import Prediction, sum_within_rows
from pyrobnn.posterior.sources import Draws, Source
from pyrobnn.posterior.summing import Summing
from pyrobnn.primitives import sites
from pyrobnn.primitives.sites import Site
from pyrobnn.target.frozen import FrozenModel, is_state
from pyrobnn.target.roles import row_axis
from pyrobnn.target.runs import AtValues, Sites, run_at
from pyrobnn.target.subsamples import Axes, Indices, moving_axis, over_all_rows, plate_axes

Key = tuple[str, str]  # a kind of result, and a name


@dataclass(frozen=True)
class Results:
    """Everything has a leading axis of draws."""

    predictions: dict[str, Prediction]
    terms: dict[str, Tensor]  # for each row, of the observed sites and factors
    log_likelihood: dict[str, Tensor]  # the same, as `pointwise.by_site` names them
    outputs: dict[str, Tensor]  # of networks, deterministic sites and inferred ones


@dataclass(frozen=True)
class Setting:
    """How a posterior runs its model."""

    model: FrozenModel
    source: Source
    example: Draws
    temperatures: Mapping[str, float]


class Task:
    """Predictions of the sites `names`; with `export`, log-likelihoods and outputs too.

    The values of the latent sites `inferred` count among the outputs.
    """

    def __init__(
        self,
        setting: Setting,
        plan: Plan,
        call: Call,
        names: Sequence[str],
        export: bool,
        inferred: Sequence[str] = (),
    ) -> None:
        self._setting, self.plan, self._names, self._export = setting, plan, names, export
        self._inferred = [*inferred, *(plan.summed.discrete if export else ())]
        self._summing = Summing(plan, names, export) if plan.summed else None
        self._over_blocks = Mapper()
        self._kept: dict[str, list[Any]] = {}
        with forked_random_state(), torch.no_grad():
            given = self._given(setting.example)
            if self._summing:
                self._summing.check(partial(self._run, call, {}), given)
                distributions, others = self._read(call, given, {})
            else:
                distributions, others = self._of_plain_run(plan.sites, plan.outputs, {}, {})
            self._families = {name: Family.checked(d) for name, d in distributions.items()}
            # Distributions that cannot be rebuilt from stacked parameters are kept one by one.
            self._kept = {name: [] for name, family in self._families.items() if family is None}
            if self._kept and plan.plates.blocks:
                raise ValueError(
                    f"The distribution of {list(self._kept)} cannot be put together from the "
                    f"subsamples of the plates {list(plan.plates.blocks)}. Make subsample_size an "
                    "argument of the model, and pass None here."
                )
            self.keys = (*self._parameters(distributions), *others)
            self._axes = self._find_axes(call, given) if plan.plates.blocks else {}
        # How many times as large as in the plan a run's tensors may be.
        self.repeats = math.prod(map(len, plan.plates.blocks.values()))
        self.repeats *= self._summing.most_values if self._summing else 1

    @property
    def is_stackable(self) -> bool:
        return not self._kept

    def at_draw(self, call: Call, draw: Draws) -> tuple[Tensor, ...]:
        plan, given = self.plan, self._given(draw)
        withheld = set(plan.targets) - {*plan.observed, *plan.placeholders}
        samples = draw and (plan.fresh or withheld)
        with PerMemberNoise(next(iter(draw.values()))) if samples else nullcontext():
            if plan.fresh and plan.plates.blocks:
                given |= self._shared_by_blocks(call, given)
            found = over_all_rows(
                partial(self._tensors, call, given), plan.plates, self._axes, self._over_blocks
            )
        return tuple(
            self._by_row(found[kind, name], name) if kind == "terms" else found[kind, name]
            for kind, name in self.keys
        )

    def observations(self, call: Call) -> dict[str, tuple[Tensor, Tensor]]:
        """Each observed site's whole value, and which of its numbers are not masked."""
        plan, given = self.plan, self._given(self._setting.example)

        def read(rows: Indices) -> dict[Key, Tensor]:
            found = self._run(call, rows, given)[0] if rows else plan.sites
            seen = {("seen", n): sites.entries(found[n]).is_observed() for n in plan.observed}
            return seen | {
                ("value", n): found[n]["value"].expand_as(s) for (_, n), s in seen.items()
            }

        axes = {(k, n): plate_axes(plan.sites[n]) for k in ("value", "seen") for n in plan.observed}
        with forked_random_state(), torch.no_grad():
            whole = over_all_rows(read, plan.plates, axes, Mapper())
        return {name: (whole["value", name], whole["seen", name]) for name in plan.observed}

    def results(self, columns: Mapping[Key, Tensor]) -> Results:
        def of_kind(kind: str) -> dict[str, Tensor]:
            return {name: value for (k, name), value in columns.items() if k == kind}

        predictions = {
            name: Prediction(
                family.build(of_kind(f"parameter/{name}")) if family else self._kept[name],
                row_axis=row_axis(self.plan.sites[name]),
            )
            for name, family in self._families.items()
        }
        terms, coupled = of_kind("terms"), self._summing.coupled if self._summing else []
        by_site = pointwise.by_site(terms, self.plan.rows, coupled) if terms else {}
        return Results(predictions, terms, by_site, of_kind("output"))

    def _given(self, draw: Draws) -> Draws:
        plan = self.plan
        return {n: v for n, v in draw.items() if n in plan.drawn or is_state(n)} | plan.placeholders

    def _run(
        self, call: Call, rows: Indices, given: Draws, inner: Any = None
    ) -> tuple[Sites, Draws]:
        setting, conditioned = self._setting, AtValues(given, rows)
        found, outputs = run_at(
            setting.model, call, conditioned, setting.source.handler(False), inner
        )
        return {name: _tempered(s, setting.temperatures) for name, s in found.items()}, outputs

    def _shared_by_blocks(self, call: Call, given: Draws) -> Draws:
        """A fresh site outside the subsampled plates must have one value in all their blocks."""
        plan = self.plan
        names = [
            n for n in plan.fresh if plan.plates.blocks.keys().isdisjoint(plate_axes(plan.sites[n]))
        ]
        found = self._run(call, {}, given)[0] if names else {}
        return {name: found[name]["value"] for name in names}

    def _tensors(self, call: Call, given: Draws, rows: Indices) -> dict[Key, Tensor]:
        distributions, others = self._read(call, given, rows)
        for name, kept in self._kept.items():
            kept.append(distributions[name])
        return self._parameters(distributions) | others

    def _parameters(self, distributions: Mapping[str, Any]) -> dict[Key, Tensor]:
        return {
            (f"parameter/{name}", parameter): value
            for name, family in self._families.items()
            if family
            for parameter, value in family.parameters(distributions[name]).items()
        }

    def _read(self, call: Call, given: Draws, rows: Indices) -> tuple[Any, dict[Key, Tensor]]:
        if not self._summing:
            return self._of_plain_run(*self._run(call, rows, given), {}, {})
        mixtures, terms, values = self._summing(partial(self._run, call, rows), given)
        if values is None:
            return mixtures, {}
        return self._of_plain_run(*self._run(call, rows, given | values), mixtures, terms)

    def _of_plain_run(
        self, found: Sites, outputs: Draws, mixtures: Mapping[str, Any], marginals: Draws
    ) -> tuple[dict[str, Any], dict[Key, Tensor]]:
        """What the enumerated run has not already given, as `mixtures` and `marginals`."""
        plan, temperatures = self.plan, self._setting.temperatures
        if found is plan.sites:
            found = {name: _tempered(site, temperatures) for name, site in found.items()}
        distributions = {
            name: mixtures[name]
            if name in mixtures
            else _distribution(found[name], name in plan.targets)
            for name in self._names
        }
        values = {name: found[name]["value"] for name in self._inferred}
        terms = {}
        if self._export:
            values |= outputs | {
                n: s["value"] for n, s in found.items() if sites.is_deterministic(s)
            }
            summed = self._summing.readers if self._summing else ()
            names = (name for group in plan.rows for name in group.sites if name not in summed)
            terms = marginals | {name: sites.log_terms(found[name], False) for name in names}
        others = {("terms", n): v for n, v in terms.items()}
        return distributions, others | {("output", n): v for n, v in values.items()}

    def _by_row(self, terms: Tensor, name: str) -> Tensor:
        site = self.plan.sites[name]
        depth = sites.batch_depth(site)
        return sum_within_rows(terms, max(terms.dim() - depth, 0) * bool(depth) + row_axis(site))

    def _find_axes(self, call: Call, given: Draws) -> dict[Key, Axes]:
        """A site's plates say where its rows are. For any other output, they are tried."""
        plan, axes = self.plan, {}
        computed = {n for n, site in plan.sites.items() if sites.is_deterministic(site)}
        for kind, name in self.keys:
            site = plan.sites.get(kind.partition("/")[2] or name)
            if site is not None and site["name"] not in computed:
                shift = -sites.batch_depth(site) if kind == "terms" else 0
                axes[kind, name] = {plate: a + shift for plate, a in plate_axes(site).items()}

        def tensors(rows: Indices) -> dict[Key, Tensor]:
            with forked_random_state():
                return self._tensors(call, given | shared, rows)

        shared = self._shared_by_blocks(call, given)
        before = tensors({})
        tried: dict[Key, dict[str, int]] = {key: {} for key in self.keys if key not in axes}
        for plate, blocks in plan.plates.blocks.items() if tried else ():
            after = tensors({plate: (blocks[0] + 1) % plan.plates.sizes[plate]})
            for kind, name in tried:
                site = plan.sites.get(kind.partition("/")[2] or name)
                is_inside = site is not None and plate in plate_axes(site)
                axis = moving_axis(before[kind, name], after[kind, name], len(blocks[0]), is_inside)
                tried[kind, name] |= {} if axis is None else {plate: axis}
        return {**axes, **tried}


def _tempered(site: Site, temperatures: Mapping[str, float]) -> Site:
    by_target = {sites.target_name(name): value for name, value in temperatures.items()}
    temperature = by_target.get(sites.target_name(site["name"]))
    if temperature is None or sites.is_deterministic(site):
        return site
    return {**site, "fn": rewrapped(site["fn"], partial(tempered, temperature=temperature))}


def _distribution(site: Site, is_target: bool) -> Any:
    value = site["value"]
    if not is_target and (sites.is_deterministic(site) or site["fn"].has_enumerate_support):
        return dist.Delta(value if value.is_floating_point() else value.float())
    return elementwise(site["fn"], value if site["is_observed"] else None)
