"""Diagonal, low-rank and full covariance matrices, which act on the last axis of a tensor."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from pyrobnn.core.devices import widened


class Covariance(ABC):
    """diag(scale²) + factor factorᵀ, where either part may be absent."""

    scale: Tensor | None
    factor: Tensor | None

    @property
    def size(self) -> int:
        return len(next(iter(self.state().values())))

    @property
    @abstractmethod
    def noise_size(self) -> int:
        """How many standard normal numbers `colour` takes."""

    @abstractmethod
    def colour(self, noise: Tensor) -> Tensor:
        """Standard normal noise, given this covariance."""

    @abstractmethod
    def solve(self, x: Tensor) -> Tensor:
        """x C⁻¹."""

    @abstractmethod
    def log_det(self) -> Tensor: ...

    @abstractmethod
    def split_last(self) -> tuple["Covariance", Tensor | None, Tensor]:
        """The other coordinates' covariance; the last one's slope on them, and its residual sd."""

    def times(self, x: Tensor) -> Tensor:
        """x C."""
        parts = [] if self.scale is None else [x * self.scale.square()]
        parts += [] if self.factor is None else [x @ self.factor @ self.factor.mT]
        return sum(parts[1:], parts[0])

    def diagonal(self) -> Tensor:
        parts = [] if self.scale is None else [self.scale.square()]
        parts += [] if self.factor is None else [self.factor.square().sum(-1)]
        return sum(parts[1:], parts[0])

    def dense(self) -> Tensor:
        return self.times(torch.diag(torch.ones_like(self.diagonal())))

    def trace_against(self, other: "Covariance") -> Tensor:
        """tr(other⁻¹ C)."""
        if other.factor is None:
            return (self.diagonal() / other.diagonal()).sum()
        return other.solve(self.dense()).diagonal().sum()

    def state(self) -> dict[str, Tensor]:
        parts = {"scale": self.scale, "factor": self.factor}
        return {name: part for name, part in parts.items() if part is not None}

    @staticmethod
    def from_state(parts: Mapping[str, Tensor]) -> "Covariance":
        if "scale" not in parts:
            return Full(parts["factor"])
        return LowRank(**parts) if "factor" in parts else Diagonal(parts["scale"])


@dataclass
class Diagonal(Covariance):
    scale: Tensor
    factor = None

    @property
    def noise_size(self) -> int:
        return self.size

    def colour(self, noise: Tensor) -> Tensor:
        return noise * self.scale

    def solve(self, x: Tensor) -> Tensor:
        return x / self.scale.square()

    def log_det(self) -> Tensor:
        return 2 * self.scale.log().sum()

    def split_last(self) -> tuple[Covariance, None, Tensor]:
        return Diagonal(self.scale[:-1]), None, self.scale[-1]


@dataclass
class LowRank(Covariance):
    scale: Tensor
    factor: Tensor

    @property
    def noise_size(self) -> int:
        return sum(self.factor.shape)

    def colour(self, noise: Tensor) -> Tensor:
        return noise[..., : self.size] * self.scale + noise[..., self.size :] @ self.factor.mT

    def _capacitance_root(self) -> Tensor:
        whitened = widened(self.factor / self.scale[:, None])
        identity = torch.eye(whitened.shape[1], dtype=whitened.dtype, device=whitened.device)
        root: Tensor = torch.linalg.cholesky(identity + whitened.mT @ whitened)
        return root.to(self.scale)

    def solve(self, x: Tensor) -> Tensor:
        weighted = self.factor / self.scale.square()[:, None]
        inner = Full(self._capacitance_root()).solve(x @ weighted)
        return x / self.scale.square() - inner @ weighted.mT

    def log_det(self) -> Tensor:
        return 2 * (self.scale.log().sum() + self._capacitance_root().diagonal().log().sum())

    def split_last(self) -> tuple[Covariance, Tensor, Tensor]:
        others, last = LowRank(self.scale[:-1], self.factor[:-1]), self.factor[-1]
        inner = Full(others._capacitance_root()).solve(last)
        slope = others.factor @ inner / others.scale.square()
        return others, slope, (self.scale[-1].square() + last @ inner).sqrt()


@dataclass
class Full(Covariance):
    factor: Tensor  # lower triangular
    scale = None

    @property
    def noise_size(self) -> int:
        return self.size

    def colour(self, noise: Tensor) -> Tensor:
        return noise @ self.factor.mT

    def solve(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.size)
        white = torch.linalg.solve_triangular(self.factor.mT, rows, upper=True, left=False)
        solved: Tensor = torch.linalg.solve_triangular(self.factor, white, upper=False, left=False)
        return solved.reshape(x.shape)

    def log_det(self) -> Tensor:
        return 2 * self.factor.diagonal().log().sum()

    def split_last(self) -> tuple[Covariance, Tensor, Tensor]:
        others, last = self.factor[:-1, :-1], self.factor[-1:, :-1]
        slope = torch.linalg.solve_triangular(others, last, upper=False, left=False)
        return Full(others), slope[0], self.factor[-1, -1]


def inverse_of(precision: Tensor) -> Tensor:
    """The lower Cholesky factor of the inverse of each matrix, from one factorisation."""
    upper = torch.linalg.cholesky(precision.flip(-1, -2)).flip(-1, -2)
    identity = torch.eye(upper.shape[-1], dtype=upper.dtype, device=upper.device)
    root: Tensor = torch.linalg.solve_triangular(upper.mT, identity, upper=False)
    return root
