"""Torch's operators that only rearrange numbers: views, their gradients, padding and repeats."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch

from pyrobnn.native import arrays
from pyrobnn.native.nodes import Index, UnsupportedError
from pyrobnn.native.views import Operand, View, new_dims, position_in


class Result(NamedTuple):
    shape: Sequence[int]
    dtype: torch.dtype

    def of(self, value: Operand) -> View:
        return View.of(value, self.dtype).to(self.dtype).expand(self.shape)


def sliced(x: View, dim: int, start: int | None, end: int | None, step: int) -> View:
    chosen = range(x.shape[dim])[start:end:step]
    return x.narrow(dim, chosen.start, len(chosen), step)


def select(x: View, dim: int, index: int) -> View:
    return x.at(dim, Index(index % x.shape[dim]), ())


def _split(x: View, sizes: int | Sequence[int], dim: int) -> list[View]:
    total = x.shape[dim]
    starts = [*range(0, total, sizes), total] if isinstance(sizes, int) else [0, *accumulate(sizes)]
    return [x.narrow(dim, start, end - start) for start, end in pairwise(starts)]


def diagonal(x: View, offset: int, first: int, second: int) -> View:
    ends = [first % x.rank, second % x.rank]
    x = x.permute([*(dim for dim in range(x.rank) if dim not in ends), *ends])
    row, column = max(-offset, 0), max(offset, 0)
    new = new_dims([min(x.shape[-2] - row, x.shape[-1] - column)])
    steps = position_in(new[0]).steps
    return x.merged(-1).merged(-2).at(-1, Index(column, steps), ()).at(-1, Index(row, steps), new)


def flip(x: View, dims: Sequence[int]) -> View:
    for dim in dims:
        x = x.narrow(dim, x.shape[dim] - 1, x.shape[dim], -1)
    return x


def as_strided(
    x: View, own: Sequence[int], shape: Sequence[int], strides: Sequence[int], offset: int | None
) -> View:
    """Of a dense `x` with the strides `own`. Autograd calls it after a write through a view."""
    dims, new = [dim for dim in range(x.rank) if x.shape[dim] > 1], new_dims(shape)
    x = x.reshape([x.shape[dim] for dim in dims])
    for stride, size in zip([own[dim] for dim in dims], x.shape, strict=True):
        steps = [(axes, s // stride % size) for axes, s in zip(new, strides, strict=True) if axes]
        place = Index.total([(position_in(a), s) for a, s in steps], (offset or 0) // stride % size)
        if place.offset + sum((axis.size - 1) * step for axis, step in place.steps) >= size:
            raise UnsupportedError("it reads across a tensor's dimensions with as_strided")
        x = x.at(0, place, ())
    return View(x.access, new)


def _reshape(out: Result, x: View, *_: Any) -> View:
    return x.reshape(out.shape)


# Their results share memory with their first argument.
VIEWS: dict[str, Callable[..., Any]] = {
    "expand": lambda out, x, *_: x.expand(out.shape),
    "permute": lambda _, x, order: x.permute(order),
    "transpose": lambda _, x, *dims: x.transpose(*dims),
    "t": lambda _, x: x.transpose(),
    "slice": lambda _, *given: sliced(*given),
    "select": lambda _, *given: select(*given),
    "diagonal": lambda _, *given: diagonal(*given),
    "split": lambda _, *given: _split(*given),
    "unsafe_split": lambda _, *given: _split(*given),
    "split_with_sizes": lambda _, *given: _split(*given),
    "unbind": lambda _, x, dim: [select(x, dim, index) for index in range(x.shape[dim])],
}
VIEWS |= dict.fromkeys(
    ("view", "_unsafe_view", "reshape", "squeeze", "unsqueeze", "alias"), _reshape
)


def padded(out: Result, values: View, view: Callable[..., View], *given: Any) -> View:
    """The gradient of a view."""
    return arrays.overwritten(out.of(0), view(arrays.blank(out.shape), *given), values)


def pad(out: Result, x: View, widths: Sequence[int], value: float) -> View:
    part = arrays.blank(out.shape)
    for back, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True), 1):
        x = x.narrow(-back, max(-before, 0), x.shape[-back] + min(before, 0) + min(after, 0))
        part = part.narrow(-back, max(before, 0), x.shape[-back])
    return arrays.overwritten(out.of(value), part, x)


def repeat(out: Result, x: View, counts: Sequence[int]) -> View:
    pairs = list(zip(counts, [1] * (len(counts) - x.rank) + x.shape, strict=True))
    spaced = x.reshape([size for _, own in pairs for size in (1, own)])
    return spaced.expand([size for pair in pairs for size in pair])
