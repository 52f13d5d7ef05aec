"""Torch's other operators, on views. Arguments come in the order of the schema.

Each function first gets the shape and type of the recorded result. Its own result is reshaped and
cast to those, so none has to drop dimensions of size one.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pyrobnn.native import arrays, normalisation, shapes
from pyrobnn.native.arrays import arange, matmul, mean, positions, reduced
from pyrobnn.native.formulas import absolute, exp, log, log_sigmoid, power, sqrt
from pyrobnn.native.nodes import UnsupportedError
from pyrobnn.native.shapes import Result
from pyrobnn.native.views import Operand, View

Dims = int | Sequence[int] | None

_LONGEST_PAIRED = 128  # sorting and running sums look at every pair


def _sum(x: View, dims: Dims = None) -> View:
    if x.dtype == torch.bool:  # counted in floating point, as any sum over rows is
        x = x.to(torch.float32 if math.prod(x.shape) <= 2**24 else torch.float64)
    return reduced("sum", dims, x)


def _total(out: Result, x: View, dims: Any = None, *_: Any) -> View:
    dims = None if isinstance(dims, torch.dtype) else dims
    return _sum(x if x.dtype == torch.bool else x.to(out.dtype), dims)


def _variance(out: Result, x: View, dims: Dims, correction: Any, *_: Any) -> View:
    count = math.prod(x.shape) // math.prod(out.shape)
    squares = _sum(power(x - mean(x, dims), 2), dims)
    return squares / max(count - (1 if correction is None else correction), 0)


def _extreme(op: str, out: Result, x: View, dim: Any = None, *_: Any) -> Any:
    """The value, and the first position at which it or a NaN stands."""
    if isinstance(dim, View):
        return x.to(out.dtype).apply(f"{op}imum", dim.to(out.dtype))
    x = x.to(torch.int64) if x.dtype == torch.bool else x
    best = reduced(op, dim, x)
    if dim is None or not x.rank:
        return best if dim is None else (best, View.full((), 0, torch.int64))
    return best, reduced("min", dim, (x.eq(best) | x.ne(x)).where(positions(x, dim), x.shape[dim]))


def _position_of(op: str, out: Result, x: View, dim: int | None, *_: Any) -> Any:
    x, dim = (x.reshape([math.prod(x.shape)]), 0) if dim is None else (x, dim)
    return _extreme(op, out, x, dim)[1]


def _logsumexp(x: View, dims: Dims) -> View:
    top = reduced("max", dims, x)
    top = absolute(top).eq(math.inf).where(0, top)
    return log(_sum(exp(x - top), dims)) + top


def _softmax(x: View, dim: int, is_log: bool) -> View:
    shifted = x - reduced("max", dim, x)
    total = _sum(exp(shifted), dim)
    return shifted - log(total) if is_log else exp(shifted) / total


def _norm(out: Result, x: View, order: float, dims: Dims, *_: Any) -> View:
    if order not in (1, 2):
        raise UnsupportedError(f"it takes a norm of order {order}")
    x = x.to(out.dtype)
    return _sum(absolute(x), dims) if order == 1 else sqrt(_sum(x * x, dims))


def _require_short(x: View, dim: int, what: str) -> int:
    if not x.rank or x.shape[dim] > _LONGEST_PAIRED:
        raise UnsupportedError(f"it {what} more than {_LONGEST_PAIRED} numbers")
    return dim % x.rank


def _cumsum(out: Result, x: View, dim: int, *_: Any) -> View:
    terms = x.to(out.dtype).unsqueeze(dim := _require_short(x, dim, "takes a running sum of"))
    ends = positions(terms.transpose(dim, dim + 1), dim)
    return _sum((positions(terms, dim + 1) <= ends).where(terms, 0), dim + 1)


def _cumprod(out: Result, x: View, dim: int, *_: Any) -> View:
    """Each round doubles the number of factors that every product has."""
    x, reach = x.to(out.dtype), 1
    while x.rank and reach < (size := x.shape[dim]):
        later = x.narrow(dim, reach, size - reach) * x.narrow(dim, 0, size - reach)
        x, reach = arrays.concatenated([x.narrow(dim, 0, reach), later], dim), 2 * reach
    return x


def _product(out: Result, x: View, dim: Any = None, *_: Any) -> View:
    x, dim = (x, dim) if isinstance(dim, int) and x.rank else (x.reshape([math.prod(x.shape)]), 0)
    return shapes.select(_cumprod(out, x, dim), dim, -1)


def _sort(_: Result, x: View, *given: Any) -> Any:
    """A number's rank is how many come before it. NaN is the largest."""
    dim, is_descending = given[-2:]
    dim = _require_short(x, dim, "sorts")
    own, other = x.unsqueeze(dim + 1), x.unsqueeze(dim)
    low, high = (own, other) if is_descending else (other, own)
    is_tie = low.eq(high) | (low.ne(low) & high.ne(high))
    is_lower = (low < high) | high.ne(high)
    is_before = is_tie.where(positions(other, dim + 1) < positions(own, dim), is_lower)
    ranks = _along(x, dim, _sum(is_before, dim + 1).reshape(x.shape).to(torch.int64))
    return [
        arrays.assigned(View.full(x.shape, 0, v.dtype), ranks, v) for v in (x, positions(x, dim))
    ]


def _cross_entropy(_: Result, x: View, y: View, weight: Any, odds: Any, reduction: int) -> View:
    terms = (1 - y) * x - log_sigmoid(x) * (1 if odds is None else (odds - 1) * y + 1)
    terms = terms * (weight or 1)
    return (terms, mean(terms, None), _sum(terms))[reduction]


def _along(x: View, dim: int, index: View) -> list[View]:
    """The indices of `gather` and `scatter`."""
    return [index if own == dim % x.rank else positions(index, own) for own in range(x.rank)]


def _advanced(x: View, given: Sequence[View | None]) -> list[View]:
    """NumPy's rules for where the indices' own dimensions go."""
    chosen = {dim: index for dim, index in enumerate(given) if index is not None}
    if any(index.dtype != torch.int64 for index in chosen.values()):
        raise UnsupportedError("it indexes with a mask")
    rest, rank = [d for d in range(x.rank) if d not in chosen], max(i.rank for i in chosen.values())
    before = min(chosen) if max(chosen) - min(chosen) < len(chosen) else 0
    indices = {dim: i.reshape(i.shape + [1] * (len(rest) - before)) for dim, i in chosen.items()}
    for order, dim in enumerate(rest):
        after = len(rest) - order - 1 + rank * (order < before)
        indices[dim] = arange(x.shape[dim]).reshape([x.shape[dim]] + [1] * after)
    return [indices[dim] for dim in range(x.rank)]


def _only(x: View, dim: int, index: View) -> list[View]:
    return _advanced(x, [*[None] * (dim % x.rank), index.reshape([math.prod(index.shape)])])


def _covered(values: View, index: View) -> View:
    for dim, size in enumerate(index.shape if values.rank else ()):
        values = values.narrow(dim, 0, size)
    return values


def _scatter_add(_: Result, x: View, dim: int, index: View, values: View) -> View:
    return x + arrays.scattered(x.shape, _along(x, dim, index), _covered(values, index))


def _scatter(out: Result, x: View, dim: int, index: View, values: Operand, *how: Any) -> View:
    if how:
        raise UnsupportedError("it scatters with a reduction")
    return arrays.assigned(x, _along(x, dim, index), _covered(View.of(values, x.dtype), index))


def _index_put(out: Result, x: View, given: Any, values: View, adds: bool, *_: Any) -> View:
    if not adds:
        return arrays.assigned(x, _advanced(x, given), values, wraps=True)
    return x + arrays.scattered(x.shape, _advanced(x, given), values.to(x.dtype), wraps=True)


def _embedding_backward(
    out: Result, g: View, index: View, _: int, padding: int, by_frequency: bool
) -> View:
    if by_frequency:
        raise UnsupportedError("it scales an embedding's gradient by frequency")
    g = g if padding < 0 else index.eq(padding).unsqueeze(-1).where(0, g)
    return arrays.scattered(out.shape, _advanced(out.of(0), [index]), g)


def _triangle(x: View, diagonal: int, is_upper: bool) -> View:
    above = positions(x, -1) - positions(x, -2)
    return (above >= diagonal if is_upper else above <= diagonal).where(x, 0)


def _cholesky(_: Result, x: View, is_upper: bool, *__: Any) -> Any:
    factor = arrays.factorised("cholesky", x.transpose() if is_upper else x)
    failures = _sum(factor.ne(factor), (-1, -2)) > 0
    return factor.transpose() if is_upper else factor, failures


def _solve_triangular(
    _: Result, matrix: View, given: View, is_upper: bool, is_left: bool, is_unit: bool
) -> View:
    """By the inverse, so that each of the given rows is solved alone."""
    if is_unit:
        matrix = positions(matrix, -1).eq(positions(matrix, -2)).where(1, matrix)
    inverse, given = _inverse(matrix, is_upper), given.to(torch.float64)
    return matmul(inverse, given) if is_left else matmul(given, inverse)


def _cholesky_solve(out: Result, given: View, factor: View, is_upper: bool) -> View:
    inverse = _inverse(factor.transpose() if is_upper else factor, False)
    return matmul(inverse.transpose(), matmul(inverse, given.to(torch.float64)))


def _inverse(triangle: View, is_upper: bool) -> View:
    """In float64, since a product with an inverse loses more digits than substitution does."""
    lower = (triangle.transpose() if is_upper else triangle).to(torch.float64)
    inverse = arrays.factorised("invert_lower", lower)
    return inverse.transpose() if is_upper else inverse


def _add_product(_: Result, bias: View, x: View, y: View, beta: float, alpha: float) -> View:
    product = (
        matmul(x, y) if y.rank > 1 else reduced("sum", -1, x, y).reshape(x.shape[:1])
    ) * alpha
    return product + bias * beta if beta else product


def _arange(out: Result, *given: Any) -> View:
    numbers = [number for number in given[:3] if isinstance(number, int | float)]
    start, step = numbers[0] if len(numbers) > 1 else 0, numbers[2] if len(numbers) > 2 else 1
    return arange(out.shape[0]).to(out.dtype) * step + start


_FILLED = {"zeros": 0, "ones": 1, "empty": 0}

OPERATORS: dict[str, Callable[..., Any]] = {
    **{
        form.format(name): lambda out, *_, value=value: out.of(value)
        for name, value in _FILLED.items()
        for form in ("{}", "{}_like", "new_{}")
    },
    **dict.fromkeys(("zero", "empty_strided", "new_empty_strided"), lambda out, *_: out.of(0)),
    **dict.fromkeys(("clone", "_to_copy", "scalar_tensor"), lambda out, x, *_: out.of(x)),
    **dict.fromkeys(("full", "full_like", "fill", "copy"), lambda out, _, x, *__: out.of(x)),
    "new_full": lambda out, _, __, x, *___: out.of(x),
    "arange": _arange,
    "eye": lambda out, *_: positions(out.of(0), 0).eq(positions(out.of(0), 1)),
    "where": lambda out, mask, x, y: mask.where(out.of(x), out.of(y)),
    "masked_fill": lambda out, x, mask, value: mask.where(out.of(value), x),
    "log_sigmoid_forward": lambda _, x: (log_sigmoid(x), x),
    "binary_cross_entropy_with_logits": _cross_entropy,
    "flip": lambda _, *given: shapes.flip(*given),
    "repeat": shapes.repeat,
    "constant_pad_nd": shapes.pad,
    "cat": lambda out, parts, dim: arrays.concatenated([p.to(out.dtype) for p in parts if p], dim),
    "stack": lambda out, parts, dim: arrays.concatenated(
        [part.to(out.dtype).unsqueeze(dim) for part in parts], dim
    ),
    "slice_backward": lambda out, g, _, *given: shapes.padded(out, g, shapes.sliced, *given),
    "select_backward": lambda out, g, _, *given: shapes.padded(out, g, shapes.select, *given),
    "diagonal_backward": lambda out, g, _, *given: shapes.padded(out, g, shapes.diagonal, *given),
    "diag_embed": lambda out, x, *given: shapes.padded(out, x, shapes.diagonal, *given),
    "tril": lambda _, x, diagonal: _triangle(x, diagonal, False),
    "triu": lambda _, x, diagonal: _triangle(x, diagonal, True),
    "trace": lambda _, x: _sum(shapes.diagonal(x, 0, 0, 1)),
    "sum": _total,
    "mean": lambda out, x, dims=None, *_: mean(
        x.to(out.dtype), None if isinstance(dims, torch.dtype) else dims
    ),
    "var": _variance,
    "std": lambda *given: sqrt(_variance(*given)),
    "any": lambda _, x, dims=None, *__: _sum(x.to(torch.bool), dims) > 0,
    "all": lambda _, x, dims=None, *__: _sum(~x.to(torch.bool), dims).eq(0),
    "amax": lambda _, x, dims, *__: reduced("max", dims, x),
    "amin": lambda _, x, dims, *__: reduced("min", dims, x),
    "max": lambda *given: _extreme("max", *given),
    "min": lambda *given: _extreme("min", *given),
    "argmax": lambda *given: _position_of("max", *given),
    "argmin": lambda *given: _position_of("min", *given),
    "logsumexp": lambda out, x, dims, _: _logsumexp(x.to(out.dtype), dims),
    "_softmax": lambda _, x, dim, __: _softmax(x, dim, False),
    "_log_softmax": lambda _, x, dim, __: _softmax(x, dim, True),
    "_softmax_backward_data": lambda _, g, y, dim, __: y * (g - _sum(g * y, dim)),
    "_log_softmax_backward_data": lambda _, g, y, dim, __: g - exp(y) * _sum(g, dim),
    "linalg_vector_norm": _norm,
    "cumsum": _cumsum,
    "cumprod": _cumprod,
    "prod": _product,
    "sort": _sort,
    "native_layer_norm": lambda _, *given: normalisation.layer_norm(*given),
    "native_layer_norm_backward": lambda _, *given: normalisation.layer_norm_backward(*given),
    "native_batch_norm": lambda _, *given: normalisation.batch_norm(*given),
    "native_batch_norm_backward": lambda _, *given: normalisation.batch_norm_backward(*given),
    **dict.fromkeys(("mm", "bmm"), lambda _, x, y: matmul(x, y)),
    **dict.fromkeys(("mv", "dot"), lambda _, x, y: reduced("sum", -1, x, y)),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), _add_product),
    "gather": lambda _, x, dim, index, __: arrays.gathered(x, _along(x, dim, index)),
    "index": lambda _, x, given: arrays.gathered(x, _advanced(x, given), wraps=True),
    "index_select": lambda _, x, dim, index: arrays.gathered(x, _only(x, dim, index)),
    "embedding": lambda _, x, index, *__: arrays.gathered(x, _advanced(x, [index])),
    "scatter_add": _scatter_add,
    "scatter": _scatter,
    **dict.fromkeys(("index_put", "_index_put_impl"), _index_put),
    "index_add": lambda _, x, dim, index, values, alpha: (
        x + arrays.scattered(x.shape, _only(x, dim, index), values * alpha)
    ),
    "index_fill": lambda _, x, dim, index, value: arrays.assigned(
        x, _only(x, dim, index), View.of(value, x.dtype), wraps=True
    ),
    "embedding_dense_backward": _embedding_backward,
    "linalg_cholesky_ex": _cholesky,
    "linalg_solve_triangular": _solve_triangular,
    "cholesky_solve": _cholesky_solve,
}
