"""The compiler's own graph: arrays, and the loop nests that fill them."""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter
from typing import Any, NamedTuple

import torch

REDUCTIONS = ("sum", "max", "min")
COPIES = ("copy", "scatter", "arange")  # made one number at a time
FACTORISATIONS = ("cholesky", "invert_lower")
LEAVES = ("input", "constant")

_serials = count()


class UnsupportedError(Exception):
    """The graph is left to another back end. The message completes "because ..."."""


class Index(NamedTuple):
    """offset + Σ step × variable. A nest numbers its variables; a view's are `Axis` objects."""

    offset: int = 0
    steps: tuple[tuple[Any, int], ...] = ()

    @classmethod
    def of(cls, variable: Hashable) -> "Index":
        return cls(0, ((variable, 1),))

    @classmethod
    def total(cls, terms: Iterable[tuple["Index", int]], offset: int = 0) -> "Index":
        steps: dict[Any, int] = {}
        for index, factor in terms:
            offset += factor * index.offset
            for variable, step in index.steps:
                steps[variable] = steps.get(variable, 0) + factor * step
        return cls(offset, tuple(pair for pair in steps.items() if pair[1]))

    def substituted(self, values: Mapping[Any, "Index"]) -> "Index":
        if not self.offset and len(self.steps) == 1 and self.steps[0][1] == 1:
            return values.get(self.steps[0][0], self)
        terms = ((values.get(v) or Index.of(v), step) for v, step in self.steps)
        return Index.total(terms, self.offset)


class Access(NamedTuple):
    node: "Node"
    at: tuple[Index, ...]  # one for each of its axes

    def substituted(self, values: Mapping[Any, Index]) -> "Access":
        return Access(self.node, tuple(index.substituted(values) for index in self.at))

    @property
    def variables(self) -> list[Any]:
        return [variable for index in self.at for variable, _ in index.steps]


class Nest(NamedTuple):
    """For each point of `domain`, the element `target` of a node gets a function of `operands`.

    In a copy, each operand after the first holds indices. Its value is a further variable, which
    must lie within the matching pair of `bounds`; a negative one counts from the end.
    """

    domain: tuple[int, ...]
    operands: tuple[Access, ...]
    target: tuple[Index, ...]
    bounds: tuple[tuple[int, int], ...] = ()
    has_rows: bool = False


@dataclass(eq=False)
class Node:
    """An array without axes of size one. A sum with two operands adds up their product."""

    op: str
    dtype: torch.dtype
    sizes: tuple[int, ...]
    nests: tuple[Nest, ...] = ()
    value: Any = None  # a constant's number, or an input's position
    has_rows: bool = False  # a further axis, once `axes` has taken it out of `sizes`
    serial: int = field(default_factory=_serials.__next__)

    @property
    def size(self) -> int:
        return math.prod(self.sizes)

    @property
    def operands(self) -> Iterator[Access]:
        return (operand for nest in self.nests for operand in nest.operands)

    @property
    def is_pointwise(self) -> bool:
        return self.op not in (*REDUCTIONS, *COPIES, *FACTORISATIONS, *LEAVES)

    @property
    def sums_rows(self) -> bool:
        return not self.has_rows and any(nest.has_rows for nest in self.nests)


def identity(rank: int) -> tuple[Index, ...]:
    return tuple(map(Index.of, range(rank)))


def dense_strides(sizes: Sequence[int], unit: int = 1) -> list[int]:
    return [unit * math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]


def ancestors(roots: Iterable[Node], only_rows: bool = False) -> list[Node]:
    """The roots and what they are computed from, in the order in which they were made."""
    found = set(waiting := list(roots))
    while waiting:
        for node, _ in waiting.pop().operands:
            if node not in found and (node.has_rows or not only_rows):
                found.add(node)
                waiting.append(node)
    return sorted(found, key=attrgetter("serial"))
