"""Tensor functions of several chains that the kernels' steps share."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from pyrobnn.preconditioners.metrics import Metric

ValueAndGradient = Callable[[Tensor], tuple[Tensor, Tensor]]

_Record = TypeVar("_Record", bound=tuple[Tensor, ...])
_IDENTITY = Metric()


class End(NamedTuple):
    """One end of a trajectory."""

    position: Tensor
    momentum: Tensor  # whitened, and pointing away from the trajectory
    gradient: Tensor


def leapfrog(
    end: End, step_size: Tensor, target: ValueAndGradient, metric: Metric = _IDENTITY
) -> tuple[End, Tensor]:
    """One step, and the potential where it lands."""
    half = step_size / 2
    momentum = end.momentum - half * metric.force(end.gradient)
    position = end.position + metric.move(step_size * momentum)
    value, gradient = target(position)
    return End(position, momentum - half * metric.force(gradient), gradient), value


def choose(mask: Tensor, chosen: _Record, other: _Record) -> _Record:
    """For each chain, the fields of one named tuple or of the other."""
    column = mask[:, None]
    pairs = zip(chosen, other, strict=True)
    return type(chosen)(
        *(a if a is b else torch.where(mask if a.dim() == 1 else column, a, b) for a, b in pairs)
    )
