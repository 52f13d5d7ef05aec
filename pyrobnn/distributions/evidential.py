"""What a normal-inverse-gamma belief about a mean and a variance predicts (Amini et al. 2020)."""

from typing import Any

import pyro.distributions as dist
from pyro.distributions import constraints
from torch import Tensor
from torch.distributions.utils import broadcast_all


class EvidentialStudentT(dist.StudentT):
    """y ~ N(μ, σ²), with μ ~ N(loc, σ² / nu) and σ² ~ InverseGamma(alpha, beta) integrated out."""

    arg_constraints: Any = {  # noqa: RUF012
        "loc": constraints.real,
        "nu": constraints.positive,
        "alpha": constraints.greater_than(1.0),
        "beta": constraints.positive,
    }

    def __init__(
        self, loc: Tensor, nu: Tensor, alpha: Tensor, beta: Tensor, validate_args: Any = None
    ) -> None:
        loc, self.nu, self.alpha, self.beta = broadcast_all(loc, nu, alpha, beta)
        scale = (self.beta * (1 + self.nu) / (self.nu * self.alpha)).sqrt()
        super().__init__(2 * self.alpha, loc, scale, validate_args=validate_args)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "EvidentialStudentT":
        loc = self.loc.expand(batch_shape)
        return EvidentialStudentT(loc, self.nu, self.alpha, self.beta, validate_args=False)

    @property
    def noise_variance(self) -> Tensor:
        """E σ²."""
        return self.beta / (self.alpha - 1)

    @property
    def variance_of_mean(self) -> Tensor:
        """Var μ."""
        return self.noise_variance / self.nu
