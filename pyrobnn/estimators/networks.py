"""The estimators' own network, and a check of the user's."""

import copy
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pyrobnn import models, priors
from pyrobnn.core.data import TensorFormat

Network = nn.Module | int | Sequence[int] | Callable[[int, int], nn.Module] | None


class _RelevanceLinear(nn.Linear):
    """Each input's weights share an inferred scale (Neal 1996), so an idle column can fade.

    As a factor beside the weights, that scale does not collapse when they are optimised.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.log_relevance = nn.Parameter(torch.zeros(inputs))

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight * self.log_relevance.exp(), self.bias)


def build(network: Any, inputs: int, outputs: int, with_relevance: bool) -> nn.Module:
    if isinstance(network, Integral | tuple | list):
        layers: list[Any] = list(models.MLP(inputs, network, outputs))  # type: ignore[arg-type]
        if with_relevance:
            layers[0] = _RelevanceLinear(inputs, layers[0].out_features)
        return nn.Sequential(*layers)
    is_factory = callable(network) and not isinstance(network, nn.Module)
    net = network(inputs, outputs) if is_factory else network
    if not isinstance(net, nn.Module):
        raise TypeError(
            "network must be hidden widths, a torch module, or a function from the numbers of "
            f"inputs and outputs to one; got {network!r}."
        )
    return net


def full_prior(net: nn.Module, prior: Any) -> Any:
    """A prior for weights would be wrong for the logarithm of a scale."""
    if prior is None or not any(isinstance(layer, _RelevanceLinear) for layer in net.children()):
        return prior
    by_pattern = prior if isinstance(prior, Mapping) else {"*": prior}
    return {"0.log_relevance": priors.Normal(1.0), **by_pattern}


def output_width(net: nn.Module, inputs: int, allowed: Sequence[int]) -> int:
    advice = (
        f"The encoded table has {inputs} columns, and the network needs "
        f"{' or '.join(map(str, allowed))} output(s). A function (inputs, outputs) -> module "
        "always fits."
    )
    like = TensorFormat.of_modules([net]) or TensorFormat.default()
    try:
        output: Tensor = copy.deepcopy(net).eval()(like.tensor(np.zeros((2, inputs)), "X"))
    except RuntimeError as error:
        raise ValueError(f"The network failed: {error}. {advice}") from None
    if (width := output.numel() // 2) not in allowed:
        raise ValueError(f"The network has {width} output(s). {advice}")
    return width
