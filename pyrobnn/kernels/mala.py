"""The Metropolis-adjusted Langevin algorithm (Roberts and Tweedie 1996).

    θ' = θ - h Q ∇U(θ) + sqrt(2 h T) R ξ,    Q = R Rᵀ

is SGLD's step on the whole data set, accepted with probability
exp((U(θ) - U(θ')) / T) q(θ | θ') / q(θ' | θ). It targets exp(-U / T) exactly at any h.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from pyrobnn.kernels.metropolis import MetropolisKernel
from pyrobnn.kernels.stepping import Point, StepInputs


class MetropolisState(NamedTuple):
    position: Tensor
    value: Tensor
    gradient: Tensor
    acceptance: Tensor
    trial: Tensor  # computed at the last proposal, accepted or not, to check native code by
    step_size: Tensor


class MALA(MetropolisKernel):
    """MALA with step h = `step_size`, by default tuned to an acceptance rate of 0.574.

    The preconditioner "auto" is diagonal if the step is tuned and warm-up has 100 steps or more.
    """

    usual_acceptance = 0.574
    smooth_fields = slice(4, 5)  # the trial

    def first_state(self, point: Point) -> MetropolisState:
        acceptance = torch.ones_like(point.value)
        return MetropolisState(*point, acceptance, point.gradient.clone(), self._step_sizes.clone())

    def guess(self, langevin_step: Tensor) -> Tensor:
        return langevin_step

    def step(self, state: MetropolisState, inputs: StepInputs) -> MetropolisState:
        step_size, noise = (state.step_size * inputs.step_factor)[:, None], inputs.noise
        spread, here = (2 * inputs.temperature * step_size).sqrt(), self.metric.at(state.position)
        step = spread * noise - step_size * here.force(state.gradient)
        position = state.position + here.move(step)
        value, gradient = self.potential.value_and_gradient(position)
        there = self.metric.at(position)
        # The noise that would lead back, and the change of volume if Q depends on the position.
        ratio = torch.ones_like(step) * here.stretch / there.stretch
        back = (step_size * there.force(gradient) - ratio * step) / spread
        proposals = ((noise - back) * (noise + back) / 2 + ratio.log()).sum(-1)
        log_ratio = (state.value - value) / inputs.temperature + proposals
        proposal = state._replace(position=position, value=value, gradient=gradient)
        chosen: MetropolisState = self.decide(state, proposal, log_ratio, inputs)
        return chosen._replace(trial=gradient)
