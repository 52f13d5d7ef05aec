"""From the arguments `network` and `prior` to a model."""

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
from pyrobnn.core.randomness import seeded
from pyrobnn.estimators import noise
from pyrobnn.estimators.table_network import TableNetwork
from pyrobnn.likelihoods import Likelihood
from pyrobnn.posterior.sources import ungrouped
from pyrobnn.posterior.storage import Described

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


class _TableModel(models.BNN):
    def as_saved_in(self, described: Described) -> models.BNN:
        """The default was a perceptron once, and the files of its posteriors must still open."""
        sites = ungrouped(described.tensors, "source")
        shapes = [
            own.shape[-2:] for n in (0, 2, 4, 6) if (own := sites.get(f"{n}.weight")) is not None
        ]
        if not shapes:
            return self
        *hidden, outputs = (shape[0] for shape in shapes)
        likelihood = self.likelihood
        if isinstance(likelihood, noise.VaryingStudentT):
            floors = likelihood.floors.tolist()
            kinds = {kind.outputs * len(floors): kind for kind in noise.REAL.values()}
            likelihood = kinds[outputs](floors)
        with seeded(0):
            net = build(hidden, shapes[0][1], outputs, "0.log_relevance" in sites)
        return model_of(net, None, likelihood).double()


def model_of(net: nn.Module, prior: Any, likelihood: Likelihood) -> models.BNN:
    model = (
        _TableModel(net, priors.Normal(1.0), likelihood)
        if isinstance(net, TableNetwork)
        else models.BNN(net, _full_prior(net, prior), likelihood)
    )
    model._has_checked_scale = True  # what is still large after encoding is an outlier
    return model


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


def has_relevance(net: nn.Module) -> bool:
    return any(isinstance(layer, _RelevanceLinear) for layer in net.children())


def _full_prior(net: nn.Module, prior: Any) -> Any:
    """A prior for weights would be wrong for the logarithm of a scale."""
    if prior is None or not has_relevance(net):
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
