"""The ways to run a step: in Python, as a recorded graph, as our own C, or as Inductor's code."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from pyrobnn.engine.graph import Code, Graph
from pyrobnn.engine.recorder import Function
from pyrobnn.engine.states import States
from pyrobnn.native.compiler import translate
from pyrobnn.native.executable import OUT_OF_RANGE, Column, Executable

Tensors = Sequence[Tensor]
_Built = TypeVar("_Built")

_MOST_KEPT = 64
_TOLERANCE = 1e-3  # sums are taken in another order
_kept: dict[Hashable, Any] = {}


@dataclass(frozen=True)
class Backend:
    """One form of a tensor function. A back end that runs whole loops overrides `scan`."""

    call: Function
    retry: Function | None = None  # for arguments at which a factorisation fails

    def __call__(self, *arguments: Tensor) -> Tensors:
        try:
            return self.call(*arguments)
        except torch.linalg.LinAlgError:
            if self.retry is None:
                raise
            return self.retry(*arguments)

    def scan(self, state: Tensors, inputs: Iterable[Tensors]) -> States[Any]:
        """The state after each step, for a function from a state and its inputs to the next."""
        return States.of(state := self(*state, *own) for own in inputs)


@dataclass(frozen=True, kw_only=True)
class CBackend(Backend):
    graph: Graph
    executable: Executable

    def scan(self, state: Tensors, inputs: Iterable[Tensors], every: int = 1) -> States[Any]:
        """Only `every` so many states are kept."""
        if isinstance(inputs, States) and inputs.columns and not self.graph.noise_count:
            return self.run(state, inputs.columns, every)
        steps = States.of((*own, *self.graph.noise(step)) for step, own in enumerate(inputs))
        found = self.run(state, [*zip(*steps.rows, strict=True)], every) if steps else steps
        return replace(found, error=found.error or steps.error)

    def run(
        self, state: Tensors, columns: Sequence[Column], every: int = 1, stops_at_nan: bool = False
    ) -> States[Any]:
        """The `columns` are the steps' inputs, and then their noise.

        With `stops_at_nan`, it ends without an error before a step whose first result is NaN.
        """
        given, count = len(columns) - self.graph.noise_count, len(columns[0])
        own = [column[0] for column in columns]
        first = self.graph.inputs([*state, *own[:given]], own[given:])
        noise = range(len(first) - self.graph.noise_count, len(first))
        changing = dict(zip([*range(len(state), len(state) + given), *noise], columns, strict=True))
        results, done = self.executable.scan(first, changing, count, every, stops_at_nan)
        error = IndexError(OUT_OF_RANGE) if done < count and not stops_at_nan else None
        return States(columns=[result[: done // every] for result in results], error=error)


def c_backend(graph: Graph, arguments: Tensors, carried: int) -> Backend:
    """Raises `UnsupportedError` for a graph that is better left to Inductor."""

    def build() -> Executable:
        translation = translate(graph.recorded, graph.written, carried, trained)
        executable = Executable(translation, graph.recorded)
        _checked([executable.bind({})], graph, arguments)
        return executable

    trained = graph.trained_inputs(arguments)
    executable = _once((graph.identity(arguments), carried, trained), build)
    run = executable.bind(dict(enumerate(graph.aliases, len(arguments))))
    return CBackend(
        lambda *given: run([*given, *graph.noise(0)]), graph=graph, executable=executable
    )


def inductor_backend(graph: Graph, arguments: Tensors) -> Backend:
    def build() -> Code:
        # The C++ wrapper is faster, but lacks some operators, and calls Python to factorise.
        if "aten.linalg_" not in graph.module.code:
            with suppress(Exception):
                return _checked(graph.compiled(arguments, native_wrapper=True), graph, arguments)
        return _checked(graph.compiled(arguments, native_wrapper=False), graph, arguments)

    return Backend(graph.bind(_once((graph.identity(arguments), torch.get_num_threads()), build)))


def _once(identity: Hashable, build: Callable[[], _Built]) -> _Built:
    if identity not in _kept:
        if len(_kept) >= _MOST_KEPT:
            del _kept[next(iter(_kept))]
        _kept[identity] = build()
    built: _Built = _kept[identity]
    return built


def _checked(candidates: Iterable[Code], graph: Graph, arguments: Tensors) -> Code:
    """Native code is trusted only after a comparison with the graph."""
    for code in candidates:
        functions = graph.bind(graph.plain), graph.bind(code)
        if graph.agree(*functions, arguments, _TOLERANCE, graph.smooth):
            return code
        # An optimiser leaves ReLUs on their kinks, where rounding alone changes the gradient.
        with graph.nearby(arguments) as moved:
            if graph.agree(*functions, moved, _TOLERANCE, graph.smooth):
                return code
    raise ArithmeticError("the compiled code gave another result")
