"""Making nodes: each expression once, with constants folded and idle arithmetic left out."""

import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

from pyrobnn.native.nodes import Access, Nest, Node

NUMPY_TYPES: dict[torch.dtype, Any] = {
    torch.float32: np.float32,
    torch.float64: np.float64,
    torch.int64: np.int64,
    torch.bool: np.bool_,
}
_FOLDED: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "eq", "lt", "le")},
    "div": operator.truediv,
    "not": np.logical_not,
    "cast": lambda value: value,
}
_made: ContextVar[dict[Hashable, Node]] = ContextVar("made")


@contextmanager
def new_graph() -> Iterator[None]:
    token = _made.set({})
    try:
        yield
    finally:
        _made.reset(token)


def node(
    op: str, dtype: torch.dtype, sizes: Sequence[int], *nests: Nest, value: Any = None
) -> Node:
    made, key = _made.get(), (op, dtype, tuple(sizes), nests, repr(value))  # -0.0 is not 0.0
    if key not in made:
        made[key] = Node(op, dtype, tuple(sizes), nests, value)
    return made[key]


def constant(value: Any, dtype: torch.dtype) -> Access:
    with np.errstate(all="ignore"):
        rounded = np.asarray(value).astype(NUMPY_TYPES[dtype]).item()
    return Access(node("constant", dtype, (), value=rounded), ())


def shortcut(op: str, dtype: torch.dtype, operands: Sequence[Access]) -> Access | None:
    """The result, if it takes no work. 0 * x and x - x do, because they test for NaN."""
    values = [o.node.value if o.node.op == "constant" else None for o in operands]
    if op in _FOLDED and None not in values:
        with np.errstate(all="ignore"):
            numbers = [NUMPY_TYPES[o.node.dtype](o.node.value) for o in operands]
            return constant(_FOLDED[op](*numbers), dtype)
    if op == "where" and values[0] is not None:
        return operands[1 if values[0] else 2]
    if op == "cast" and operands[0].node.dtype == dtype:
        return operands[0]
    neutral = {"add": 0, "sub": 0, "or": 0, "mul": 1, "div": 1, "and": 1}.get(op)
    if neutral is not None and values[1] == neutral:
        return operands[0]
    if neutral is not None and values[0] == neutral and op not in ("sub", "div"):
        return operands[1]
    return None
