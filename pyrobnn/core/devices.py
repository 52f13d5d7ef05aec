"""What differs between devices. Some, such as MPS, have no float64."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Transform
from torch.distributions.constraints import Constraint


@cache
def widest(device: torch.device) -> torch.dtype:
    """The most precise floating-point type that the device has."""
    try:
        return torch.ones(1, dtype=torch.float64, device=device).dtype
    except (TypeError, RuntimeError):
        return torch.float32


def widened(tensor: Tensor) -> Tensor:
    """For work inside a step: as precise as it can be without leaving its device."""
    return tensor.to(widest(tensor.device))


def with_float64(device: torch.device) -> torch.device:
    """The device itself if it has float64, and otherwise the CPU."""
    return device if widest(device) is torch.float64 else torch.device("cpu")


def precise(tensor: Tensor) -> Tensor:
    """For work between and after steps: in float64, even if that means the CPU."""
    return tensor.to(with_float64(tensor.device)).double()


def moved(distribution: Any, device: torch.device, dtype: torch.dtype | None = None) -> Any:
    """A distribution with its tensors on `device`, and the real ones in `dtype`.

    One that was built from Python numbers is on the CPU. The original is left as it is.
    """
    seen, leaves, pending = {}, {}, [distribution]
    while pending:
        if id(part := pending.pop()) in seen:  # a transform and its inverse hold each other
            continue
        seen[id(part)] = part
        if isinstance(part, Distribution | Transform | Constraint) and vars(part):
            pending += vars(part).values()
        elif type(part) in (list, tuple):
            pending += part
        elif isinstance(part, Tensor):
            leaves[id(part)] = part.to(device, dtype if part.is_floating_point() else None)
        else:
            leaves[id(part)] = part
    is_there = all(leaf is seen[key] for key, leaf in leaves.items())
    return distribution if is_there else copy.deepcopy(distribution, leaves)


def autocasting() -> str | None:
    """The type of device for which autocasting is on, if any."""
    accelerator = torch.accelerator.current_accelerator()
    kinds = (accelerator.type, "cpu") if accelerator else ("cpu",)
    return next(filter(torch.is_autocast_enabled, kinds), None)


def without_autocast() -> Any:
    device = autocasting()
    return torch.autocast(device, enabled=False) if device else nullcontext()


@contextmanager
def switched_off(*backends: Any) -> Iterator[None]:
    """Do without these of `torch.backends`. Their own `flags` would reset other settings too."""
    enabled = [backend for backend in backends if backend.enabled]
    for backend in enabled:
        backend.enabled = False
    try:
        yield
    finally:
        for backend in enabled:
            backend.enabled = True


def allowing_gradients(layers: Iterable[nn.Module]) -> Any:
    """A context for a run of `layers`: cuDNN has no gradient of a recurrent one in `eval` mode."""
    is_refused = torch.is_grad_enabled() and any(
        isinstance(layer, nn.RNNBase) and not layer.training for layer in layers
    )
    return switched_off(torch.backends.cudnn) if is_refused else switched_off()
