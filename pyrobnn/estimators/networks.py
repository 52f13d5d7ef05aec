"""The estimators' own network, and a check of the user's."""

import copy
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pyrobnn import models
from pyrobnn.data import TensorFormat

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
        first, *rest = models.MLP(inputs, network, outputs)  # type: ignore[arg-type]
        if with_relevance:
            first = _RelevanceLinear(inputs, first.weight.shape[0])  # type: ignore[index]
        return nn.Sequential(first, *rest)
    is_factory = callable(network) and not isinstance(network, nn.Module)
    net = network(inputs, outputs) if is_factory else network
    if not isinstance(net, nn.Module):
        raise TypeError(
            "network must be hidden widths, a torch module, or a function from the numbers of "
            f"inputs and outputs to one; got {network!r}."
        )
    return net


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
