"""Gaussian priors that use the geometry of a network's filters, or its trained weights."""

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
    """A Gaussian prior under which nearby pixels of a convolutional filter are correlated.

    Two pixels of a filter have the covariance scale² exp(-d / lengthscale), where d is the distance
    between them (Fortuin et al. 2022). Different channels are independent. A parameter that is not
    the kernel of one of torch's convolutional layers gets `Normal(scale)`.

    Args:
        lengthscale: The distance in pixels at which the correlation falls to 1 / e, 1 by default.
        scale: The standard deviation of each entry. A number applies to every parameter, with
            mean 0. `None` means √(2 / fan-in) for weights and 1 for other parameters, and centres
            the gains of normalisation layers on 1.

    Raises:
        ValueError: If `lengthscale` or `scale` is not positive.

    Examples:
        >>> import torch, pyrobnn
        >>> prior = pyrobnn.priors.CorrelatedFilters(lengthscale=2.0)
        >>> f = pyrobnn.BayesianNet(torch.nn.Conv2d(1, 4, 3), prior)
        >>> f(torch.randn(2, 1, 8, 8)).shape
        torch.Size([2, 4, 6, 6])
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
    """A Gaussian prior centred on trained weights, which keeps a fit close to a trained network.

    Args:
        scale: The standard deviation of every entry. `None` means a tenth of the default prior's,
            which is 0.1 √(2 / fan-in) for weights and 0.1 for other parameters.
        weights: A module or a state dict that holds the means, under the parameters' names. It is
            copied. `None` means the weights that the network held when it was wrapped.

    Raises:
        ValueError: If `scale` is not positive or, when the model runs, if `weights` lacks a
            parameter or holds it in another shape.

    Examples:
        >>> import torch, pyrobnn
        >>> net, x = torch.nn.Linear(4, 2), torch.ones(3, 4)
        >>> f = pyrobnn.BayesianNet(net, pyrobnn.priors.Pretrained(0.001))
        >>> torch.allclose(f(x), net(x), atol=0.05)
        True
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
