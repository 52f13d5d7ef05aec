"""Repeated requests, answered from recorded graphs: without Pyro, and without its lock."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from math import isfinite

import torch
from pyro.poutine.condition_messenger import ConditionMessenger
from pyro.poutine.do_messenger import DoMessenger
from pyro.poutine.runtime import am_i_wrapped
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.calls import Call, FlatCall
from pyrobnn.core.devices import autocasting
from pyrobnn.core.threads import exclusive
from pyrobnn.distributions.family import FAILURES
from pyrobnn.engine.batching import Mapper
from pyrobnn.engine.graph import Graph
from pyrobnn.engine.recorder import UntraceableError, record
from pyrobnn.engine.rewrites import skip_idle_operations
from pyrobnn.engine.watch import Watch
from pyrobnn.errors import warn
from pyrobnn.posterior.evaluator import Evaluator, Request, chunks, collected, function_of_draws
from pyrobnn.posterior.prediction import Prediction
from pyrobnn.posterior.sources import Draws, Source
from pyrobnn.primitives import sites

_MOST_SIGNATURES = 64
# In numbers. Beyond the first, the arithmetic outweighs Python, and a recording is large.
_MOST_RECORDED, _MOST_KEPT = 2**26, 2**25
_CALLS_BETWEEN_AUDITS = 1000


class _Recorded:
    """One kind of request, with a graph for each length of a chunk of draws."""

    def __init__(
        self, evaluator: Evaluator, call: Call, request: Request, name: str, count: int
    ) -> None:
        self.name, self.count, self._calls = name, count, itertools.count(1)
        plan = evaluator.plan(call, request.redraw)
        self._task = evaluator.task(call, [name], False, request.redraw)[0]
        self._length = request.chunk_size or evaluator.chunk_size(plan, self._task)
        size = plan.total_shared + min(self._length, count) * plan.total_per_draw
        if plan.observed or plan.per_row_latents or not self._task.is_stackable:
            raise UntraceableError
        self._watch = Watch([evaluator.model.model, *call.flatten().objects])
        if size * self._task.repeats > _MOST_RECORDED or self._watch.stream:
            raise UntraceableError
        self._graphs: dict[int, Graph] = {}
        self._mapper = Mapper()

    def record(self, call: Call, blocks: Iterable[Draws]) -> None:
        for chunk, length in chunks(blocks, self.count, self._length):
            if length not in self._graphs:
                function = function_of_draws(self._task, self._mapper, call, chunk, length)
                recording = record(function, [*chunk.values(), *call.flatten().tensors])
                skip_idle_operations(recording.graph)
                graph = self._graphs[length] = Graph(recording)
                if changed := self._watch.changed():
                    self._watch.restore()
                if (
                    changed
                    or graph.is_random
                    or graph.written
                    or not self._agrees(call, chunk, length)
                ):
                    raise UntraceableError

    def is_current(self) -> bool:
        return not self._watch.changed() and all(map(Graph.is_intact, self._graphs.values()))

    def passes_audit(self, call: Call, blocks: Callable[[], Iterable[Draws]]) -> bool:
        """The backstop for values that the watch cannot reach. It waits for no other thread."""
        if next(self._calls) % _CALLS_BETWEEN_AUDITS or am_i_wrapped():
            return True
        with exclusive.if_free() as is_free, torch.no_grad():
            return not is_free or self._agrees(
                call, *next(chunks(blocks(), self.count, self._length))
            )

    def predict(self, tensors: Sequence[Tensor], blocks: Iterable[Draws]) -> Prediction:
        def run(chunk: Draws, length: int, done: int) -> Sequence[Tensor]:
            graph = self._graphs[length]
            results: Sequence[Tensor] = graph.plain([*chunk.values(), *tensors, *graph.aliases])
            return results

        columns = collected(self._task, run, chunks(blocks, self.count, self._length), self.count)
        # A result may be a view of the kept draws, which its reader must not be able to change.
        columns = {key: column.clone() for key, column in columns.items()}
        return self._task.results(columns).predictions[self.name]

    def _agrees(self, call: Call, chunk: Draws, length: int) -> bool:
        graph, arguments = self._graphs[length], [*chunk.values(), *call.flatten().tensors]
        expected = function_of_draws(self._task, self._mapper, call, chunk, length)(*arguments)
        pairs = zip(graph.bind(graph.plain)(*arguments), expected, strict=True)
        return all(torch.allclose(a, b, 1e-4, 1e-5, equal_nan=True) for a, b in pairs)


class WarmPath:
    """The second request of a kind is recorded. If that fails, so are the fourth, eighth, ..."""

    def __init__(self, evaluator: Evaluator, source: Source) -> None:
        self._evaluator, self._source = evaluator, source
        self._recorded: dict[Hashable, _Recorded] = {}
        self._seen: dict[Hashable, int] = {}
        self._kept: tuple[Hashable, list[Draws]] = None, []

    def predict(self, call: Call, request: Request, seed: int | None) -> Prediction | None:
        """`None` leaves the request to Pyro, which also words any error."""
        flat = call.flatten()
        recorded = self._recorded.get(key := (flat.signature, request))
        if recorded is None or not _is_ordinary(flat) or not recorded.is_current():
            return None
        try:
            if recorded.passes_audit(call, lambda: self._blocks(recorded.count, 0)):
                return recorded.predict(flat.tensors, self._blocks(recorded.count, seed))
        except (RuntimeError, IndexError):
            return None
        self._recorded.pop(key, None)
        self._seen[key] = -1
        warn(
            "The model reads a value that changed out of the engine's sight: up to the last "
            f"{_CALLS_BETWEEN_AUDITS} predictions used the old value. From now on they run in Pyro."
        )
        return None

    def note(self, call: Call, request: Request, name: str, count: int) -> None:
        """Hear of a request that Pyro has answered. The caller holds the lock."""
        flat = call.flatten()
        key = flat.signature, request
        if am_i_wrapped() or not _is_ordinary(flat) or self._seen.get(key, 0) < 0:
            return
        if key in self._recorded and self._recorded[key].is_current():
            return  # another thread had the model in a passing state
        self._recorded.pop(key, None)
        seen = self._seen[key] = self._seen.pop(key, 0) + 1
        if len(self._seen) > _MOST_SIGNATURES:
            del self._seen[oldest := next(iter(self._seen))]
            self._recorded.pop(oldest, None)
        if seen > 1 and seen.bit_count() == 1:
            try:
                with torch.no_grad():
                    recorded = _Recorded(self._evaluator, call, request, name, count)
                    recorded.record(call, self._blocks(count, 0))
                self._recorded[key] = recorded
            except (UntraceableError, *FAILURES):
                pass  # it goes on running in Pyro, with the same results

    def _blocks(self, count: int, seed: int | None) -> Iterable[Draws]:
        """The draws that Pyro's path would take. Those that are the same each time are kept."""
        source = self._source
        if seed is not None:
            checks.count("seed", seed, minimum=0)
        key = count, 0 if source.size and not count % source.size else seed
        known, blocks = self._kept
        if key == known:
            return blocks
        if key[1] is None:
            with exclusive.if_free() as is_free:  # the global generator may belong to a fit
                seeds = None if is_free else torch.Generator()
                if seeds is not None:
                    seeds.seed()
                return map(source.varying, source.random_blocks(count, seeds))
        seeds = torch.Generator().manual_seed(key[1])
        fresh = map(source.varying, source.random_blocks(count, seeds))
        if count * source.width > _MOST_KEPT:
            return fresh
        blocks = list(fresh)
        self._kept = key, blocks
        return blocks


def _is_ordinary(flat: FlatCall) -> bool:
    """Finite inputs that need no gradient, and nothing around the call that changes the model."""
    for tensor in flat.tensors:
        if tensor.requires_grad or tensor.layout is not torch.strided or not isfinite(tensor.sum()):
            return False
    is_changed = am_i_wrapped() and sites.enclosing_handlers(ConditionMessenger, DoMessenger)
    return not is_changed and autocasting() is None
