"""Quantiles of many distributions at once, from their CDF."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch import distributions as td

from pyrobnn.core.devices import precise

_MOST_BISECTIONS = 200
_MOST_COUNTED, _AT_ONCE = 600, 2**16
_FINEST = 1e-13  # relative; beyond it a CDF is rounding


def from_cdf(
    cdf: Callable[[Tensor], Tensor], level: float, samples: Tensor, is_discrete: bool, eps: float
) -> Tensor:
    """The least value at which `cdf` reaches `level`. A few `samples` say where to look."""
    lower, upper = precise(samples).aminmax(dim=0)
    width = (upper - lower).clamp(min=1.0 if is_discrete else 1e-12)
    for _ in range(_MOST_BISECTIONS):
        too_high, too_low = cdf(lower) >= level, cdf(upper) < level
        if not (too_high | too_low).any():
            break
        lower, upper, width = lower - width * too_high, upper + width * too_low, 4 * width
    if not is_discrete:
        return _root(lambda value: cdf(value) - level, lower, upper, max(eps, _FINEST), width)
    for _ in range(_MOST_BISECTIONS):
        middle = ((lower + upper) / 2).floor()
        if ((middle - lower <= eps * (middle.abs() + 1e-6 * width)) | ~middle.isfinite()).all():
            break
        reached = cdf(middle) >= level
        lower, upper = torch.where(reached, lower, middle), torch.where(reached, middle, upper)
    return upper


def of_small_counts(draws: Any, weights: Tensor, levels: Sequence[float]) -> Tensor | None:
    """For stacked Poisson or negative binomial `draws`: (levels, entries), by adding up masses.

    Each mass is the last one times (first + growth k) / (k + 1), which is far cheaper than a CDF.
    """
    mean = precise(draws.mean).reshape(len(weights), -1)
    if not mean.mean(0).amax() < _MOST_COUNTED / 2:
        return None
    found = []
    for cut in torch.arange(mean.shape[1]).split(max(_AT_ONCE // len(weights), 1)):
        own = slice(int(cut[0]), int(cut[-1]) + 1)
        if isinstance(draws, td.Poisson):
            first, growth, log_mass = mean[:, own], None, -mean[:, own]
        else:
            parts = (draws.total_count, draws.logits)
            size, logits = (precise(part.reshape(mean.shape)[:, own]) for part in parts)
            growth, log_mass = logits.sigmoid(), size * F.logsigmoid(-logits)
            first = size * growth
        if log_mass.amin() < -700:  # the first mass would underflow
            return None
        mass, below = log_mass.exp() * weights.to(mean)[:, None], [mean.new_zeros(len(cut))]
        while (latest := below[-1] + mass.sum(0)).amin() < max(levels):
            if (count := len(below) - 1) > _MOST_COUNTED:
                return None
            mass.mul_(first if growth is None else first.add(growth, alpha=count)).div_(count + 1)
            below.append(latest)
        cdf = torch.stack([*below[1:], latest])
        found.append(torch.stack([(cdf < level).sum(0) for level in levels]))
    return torch.cat(found, 1)


def _root(
    excess: Callable[[Tensor], Tensor], new: Tensor, far: Tensor, eps: float, width: Tensor
) -> Tensor:
    """Interpolate where that is safe, and bisect elsewhere (Chandrupatla 1997).

    `new` and `far` bracket the root, and `old` is the end that was dropped last.
    """
    at_new, at_far, share = excess(new), excess(far), torch.full_like(new, 0.5)
    for _ in range(_MOST_BISECTIONS):
        point = new + share * (far - new)
        found = excess(point)
        stays = (found >= 0) == (at_new >= 0)
        old, at_old = torch.where(stays, new, far), torch.where(stays, at_new, at_far)
        far, at_far = torch.where(stays, far, new), torch.where(stays, at_far, at_new)
        new, at_new = point, found
        least = eps * (new.abs() + 1e-6 * width) / (far - new).abs()
        if not (least < 0.5).any():
            break
        place, rise = (new - far) / (old - far), (at_new - at_far) / (at_old - at_far)
        guess = at_new / (at_far - at_new) * at_old / (at_far - at_old)
        guess += (old - new) / (far - new) * at_new / (at_old - at_new) * at_far / (at_old - at_far)
        is_safe = (rise.square() < place) & ((1 - rise).square() < 1 - place)
        least = least.clamp(max=0.5)
        share = guess.where(is_safe, 0.5).clamp(least, 1 - least)
    return torch.maximum(new, far)
