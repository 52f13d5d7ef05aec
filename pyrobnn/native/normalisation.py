"""Layer and batch normalisation, with the arguments and the results of torch's operators."""

import math
from collections.abc import Sequence
from typing import Any

from pyrobnn.native.arrays import mean, reduced
from pyrobnn.native.formulas import power, sqrt
from pyrobnn.native.views import View


def layer_norm(x: View, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> list[View]:
    centre, variance = _moments(x, range(-len(shape), 0))
    scale = 1 / sqrt(variance + eps)
    return [(x - centre) * scale * (weight or 1) + (bias or 0), centre, scale]


def layer_norm_backward(
    g: View, x: View, shape: Sequence[int], centre: View, scale: View, weight: Any, *_: Any
) -> list[View]:
    unit, rows = (x - centre) * scale, range(x.rank - len(shape))
    by_x = _through_moments(g * (weight or 1), unit, range(-len(shape), 0)) * scale
    return [by_x, *(reduced("sum", rows, terms) if rows else terms for terms in (g * unit, g))]


def batch_norm(x: View, *given: Any) -> list[View]:
    """After torch's three results come the new running mean and variance, if it has any."""
    weight, bias, centre, variance = (_by_channel(x, part) for part in given[:4])
    is_training, momentum, eps = given[4:]
    running = []
    if is_training:
        old, (centre, variance) = (centre, variance), _moments(x, _other_dims(x))
        count = math.prod(x.shape) // x.shape[1]
        pairs = zip(old, (centre, variance * (count / (count - 1))), strict=True)
        running = [before * (1 - momentum) + now * momentum for before, now in pairs if before]
    scale = 1 / sqrt(variance + eps)
    return [(x - centre) * (scale * (weight or 1)) + (bias or 0), centre, scale, *running]


def batch_norm_backward(g: View, x: View, *given: Any) -> list[View]:
    weight, running_mean, running_variance, centre, scale = (_by_channel(x, p) for p in given[:5])
    (is_training, eps), dims = given[5:7], _other_dims(x)
    if not is_training:
        centre, scale = running_mean, 1 / sqrt(running_variance + eps)
    unit = (x - centre) * scale
    by_x = (_through_moments(g, unit, dims) if is_training else g) * (scale * (weight or 1))
    return [by_x, reduced("sum", dims, g * unit), reduced("sum", dims, g)]


def _moments(x: View, dims: Sequence[int]) -> tuple[View, View]:
    centre = mean(x, dims)
    return centre, mean(power(x - centre, 2), dims)


def _through_moments(g: View, unit: View, dims: Sequence[int]) -> View:
    return g - mean(g, dims) - unit * mean(g * unit, dims)


def _other_dims(x: View) -> list[int]:
    return [0, *range(2, x.rank)]


def _by_channel(x: View, values: View | None) -> Any:
    return values and values.to(x.dtype).reshape([x.shape[1]] + [1] * (x.rank - 2))
