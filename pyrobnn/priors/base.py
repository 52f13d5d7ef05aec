"""What a prior is, and what it is told about a parameter."""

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
    """One parameter of a network, as its prior sees it."""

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
        return self.value.shape

    @property
    def default_loc(self) -> Tensor:
        """Zero, but one for a gain: at zero it would switch its layer off."""
        return self.constant(1.0 if self.kind == "gain" else 0.0)

    @property
    def default_scale(self) -> float:
        """sqrt(2 / fan-in) for weights, which keeps activations of order one; otherwise 1."""
        return math.sqrt(2 / self.fan_in) if self.kind == "weight" else 1.0

    def constant(self, value: Any) -> Tensor:
        """`value` as a tensor of the parameter's dtype, on its device."""
        return torch.as_tensor(value, dtype=self.value.dtype, device=self.value.device)

    def sample(
        self,
        suffix: str,
        distribution: Any,
        shape: tuple[int, ...] = (),
        start: float | None = None,
    ) -> Tensor:
        """Sample a hyperparameter at the site `{site}_{suffix}`.

        `shape` must broadcast against the parameter, and so does the result, also when Pyro runs
        many draws at once. The site leaves out axes of length one. Inference starts at `start`.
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
    """A prior over parameters. Subclasses define `distribution`."""

    is_trained = False  # whether `start` is a trained network, which an ensemble must not shuffle

    @abstractmethod
    def distribution(self, parameter: Parameter) -> Distribution:
        """A distribution that broadcasts to the parameter's shape; no `to_event` is needed."""

    def start(self, parameter: Parameter) -> Tensor:
        """Where inference should start."""
        return parameter.value

    def check_network(self, fixed: Mapping[str, Tensor]) -> None:
        """Sees the tensors that are not random, once, when a network is wrapped."""
        return

    def __repr__(self) -> str:
        settings = [
            f"{name}={value!r}"
            for name, value in vars(self).items()
            if value is not None and not name.startswith("_")
        ]
        return f"{type(self).__name__}({', '.join(settings)})"
