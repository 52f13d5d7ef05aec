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
    """A likelihood for targets that may be known only to lie between two bounds.

    Each target is a pair (lower, upper), so `y` has an extra last axis of length two. The bounds
    are equal for a value that was observed exactly, and an open end is infinite. This covers left,
    right and interval censoring. Predictions are of the uncensored value.

    Args:
        likelihood: The likelihood of the uncensored value. `None` means `Gaussian()`. Its
            distribution must be continuous, scalar and have a `cdf`. `Gaussian`, `LogNormal`,
            `Weibull` and `HeteroscedasticGaussian` without correlated noise all qualify.

    Raises:
        ValueError: When the model runs, if the distribution does not qualify, or if a pair is out
            of order or encloses no possible value.

    Examples:
        >>> import torch, pyrobnn
        >>> from pyrobnn.likelihoods import Censored, Weibull
        >>> model = pyrobnn.BNN(torch.nn.Linear(4, 1), likelihood=Censored(Weibull()))
        >>> y = Censored.bounds([0.5, 2.0], right=[False, True])
        >>> model(torch.randn(2, 4), y).tolist()
        [[0.5, 0.5], [2.0, inf]]
    """

    takes_infinite_targets = True

    def __init__(self, likelihood: Likelihood | Callable[[Tensor], Any] | None = None) -> None:
        super().__init__(Gaussian() if likelihood is None else likelihood)

    @staticmethod
    def bounds(values: Any, *, left: Any = False, right: Any = False) -> Tensor:
        """Build the (lower, upper) pairs from recorded values and censoring flags.

        Args:
            values: The recorded values, as an array of any shape. NaN stays NaN in both bounds.
            left: True where the real value is at most the recorded one. It is an array of the
                shape of `values`, or one flag for all. By default it is false.
            right: True where the real value is at least the recorded one, in the same form. By
                default it is false.

        Returns:
            A tensor of shape (*values.shape, 2), to pass as `y`.

        Raises:
            ValueError: If the flags are not booleans or zeros and ones, or have the wrong shape.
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
