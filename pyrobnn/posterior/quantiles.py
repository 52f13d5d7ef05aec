"""Quantiles of many distributions at once, from their CDF."""

from collections.abc import Callable

import torch
from torch import Tensor

_MOST_BISECTIONS = 200


def bisect(
    cdf: Callable[[Tensor], Tensor], level: float, samples: Tensor, is_discrete: bool, eps: float
) -> Tensor:
    """The least value at which `cdf` reaches `level`. A few `samples` say where to look."""
    lower, upper = samples.double().aminmax(dim=0)
    width = (upper - lower).clamp(min=1.0 if is_discrete else 1e-12)
    for _ in range(_MOST_BISECTIONS):
        too_high, too_low = cdf(lower) >= level, cdf(upper) < level
        if not (too_high | too_low).any():
            break
        lower, upper, width = lower - width * too_high, upper + width * too_low, 4 * width
    for _ in range(_MOST_BISECTIONS):
        middle = (lower + upper) / 2
        middle = middle.floor() if is_discrete else middle
        resolution = eps * (middle.abs() + 1e-6 * width)
        if ((middle - lower <= resolution) | ~middle.isfinite()).all():
            break
        reached = cdf(middle) >= level
        lower, upper = torch.where(reached, lower, middle), torch.where(reached, middle, upper)
    return upper
