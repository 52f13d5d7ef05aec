"""Student-t distributions for many rows that share their degrees of freedom."""

import math
from typing import Any

import pyro.distributions as dist
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import constraints
from torch.distributions.utils import broadcast_all


def student_variance(student: Any) -> Tensor:
    """Torch's own formula selects by a mask, which a graph cannot record."""
    df = student.df
    unbounded = torch.full_like(df, torch.inf).masked_fill(df <= 1, torch.nan)
    finite = student.scale.square() * df / (df - 2).where(df > 2, 1.0)
    return torch.where(df > 2, finite, unbounded)


class SharedStudentT(dist.StudentT):
    """Computes its normalising constant once for each `df`, and not once for each row."""

    def __init__(
        self, df: Any, loc: Any = 0.0, scale: Any = 1.0, validate_args: Any = None
    ) -> None:
        super().__init__(df, loc, scale, validate_args=validate_args)
        self._shared_df = df if isinstance(df, Tensor) else self.df

    def expand(self, batch_shape: Any, _instance: Any = None) -> "SharedStudentT":
        loc, scale = self.loc.expand(batch_shape), self.scale.expand(batch_shape)
        return SharedStudentT(self._shared_df, loc, scale, validate_args=False)

    @property
    def mean(self) -> Tensor:
        return torch.where(self.df > 1, self.loc, torch.nan)

    @property
    def variance(self) -> Tensor:
        return student_variance(self)

    def log_prob(self, value: Tensor) -> Tensor:
        df = self._shared_df
        half = df / 2
        constant = (half + 0.5).lgamma() - half.lgamma() - (math.pi * df).log() / 2
        distance = ((value - self.loc) / self.scale).square() / df
        return constant - self.scale.log() - (half + 0.5) * distance.log1p()


class StudentTPair(dist.TorchDistribution):
    """A mixture of two Student-ts, whose mean is `loc`.

    The first has the width `scale`. The second is `ratio` times as wide, lies `gap` such widths
    above it, and has the share sigmoid(`odds`).
    """

    arg_constraints = {  # noqa: RUF012
        "df": constraints.positive,
        "loc": constraints.real,
        "scale": constraints.positive,
        "gap": constraints.real,
        "ratio": constraints.positive,
        "odds": constraints.real,
    }
    support = constraints.real

    def __init__(
        self,
        df: Tensor,
        loc: Tensor,
        scale: Tensor,
        gap: Tensor,
        ratio: Tensor,
        odds: Tensor,
        validate_args: bool | None = None,
    ) -> None:
        parameters = broadcast_all(df, loc, scale, gap, ratio, odds)
        self.df, self.loc, self.scale, self.gap, self.ratio, self.odds = parameters
        self._shared_df = df
        super().__init__(self.loc.shape, validate_args=validate_args)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "StudentTPair":
        parameters = {n: getattr(self, n).expand(batch_shape) for n in self.arg_constraints}
        return StudentTPair(**parameters | {"df": self._shared_df}, validate_args=False)

    @property
    def share(self) -> Tensor:
        return self.odds.sigmoid()

    def components(self) -> tuple[SharedStudentT, SharedStudentT]:
        distance = self.gap * self.scale
        first = self.loc - self.share * distance
        return (
            SharedStudentT(self._shared_df, first, self.scale, validate_args=False),
            SharedStudentT(
                self._shared_df, first + distance, self.ratio * self.scale, validate_args=False
            ),
        )

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        first, second = self.components()
        between = self.share * (1 - self.share) * (self.gap * self.scale).square()
        within = (1 - self.share) * student_variance(first) + self.share * student_variance(second)
        return between + within

    def log_prob(self, value: Tensor) -> Tensor:
        first, second = (component.log_prob(value) for component in self.components())
        return torch.logaddexp(first, second + self.odds) - F.softplus(self.odds)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        first, second = (component.sample(sample_shape) for component in self.components())
        return torch.where(torch.rand_like(first) < self.share, second, first)
