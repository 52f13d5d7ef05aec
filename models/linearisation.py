"""A network to first order in its weights."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pyrobnn import data
from pyrobnn.engine.batching import differentiable_kernels


def linearised(
    net: nn.Module,
    run: Callable[[dict[str, Tensor]], Any],
    centres: dict[str, Tensor],
    weights: Mapping[str, Tensor],
) -> Any:
    """f(centres) + J (weights - centres). The other weights are used as they are."""

    def output(moved: dict[str, Tensor]) -> Any:
        found = run({**weights, **moved})
        return getattr(found, "logits", found)

    steps = {name: weights[name] - centre for name, centre in centres.items()}
    try:
        with differentiable_kernels(any(isinstance(layer, nn.LSTM) for layer in net.modules())):
            parts = torch.func.jvp(output, (centres,), (steps,))
    except NotImplementedError as error:
        error.args = (f"The network cannot be linearised; use linearised=False. {error}",)
        raise
    return data.join(lambda pair: pair[0] + pair[1], list(parts))
