"""The Metropolis-adjusted Langevin algorithm (Roberts and Tweedie 1996).

    θ' = θ - h Q ∇U(θ) + sqrt(2 h T) R ξ,    Q = R Rᵀ

is SGLD's step on the whole data set, accepted with probability
exp((U(θ) - U(θ')) / T) q(θ | θ') / q(θ' | θ). It targets exp(-U / T) exactly at any h.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from pyrobnn.kernels.metropolis import MetropolisKernel, MetropolisSampler
from pyrobnn.kernels.stepping import Point


class Tested(NamedTuple):
    position: Tensor
    value: Tensor
    gradient: Tensor
    acceptance: Tensor
    trial: Tensor  # computed at the last proposal, accepted or not, to check native code by


class _MALASampler(MetropolisSampler):
    smooth_fields = slice(-1, None)

    def first_state(self, point: Point) -> Tested:
        return Tested(*point, torch.ones_like(point.value), point.gradient.clone())

    def guess(self, langevin_step: Tensor) -> Tensor:
        return langevin_step

    def step(self, state: Tested, control: Tensor, noise: Tensor, *more: Tensor) -> Tested:
        size, here = (self.size * control[0])[:, None], self.metric.at(state.position)
        spread = (2 * self.temperature * size).sqrt()
        step = spread * noise - size * here.force(state.gradient)
        position = state.position + here.move(step)
        value, gradient = self.potential.value_and_gradient(position)
        there = self.metric.at(position)
        # The noise that would lead back, and the change of volume if Q depends on the position.
        ratio = torch.ones_like(step) * here.stretch / there.stretch
        back = (size * there.force(gradient) - ratio * step) / spread
        proposals = ((noise - back) * (noise + back) / 2 + ratio.log()).sum(-1)
        log_ratio = (state.value - value) / self.temperature + proposals
        proposal = Tested(position, value, gradient, state.acceptance, gradient)
        chosen: Tested = self.decide(state, proposal, log_ratio, control, *more)
        return chosen._replace(trial=gradient)


class MALA(MetropolisKernel):
    """MALA with step h = `step_size`, by default tuned to an acceptance rate of 0.574.

    The preconditioner "auto" is diagonal if the step is tuned and warm-up has 100 steps or more.
    """

    sampler_class = _MALASampler
    usual_acceptance = 0.574
