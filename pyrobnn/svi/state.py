"""The tensors that an `SVI` holds, under names that are the same in every process."""

from contextlib import nullcontext
from typing import Any

from pyro import poutine
from torch import Tensor

from pyrobnn.core.calls import Call
from pyrobnn.core.randomness import forked_random_state
from pyrobnn.engine.reachable import reachable_modules
from pyrobnn.svi import finite
from pyrobnn.target.minibatch import ScaleData


def tensors(svi: Any) -> dict[str, Tensor]:
    found: dict[int, tuple[str, Tensor]] = {}
    for role in ("model", "guide"):
        for index, module in enumerate(reachable_modules(getattr(svi, role)).values()):
            for name, tensor in (*module.named_parameters(), *module.named_buffers()):
                found.setdefault(id(tensor), (f"{role}{index}/{name}", tensor))
    for name, tensor in svi._parameters.items():
        found.setdefault(id(tensor), (f"param/{name}", tensor))
    return dict(found.values())


def create_parameters(svi: Any, call: Call, scale: ScaleData | None) -> None:
    """Guides make theirs when they first run."""
    with forked_random_state(), poutine.trace(param_only=True) as capture:
        trial_loss(svi, call, scale)
    svi._parameters = finite.leaves(capture.trace)


def trial_loss(svi: Any, call: Call, scale: ScaleData | None) -> float:
    """The loss, with every buffer left as it was."""
    buffers = [buffer for module in svi._modules for buffer in module.buffers()]
    with finite.preserved(buffers), scale or nullcontext():
        return float(svi.evaluate_loss(*call.args, **call.kwargs))
