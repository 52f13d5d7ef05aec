"""The operations on views that are neither pointwise nor free: reducing, joining and indexing."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from pyrobnn.native.nodes import Access, Index, Nest, UnsupportedError
from pyrobnn.native.views import (
    Axis,
    View,
    aligned,
    axes_of,
    loop_order,
    made,
    nest,
    new_dims,
    position_in,
)


def arange(size: int) -> View:
    if size == 1:
        return View.full([1], 0, torch.int64)
    axes = [Axis(size)]
    counted = made("arange", torch.int64, axes, nest(axes, (), map(Index.of, axes)))
    return View(counted, (tuple(axes),))


def positions(view: View, dim: int) -> View:
    """Each element's position along `dim`, in a shape that broadcasts with the view."""
    shape = view.shape[dim:]
    return arange(shape[0]).reshape([shape[0]] + [1] * (len(shape) - 1))


def reduced(op: str, over: int | Iterable[int] | None, *factors: View) -> View:
    """The reduced dimensions stay, with size one. No dimensions means all, as in torch."""
    if factors[0].dtype == torch.bool:
        return reduced(op, over, *(factor.to(torch.int64) for factor in factors))
    accesses, dims = aligned(factors)
    given = [over] if isinstance(over, int) else list(over or range(len(dims)))
    chosen = {dim % len(dims) for dim in given} if dims else set()
    gone, used = axes_of(dims[dim] for dim in chosen), loop_order(accesses, dims)
    views = [View(access, dims) for access in accesses]
    left = tuple(() if dim in chosen else axes for dim, axes in enumerate(dims))
    for index, access in enumerate(accesses):
        if not any(axis in gone for axis in access.variables):
            others = views[:index] + views[index + 1 :]
            if others:
                return View(access, left) * reduced(op, over, *others)
    kept = [axis for axis in used if axis not in gone]
    if len(kept) < len(used):
        accesses = [made(op, factors[0].dtype, kept, nest(used, accesses, map(Index.of, kept)))]
    repeats = math.prod(axis.size for axis in gone if axis not in used)
    return View(accesses[0], left) * (repeats if op == "sum" else 1)


def mean(view: View, over: int | Iterable[int] | None) -> View:
    total = reduced("sum", over, view)
    return total / (math.prod(view.shape) // math.prod(total.shape))


def matmul(left: View, right: View) -> View:
    total = reduced("sum", -2, left.unsqueeze(-1), right.unsqueeze(-3))
    return View(total.access, (*total.dims[:-2], total.dims[-1]))


def concatenated(views: Sequence[View], dim: int) -> View:
    if len(views) == 1:
        return views[0]
    dim %= views[0].rank
    # Each part is read along its own axes, which `aligned` must leave alone.
    hidden = [View(v.access, (*v.dims[:dim], (), *v.dims[dim + 1 :])) for v in views]
    if any(len(axes) > 1 for view in hidden for axes in view.dims):
        for other in set(range(views[0].rank)) - {dim}:
            if len({tuple(axis.size for axis in view.dims[other]) for view in views}) > 1:
                return concatenated([view.merged(other) for view in views], dim)
    accesses, dims = aligned(hidden)
    used = {axis for access in accesses for axis in access.variables}
    joined = Axis(sum(view.shape[dim] for view in views))
    before, after = ([a for a in axes_of(part) if a in used] for part in (dims[:dim], dims[dim:]))
    nests, start = [], 0
    for view, access in zip(views, accesses, strict=True):
        place = Index(start, position_in(view.dims[dim]).steps)
        target = [*map(Index.of, before), place, *map(Index.of, after)]
        nests.append(nest([*before, *view.dims[dim], *after], [access], target))
        start += view.shape[dim]
    whole = made("copy", views[0].dtype, [*before, joined, *after], *nests)
    return View(whole, (*dims[:dim], (joined,), *dims[dim + 1 :]))


def blank(shape: Sequence[int]) -> View:
    """Any views of this say which elements `overwritten` is to change."""
    dims = new_dims(shape)
    return View(made("blank", torch.bool, axes_of(dims)), dims)


def overwritten(base: View, part: View, values: View) -> View:
    """`base`, with `values` in a `part` of a `blank` of its shape."""
    whole, values = blank(base.shape), values.to(base.dtype).expand(part.shape)
    nests = _to_part(base, whole, whole), _to_part(values, part, whole)
    return View(made("copy", base.dtype, axes_of(whole.dims), *nests), whole.dims)


def _to_part(values: View, part: View, whole: View) -> Nest:
    (access, place), dims = aligned([values, part])
    if place.node is not whole.access.node:
        raise UnsupportedError("it writes into a reshaped part of a tensor")
    return nest(axes_of(dims), [access], place.at)


class _Places(NamedTuple):
    """Where some indices point."""

    indices: list[Index]  # for each dimension that is indexed
    lookups: list[Access]  # the indices that are known only at run time
    bounds: dict[Axis, tuple[int, int]]  # of the variable that stands for each of those


def _places(shape: Sequence[int], indices: Sequence[Access], wraps: bool) -> _Places:
    found = _Places([], [], {})
    for size, index in zip(shape, indices, strict=True):
        if index.node.op == "arange" and index.node.size <= size:
            found.indices.append(index.at[0])
        elif index.node.op == "constant" and 0 <= index.node.value < size:
            found.indices.append(Index(index.node.value))
        else:
            found.bounds[variable := Axis(size)] = -size * wraps, size
            found.lookups.append(index)
            found.indices.append(Index.of(variable))
    return found


def gathered(source: View, indices: Sequence[View], wraps: bool = False) -> View:
    """source[indices], with one index for each dimension. They broadcast together."""
    for dim in range(source.rank):
        source = source.merged(dim)
    accesses, dims = aligned(indices)
    places, lookups, bounds = _places(source.shape, accesses, wraps)
    pairs = zip(source.dims, places, strict=True)
    access = source.access.substituted({axes[0]: place for axes, place in pairs if axes})
    if not lookups:
        return View(access, dims)
    used = {axis for operand in (access, *lookups) for axis in operand.variables}
    axes = [axis for axis in axes_of(dims) if axis in used]
    copy = nest(axes, [access, *lookups], map(Index.of, axes), bounds)
    return View(made("copy", source.dtype, axes, copy), dims)


def scattered(
    shape: Sequence[int], indices: Sequence[View], values: View, wraps: bool = False
) -> View:
    """Zeros, to which `values` are added at `indices`."""
    dims, adding = new_dims(shape), _to_indices(shape, indices, values, wraps)
    return View(made("scatter", values.dtype, axes_of(dims), adding), dims)


def assigned(base: View, indices: Sequence[View], values: View, wraps: bool = False) -> View:
    """`base`, with `values` at `indices`. Of several for one place, the last stays."""
    whole = blank(base.shape)
    nests = (
        _to_part(base, whole, whole),
        _to_indices(base.shape, indices, values.to(base.dtype), wraps),
    )
    return View(made("copy", base.dtype, axes_of(whole.dims), *nests), whole.dims)


def _to_indices(shape: Sequence[int], indices: Sequence[View], values: View, wraps: bool) -> Nest:
    (access, *accesses), dims = aligned([values, *indices])
    places, lookups, bounds = _places(shape, accesses, wraps)
    target = [place for size, place in zip(shape, places, strict=True) if size > 1]
    return nest(axes_of(dims), [access, *lookups], target, bounds)


def factorised(op: str, matrices: View) -> View:
    """One of `FACTORISATIONS`, of the lower triangle of each matrix."""
    if matrices.shape[-1] == 1:
        return (
            (matrices > 0).where(matrices.apply("sqrt"), math.nan)
            if op == "cholesky"
            else 1 / matrices
        )
    matrices = matrices.merged(-1).merged(-2)
    axes = axes_of(matrices.dims)
    whole = nest(axes, [matrices.dense(axes)], map(Index.of, axes))
    return View(made(op, matrices.dtype, axes, whole), matrices.dims)
