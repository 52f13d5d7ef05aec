"""Targets that are known only to lie between two bounds."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from pyrobnn.core import data
from pyrobnn.core.devices import widened
from pyrobnn.likelihoods.base import Likelihood, Wrapping
from pyrobnn.likelihoods.bounds import Bounds
from pyrobnn.likelihoods.continuous import Gaussian


class Censored(Wrapping):
    """A likelihood whose targets may be censored on the left, on the right or to an interval.

    Each target is a pair (lower, upper), so `y` gains a last axis of two. The two are equal for a
    value that was seen, and an open end is infinite. Predictions are of the value itself.

    Args:
        likelihood: That of the uncensored value, by default `Gaussian()`. Its distribution must be
            continuous and have a `cdf`, as those of `Gaussian`, `HeteroscedasticGaussian`,
            `LogNormal` and `Weibull` do.

    Example:
        >>> model = BNN(net, likelihood=Censored(Weibull()))
        >>> y = Censored.bounds(times, right=is_still_alive)
    """

    takes_infinite_targets = True

    def __init__(self, likelihood: Likelihood | Callable[[Tensor], Any] | None = None) -> None:
        super().__init__(Gaussian() if likelihood is None else likelihood)

    @staticmethod
    def bounds(values: Any, *, left: Any = False, right: Any = False) -> Tensor:
        """The pairs for `values`, some of which are only limits.

        Args:
            values: The recorded values.
            left: True where the real value is at most the recorded one.
            right: True where it is at least the recorded one.
        """
        recorded = data.as_tensor(values, "values")
        recorded = recorded if recorded.is_floating_point() else widened(recorded)
        ends = []
        for name, given, end in (("left", left, -math.inf), ("right", right, math.inf)):
            flags = data.as_tensor(given, name).to(recorded.device)
            if ((flags != 0) & (flags != 1)).any():
                raise ValueError(f"{name} must hold True or False, or 1 or 0, for each value.")
            flags = data.match_shape(flags, recorded.shape, name) if flags.dim() else flags
            ends.append(torch.where(flags.bool() & ~recorded.isnan(), end, recorded))
        return torch.stack(ends, -1)

    def distribution(self, output: Tensor, **latents: Tensor) -> Distribution:
        return self.base.distribution(output, **latents)

    def of_targets(self, distribution: Distribution) -> Distribution:
        return Bounds(distribution)
