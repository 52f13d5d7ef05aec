"""Each of torch's operators that the C back end has, and its gradient, against torch."""

import math

import pytest
import torch
import torch.nn.functional as F

from pyrobnn.native.nodes import UnsupportedError
from tests.native.compiling import assert_same, compiled, translated, with_gradients

pytestmark = pytest.mark.native
DTYPES = [torch.float32, torch.float64]
FUNCTIONS = {  # with the most units in the last place by which each may be off
    **dict.fromkeys(["exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "sin", "cos"], 4),
    **dict.fromkeys(["sqrt", "abs", "relu", "floor", "ceil", "trunc", "sign", "reciprocal"], 1),
    **dict.fromkeys(["erfc", "tan", "asin", "acos", "atan", "sinh", "asinh", "atanh", "log2"], 4),
    "lgamma": 32,
    "digamma": 32,
}


@pytest.mark.parametrize("dtype", DTYPES)
def test_functions_are_right_to_the_last_places_over_their_whole_range(dtype):
    kind = torch.finfo(dtype)
    powers = torch.linspace(math.log(kind.tiny * kind.eps), math.log(kind.max) - 12, 20_000)
    edges = [0, math.inf, math.nan, 1, 2, math.log(kind.max), math.log(kind.max) - 0.01, 100, 740]
    sizes = torch.cat([powers.double().exp(), 12 * torch.rand(20_000), torch.tensor(edges)])
    x = torch.cat([sizes, -sizes]).to(dtype)
    native, _ = compiled(lambda x: tuple(getattr(torch, name)(x) for name in FUNCTIONS), x)
    for (name, places), found in zip(FUNCTIONS.items(), native(x), strict=True):
        exact = getattr(torch, name)(x.double()).to(dtype)
        floor = kind.eps * places if "gamma" in name else kind.eps * (name in ("sin", "cos"))
        is_known = (x > -12) | ("gamma" not in name)  # beyond, the reflection is ill-conditioned
        if name == "digamma":
            is_known &= (x > -1e-3) | ((x - x.round()).abs() > 0.05)
        if name == "sinh":  # torch's overflows a little early
            is_known &= (x.abs() - math.log(kind.max)).abs() > 1
        torch.testing.assert_close(
            found[is_known],
            exact[is_known],
            rtol=places * kind.eps,
            atol=floor + kind.tiny,
            equal_nan=True,
            msg=lambda text, name=name: f"{name}: {text}",
        )


def written_through_views(x, w):
    y = x.clone()
    seen = y[:, 1]
    y[:, :2] = x[:, 2:4] * w[0, 0]
    y[:, 3].mul_(2)
    square = w[:, :3].clone()
    square.diagonal().add_(1)
    flat = w.clone()
    flat.view(-1)[::12] += 2
    return y, seen + 0, square, flat


def factorised(x, w):
    factor = torch.linalg.cholesky(w @ w.T + torch.eye(5, dtype=w.dtype))
    solve = torch.linalg.solve_triangular
    return (
        solve(factor, x.T, upper=False),
        solve(factor.T, x, upper=True, left=False),
        solve(w[:, :5], x.T, upper=True, unitriangular=True),
        torch.cholesky_solve(w, factor),
    )


def batch_norms(x, w):
    running = [torch.ones(5, dtype=x.dtype) for _ in range(2)]
    first, second, bias = w[:3, :5]  # torch's own gradient is wrong for a weight with gaps
    trained = F.batch_norm(x, *running, first, bias, training=True, momentum=0.3)
    return trained.tanh(), F.batch_norm(x, *map(torch.clone, running), second), *running


def labels(x):
    return (x[:, 0].detach().abs() * 7).long() % 5


# Of rows x, which is (rows, 5), and weights w, which is (5, 11).
CASES = {
    "activations": lambda x, w: [
        f(x @ w)
        for f in (F.relu, F.relu6, F.elu, F.selu, F.silu, F.mish, F.gelu, F.softplus, F.logsigmoid)
    ],
    "more activations": lambda x, w: [
        *(f(x) for f in (F.leaky_relu, F.hardtanh, F.softsign, torch.tanh, torch.rsqrt)),
        F.gelu(x, approximate="tanh"),
        x.sigmoid().logit() + x.logit(0.1),
        F.softplus(x, 3.0, 2.0),
        F.threshold(x, 0.2, -1.0),
        F.elu(x * 1, 0.5, inplace=True),
        F.hardshrink(x.detach(), 0.4) @ w,
    ],
    "arithmetic": lambda x, w: [
        torch.add(x, w[:, 0], alpha=3)
        - torch.sub(2, x, alpha=0.5)
        + torch.rsub(x, w[0, 0], alpha=2),
        *(x.abs() ** p for p in (0, 0.5, 2, 3, -1, -0.5, 1.7)),
        1.5**x + x.abs() ** w[:, 1].tanh() + torch.atan2(x, w[:, 2]),
        x.lerp(w[:, 0], 0.8) + x.lerp(w[:, 0], w[:, 1]) + x.remainder(0.7),
        x.addcmul(x, w[:, 0], value=2) + x.addcdiv(x, w[:, 0].exp(), value=3),
        x.maximum(w[:, 0]) + x.minimum(w[:, 1]) + x.fmin(w[:, 2]) + x.fmax(w[:, 3]),
        x.relu().xlogy(w[:, 0].abs()) + torch.special.xlog1py(x, w[:, 0].abs()),
        x.clamp(min=w[:, 0])
        + x.clamp_max(0.2)
        + (x.detach().log() / x.detach().relu()).nan_to_num(1, 2, 3),
    ],
    "truth and integers": lambda x, w: [
        (x > 0) & (x <= w[:, 0]) | ~(x != 1) ^ x.isnan(),
        torch.logical_or(x.relu(), x.log().isinf()).logical_not(),
        (x > 0).sum(0),
        (x > 0).sum(1),
        (x > 2).any(),
        (x > -2).all(1),
        (x >= 0).any(0),
        (labels(x) - 2) // 2,
        (labels(x) - 2) % -3,
        labels(x).max(),
        labels(x) / 2,
        labels(x) < 2.5,
        x.masked_fill(x < 0, 3.0) * (x > 1) + torch.where(x > 0, 1.0, x) + x.isfinite(),
    ],
    "reductions": lambda x, w: [
        x.sum(),
        x.mean(0),
        x.mean(1),
        x.var(0),
        x.std(1, correction=0),
        w.sum(0),
        w.sum(1),
        x.amax(1),
        w.amin(0),
        w.amax(1),
        w.max(),
        *x.max(1),
        *w.min(0),
        x.argmin(1),
        w.argmax(),
        x.logsumexp(1),
        x.softmax(1),
        w.log_softmax(0),
        x.norm(dim=1),
        w.norm(p=1),
        x.cumsum(1),
        x.cumprod(1),
        x.detach().prod(1),
        *x.sort(1),
        *x.detach().floor().sqrt().sort(dim=1, descending=True, stable=True),
        *(x > 0).max(1),
        x[:, :1].expand(-1, 3).sum(1),
        F.layer_norm(x, [5], w[:, 0], w[:, 1]),
        F.binary_cross_entropy_with_logits(x, x.detach().sigmoid().flip(1), reduction="none"),
    ],
    "products": lambda x, w: [
        x @ w,
        x @ w[:, 0],
        w.T @ w,
        w @ w.T,
        x.T @ x,
        w[0] @ w[1],
        w[:, :5].trace(),
        torch.addmm(w[0], x, w, beta=2, alpha=3),
        torch.addmv(x[:, 0], x, w[:, 0]),
        x[:, :4].reshape(-1, 2, 2) @ x[:, 1:].reshape(-1, 2, 2),
        torch.ones_like(x) @ w,
    ],
    "views": lambda x, w: [
        *x.split([2, 3], 1),
        *x.unbind(1)[:2],
        x[:, 1::3],
        x.flip(1),
        w.T.reshape(5, 11) + w,
        w[:4, :6].reshape(6, 4).T * w[1:, 2:8],
        w.diagonal(2),
        w.diagonal(-1),
        w.tril(1),
        w.triu(),
        torch.diag_embed(x),
        x.repeat(1, 2),
        torch.stack([x, 2 * x], 1),
        F.pad(x, (2, 1), value=3.0),
        torch.cat([w.flatten(), w.T.flatten(), w.detach()[:0, 0]]),
        w[:, :5] + w[:, :5].T,
        w[0, 0].expand(len(x), 3),
        torch.arange(2, 12, 2) * x * w[:, 0],
    ],
    "indices": lambda x, w: [
        w[labels(x)],
        w[labels(x) - 5],
        w[:, labels(x)],
        w[labels(x), labels(x) + 2],
        x[torch.arange(len(x)), labels(x)],
        x.gather(1, labels(x)[:, None]),
        x[torch.arange(len(x))],
        x.index_select(1, torch.tensor([4, 0, 0])),
        F.embedding(labels(x), w, padding_idx=1),
        w[:, 0].index_add(0, labels(x), x[:, 1]),
        x.scatter(1, labels(x)[:, None], 7.0),
        x.index_put((torch.arange(len(x)), labels(x)), w[0, 0]),
        x.detach()[:, :, None]
        .repeat(1, 1, 4)
        .index_put((torch.arange(len(x)), labels(x)), x.detach()[:, 1:]),
        torch.arange(len(x)) * x[:, 0] / len(x),
        w[:, :10].reshape(5, 2, 5)[labels(x), :, labels(x)],
    ],
    "batch normalisation": batch_norms,
    "writes": written_through_views,
    "factorisations": factorised,
}


@pytest.mark.parametrize(("dtype", "rows"), [(torch.float32, 131), (torch.float64, 11)])
@pytest.mark.parametrize("name", CASES)
def test_operators_and_their_gradients(name, dtype, rows):
    x, w = torch.randn(rows, 5, dtype=dtype), torch.randn(5, 11, dtype=dtype) / 2
    function = with_gradients(CASES[name])
    native, translation = compiled(function, x, w)
    assert_same(native(x.normal_(), w), function(x, w), name)
    assert translation.graph.rows == rows or name in ("truth and integers", "writes")


@pytest.mark.parametrize("index", [5, -6])
def test_an_index_out_of_range_is_an_error_and_nothing_is_written(index):
    table, total, rows = torch.randn(5, 6), torch.zeros(6), torch.randint(5, (200,))
    native, _ = compiled(lambda rows: (total.add_(table[rows].sum(0)).sum(),), rows)
    rows[150] = index
    with pytest.raises(IndexError):
        native(rows)
    assert not total.any()


def test_an_ill_conditioned_triangular_solve_is_as_accurate_as_torchs():
    x = torch.rand(100)
    factor = torch.linalg.cholesky((-((x - x[:, None]) ** 2) / 0.1).exp() + 1e-4 * torch.eye(100))

    def solve(given):
        return (torch.linalg.solve_triangular(factor.to(given.dtype), given, upper=False),)

    given = factor @ torch.randn(100, 1)
    (exact,), (native, _) = solve(given.double()), compiled(solve, given)
    assert (native(given)[0] - exact).norm() <= (solve(given)[0] - exact).norm()


def test_a_factorisation_that_fails_gives_nan_as_the_graph_does():
    native, _ = compiled(lambda a: (torch.linalg.cholesky(a),), torch.eye(3).repeat(2, 1, 1))
    (found,) = native(torch.stack([4 * torch.eye(3), -torch.eye(3)]))
    assert torch.equal(found[0], 2 * torch.eye(3))
    assert found[1].isnan().all()


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: (x.sort()[0],), "sorts more than 128"),
        (lambda x: (x.double().view(torch.int64) + 1,), "aten.view.dtype"),
        (lambda x: (x.long() ** 5,), "power of integers"),
        (lambda x: (7 % (x.long().abs() + 1),), "may be zero"),
        (lambda x: (x.half() + 1,), "float16"),
        (lambda x: (x @ x[:300],), "suits BLAS"),
        (lambda x: (F.conv1d(x[:, None], torch.ones(1, 1, 3)),), "aten.convolution"),
    ],
)
def test_what_is_left_to_other_back_ends_is_named(function, reason):
    with pytest.raises(UnsupportedError, match=reason):
        translated(function, torch.randn(500, 300))
