"""Running a model at many draws, a chunk at a time."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from pyrobnn import sites
from pyrobnn.calls import Call
from pyrobnn.engine.batching import Mapper, select
from pyrobnn.engine.frozen import FrozenModel
from pyrobnn.engine.program import CompileMode, Program
from pyrobnn.engine.watch import Watch
from pyrobnn.posterior.families import Family, elementwise, rewrapped, tempered
from pyrobnn.posterior.plan import Plan, make_plan, run_at
from pyrobnn.posterior.prediction import Prediction, sum_within_rows
from pyrobnn.posterior.sources import Draws, NoSites, Source
from pyrobnn.sites import Site

_CHUNK_ELEMENTS = 2**21  # of the largest activation, over all the draws of a chunk
_MOST_PLANS = 8

Key = tuple[str, str]  # a kind of result, and a name


@dataclass(frozen=True)
class Results:
    """Everything has a leading axis of draws."""

    predictions: dict[str, Prediction]
    log_likelihood: dict[str, Tensor]
    outputs: dict[str, Tensor]  # of networks and deterministic sites


class Evaluator:
    def __init__(
        self,
        model: FrozenModel,
        example: Draws,
        observed: tuple[str, ...] | None,
        temperatures: Mapping[str, float] | None = None,
        source: Source | None = None,
    ) -> None:
        """`source` is that of the draws, which may have a say in how the model runs."""
        self._source = source or NoSites()
        self._model, self._example, self._observed = model, example, observed
        self._temperatures = temperatures or {}
        self._plans: dict[Hashable, tuple[Plan, Watch, dict[str, Family | None]]] = {}
        self._programs: dict[CompileMode, Program] = {}
        self._mapper = Mapper()

    def plan(self, call: Call) -> Plan:
        return self._planned(call)[0]

    def _planned(self, call: Call) -> tuple[Plan, Watch, dict[str, Family | None]]:
        flat = call.flatten()
        known = self._plans.get(flat.signature)
        # A plan holds the observations of its call, so only a call without any can reuse one.
        if known is None or known[1].changed() or any(map(sites.is_data, known[0].sites.values())):
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            plan = make_plan(
                self._model, call, self._example, self._observed, self._source.handler(True)
            )
            known = self._plans[flat.signature] = (
                plan,
                Watch([self._model.model, *flat.objects]),
                {},
            )
        return known

    def run(
        self,
        call: Call,
        blocks: Iterable[Draws],
        count: int,
        names: Sequence[str],
        *,
        export: bool = False,
        chunk_size: int | None = None,
        compile: CompileMode = "auto",
    ) -> Results:
        """Predictions of the sites `names`; with `export`, log-likelihoods and outputs too."""
        plan, _, families = self._planned(call)
        for name in names:
            if name not in families:
                families[name] = Family.of(
                    _distribution(_tempered(plan.sites[name], self._temperatures))
                )
        wanted = {name: families[name] for name in names}
        task = _Task(self._model, plan, wanted, export, self._temperatures, self._source)
        # A large fixed backbone runs once for each chunk, and needs that much memory anyway.
        budget = max(_CHUNK_ELEMENTS, 2 * plan.largest_shared)
        chunk_size = chunk_size or max(budget // plan.largest_per_draw, 1)
        if compile == "auto" and self._source.is_linearised:
            compile = False  # forward derivatives cannot be recorded
        if compile not in self._programs:
            self._programs[compile] = Program("Prediction", [self._model.model], compile)
        columns: dict[Key, Tensor] = {}
        done = 0
        with torch.no_grad():
            for drawn in blocks:
                block = {n: v for n, v in drawn.items() if n not in self._source.constants}
                size = len(next(iter(block.values()))) if block else count
                for start in range(0, size, chunk_size):
                    length = min(chunk_size, size - start)
                    chunk = block if length == size else select(block, slice(start, start + length))
                    upcoming = (count - done) // length
                    values = self._run_chunk(task, call, chunk, length, compile, upcoming)
                    for key, value in zip(task.keys, values, strict=True):
                        if length == count:
                            columns[key] = value
                            continue
                        if key not in columns:
                            columns[key] = value.new_empty(count, *value.shape[1:])
                        columns[key][done : done + length] = value
                    done += length
        return task.results(columns)

    def _run_chunk(
        self, task: "_Task", call: Call, chunk: Draws, size: int, mode: CompileMode, upcoming: int
    ) -> Sequence[Tensor]:
        if not task.is_stackable or not chunk:
            rows = [task.at_draw(call, select(chunk, index)) for index in range(size)]
            return [torch.stack(column) for column in zip(*rows, strict=True)]
        flat = call.flatten()

        def function(*tensors: Tensor) -> tuple[Tensor, ...]:
            draws = dict(zip(chunk, tensors, strict=False))
            at_draw = partial(task.at_draw, call.with_tensors(tensors[len(chunk) :]))
            return tuple(self._mapper(at_draw, draws))

        arguments = [*chunk.values(), *flat.tensors]
        fast = self._programs[mode].prepare(
            function,
            arguments,
            key=(flat.key, task.keys),
            extra_roots=flat.objects,
            upcoming=upcoming,
        )
        if fast is not None:
            with suppress(RuntimeError, IndexError):  # Python says it in the model's own terms
                return fast(*arguments)
        return function(*arguments)


class _Task:
    """What to keep from each draw."""

    def __init__(
        self,
        model: FrozenModel,
        plan: Plan,
        families: dict[str, Family | None],
        export: bool,
        temperatures: Mapping[str, float],
        source: Source,
    ) -> None:
        self._model, self._plan, self._families = model, plan, families
        self._temperatures, self._source = temperatures, source
        # Distributions that cannot be rebuilt from stacked parameters are kept one by one.
        self._kept: dict[str, list[Any]] = {n: [] for n, f in families.items() if f is None}
        self.is_stackable = not self._kept
        keys = [(f"parameter/{n}", p) for n, f in families.items() if f for p in f.names]
        if export:
            keys += [("log_likelihood", name) for name in plan.observed]
            keys += [("output", name) for name in _outputs(plan.sites, plan.outputs)]
        self.keys = tuple(keys)

    def at_draw(self, call: Call, draw: Draws) -> tuple[Tensor, ...]:
        given = {**draw, **self._plan.placeholders}
        found, outputs = run_at(self._model, call, given, self._source.handler(False))
        found = {name: _tempered(site, self._temperatures) for name, site in found.items()}
        values: dict[Key, Tensor] = {("output", n): v for n, v in _outputs(found, outputs).items()}
        for name, family in self._families.items():
            distribution = _distribution(found[name])
            if family is None:
                self._kept[name].append(distribution)
            else:
                parameters = family.parameters(distribution)
                values.update({(f"parameter/{name}", p): v for p, v in parameters.items()})
        return tuple(
            _log_likelihood(found[name]) if kind == "log_likelihood" else values[kind, name]
            for kind, name in self.keys
        )

    def results(self, columns: dict[Key, Tensor]) -> Results:
        def of_kind(kind: str) -> dict[str, Tensor]:
            return {name: value for (k, name), value in columns.items() if k == kind}

        predictions = {
            name: Prediction(
                family.build(of_kind(f"parameter/{name}")) if family else self._kept[name],
                row_axis=row_axis(self._plan.sites[name]),
            )
            for name, family in self._families.items()
        }
        return Results(predictions, of_kind("log_likelihood"), of_kind("output"))


def _tempered(site: Site, temperatures: Mapping[str, float]) -> Site:
    if site["name"] not in temperatures:
        return site
    change = partial(tempered, temperature=temperatures[site["name"]])
    return {**site, "fn": rewrapped(site["fn"], change)}


def _distribution(site: Site) -> Any:
    if sites.is_deterministic(site):
        return dist.Delta(site["value"])
    return elementwise(site["fn"], site["value"] if site["is_observed"] else None)


def _outputs(found: dict[str, Site], networks: dict[str, Tensor]) -> dict[str, Tensor]:
    return {**networks, **{n: s["value"] for n, s in found.items() if sites.is_deterministic(s)}}


def row_axis(site: Site) -> int:
    """The axis of the site's value that the data plate indexes, or else the first."""
    frame = sites.plate_frame(site, sites.DATA_PLATE)
    if frame is None or frame.dim is None:
        return 0
    return max(site["value"].dim() - len(site["fn"].event_shape) + int(frame.dim), 0)


def _log_likelihood(site: Site) -> Tensor:
    """One term for each row, neither scaled nor tempered."""
    distribution = rewrapped(site["fn"], lambda plain: plain)
    terms = distribution.log_prob(site["value"])
    if site["mask"] is not None:
        terms = torch.where(torch.as_tensor(site["mask"], device=terms.device), terms, 0.0)
    return sum_within_rows(terms, row_axis(site))
