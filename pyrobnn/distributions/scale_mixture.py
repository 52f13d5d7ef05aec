"""The two-component prior of Blundell et al. (2015)."""

import math
from typing import Any

import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor
from torch.distributions.utils import broadcast_all


class NormalScaleMixture(TorchDistribution):
    """A mixture of two zero-mean Gaussians, which is the distribution of `priors.ScaleMixture`.

    Each entry chooses its component independently (Blundell et al. 2015):

        weight N(0, scale1²) + (1 - weight) N(0, scale2²)

    The three parameters are numbers or tensors, and broadcast to the batch shape. The distribution
    has `sample`, `log_prob`, `mean` and `variance`, but no reparameterised `rsample`.

    Args:
        weight: The probability of the first component.
        scale1: The standard deviation of the first component.
        scale2: The standard deviation of the second component.
        validate_args: Whether to check the parameters. `None` follows torch's global setting.

    Examples:
        >>> from pyrobnn.distributions import NormalScaleMixture
        >>> mixture = NormalScaleMixture(0.5, 3.0, 1.0)
        >>> mixture.variance, mixture.sample((4,)).shape
        (tensor(5.), torch.Size([4]))
    """

    arg_constraints = {  # noqa: RUF012
        "weight": constraints.unit_interval,
        "scale1": constraints.positive,
        "scale2": constraints.positive,
    }
    support = constraints.real

    def __init__(
        self,
        weight: Tensor | float,
        scale1: Tensor | float,
        scale2: Tensor | float,
        validate_args: bool | None = None,
    ) -> None:
        self.weight, self.scale1, self.scale2 = broadcast_all(weight, scale1, scale2)
        super().__init__(self.weight.shape, validate_args=validate_args)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "NormalScaleMixture":
        weight = self.weight.expand(batch_shape)
        return NormalScaleMixture(weight, self.scale1, self.scale2, validate_args=False)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        weight = self.weight.expand(self._extended_shape(sample_shape))
        scale = torch.where(torch.rand_like(weight) < weight, self.scale1, self.scale2)
        return scale.detach() * torch.randn_like(scale)

    def log_prob(self, value: Tensor) -> Tensor:
        first = (self.weight / self.scale1).log() - 0.5 * (value / self.scale1).square()
        second = ((1 - self.weight) / self.scale2).log() - 0.5 * (value / self.scale2).square()
        # The second derivative of logaddexp is NaN where the two are far apart.
        return torch.stack(torch.broadcast_tensors(first, second)).logsumexp(0) - 0.5 * math.log(
            2 * math.pi
        )

    @property
    def mean(self) -> Tensor:
        return torch.zeros_like(self.weight)

    @property
    def variance(self) -> Tensor:
        return self.weight * self.scale1.square() + (1 - self.weight) * self.scale2.square()
