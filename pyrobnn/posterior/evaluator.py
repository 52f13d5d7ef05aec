"""Running a model at many draws, a chunk at a time."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch
from pyro.poutine.runtime import am_i_wrapped
from torch import Tensor

from pyrobnn.core.calls import Call
from pyrobnn.engine.batching import Mapper, select
from pyrobnn.engine.program import CompileMode, Program
from pyrobnn.engine.watch import Watch
from pyrobnn.posterior.plan import Plan, Redraw, Training, make_plan
from pyrobnn.posterior.sources import Draws, NoSites, Source
from pyrobnn.posterior.task import Key, Results, Setting, Task
from pyrobnn.primitives import sites
from pyrobnn.target.frozen import FrozenModel

_CHUNK_ELEMENTS = 2**21  # of the largest activation, over all the draws of a chunk
_MOST_PLANS = 8
_ONLY_DRAWS = Redraw()


class _Planned(NamedTuple):
    call: Call
    plan: Plan
    watch: Watch
    tasks: dict[Hashable, tuple[Task, Mapper]]


class Evaluator:
    def __init__(
        self,
        model: FrozenModel,
        example: Draws,
        training: Training,
        temperatures: Mapping[str, float] | None = None,
        source: Source | None = None,
    ) -> None:
        """`source` is that of the draws, which may have a say in how the model runs."""
        self._setting = Setting(model, source or NoSites(), example, temperatures or {})
        self._training = training
        self._plans: dict[Hashable, _Planned] = {}
        self._programs: dict[CompileMode, Program] = {}

    def plan(self, call: Call, redraw: Redraw = _ONLY_DRAWS) -> Plan:
        return self._planned(call, redraw).plan

    def _planned(self, call: Call, redraw: Redraw) -> _Planned:
        flat, setting = call.flatten(), self._setting
        # A handler around the call may change the model, and is gone by the next.
        plans = {} if am_i_wrapped() else self._plans
        known = plans.get((flat.signature, redraw))
        # A plan holds the observations of its call, so no other call can use one that has any.
        is_other = known is not None and known.call is not call and sites.observed(known.plan.sites)
        if known is None or is_other or known.watch.changed():
            if len(plans) >= _MOST_PLANS:
                plans.clear()
            handler = partial(setting.source.handler, True)
            plan = make_plan(setting.model, call, setting.example, self._training, redraw, handler)
            known = _Planned(call, plan, Watch([setting.model.model, *flat.objects]), {})
            plans[flat.signature, redraw] = known
        return known

    def observations(self, call: Call) -> dict[str, tuple[Tensor, Tensor]]:
        """Each observed site's whole value, and which of its numbers are not masked."""
        return Task(self._setting, self.plan(call), call, (), False).observations(call)

    def run(
        self,
        call: Call,
        blocks: Iterable[Draws],
        count: int,
        names: Sequence[str],
        *,
        export: bool = False,
        redraw: Redraw = _ONLY_DRAWS,
        chunk_size: int | None = None,
        compile: CompileMode = "auto",
    ) -> Results:
        """Predictions of the sites `names`; with `export`, log-likelihoods and outputs too."""
        (_, plan, _, tasks), source = self._planned(call, redraw), self._setting.source
        task, mapper = tasks.get((*names, export)) or (
            Task(self._setting, plan, call, names, export, redraw.inferred),
            Mapper(),
        )
        if task.is_stackable:
            tasks[*names, export] = task, mapper
        # A large fixed backbone runs once for each chunk, and needs that much memory anyway.
        budget = max(_CHUNK_ELEMENTS, 2 * plan.largest_shared)
        chunk_size = chunk_size or max(budget // (plan.largest_per_draw * task.repeats), 1)
        if compile == "auto" and source.is_linearised:
            compile = False  # recording forward derivatives takes longer than it saves
        if compile not in self._programs:
            self._programs[compile] = Program("Prediction", [self._setting.model.model], compile)
        run_chunk = partial(_run_chunk, self._programs[compile], task, mapper, call)
        key = task.keys, plan.drawn, plan.targets, plan.observed
        columns: dict[Key, Tensor] = {}
        done = 0
        with torch.no_grad():
            for drawn in blocks:
                block = {n: v for n, v in drawn.items() if n not in source.constants}
                size = len(next(iter(block.values()))) if block else count
                for start in range(0, size, chunk_size):
                    length = min(chunk_size, size - start)
                    chunk = block if length == size else select(block, slice(start, start + length))
                    values = run_chunk(chunk, length, key, (count - done) // length)
                    for name, value in zip(task.keys, values, strict=True):
                        if length == count:
                            columns[name] = value
                            continue
                        if name not in columns:
                            columns[name] = value.new_empty(count, *value.shape[1:])
                        columns[name][done : done + length] = value
                    done += length
        return task.results(columns)


def _run_chunk(
    program: Program,
    task: Task,
    mapper: Mapper,
    call: Call,
    chunk: Draws,
    size: int,
    key: Hashable,
    upcoming: int,
) -> Sequence[Tensor]:
    if not task.is_stackable or not chunk:
        rows = [task.at_draw(call, select(chunk, index)) for index in range(size)]
        return [torch.stack(column) for column in zip(*rows, strict=True)]
    flat = call.flatten()

    def function(*tensors: Tensor) -> tuple[Tensor, ...]:
        draws = dict(zip(chunk, tensors, strict=False))
        return tuple(mapper(partial(task.at_draw, call.with_tensors(tensors[len(chunk) :])), draws))

    arguments = [*chunk.values(), *flat.tensors]
    fast = program.prepare(
        function, arguments, key=(flat.key, key), extra_roots=flat.objects, upcoming=upcoming
    )
    if fast is not None:
        with suppress(RuntimeError, IndexError):  # Python says it in the model's own terms
            return fast(*arguments)
    return function(*arguments)
