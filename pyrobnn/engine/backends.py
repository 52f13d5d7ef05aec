"""The ways to run a step: in Python, as a recorded graph, or as Inductor's native code."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from pyrobnn.engine.graph import Code, Graph
from pyrobnn.engine.recorder import Function

Tensors = Sequence[Tensor]

_MOST_KEPT = 64
_TOLERANCE = 1e-3  # sums are taken in another order
_kept: dict[Hashable, Code] = {}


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

    def scan(self, state: Tensors, inputs: Iterable[Tensors]) -> Iterator[Tensors]:
        """The state after each step, for a function from a state and its inputs to the next."""
        call = self.__call__
        for own in inputs:
            yield (state := call(*state, *own))


def native_code(graph: Graph, arguments: Sequence[Tensor]) -> Code:
    """Built once in a process, and trusted only after a comparison with the graph."""
    identity = graph.identity(arguments)
    if identity not in _kept:
        if len(_kept) >= _MOST_KEPT:
            del _kept[next(iter(_kept))]
        # The C++ wrapper is faster, but lacks some operators, and calls Python to factorise.
        if "aten.linalg_" not in graph.module.code:
            with suppress(Exception):
                _kept[identity] = _build(graph, arguments, native_wrapper=True)
        if identity not in _kept:
            _kept[identity] = _build(graph, arguments, native_wrapper=False)
    return _kept[identity]


def _build(graph: Graph, arguments: Sequence[Tensor], native_wrapper: bool) -> Code:
    for code in graph.compiled(arguments, native_wrapper):
        if graph.agree(
            graph.bind(graph.plain), graph.bind(code), arguments, _TOLERANCE, graph.smooth
        ):
            return code
    raise ArithmeticError("the compiled code gave another result")
