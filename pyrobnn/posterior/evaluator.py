"""Running a model at many draws, a chunk at a time."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from pyro.poutine.runtime import am_i_wrapped
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.calls import Call
from pyrobnn.core.memory import require_memory
from pyrobnn.engine.batching import Mapper, select
from pyrobnn.engine.program import CompileMode, Program
from pyrobnn.engine.recorder import Function
from pyrobnn.engine.watch import Watch
from pyrobnn.posterior.plan import Plan, Redraw, Training, make_plan, patterns_of
from pyrobnn.posterior.sources import Draws, NoSites, Source
from pyrobnn.posterior.task import Key, Results, Setting, Task
from pyrobnn.primitives import sites
from pyrobnn.target.frozen import FrozenModel

_CHUNK_ELEMENTS = 2**21  # of the largest activation, over all the draws of a chunk
_MOST_PLANS = 8
_ONLY_DRAWS = Redraw()


class Request(NamedTuple):
    """The options of `predict`."""

    num_samples: int | None = None
    site: str | None = None
    redraw: Redraw = _ONLY_DRAWS
    chunk_size: int | None = None

    @classmethod
    def of(
        cls, num_samples: Any = None, site: Any = None, resample: Any = (), chunk_size: Any = None
    ) -> "Request":
        return cls(
            None if num_samples is None else checks.count("num_samples", num_samples),
            site,
            Redraw(patterns_of(resample), imputes=True),
            None if chunk_size is None else checks.count("chunk_size", chunk_size),
        )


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
        self.model, self._training = model, training
        self._plans: dict[Hashable, _Planned] = {}
        self._programs: dict[CompileMode, Program] = {}

    def without_plans(self) -> "Evaluator":
        model, source, example, temperatures = vars(self._setting).values()
        return Evaluator(model, example, self._training, temperatures, source)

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

    def task(
        self, call: Call, names: Sequence[str], export: bool, redraw: Redraw
    ) -> tuple[Task, Mapper]:
        _, plan, _, tasks = self._planned(call, redraw)
        task, mapper = tasks.get((*names, export)) or (
            Task(self._setting, plan, call, names, export, redraw.inferred),
            Mapper(),
        )
        if task.is_stackable:
            tasks[*names, export] = task, mapper
        return task, mapper

    @staticmethod
    def chunk_size(plan: Plan, task: Task) -> int:
        # A large fixed backbone runs once for each chunk, and needs that much memory anyway.
        budget = max(_CHUNK_ELEMENTS, 2 * plan.largest_shared)
        return max(budget // (plan.largest_per_draw * task.repeats), 1)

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
        (task, mapper), source = self.task(call, names, export, redraw), self._setting.source
        plan, flat = task.plan, call.flatten()
        if compile == "auto" and source.is_linearised:
            compile = False  # recording forward derivatives takes longer than it saves
        if compile not in self._programs:
            roots = [self.model.model]
            self._programs[compile] = Program("Prediction", roots, compile, may_wait=False)
        program = self._programs[compile]
        key = flat.key, task.keys, plan.drawn, plan.targets, plan.observed

        def run_chunk(chunk: Draws, length: int, done: int) -> Sequence[Tensor]:
            function = function_of_draws(task, mapper, call, chunk, length)
            arguments, upcoming = [*chunk.values(), *flat.tensors], (count - done) // length
            fast = (task.is_stackable and chunk) and program.prepare(
                function, arguments, key=key, extra_roots=flat.objects, upcoming=upcoming
            )
            if callable(fast):
                with suppress(RuntimeError, IndexError):  # Python says it in the model's own terms
                    return fast(*arguments)
            return function(*arguments)

        parts = chunks(
            map(source.varying, blocks), count, chunk_size or self.chunk_size(plan, task)
        )
        needs_gradient = any(tensor.requires_grad for tensor in flat.tensors)
        with torch.set_grad_enabled(torch.is_grad_enabled() and needs_gradient):
            return task.results(collected(task, run_chunk, parts, count))


def chunks(blocks: Iterable[Draws], count: int, most: int) -> Iterator[tuple[Draws, int]]:
    """Each with its length, which a model without latent sites has too."""
    for block in blocks:
        size = next(iter(block.values())).shape[0] if block else count
        for start in range(0, size, most):
            length = min(most, size - start)
            yield block if length == size else select(block, slice(start, start + length)), length


def collected(
    task: Task,
    run: Callable[[Draws, int, int], Sequence[Tensor]],
    parts: Iterable[tuple[Draws, int]],
    count: int,
) -> dict[Key, Tensor]:
    """The results of `run(chunk, its length, the draws before it)`, joined."""
    columns: list[Tensor] = []
    done = 0
    for chunk, length in parts:
        values = run(chunk, length, done)
        if length == count:
            return dict(zip(task.keys, values, strict=True))
        if not done and values:
            size = count * sum(value[0].nbytes for value in values)
            require_memory(size, values[0].device, f"The results of {count:,} draws")
            columns = [value.new_empty(count, *value.shape[1:]) for value in values]
        for column, value in zip(columns, values, strict=True):
            column[done : done + length] = value
        done += length
    return dict(zip(task.keys, columns, strict=True))


def at_draws(task: Task, mapper: Mapper, call: Call, chunk: Draws, size: int) -> tuple[Tensor, ...]:
    if task.is_stackable and chunk:
        return tuple(mapper(partial(task.at_draw, call), chunk))
    rows = [task.at_draw(call, select(chunk, index)) for index in range(size)]
    return tuple(torch.stack(column) for column in zip(*rows, strict=True))


def function_of_draws(task: Task, mapper: Mapper, call: Call, like: Draws, size: int) -> Function:
    """It takes the tensors of a chunk, and then those of the call."""
    names = list(like)

    def function(*tensors: Tensor) -> tuple[Tensor, ...]:
        chunk = dict(zip(names, tensors, strict=False))
        return at_draws(task, mapper, call.with_tensors(tensors[len(names) :]), chunk, size)

    return function
