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
from pyrobnn.engine.states import States
from pyrobnn.kernels.draws import temperatures
from pyrobnn.kernels.stepping import Point, StepInputs, StepSize, stacked
from pyrobnn.kernels.unadjusted import UnadjustedKernel


class MomentumState(NamedTuple):
    position: Tensor
    value: Tensor
    gradient: Tensor
    momentum: Tensor  # whitened


class MomentumKernel(UnadjustedKernel):
    rate_power = 0.5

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

    def first_state(self, point: Point) -> MomentumState:
        return MomentumState(*point, self.temperature**0.5 * torch.randn_like(point.position))


class SGHMC(MomentumKernel):
    """SGHMC with step h = `step_size` and β = `momentum`. The other arguments are `SGLD`'s."""

    def step_size_for(self, langevin_step: Tensor) -> Tensor:
        return ((1 - self.momentum) * langevin_step).sqrt()

    def step(self, state: MomentumState, inputs: StepInputs) -> MomentumState:
        frame = self.metric.at(state.position)
        force = frame.force(state.gradient, self.correction(inputs))
        step_size = self.braked(inputs, force)
        spread = (2 * (1 - self.momentum) * inputs.temperature * inputs.noise_factor).sqrt()
        momentum = self.momentum * state.momentum - step_size * force + spread * inputs.noise
        position = state.position + frame.move(step_size * momentum)
        value, gradient = self.potential.value_and_gradient(position, *inputs.batch)
        return MomentumState(position, value, gradient, momentum)

    def statistics(self, states: States[MomentumState]) -> dict[str, Tensor]:
        # However small the step, this momentum has variance 2 T / (1 + β).
        terms = (1 + self.momentum) / 2 * stacked(states, "momentum").square()
        return temperatures("kinetic", self.potential.layout, terms)
