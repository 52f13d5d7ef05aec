"""A tensor as a way to read a node, so that reshaping, slicing and broadcasting cost nothing."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch

from pyrobnn.native import simplify
from pyrobnn.native.nodes import Access, Index, Nest, UnsupportedError, dense_strides, identity

COMPARISONS = ("eq", "ne", "lt", "le")
_ON_MASKS = ("and", "or", "xor", "not", "eq", "ne", "where", "cast")


@dataclass(frozen=True, eq=False)
class Axis:
    size: int


Dim = tuple[Axis, ...]  # a reshape merges axes into one dimension, and they stay apart within it


def new_dims(shape: Iterable[int]) -> tuple[Dim, ...]:
    return tuple(() if size == 1 else (Axis(size),) for size in shape)


def axes_of(dims: Iterable[Dim]) -> list[Axis]:
    return [axis for dim in dims for axis in dim]


def position_in(dim: Sequence[Axis]) -> Index:
    return Index(0, tuple(zip(dim, dense_strides([axis.size for axis in dim]), strict=True)))


@dataclass(frozen=True, eq=False)
class View:
    """It is broadcast along any axis that its `access` does not mention."""

    access: Access
    dims: tuple[Dim, ...]

    @classmethod
    def full(cls, shape: Sequence[int], value: Any, dtype: torch.dtype) -> "View":
        return cls(simplify.constant(value, dtype), new_dims(shape))

    @classmethod
    def of(cls, value: "Operand", dtype: torch.dtype) -> "View":
        """A view as it is, or a number in this type."""
        return value if isinstance(value, View) else cls.full((), value, dtype)

    @property
    def shape(self) -> list[int]:
        return [math.prod(axis.size for axis in dim) for dim in self.dims]

    @property
    def dtype(self) -> torch.dtype:
        return self.access.node.dtype

    @property
    def rank(self) -> int:
        return len(self.dims)

    def to(self, dtype: torch.dtype) -> "View":
        if dtype == self.dtype:
            return self
        return self.ne(0) if dtype == torch.bool else pointwise("cast", self, dtype=dtype)

    def permute(self, order: Iterable[int]) -> "View":
        return View(self.access, tuple(self.dims[dim] for dim in order))

    def transpose(self, first: int = -1, second: int = -2) -> "View":
        order = list(range(self.rank))
        if self.rank > 1:
            order[first], order[second] = order[second], order[first]
        return self.permute(order)

    def unsqueeze(self, dim: int) -> "View":
        dim %= self.rank + 1
        return View(self.access, (*self.dims[:dim], (), *self.dims[dim:]))

    def expand(self, shape: Sequence[int]) -> "View":
        own = ((),) * (len(shape) - self.rank) + self.dims
        return View(self.access, tuple(a or b for a, b in zip(own, new_dims(shape), strict=True)))

    def reshape(self, shape: Sequence[int]) -> "View":
        old = axes_of(self.dims)
        axes = _refined([[axis.size for axis in old], [size for size in shape if size > 1]])
        if axes is None:
            return View(self.access, (tuple(old),)).merged(0).reshape(shape)
        return View(self.access.substituted(_split(old, axes)), tuple(_grouped(axes, shape)))

    def at(self, dim: int, position: Index, new: Sequence[Dim]) -> "View":
        """Dimension `dim` is read at `position`, and the dimensions `new` take its place."""
        view, dim = self.merged(dim), dim % self.rank
        access = view.access.substituted(dict.fromkeys(view.dims[dim], position))
        return View(access, (*view.dims[:dim], *new, *view.dims[dim + 1 :]))

    def narrow(self, dim: int, start: int, length: int, step: int = 1) -> "View":
        if length == self.shape[dim] and step == 1:
            return self
        new = new_dims([length])
        return self.at(dim, Index.total([(position_in(new[0]), step)], start), new)

    def merged(self, dim: int) -> "View":
        """With at most one axis in this dimension, which may take a copy."""
        dim, used = dim % self.rank, self.access.variables
        if len(self.dims[dim]) < 2:
            return self
        dims = (*self.dims[:dim], *new_dims([self.shape[dim]]), *self.dims[dim + 1 :])
        *outer, last = self.dims[dim]
        joined = self.access.substituted(
            {**dict.fromkeys(outer, Index()), last: position_in(dims[dim])}
        )
        apart = joined.substituted({dims[dim][0]: position_in(self.dims[dim])})
        if all(
            dict(a.steps) == dict(b.steps) for a, b in zip(apart.at, self.access.at, strict=True)
        ):
            return View(joined, dims)
        others = [axis for axis in axes_of(self.dims) if axis in used]
        before = [axis for axis in axes_of(self.dims[:dim]) if axis in others]
        after = [axis for axis in axes_of(self.dims[dim + 1 :]) if axis in others]
        target = [*map(Index.of, before), position_in(self.dims[dim]), *map(Index.of, after)]
        copy = nest([*before, *self.dims[dim], *after], [self.access], target)
        return View(made("copy", self.dtype, [*before, *dims[dim], *after], copy), dims)

    def dense(self, axes: Sequence[Axis]) -> Access:
        """A node that has just these axes, in this order."""
        (own,) = (copy := nest(axes, [self.access], map(Index.of, axes))).operands
        if own.at == copy.target and own.node.sizes == copy.domain:
            return self.access
        return made("copy", self.dtype, axes, copy)

    def apply(self, op: str, *others: "Operand") -> "View":
        return pointwise(op, self, *others)

    def where(self, chosen: "Operand", other: "Operand") -> "View":
        return pointwise("where", self, chosen, other)

    def eq(self, other: "Operand") -> "View":
        return pointwise("eq", self, other)

    def ne(self, other: "Operand") -> "View":
        return pointwise("ne", self, other)

    def __add__(self, other: "Operand") -> "View":
        return pointwise("or" if self.dtype == torch.bool else "add", self, other)

    def __sub__(self, other: "Operand") -> "View":
        return pointwise("sub", self, other)

    def __rsub__(self, other: float) -> "View":
        return pointwise("sub", other, self)

    def __mul__(self, other: "Operand") -> "View":
        return pointwise("and" if self.dtype == torch.bool else "mul", self, other)

    def __truediv__(self, other: "Operand") -> "View":
        return pointwise("div", self, other)

    def __rtruediv__(self, other: float) -> "View":
        return pointwise("div", other, self)

    def __neg__(self) -> "View":
        return pointwise("neg", self)

    def __invert__(self) -> "View":
        return pointwise("not", self)

    def __lt__(self, other: "Operand") -> "View":
        return pointwise("lt", self, other)

    def __le__(self, other: "Operand") -> "View":
        return pointwise("le", self, other)

    def __gt__(self, other: "Operand") -> "View":
        return pointwise("lt", other, self)

    def __ge__(self, other: "Operand") -> "View":
        return pointwise("le", other, self)

    __radd__, __rmul__, __or__, __and__ = __add__, __mul__, __add__, __mul__


Operand = View | float


def nest(
    axes: Sequence[Axis],
    operands: Iterable[Access],
    target: Iterable[Index],
    looked_up: Mapping[Axis, tuple[int, int]] | None = None,
) -> Nest:
    """Loops over `axes`. The `looked_up` variables, with their bounds, come from operands."""
    looked_up = looked_up or {}
    numbers = dict(zip([*axes, *looked_up], identity(len(axes) + len(looked_up)), strict=True))
    return Nest(
        tuple(axis.size for axis in axes),
        tuple(operand.substituted(numbers) for operand in operands),
        tuple(index.substituted(numbers) for index in target),
        tuple(looked_up.values()),
    )


def made(op: str, dtype: torch.dtype, axes: Sequence[Axis], *nests: Nest) -> Access:
    node = simplify.node(op, dtype, [axis.size for axis in axes], *nests)
    return Access(node, tuple(map(Index.of, axes)))


def pointwise(op: str, *operands: Operand, dtype: torch.dtype | None = None) -> View:
    """Computed only along the axes on which some operand depends."""
    like = next(o for o in operands[op == "where" :] if isinstance(o, View))
    if like.dtype == torch.bool and op not in _ON_MASKS:
        raise UnsupportedError(f"it applies {op} to truth values")
    views = [View.of(operand, like.dtype) for operand in operands]
    dtype = dtype or (torch.bool if op in COMPARISONS else like.dtype)
    accesses, dims = aligned(views)
    if found := simplify.shortcut(op, dtype, accesses):
        return View(found, dims)
    axes = loop_order(accesses, dims)
    return View(made(op, dtype, axes, nest(axes, accesses, map(Index.of, axes))), dims)


def loop_order(accesses: Sequence[Access], dims: Sequence[Dim]) -> list[Axis]:
    """The axes that are read, as they lie in the memory of an operand that has them all."""
    orders = [list(dict.fromkeys(access.variables)) for access in accesses]
    used = [axis for axis in axes_of(dims) if any(axis in order for order in orders)]
    return next((order for order in orders if len(order) == len(used)), used)


def aligned(views: Sequence[View]) -> tuple[list[Access], tuple[Dim, ...]]:
    """The views, broadcast together, in terms of one set of axes."""
    rank = max(view.rank for view in views)
    own = [((),) * (rank - view.rank) + view.dims for view in views]
    variables = [view.access.variables for view in views]
    values: list[dict[Axis, Index]] = [{} for _ in views]
    dims = []
    for dim, column in enumerate(zip(*own, strict=True)):
        read = [i for i, axes in enumerate(column) if any(a in variables[i] for a in axes)]
        given = [column[i] for i in read] or [max(column, key=len)]
        axes = _refined([[axis.size for axis in old] for old in given])
        if axes is None:
            return aligned([v.merged(dim - rank) if i in read else v for i, v in enumerate(views)])
        for i in read:
            values[i] |= _split(column[i], axes)
        dims.append(tuple(axes))
    return [v.access.substituted(own) for v, own in zip(views, values, strict=True)], tuple(dims)


def _refined(factorisations: Sequence[Sequence[int]]) -> list[Axis] | None:
    """New axes of which each factorisation is a grouping, if there are such."""
    if len(totals := set(map(math.prod, factorisations))) > 1 or 0 in totals:
        raise UnsupportedError(f"it joins dimensions of sizes {sorted(totals)}")
    cuts = sorted({*totals, *(s for sizes in factorisations for s in dense_strides(sizes))})[::-1]
    if any(outer % inner for outer, inner in pairwise(cuts)):
        return None
    return [Axis(outer // inner) for outer, inner in pairwise(cuts)]


def _grouped(axes: Sequence[Axis], sizes: Iterable[int]) -> list[Dim]:
    waiting, groups = iter(axes), []
    for size in sizes:
        group: Dim = ()
        while math.prod(axis.size for axis in group) < size:
            group += (next(waiting),)
        groups.append(group)
    return groups


def _split(old: Sequence[Axis], new: Sequence[Axis]) -> dict[Axis, Index]:
    groups = _grouped(new, [axis.size for axis in old])
    return dict(zip(old, map(position_in, groups), strict=True))
