"""The matrix-normal distribution of a layer's weights. The Kronecker product is never formed."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor
from torch import distributions as td

from pyrobnn.distributions.covariances import Covariance, Diagonal

Noise = Callable[[tuple[int, ...]], Tensor]  # standard normal numbers of a given shape


def noise_like(like: Tensor, generator: torch.Generator | None = None) -> Noise:
    options: Any = {"dtype": like.dtype, "device": like.device}
    options |= {"generator": generator} if generator else {}
    return lambda shape: torch.randn(shape, **options)


def coloured(noise: Noise, draws: tuple[int, ...], rows: Covariance, columns: Covariance) -> Tensor:
    """Matrices with Cov(W_ij, W_kl) = rows_ik columns_jl."""
    white = noise((*draws, rows.noise_size, columns.noise_size))
    return rows.colour(columns.colour(white).mT).mT


class MatrixNormal(TorchDistribution):
    """Cov(W_ij, W_kl) = rows_ik columns_jl, for a tensor read as (first axis, all the others).

    A bias that is drawn given its weights has its `marginal`: against independent priors, its KL
    is then averaged over the weights in closed form.
    """

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    has_rsample = True

    def __init__(
        self,
        loc: Tensor,
        rows: Covariance,
        columns: Covariance,
        event_dim: int | None = None,
        marginal: "MatrixNormal | None" = None,
    ) -> None:
        self.loc, self.rows, self.columns, self.marginal = loc, rows, columns, marginal
        split = 0 if event_dim is None else loc.dim() - event_dim
        super().__init__(loc.shape[:split], loc.shape[split:], validate_args=False)

    @property
    def support(self) -> Any:
        return constraints.independent(constraints.real, self.event_dim)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "MatrixNormal":
        loc = self.loc.expand(*batch_shape, *self.event_shape)
        return MatrixNormal(loc, self.rows, self.columns, self.event_dim, self.marginal)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        draws = (*sample_shape, *self.batch_shape)
        shift = coloured(noise_like(self.loc), draws, self.rows, self.columns)
        return self.loc + shift.reshape(*draws, *self.event_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return 0.5 * (self.event_shape.numel() - self.distance(value)) - self.entropy()

    def distance(self, value: Tensor) -> Tensor:
        """The squared Mahalanobis distance from the mean."""
        shift = value - self.loc
        leading = shift.shape[: shift.dim() - self.event_dim]
        shift = shift.reshape(*leading, self.rows.size, self.columns.size)
        return (self.columns.solve(shift) * self.rows.solve(shift.mT).mT).sum((-1, -2))

    def log_det(self) -> Tensor:
        return self.columns.size * self.rows.log_det() + self.rows.size * self.columns.log_det()

    def entropy(self) -> Tensor:
        constant = self.event_shape.numel() * math.log(2 * math.pi * math.e)
        return (0.5 * (constant + self.log_det())).expand(self.batch_shape)

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        entries = self.rows.diagonal()[:, None] * self.columns.diagonal()
        return entries.reshape(self.event_shape).expand(self.loc.shape)


@td.register_kl(MatrixNormal, td.Independent)
def _kl_to_independent(q: MatrixNormal, p: td.Independent) -> Tensor:
    """Against independent entries only the marginals matter, and the joint entropy."""
    base, marginal = p.base_dist, q.marginal or q
    if base.event_shape:
        raise NotImplementedError
    variance, axes = marginal.variance, tuple(range(-q.event_dim, 0))
    if isinstance(base, td.Normal):
        ratios = (variance + (marginal.loc - base.loc).square()) / base.scale.square()
        entries = ratios - 1 + 2 * base.scale.log()
    else:
        normal = td.Normal(marginal.loc, variance.sqrt(), validate_args=False)
        entries = 2 * td.kl_divergence(normal, base) + variance.log()
    return 0.5 * (entries.sum(axes) - q.log_det())


@td.register_kl(MatrixNormal, MatrixNormal)
def _kl_to_matrix_normal(q: MatrixNormal, p: MatrixNormal) -> Tensor:
    trace = q.rows.trace_against(p.rows) * q.columns.trace_against(p.columns)
    return 0.5 * (trace + p.distance(q.loc) - q.event_shape.numel() + p.log_det() - q.log_det())


@dataclass(frozen=True)
class LayerGaussian:
    """One matrix normal over a layer: a row for each output, and the bias as the last column."""

    weight: Tensor
    bias: Tensor | None
    outputs: Covariance
    inputs: Covariance

    @property
    def matrix(self) -> Tensor:
        return self.join(self.weight, self.bias)

    def apply(self, rows: Tensor) -> Tensor:
        """The mean outputs at rows that end with the bias's input."""
        if self.bias is None:
            return rows @ self.weight.flatten(1).mT
        return rows[..., :-1] @ self.weight.flatten(1).mT + rows[..., -1:] * self.bias

    def join(self, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        flat = weight.flatten(1 - self.weight.dim())
        return flat if bias is None else torch.cat([flat, bias.unsqueeze(-1)], dim=-1)

    def split(self, matrix: Tensor) -> tuple[Tensor, Tensor | None]:
        """Rows over the layer's inputs, as a weight tensor and a bias."""
        if self.bias is None:
            return matrix.unflatten(-1, self.weight.shape[1:]), None
        return matrix[..., :-1].unflatten(-1, self.weight.shape[1:]), matrix[..., -1]

    def draw(self, noise: Noise, draws: tuple[int, ...]) -> Tensor:
        return self.matrix + coloured(noise, draws, self.outputs, self.inputs)

    def weight_distribution(self) -> MatrixNormal:
        inputs = self.inputs if self.bias is None else self.inputs.split_last()[0]
        return MatrixNormal(self.weight, self.outputs, inputs)

    def bias_distribution(self, weight: Tensor) -> MatrixNormal:
        """The bias given a draw of the weights."""
        assert self.bias is not None
        _, slope, residual = self.inputs.split_last()
        if slope is None:
            return MatrixNormal(self.bias, self.outputs, Diagonal(residual[None]))
        spread = Diagonal(self.inputs.diagonal()[-1:].sqrt())
        loc = self.bias + (weight - self.weight).flatten(1 - self.weight.dim()) @ slope
        marginal = MatrixNormal(self.bias, self.outputs, spread)
        return MatrixNormal(loc, self.outputs, Diagonal(residual[None]), 1, marginal)
