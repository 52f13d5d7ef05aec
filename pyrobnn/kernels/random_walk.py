"""Random-walk Metropolis (Metropolis et al. 1953).

    θ' = θ + s R ξ

is accepted with probability exp((U(θ) - U(θ')) / T), which targets exp(-U / T) exactly. It needs
of the order of D steps to cross D dimensions, so for a network it is a baseline.
"""

from typing import Any

import torch
from torch import Tensor

from pyrobnn.core.calls import Model
from pyrobnn.engine.states import States
from pyrobnn.kernels.mala import MetropolisState
from pyrobnn.kernels.metropolis import MetropolisKernel
from pyrobnn.kernels.stepping import Point, StepInputs, StepSize


class RandomWalk(MetropolisKernel):
    """Steps of standard deviation s = `step_size`, by default tuned to an acceptance rate of 0.234.

    The other arguments are `MALA`'s.
    """

    usual_acceptance = 0.234
    smooth_fields = slice(4, 5)  # the trial

    def __init__(self, model: Model, step_size: StepSize = None, **options: Any) -> None:
        super().__init__(model, step_size, **options)
        self.refuse_riemannian()

    def first_state(self, point: Point) -> MetropolisState:
        acceptance = torch.ones_like(point.value)
        return MetropolisState(*point, acceptance, point.value.clone(), self._step_sizes.clone())

    def guess(self, langevin_step: Tensor) -> Tensor:
        return (self.temperature * langevin_step / self.potential.layout.size).sqrt() * 4

    def gradients_at(self, states: States[MetropolisState]) -> Tensor:
        """A step computes no gradient, so the state's is that of the start."""
        return torch.stack([self.evaluate(state.position)[1] for state in states])

    def step(self, state: MetropolisState, inputs: StepInputs) -> MetropolisState:
        step_size = (state.step_size * inputs.step_factor)[:, None]
        position = state.position + self.metric.move(step_size * inputs.noise)
        value = self.potential.value(position).detach()
        proposal = state._replace(position=position, value=value)
        log_ratio = (state.value - value) / inputs.temperature
        chosen: MetropolisState = self.decide(state, proposal, log_ratio, inputs)
        return chosen._replace(trial=value)
