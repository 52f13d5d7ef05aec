"""A Gaussian over convolution kernels whose pixels are correlated within each filter."""

import math
from typing import Any

import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor
from torch.distributions import Independent, Normal, register_kl


def pixel_distances(shape: tuple[int, ...]) -> Tensor:
    """Between the flattened pixels of a filter of this shape."""
    axes = [torch.arange(size, dtype=torch.float64) for size in shape]
    pixels = torch.stack(torch.meshgrid(*axes, indexing="ij"), -1).flatten(0, -2)
    return (pixels[:, None] - pixels).square().sum(-1).sqrt()


class CorrelatedFilterNormal(TorchDistribution):
    """A zero-mean Gaussian over a convolution's weights, with correlated pixels in each filter.

    This is the distribution of `priors.CorrelatedFilters`. Each pair of an output channel and an
    input channel has its own filter. The filters are independent, and share one covariance.

    Args:
        scale_tril: The lower Cholesky factor of the covariance of a filter's flattened pixels. Its
            shape is (P, P), where P is the number of pixels in a filter.
        shape: The shape of the weights, such as (outputs, inputs, height, width). This is the
            event shape.
        batch_shape: The batch shape, which is empty by default.
        validate_args: Whether to check `scale_tril`. `None` follows torch's global setting.

    Examples:
        >>> import torch
        >>> from pyrobnn.distributions import CorrelatedFilterNormal
        >>> covariance = 0.5 * torch.eye(9) + 0.5  # any two pixels have the correlation 0.5
        >>> CorrelatedFilterNormal(torch.linalg.cholesky(covariance), (4, 2, 3, 3)).sample().shape
        torch.Size([4, 2, 3, 3])
    """

    arg_constraints = {"scale_tril": constraints.lower_cholesky}  # noqa: RUF012
    has_rsample = True

    def __init__(
        self,
        scale_tril: Tensor,
        shape: tuple[int, ...],
        batch_shape: tuple[int, ...] = (),
        validate_args: bool | None = None,
    ) -> None:
        self.scale_tril = scale_tril
        identity = torch.eye(len(scale_tril), dtype=scale_tril.dtype, device=scale_tril.device)
        self.whitener = torch.linalg.solve_triangular(scale_tril, identity, upper=False)
        super().__init__(torch.Size(batch_shape), torch.Size(shape), validate_args=validate_args)

    @property
    def support(self) -> Any:
        return constraints.independent(constraints.real, len(self.event_shape))

    def expand(self, batch_shape: Any, _instance: Any = None) -> "CorrelatedFilterNormal":
        return CorrelatedFilterNormal(self.scale_tril, self.event_shape, batch_shape, False)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        noise = self.scale_tril.new_empty(self._extended_shape(sample_shape)).normal_()
        return (self.slices(noise) @ self.scale_tril.T).reshape(noise.shape)

    def log_prob(self, value: Tensor) -> Tensor:
        squares = (self.slices(value) @ self.whitener.T).square().sum((-2, -1))
        log_determinant = self.event_shape[:2].numel() * self.scale_tril.diagonal().log().sum()
        constant = 0.5 * self.event_shape.numel() * math.log(2 * math.pi)
        log_density = -0.5 * squares - log_determinant - constant
        return log_density.expand(torch.broadcast_shapes(squares.shape, self.batch_shape))

    def slices(self, value: Tensor) -> Tensor:
        """`value` with shape (..., out * in, pixels)."""
        leading = value.shape[: value.dim() - len(self.event_shape)]
        return value.reshape(*leading, -1, len(self.scale_tril))

    @property
    def mean(self) -> Tensor:
        return self.scale_tril.new_zeros(self.batch_shape + self.event_shape)

    @property
    def variance(self) -> Tensor:
        return self.mean + self.scale_tril.square().sum(-1).reshape(self.event_shape[2:])


@register_kl(Independent, CorrelatedFilterNormal)
def _kl_from_diagonal_normal(q: Any, p: CorrelatedFilterNormal) -> Tensor:
    if not isinstance(q.base_dist, Normal) or q.event_shape != p.event_shape:
        raise NotImplementedError  # torch's way to say that there is no closed form
    precision_diagonal = p.whitener.square().sum(0)
    trace = (p.slices(q.variance) * precision_diagonal).sum((-2, -1))
    return 0.5 * trace - p.log_prob(q.mean) - q.entropy()
