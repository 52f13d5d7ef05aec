"""Native code for a graph: built once in a process, and trusted only after a comparison."""

from collections.abc import Hashable, Sequence
from contextlib import suppress

from torch import Tensor

from pyrobnn.engine.graph import Code, Graph

_MOST_KEPT = 64
_TOLERANCE = 1e-3  # sums are taken in another order
_kept: dict[Hashable, Code] = {}


def native_code(graph: Graph, arguments: Sequence[Tensor]) -> Code:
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
