"""The default's sampler: SGHMC with a step for each coordinate (Springenberg et al. 2016).

With g the minibatch gradient of the potential, v a moving mean of g², and r the rate:

    e = (1 - β) / (sqrt(1 + v) / r + c v / 2)
    m ← β m - e g + sqrt(max(2 (1 - β) e - s e² v, 0)) ξ
    θ ← θ + m

The term s e² v is the noise that the minibatch has already brought (Chen et al. 2014). In the
posterior, the share s of v that is noise is N / (N + B) for batches of B of the N rows, and zero on
all the rows. With c = 1 that term cannot exceed what the posterior calls for.

In warm-up r falls and c rises from zero, so a chain starts too hot and cools. One that starts from
an optimised network has overfitted, and is slow to recover. The rates suit parameters of about unit
scale.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pyrobnn.core.calls import Model
from pyrobnn.kernels.stepping import Point, StepInputs
from pyrobnn.kernels.unadjusted import MinibatchKernel

_MOMENTUM = 0.9
# A step that followed the gradient would hold a chain in the tails, so v all but stops moving.
_FORGETTING, _LAST_FORGETTING = 0.01, 2e-4
_STEEPEST = 10.0  # times the usual gradient, beyond which the step shortens at once
_FIRST_RATE, _LAST_RATE = 0.05, 0.004
_RAMP = 0.02  # of warm-up


class _State(NamedTuple):
    position: Tensor
    value: Tensor
    gradient: Tensor
    momentum: Tensor
    square: Tensor


class AdaptiveSGHMC(MinibatchKernel):
    def __init__(self, model: Model, batch_size: int) -> None:
        super().__init__(model, _LAST_RATE, batch_size)

    def adaptation(self, step: int) -> float:
        """The share of warm-up that is left."""
        return 1 - step / self.plan.warmup

    @property
    def _noise_share(self) -> float:
        feed = self.potential.feed
        return feed.count / (feed.count + feed.size) if feed else 0.0  # whole data have no feed

    def first_state(self, point: Point) -> _State:
        square = point.gradient.square()
        return _State(*point, torch.zeros_like(square), square + square.mean(-1, keepdim=True))

    def step(self, state: _State, inputs: StepInputs) -> _State:
        heat = (math.pi / 2 * inputs.adaptation).sin().square()
        latest = state.gradient.square()
        square = state.square.lerp(latest, _LAST_FORGETTING + _FORGETTING * heat.sqrt())
        square = square.maximum(latest / _STEEPEST**2)
        ramp = ((1 - inputs.adaptation) / _RAMP).clamp(0.01, 1)
        rate = ramp * (_LAST_RATE + (_FIRST_RATE - _LAST_RATE) * heat)
        size = (1 - _MOMENTUM) / ((1 + square).sqrt() / rate + (1 - heat) ** 8 / 2 * square)
        brought = self._noise_share * size * square
        variance = size * (2 * (1 - _MOMENTUM) * inputs.temperature - brought)
        kick = variance.clamp(min=0).sqrt() * inputs.noise - size * state.gradient
        momentum = _MOMENTUM * state.momentum + kick
        position = state.position + momentum
        value, gradient = self.potential.value_and_gradient(position, *inputs.batch)
        return _State(position, value, gradient, momentum, square)
