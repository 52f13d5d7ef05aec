"""Gaussian priors that know something about the network: its geometry or its trained weights."""

from collections.abc import Mapping

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from pyrobnn.core import checks
from pyrobnn.core.data import copies
from pyrobnn.distributions import CorrelatedFilterNormal
from pyrobnn.distributions.correlated_filters import pixel_distances
from pyrobnn.priors.base import Parameter, Prior
from pyrobnn.priors.independent import LocationScale


class CorrelatedFilters(LocationScale):
    """Pixels of a filter have covariance scale² exp(-distance / lengthscale).

    From Fortuin et al. (2022). Channels are independent, and parameters that are not convolution
    kernels get `Normal(scale)`.
    """

    def __init__(self, lengthscale: float = 1.0, scale: float | None = None) -> None:
        self.lengthscale = checks.positive("lengthscale", lengthscale)
        super().__init__(scale)

    def distribution(self, parameter: Parameter) -> Distribution:
        loc, scale = self.loc_and_scale(parameter)
        if not parameter.is_filter:
            return dist.Normal(loc, scale)
        distances = pixel_distances(parameter.shape[2:])
        root, _ = torch.linalg.cholesky_ex(torch.exp(-distances / self.lengthscale))
        return CorrelatedFilterNormal(scale * parameter.constant(root), parameter.shape)


class Pretrained(Prior):
    """Gaussian around trained weights: the wrapped network's own, or those in `weights`.

    `weights` is a module or a state dict. `scale` is the standard deviation; by default it is a
    tenth of the default prior's.
    """

    is_trained = True

    def __init__(
        self, scale: float | None = None, *, weights: nn.Module | Mapping[str, Tensor] | None = None
    ) -> None:
        self.scale = None if scale is None else checks.positive("scale", scale)
        state = weights.state_dict() if isinstance(weights, nn.Module) else weights
        self._weights = state and copies(state)

    def distribution(self, parameter: Parameter) -> Distribution:
        centre = parameter.value
        if self._weights is not None:
            stored = self._weights.get(parameter.name)
            if stored is None or stored.shape != parameter.shape:
                raise ValueError(
                    f"The pretrained weights have no {parameter.name!r} of shape "
                    f"{tuple(parameter.shape)}; they hold {list(self._weights)}."
                )
            centre = parameter.constant(stored)
        return dist.Normal(centre, self.scale or 0.1 * parameter.default_scale)
