"""The base class of priors, and the description of a parameter that a prior receives."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributions import Distribution

from pyrobnn.core.devices import moved
from pyrobnn.primitives import sites

Kind = Literal["weight", "bias", "gain", "embedding", "coefficient"]


@dataclass(frozen=True)
class Parameter:
    """The description of one network parameter, from which a prior builds its distribution.

    A prior function, or the `distribution` method of a `Prior`, receives one of these.

    Attributes:
        name: The parameter's name, as in `named_parameters()`.
        site: The name of its site. This is `name`, prefixed by the `BayesianNet`'s name if any.
        value: The tensor that the network held when it was wrapped.
        kind: "weight", "bias", "gain" (the multiplier of a normalisation layer), "embedding", or
            "coefficient" (the weights of the random features in an `SNGP`'s head).
        fan_in: The number of inputs of one output unit. It is 1 for biases, gains and embeddings.
        input_axis: The axis that counts the inputs: 0 for embeddings and transposed convolutions,
            and otherwise 1.
        is_filter: Whether the parameter is the kernel of a convolutional layer.
        earlier: The values of the network's random parameters that this run of the model has
            already drawn, by site.

    Examples:
        >>> import pyro.distributions as dist, torch, pyrobnn
        >>> def prior(parameter):
        ...     return dist.Laplace(0.0, parameter.fan_in**-0.5)
        >>> pyrobnn.BayesianNet(torch.nn.Linear(4, 2), prior)(torch.randn(5, 4)).shape
        torch.Size([5, 2])
    """

    name: str  # as in `named_parameters()`
    site: str  # `name`, after the network's own name if it has one
    value: Tensor  # what the network held when it was wrapped
    kind: Kind  # a gain multiplies a normalisation layer; a coefficient, a random feature
    fan_in: int
    input_axis: int = 1
    is_filter: bool = False  # the kernel of a convolutional layer
    # The network's random parameters that this run has drawn so far, by site.
    earlier: Mapping[str, Tensor] = field(default_factory=dict, repr=False)

    @property
    def shape(self) -> torch.Size:
        """The shape of the parameter."""
        return self.value.shape

    @property
    def default_loc(self) -> Tensor:
        """The default prior's mean: 0, but 1 for a gain, which at 0 would switch its layer off."""
        return self.constant(1.0 if self.kind == "gain" else 0.0)

    @property
    def default_scale(self) -> float:
        """The default prior's standard deviation: √(2 / fan-in) for a weight, and otherwise 1.

        This scale keeps the activations of order one from layer to layer.
        """
        return math.sqrt(2 / self.fan_in) if self.kind == "weight" else 1.0

    def constant(self, value: Any) -> Tensor:
        """Make a tensor with the parameter's dtype, on its device.

        Args:
            value: A number or an array.

        Returns:
            `value` as a tensor of the same shape.
        """
        return torch.as_tensor(value, dtype=self.value.dtype, device=self.value.device)

    def sample(
        self,
        suffix: str,
        distribution: Any,
        shape: tuple[int, ...] = (),
        start: float | None = None,
    ) -> Tensor:
        """Sample a hyperparameter of the prior, such as a scale, which is then inferred too.

        Args:
            suffix: The end of the new site's name, which is `{site}_{suffix}`.
            distribution: The hyperparameter's prior, as a Pyro distribution.
            shape: The hyperparameter's shape, which must broadcast against the parameter's. The
                default is a scalar. The site itself leaves out the axes of length one.
            start: The value at which inference starts. `None` leaves that to the method.

        Returns:
            The sampled value. It broadcasts against the parameter, also when Pyro runs many
            draws at once.
        """
        site_shape = tuple(size for size in shape if size != 1)
        distribution = moved(distribution, self.value.device, self.value.dtype)
        expanded = distribution.expand(site_shape).to_event(len(site_shape))
        infer = {} if start is None else {sites.START: self.constant(start).expand(site_shape)}
        value, _ = sites.sample_global(f"{self.site}_{suffix}", expanded, infer)
        draws = value.shape[: value.dim() - len(site_shape)]
        padding = (1,) * (len(self.shape) - len(shape))
        return value.reshape((*draws, *padding, *shape)).to(self.value.dtype)


class Prior(ABC):
    """The base class of priors over a network's parameters.

    To write a prior, subclass this and define `distribution`. Define `start` as well if inference
    should not start from the network's own weights.

    Examples:
        >>> import pyro.distributions as dist, torch, pyrobnn
        >>> class Narrow(pyrobnn.priors.Prior):
        ...     def distribution(self, parameter):
        ...         return dist.Normal(parameter.default_loc, parameter.default_scale / 2)
        >>> pyrobnn.BNN(torch.nn.Linear(4, 1), Narrow()).summary()[0].prior
        'Narrow()'
    """

    is_trained = False  # whether `start` is a trained network, which an ensemble must not shuffle

    @abstractmethod
    def distribution(self, parameter: Parameter) -> Distribution:
        """Build the prior of one parameter. This runs each time that the model does.

        Args:
            parameter: The description of the parameter. Use its `sample` for hyperparameters.

        Returns:
            A Pyro distribution that broadcasts to the parameter's shape. It needs no `to_event`.
        """

    def start(self, parameter: Parameter) -> Tensor:
        """Choose the value at which inference starts for one parameter.

        Args:
            parameter: The description of the parameter.

        Returns:
            A tensor of the parameter's shape; by default the value that the network held.
        """
        return parameter.value

    def check_network(self, fixed: Mapping[str, Tensor]) -> None:
        """Inspect the tensors that are not random. This runs once, when a network is wrapped."""
        return

    def __repr__(self) -> str:
        settings = [
            f"{name}={value!r}"
            for name, value in vars(self).items()
            if value is not None and not name.startswith("_")
        ]
        return f"{type(self).__name__}({', '.join(settings)})"
