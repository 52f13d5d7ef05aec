"""Observations that give only a lower and an upper bound on a value."""

import math
from typing import Any

import pyro.distributions as dist
import torch
from pyro.distributions import constraints
from torch import Tensor
from torch import distributions as td

from pyrobnn.core import checks
from pyrobnn.core.devices import widened, widest
from pyrobnn.primitives import masking, sites


class Bounds(dist.TorchDistribution, sites.Indirect):
    """P(lower < Y <= upper) under `base_dist`, or its density where the two are equal."""

    arg_constraints: Any = {}  # noqa: RUF012
    support = constraints.real_vector
    neutral_value = (-math.inf, math.inf)

    def __init__(self, base_dist: Any) -> None:
        has_cdf = type(base_dist).cdf is not td.Distribution.cdf
        if base_dist.event_shape or base_dist.support.is_discrete or not has_cdf:
            raise ValueError(
                "Censored needs a continuous distribution of single numbers with a cdf, such as "
                f"that of Gaussian, LogNormal or Weibull; got {type(base_dist).__name__}."
            )
        self.base_dist = base_dist
        self._floor = getattr(base_dist.support, "lower_bound", -math.inf)
        super().__init__(base_dist.batch_shape, torch.Size([2]), validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "Bounds":
        return Bounds(self.base_dist.expand(batch_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        lower, upper = value.unbind(-1)
        has_lower, has_upper, is_exact = lower > self._floor, upper < math.inf, lower == upper
        # An open end borrows the other, so that no discarded term is infinite.
        inside = masking.feasible_value(self.base_dist, value)
        upper = torch.where(has_upper, upper, torch.where(has_lower, lower, inside))
        lower = torch.where(has_lower, lower, upper)
        (below_lower, above_lower), (below_upper, above_upper) = map(self._tails, (lower, upper))
        # Of the two ways to write the mass between, take the one that subtracts small numbers.
        is_right = above_lower < below_lower
        larger = torch.where(is_right, above_lower, below_upper)
        ratio = torch.where(is_right, above_upper, below_lower) - larger
        between = larger + _log1mexp(torch.where(lower < upper, ratio, -1.0))
        one_sided = torch.where(has_lower, above_lower, torch.where(has_upper, below_upper, 0.0))
        censored = torch.where(has_lower & has_upper, between, one_sided)
        return torch.where(is_exact, self.base_dist.log_prob(upper), censored)

    def _tails(self, value: Tensor) -> tuple[Tensor, Tensor]:
        """log P(Y <= value) and log P(Y > value)."""
        base, limits = self.base_dist, torch.finfo(widest(value.device))
        least = max(limits.tiny, 1e-300)
        if isinstance(base, td.Normal | td.LogNormal):
            score = (
                (value if isinstance(base, td.Normal) else value.log()) - base.loc
            ) / base.scale
            return torch.special.log_ndtr(score), torch.special.log_ndtr(-score)
        if isinstance(base, td.Weibull):
            hazard = (value / base.scale) ** base.concentration
        elif isinstance(base, td.Exponential):
            hazard = value * base.rate
        elif isinstance(base, td.Gamma):
            shape, scaled = widened(base.concentration), widened(value * base.rate)
            tails = torch.special.gammainc(shape, scaled), torch.special.gammaincc(shape, scaled)
            below, above = (tail.clamp(min=least).log().to(value.dtype) for tail in tails)
            return below, above
        else:
            below = base.cdf(widened(value)).clamp(least, 1 - limits.eps / 2)
            return below.log().to(value.dtype), (-below).log1p().to(value.dtype)
        return _log1mexp(-hazard), -hazard

    def check(self, value: Tensor, subject: str) -> None:
        lower, upper = value.unbind(-1)
        checks.require(
            lambda: (lower <= upper) & (lower < math.inf) & (upper > self._floor),
            lambda invalid: (
                f"{subject} has the bounds {value[checks.first_index(invalid)].tolist()} at index "
                f"{list(checks.first_index(invalid))}. They must be (lower, upper), and enclose a "
                f"value that {type(self.base_dist).__name__} can take."
            ),
        )


def _log1mexp(value: Tensor) -> Tensor:
    return (-value.clamp(max=-1e-30).expm1()).log()
