"""Seeded random programs of rows, weights and chains. As a script, it checks a range of seeds."""

import math
import random
import sys

import torch
import torch.nn.functional as F

from tests.native.compiling import assert_same, compiled

ROW_COUNTS = (1, 2, 7, 9, 63, 64, 65, 127, 128, 129, 257)  # tiles have 64 or 128
WIDTHS = (1, 2, 3, 4, 5, 7, 8, 9, 13, 17, 33)

UNARY = [
    *(torch.relu, torch.tanh, torch.sigmoid, torch.neg, torch.sin, F.softplus, F.elu, F.gelu),
    lambda a: (-a.square()).exp(),
    lambda a: a.square().log1p(),
    lambda a: (a.square() + 1).sqrt(),
    lambda a: (a.tanh() + 2).lgamma(),
    lambda a: a.clamp(-0.7, 1.1),
    lambda a: a.double().tanh().to(a.dtype),
    lambda a: a.clone().mul_(0.5).add_(1),
]
BINARY = [
    torch.add,
    torch.sub,
    lambda a, b: a * b.tanh(),
    lambda a, b: a / (b.square() + 1),
    lambda a, b: torch.where(a > 0.123, a, b),
    torch.logaddexp,
]
ALONG_UNITS = [
    lambda a: a.sum(-1, keepdim=True) / a.shape[-1],
    lambda a: a.logsumexp(-1, keepdim=True),
    lambda a: a.log_softmax(-1),
    lambda a: a.flip(-1),
    lambda a: a[..., ::2],
    lambda a: a[..., -1:],
    lambda a: a.repeat_interleave(2, -1),
    lambda a: (a[..., None] * a[..., None, :2].tanh()).flatten(-2)[..., -9:],
    lambda a: F.pad(a, (1, 2)),
]
ACROSS_ROWS = [  # the first two leave the rows apart
    lambda a: a - a.mean(0),
    lambda a: a / (1 + a.square().mean()).sqrt(),
    lambda a: a.flip(0),
    lambda a: a + a[0],
    lambda a: torch.cat([a[1:], a[:1]]) if len(a) > 1 else a,
    lambda a: a - a.logsumexp(0),
    lambda a: (a @ a[:200].T).tanh() @ a[:200] / len(a),
]


def program(seed, mixes_rows):
    """A function of one chain's flat weights, the inputs and the rows' groups."""

    def run(weights, x, groups):
        choose, used, rows, shared = random.Random(seed), 0, [x], []

        def take(*shape):
            nonlocal used
            used += math.prod(shape)
            return weights[used - math.prod(shape) : used].reshape(shape) / shape[0] ** 0.5

        rows.append(x @ take(x.shape[1], choose.choice(WIDTHS)))
        for _ in range(choose.randint(3, 9)):
            a, other = rows[-1], choose.choice(rows)
            width, kind = a.shape[1], choose.randrange(9 if mixes_rows else 8)
            if kind < 2:
                size = choose.choice(WIDTHS)
                a = (
                    F.linear(a, take(width, size).T, take(size))
                    if kind
                    else a @ take(size, width).T / 3
                )
            elif kind < 4:
                a = choose.choice(UNARY)(a)
            elif kind == 4:
                options = [take(width), take(1)[0], other[:, :1], take(3, width)[groups]]
                a = choose.choice(BINARY)(
                    a, other if other.shape == a.shape else choose.choice(options)
                )
            elif kind == 5:
                a = choose.choice(ALONG_UNITS)(a)
            elif kind == 6:
                a = torch.cat([a, other], 1)[:, -33:]
            elif kind == 7:
                shared.append(choose.choice(UNARY)(take(width, 3).T @ take(width, 5)).sum(0))
                a = a * a.gather(1, groups[:, None] % width).tanh() + shared[-1].mean()
            else:
                a = choose.choice(ACROSS_ROWS)(a)
            rows.append(a)
        total = rows[-1].square().mean() + weights[:used].square().sum() / used
        return total, rows[-1], choose.choice(rows[1:]).sum(0) / len(x)

    return run


def check(seed):
    """Returns the translation."""
    choose = random.Random(-seed)
    dtype = choose.choice([torch.float32, torch.float64])
    count, chains = ROW_COUNTS[seed % len(ROW_COUNTS)], choose.choice([1, 2, 3])
    of_chain = program(seed, mixes_rows=seed % 3 == 0)

    def function(weights, x, groups):
        with torch.enable_grad():
            weights = weights.detach().requires_grad_()
            totals, *others = torch.vmap(of_chain, (0, None, None))(weights, x, groups)
            (gradient,) = torch.autograd.grad(totals.sum(), weights)
        return totals.detach(), gradient, *(other.detach() for other in others)

    torch.manual_seed(seed)
    weights = torch.randn(chains, 12_000, dtype=dtype)
    x = torch.randn(count, choose.choice(WIDTHS), dtype=dtype)
    x = x.T.contiguous().T if seed % 5 == 0 else x
    arguments = weights, x, torch.randint(3, (count,))
    native, translation = compiled(function, *arguments)
    for special in (None, math.nan, math.inf, -math.inf, None):  # the last finds stale lanes
        x.normal_()
        if special is not None:
            x[choose.randrange(count), 0] = special
        # With AVX-512, oneDNN's GELU of infinity is NaN.
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            expected = function(*arguments)
        assert_same(native(*arguments), expected, f"seed {seed} with {special}")
    return translation


if __name__ == "__main__":
    torch.set_num_threads(1)
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        check(seed)
