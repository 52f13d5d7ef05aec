"""The location-scale families that a mean-field guide offers besides the Gaussian."""

import math
from dataclasses import dataclass
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

_FAMILIES = {"laplace": dist.Laplace, "logistic": dist.Logistic, "cauchy": dist.Cauchy}
NAMES = (*_FAMILIES, "student_t")


@dataclass(frozen=True)
class Family:
    name: str
    df: float

    @property
    def has_variance(self) -> bool:
        return self.name != "cauchy" and (self.name != "student_t" or self.df > 2)

    def __call__(self, loc: Tensor, scale: Tensor) -> Any:
        if self.name == "student_t":
            return dist.StudentT(self.df, loc, scale)
        return _FAMILIES[self.name](loc, scale)

    def standard(self, like: Tensor, count: int, generator: torch.Generator) -> Tensor:
        """Draws at location 0 and scale 1, from a generator, which torch's samplers cannot take."""
        shape, eps = (count, *like.shape), torch.finfo(like.dtype).eps
        level = like.new_empty(shape).uniform_(eps, 1 - eps, generator=generator)
        if self.name == "student_t":  # Bailey (1994)
            angle = like.new_empty(shape).uniform_(0, 2 * math.pi, generator=generator)
            return (self.df * (-2 / self.df * level.log()).expm1()).sqrt() * angle.cos()
        return self.score(level)

    def score(self, level: Tensor) -> Tensor:
        """The quantile function at location 0 and scale 1."""
        if self.name == "student_t":
            from scipy.special import stdtrit

            return torch.as_tensor(stdtrit(self.df, level.cpu().double().numpy())).to(level)
        quantile: Tensor = self(level.new_zeros(()), level.new_ones(())).icdf(level)
        return quantile
