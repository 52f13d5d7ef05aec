"""Random-walk Metropolis (Metropolis et al. 1953).

    θ' = θ + s R ξ

is accepted with probability exp((U(θ) - U(θ')) / T), which targets exp(-U / T) exactly. It needs
of the order of D steps to cross D dimensions, so for a network it is a baseline.
"""

from typing import Any

import torch
from torch import Tensor

from pyrobnn.core.calls import Model
from pyrobnn.kernels.mala import Tested
from pyrobnn.kernels.metropolis import MetropolisKernel, MetropolisSampler
from pyrobnn.kernels.stepping import Point, StepSize


class _RandomWalkSampler(MetropolisSampler):
    """A step computes no gradient, so the state's is that of the start."""

    smooth_fields = slice(-1, None)

    def first_state(self, point: Point) -> Tested:
        return Tested(*point, torch.ones_like(point.value), point.value.clone())

    def guess(self, langevin_step: Tensor) -> Tensor:
        return (self.temperature * langevin_step / self.potential.layout.size).sqrt() * 4

    def gradient_at(self, state: Tested) -> Tensor:
        return self.evaluate(state.position)[1]

    def step(self, state: Tested, control: Tensor, noise: Tensor, *more: Tensor) -> Tested:
        position = state.position + self.metric.move((self.size * control[0])[:, None] * noise)
        value = self.potential.value(position).detach()
        proposal = state._replace(position=position, value=value)
        log_ratio = (state.value - value) / self.temperature
        chosen: Tested = self.decide(state, proposal, log_ratio, control, *more)
        return chosen._replace(trial=value)


class RandomWalk(MetropolisKernel):
    """Steps of standard deviation s = `step_size`, by default tuned to an acceptance rate of 0.234.

    The other arguments are `MALA`'s.
    """

    sampler_class = _RandomWalkSampler
    usual_acceptance = 0.234

    def __init__(self, model: Model, step_size: StepSize = None, **options: Any) -> None:
        super().__init__(model, step_size, **options)
        self.refuse_riemannian()
