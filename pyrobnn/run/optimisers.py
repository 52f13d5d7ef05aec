"""Adam and SGD as pure functions, and an adapter that joins a `PyroOptim` to the graph of a step.

The adapter updates the real optimisers' own state and reads their settings at every step, so
schedulers, `get_state` and a step in Python all carry on from where a fused step left off.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from operator import is_, itemgetter
from typing import Any, ClassVar

import numpy as np
import torch
from pyro.optim import PyroLRScheduler, PyroOptim
from pyro.optim.clipped_adam import ClippedAdam
from torch import Tensor

Group = dict[str, Any]
Updates = list[tuple[Tensor, Tensor]]  # a tensor, and its next value
Number = Tensor | float


def adam(
    position: Tensor,
    gradient: Tensor,
    mean: Tensor,
    square: Tensor,
    rate: Number,
    mean_rate: Number,
    square_rate: Number,
    epsilon: Number,
) -> tuple[Tensor, Tensor, Tensor]:
    """The next position and moments. `rate` holds any correction for their start at zero."""
    mean, square = mean.lerp(gradient, mean_rate), square.lerp(gradient * gradient, square_rate)
    return position - rate * mean / (square.sqrt() + epsilon), mean, square


def sgd(
    position: Tensor, gradient: Tensor, velocity: Tensor, rate: Number, momentum: Number
) -> tuple[Tensor, Tensor]:
    velocity = momentum * velocity + gradient
    return position - rate * velocity, velocity


class FusedOptimizer(ABC):
    """The optimisers of `parameters`, all of one kind."""

    settings: ClassVar[tuple[str, ...]]  # read at every step
    switches: ClassVar[tuple[str, ...]]  # whether these are set shapes the graph
    unsupported: ClassVar[tuple[str, ...]] = ()
    width = 6  # the number of coefficients
    is_bounded = True  # finite gradients give a finite update

    def __init__(self, optim: PyroOptim, parameters: Sequence[Tensor]) -> None:
        self._optim, self._parameters = optim, parameters
        self._optimizers = _torch_optimizers(optim, parameters)
        self._groups = [optimizer.param_groups[0] for optimizer in self._optimizers]
        self._states = [
            o.state.get(p, {}) for o, p in zip(self._optimizers, parameters, strict=True)
        ]
        self._parts = self._present_parts()
        self._read_settings = itemgetter(*self.settings)
        offered = [name for name in self.unsupported if name in self._groups[0]]
        self._read_switches = itemgetter(*self.switches, *offered)
        self._switches = list(map(self._read_switches, self._groups))

    def is_current(self) -> bool:
        """False once an optimiser has been replaced, reloaded or switched to another rule."""
        parts = self._present_parts()
        if len(parts) != len(self._parts) or not all(map(is_, parts, self._parts)):
            return False
        switches = list(map(self._read_switches, self._groups))
        return switches == self._switches or _truth(switches) == _truth(self._switches)

    def _present_parts(self) -> list[Any]:
        parts = list(self._optim.optim_objs.values())
        for optimizer in self._optimizers:
            parts += optimizer.param_groups
            parts += optimizer.state.values()
        return parts

    def next_coefficients(self) -> list[float]:
        """The numbers for the coming step: a row for each parameter, or one if they agree."""
        return [value for key in self._keys() for value in self.coefficients(*key)]

    def coefficients_ahead(self, count: int) -> np.ndarray:
        """What `next_coefficients` would give in each of the coming steps."""

        def of_parameter(settings: tuple[Any, ...], step: float) -> Iterator[list[float]]:
            for ahead in range(count):
                yield self.coefficients(settings, step + ahead)
                settings = self.next_settings(settings)

        keys = self._keys()
        tables = {i: np.array([*of_parameter(*keys[i])], float) for i in set(map(keys.index, keys))}
        return np.hstack([tables[keys.index(key)] for key in keys])

    def next_settings(self, settings: tuple[Any, ...]) -> tuple[Any, ...]:
        return settings

    def _keys(self) -> list[tuple[tuple[Any, ...], float]]:
        keys = list(zip(map(self._read_settings, self._groups), self.steps(), strict=True))
        return keys[:1] if keys.count(keys[0]) == len(keys) else keys

    def updates(self, gradients: Sequence[Tensor], coefficients: Tensor) -> Updates:
        table = coefficients.to(gradients[0].dtype).reshape(-1, self.width)
        rows = [row.unbind() for row in table] * (len(gradients) // len(table))
        return [
            pair
            for parameter, gradient, group, state, row in zip(
                self._parameters, gradients, self._groups, self._states, rows, strict=True
            )
            for pair in self.update(parameter, gradient, group, state, *row)
        ]

    def steps(self) -> list[float]:
        return [0] * len(self._groups)

    def commit(self, steps: int = 1) -> None:  # noqa: B027
        """Advance what the optimisers keep outside the graph."""

    @abstractmethod
    def coefficients(self, settings: tuple[Any, ...], step: float) -> list[float]: ...

    @abstractmethod
    def update(
        self, parameter: Tensor, gradient: Tensor, group: Group, state: Group, *coefficients: Tensor
    ) -> Updates: ...


class _Adam(FusedOptimizer):
    settings = ("lr", "betas", "eps", "weight_decay")
    switches = ("weight_decay", "decoupled_weight_decay")
    unsupported = ("amsgrad", "maximize", "capturable", "fused", "differentiable")

    def __init__(self, optim: PyroOptim, parameters: Sequence[Tensor]) -> None:
        super().__init__(optim, parameters)
        self._counters = [state["step"].numpy().reshape(1).data for state in self._states]

    def steps(self) -> list[float]:
        return [counter[0] for counter in self._counters]

    def commit(self, steps: int = 1) -> None:
        for counter in self._counters:
            counter[0] += steps

    def coefficients(self, settings: tuple[Any, ...], step: float) -> list[float]:
        rate, (beta1, beta2), eps, decay = settings
        root = math.sqrt(1 - beta2 ** (step + 1))
        size = rate * root / (1 - beta1 ** (step + 1))
        return [size, 1 - beta1, 1 - beta2, eps * root, decay, 1 - rate * decay]

    def update(
        self, parameter: Tensor, gradient: Tensor, group: Group, state: Group, *coefficients: Tensor
    ) -> Updates:
        *moments, decay, shrinkage = coefficients
        start = parameter
        if group["weight_decay"] and group["decoupled_weight_decay"]:
            start = parameter * shrinkage
        elif group["weight_decay"]:
            gradient = gradient + decay * parameter
        return _adam_updates(parameter, start, gradient, state, *moments)


class _ClippedAdam(FusedOptimizer):
    settings = ("lr", "betas", "eps", "weight_decay", "clip_norm", "lrd")
    switches = ("weight_decay",)
    unsupported = ("centered_variance",)

    def steps(self) -> list[float]:
        return [state["step"] for state in self._states]

    def commit(self, steps: int = 1) -> None:
        for group, state in zip(self._groups, self._states, strict=True):
            group["lr"] = math.prod([group["lrd"]] * steps, start=group["lr"])
            state["step"] += steps

    def next_settings(self, settings: tuple[Any, ...]) -> tuple[Any, ...]:
        return settings[0] * settings[-1], *settings[1:]

    def coefficients(self, settings: tuple[Any, ...], step: float) -> list[float]:
        rate, (beta1, beta2), eps, decay, limit, rate_decay = settings
        size = rate * rate_decay * math.sqrt(1 - beta2 ** (step + 1)) / (1 - beta1 ** (step + 1))
        return [size, 1 - beta1, 1 - beta2, eps, decay, limit]

    def update(
        self, parameter: Tensor, gradient: Tensor, group: Group, state: Group, *coefficients: Tensor
    ) -> Updates:
        *moments, decay, limit = coefficients
        gradient = gradient.clamp(-limit, limit)
        if group["weight_decay"]:
            gradient = gradient + decay * parameter
        return _adam_updates(parameter, parameter, gradient, state, *moments)


def _adam_updates(
    parameter: Tensor, start: Tensor, gradient: Tensor, state: Group, *coefficients: Tensor
) -> Updates:
    moments = state["exp_avg"], state["exp_avg_sq"]
    moved = adam(start, gradient, *moments, *coefficients)
    return list(zip((parameter, *moments), moved, strict=True))


class _SGD(FusedOptimizer):
    settings = ("lr", "momentum", "dampening", "weight_decay")
    switches = ("weight_decay", "momentum", "nesterov")
    unsupported = ("maximize", "differentiable")
    width = 4
    is_bounded = False

    def coefficients(self, settings: tuple[Any, ...], step: float) -> list[float]:
        return list(settings)

    def update(
        self, parameter: Tensor, gradient: Tensor, group: Group, state: Group, *coefficients: Tensor
    ) -> Updates:
        rate, momentum, dampening, decay = coefficients
        if group["weight_decay"]:
            gradient = gradient + decay * parameter
        if not group["momentum"]:
            return [(parameter, parameter - rate * gradient)]
        old = state["momentum_buffer"]
        moved, velocity = sgd(parameter, (1 - dampening) * gradient, old, rate, momentum)
        if group["nesterov"]:
            moved = parameter - rate * (gradient + momentum * velocity)
        return [(parameter, moved), (old, velocity)]


_FUSED: dict[type, type[FusedOptimizer]] = {
    torch.optim.Adam: _Adam,
    torch.optim.AdamW: _Adam,
    ClippedAdam: _ClippedAdam,
    torch.optim.SGD: _SGD,
}


def fuse(optim: PyroOptim, parameters: Sequence[Tensor]) -> FusedOptimizer | None:
    """`None` where the real optimisers must take the step, from the graph's gradients."""
    if type(optim) not in (PyroOptim, PyroLRScheduler) or not parameters:
        return None
    optimizers = _torch_optimizers(optim, parameters)
    kind = _FUSED.get(type(optimizers[0]))
    if kind is None or any(optim.grad_clip[parameter] for parameter in parameters):
        return None
    for optimizer in optimizers:
        group = optimizer.param_groups[0]
        is_plain = type(optimizer) is type(optimizers[0]) and not torch.is_tensor(group["lr"])
        if not is_plain or any(group.get(name) for name in kind.unsupported):
            return None
    return kind(optim, parameters)


def _torch_optimizers(optim: PyroOptim, parameters: Sequence[Tensor]) -> list[Any]:
    objects = [optim.optim_objs[parameter] for parameter in parameters]
    return [getattr(scheduler, "optimizer", scheduler) for scheduler in objects]


def _truth(switches: list[Any]) -> list[Any]:
    return [list(map(bool, row)) if isinstance(row, tuple) else bool(row) for row in switches]
