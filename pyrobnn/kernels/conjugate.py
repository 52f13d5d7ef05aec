"""Conditionals that can be drawn from directly, read off the potential's gradient.

Given everything else, a conjugate precision has U = b e^z - a z in z = log τ, and a Gaussian block
has a quadratic U. Gradients at a few fixed points give the coefficients, whatever program the
model is. Those points do not depend on the block's present value.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor

from pyrobnn.engine.batching import Mapper
from pyrobnn.target.potential import Potential

Gradients = Callable[[Tensor], Tensor]

_FAR = 15.0  # in log τ: at -15 only a is left in the gradient, and at 15 only b


class Precisions(NamedTuple):
    shape: Tensor
    rate: Tensor

    def potential(self, free: Tensor) -> Tensor:
        return (self.rate * free.exp() - self.shape * free).sum(-1)

    def draw(self, temperature: float) -> Tensor:
        is_proper = (self.shape > 0) & (self.rate > 0) & (self.shape + self.rate).isfinite()
        shape, rate = (torch.where(is_proper, part / temperature, 1.0) for part in self)
        return torch.where(is_proper, dist.Gamma(shape, rate).sample().log(), math.nan)


class Gaussian(NamedTuple):
    mean: Tensor
    root: Tensor  # of the precision, lower triangular

    def potential(self, free: Tensor) -> Tensor:
        return ((free - self.mean)[:, None] @ self.root).square().sum((1, 2)) / 2

    def draw(self, temperature: float) -> Tensor:
        noise = math.sqrt(temperature) * torch.randn_like(self.mean)[..., None]
        offset: Tensor = torch.linalg.solve_triangular(self.root.mT, noise, upper=True)
        return self.mean + offset[..., 0]


class ConjugateBlock(ABC):
    def __init__(self, potential: Potential, names: Sequence[str]) -> None:
        whole, self.names = potential.layout, list(names)
        self._potential, self._over_chains, self._over_points = potential, Mapper(), Mapper()
        self._layout = whole.only(names)
        self.index = whole.positions(names, potential.device)

    @abstractmethod
    def conditional(self, gradients: Gradients, like: Tensor) -> Precisions | Gaussian:
        """`gradients` maps values of the block, as (chains, points, size), to U's gradients."""

    def values(self, positions: Tensor, points: Tensor) -> tuple[Tensor]:
        """U with each of (chains, points, size) as the block. Layers before it run only once."""

        def of_chain(arguments: Any) -> Any:
            others = self._potential.layout.split(arguments[0])

            def at(point: Tensor) -> Tensor:
                return self._potential.value_at({**others, **self._layout.split(point)})

            return self._over_points(at, arguments[1])

        return (self._over_chains(of_chain, (positions, points)),)

    def gradients(self, positions: Tensor, points: Tensor) -> tuple[Tensor]:
        with torch.enable_grad():
            points = points.detach().requires_grad_()
            (gradients,) = torch.autograd.grad(self.values(positions, points)[0].sum(), points)
        return (gradients,)


class PrecisionBlock(ConjugateBlock):
    def conditional(self, gradients: Gradients, like: Tensor) -> Precisions:
        far = like.new_full((len(like), len(self.index)), _FAR)
        low, high = gradients(torch.stack([-far, far], 1)).unbind(1)
        rate = (high - low) / (2 * math.sinh(_FAR))
        return Precisions(rate * math.exp(-_FAR) - low, rate)


class GaussianBlock(ConjugateBlock):
    def conditional(self, gradients: Gradients, like: Tensor) -> Gaussian:
        size = len(self.index)
        probes = torch.cat([like.new_zeros(1, size), like.new_ones(size).diag()])
        at_zero, others = gradients(probes.repeat(len(like), 1, 1)).tensor_split([1], 1)
        precision = others - at_zero
        root, failures = torch.linalg.cholesky_ex((precision + precision.mT) / 2)
        root = torch.where(failures[:, None, None] > 0, math.nan, root)
        mean = -torch.cholesky_solve(at_zero.mT, root).mT.to(like)
        # A second Newton step takes out the rounding of the first, whose gradient was large.
        return Gaussian((mean - torch.cholesky_solve(gradients(mean).mT, root).mT)[:, 0], root)
