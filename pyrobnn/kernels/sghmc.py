"""Stochastic gradient Hamiltonian Monte Carlo (Chen et al. 2014), as Wenzel et al. (2020) write it.

    m ← β m - h ∇Û(θ) + sqrt(2 (1 - β) T) ξ
    θ ← θ + h m

This is SGD with momentum β at the learning rate N h² on the mean loss, plus noise. As h shrinks it
targets exp(-U / T); on N(0, 1) its variance is 1 / (1 - h² / (2 (1 + β))).
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.calls import Model
from pyrobnn.kernels.sampler import temperatures
from pyrobnn.kernels.stepping import Point, StepSize
from pyrobnn.kernels.unadjusted import MinibatchKernel, UnadjustedSampler


class Phase(NamedTuple):
    position: Tensor
    value: Tensor
    gradient: Tensor
    momentum: Tensor  # whitened


class MomentumSampler(UnadjustedSampler):
    rate_power = 0.5

    def first_state(self, point: Point) -> Phase:
        super().first_state(point)
        return Phase(*point, self.temperature.sqrt() * torch.randn_like(point.position))


class _SGHMCSampler(MomentumSampler):
    def size_for(self, langevin_step: Tensor) -> Tensor:
        return ((1 - self.momentum) * langevin_step).sqrt()

    def step(self, state: Phase, control: Tensor, noise: Tensor, *batch: Tensor) -> Phase:
        size, frame = (self.size * control[0])[:, None], self.metric.at(state.position)
        force = frame.force(state.gradient, self.correction(control))
        size = self.braked(size, force)
        spread = (2 * (1 - self.momentum) * self.temperature * control[1]).sqrt()
        momentum = self.momentum * state.momentum - size * force + spread * noise
        position = state.position + frame.move(size * momentum)
        return Phase(position, *self.potential.value_and_gradient(position, *batch), momentum)

    def statistics(self, states: Phase) -> dict[str, Tensor]:
        # However small the step, this momentum has variance 2 T / (1 + β).
        terms = (1 + self.momentum) / 2 * states.momentum.square()
        return temperatures("kinetic", self.potential.layout, terms)


class MomentumKernel(MinibatchKernel):
    def __init__(
        self,
        model: Model,
        step_size: StepSize = None,
        batch_size: int | None = None,
        temperature: float = 1.0,
        *,
        momentum: float = 0.9,
        **options: Any,
    ) -> None:
        super().__init__(model, step_size, batch_size, temperature, **options)
        self.momentum = checks.positive("momentum", momentum, or_zero=True)
        if self.momentum >= 1:
            raise ValueError(f"momentum must be below 1, to leave some friction; got {momentum}.")


class SGHMC(MomentumKernel):
    """SGHMC with step h = `step_size` and β = `momentum`. The other arguments are `SGLD`'s."""

    sampler_class = _SGHMCSampler
