"""Gradient-guided Monte Carlo (Garriga-Alonso and Fortuin 2021).

    m ← β m + sqrt((1 - β²) T) ξ
    m ← m - h ∇Û(θ) / 2,    θ ← θ + h m,    m ← m - h ∇Û(θ) / 2

The first line joins the paper's two refreshes at √β. Unlike SGHMC's, this step can be reversed, so
a Metropolis test on the whole data set after several steps makes it target exp(-U / T) exactly,
minibatches included. Without the test its variance on N(0, 1) is 1 / (1 - h² / 4).
"""

from typing import Any

import torch
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.calls import Model
from pyrobnn.engine.states import States
from pyrobnn.kernels.base import Kernel
from pyrobnn.kernels.draws import temperatures
from pyrobnn.kernels.hmc import HMC, HMCState
from pyrobnn.kernels.integrators import End
from pyrobnn.kernels.sghmc import MomentumKernel, MomentumState
from pyrobnn.kernels.stepping import StepInputs, StepSize, stacked


class GGMC(MomentumKernel):
    """GGMC with step h = `step_size` and β = `momentum`; the other arguments are `SGLD`'s.

    A transition is `num_steps` steps and one Metropolis test, and a tuned h aims at
    `target_accept_prob`. With `metropolis=False` a transition is one step, tuned as in `SGHMC`.
    """

    def __init__(
        self,
        model: Model,
        step_size: StepSize = None,
        batch_size: int | None = None,
        temperature: float = 1.0,
        *,
        metropolis: bool = True,
        num_steps: int = 10,
        target_accept_prob: float = 0.8,
        **options: Any,
    ) -> None:
        super().__init__(model, step_size, batch_size, temperature, **options)
        self.metropolis = checks.one_of("metropolis", metropolis, (True, False))
        self.num_steps = checks.count("num_steps", num_steps)
        self.target_accept_prob = checks.fraction("target_accept_prob", target_accept_prob)
        if metropolis:
            self.refuse_riemannian()

    def accepts_noisy_gradients(self) -> bool:
        return not self.metropolis

    def copy_to_run(self) -> Kernel:
        running = super().copy_to_run()
        if self.metropolis:
            running.__class__ = _TestedGGMC
        return running

    def step_size_for(self, langevin_step: Tensor) -> Tensor:
        return (2 * (1 - self.momentum) / (1 + self.momentum) * langevin_step).sqrt()

    def step(self, state: MomentumState, inputs: StepInputs) -> MomentumState:
        frame, correction = self.metric.at(state.position), self.correction(inputs)
        spread = ((1 - self.momentum**2) * inputs.temperature * inputs.noise_factor).sqrt()
        force = frame.force(state.gradient, correction)
        step_size = self.braked(inputs, force)
        momentum = self.momentum * state.momentum + spread * inputs.noise - step_size / 2 * force
        position = state.position + frame.move(step_size * momentum)
        value, gradient = self.potential.value_and_gradient(position, *inputs.batch)
        force = self.metric.at(position).force(gradient, correction)
        momentum = momentum - self.braked(inputs, force) / 2 * force
        return MomentumState(position, value, gradient, momentum)

    def statistics(self, states: States[MomentumState]) -> dict[str, Tensor]:
        return temperatures("kinetic", self.potential.layout, stacked(states, "momentum").square())


class _TestedGGMC(HMC):
    """With its test, GGMC is HMC that keeps some momentum and follows the gradients of batches.

    Batches are independent and h is fixed within a transition, so a path is as likely as its
    reverse. The state's potential is that of all the data.
    """

    has_plain_paths = False

    def gradients_at(self, states: States[HMCState]) -> Tensor:
        if not self.potential.feed:
            return super().gradients_at(states)
        # The last batch helped to decide the test, so it says nothing fair about the position.
        return torch.stack([self.evaluate(s.position, *self.fresh_batch())[1] for s in states])

    def propose(self, state: HMCState, step_size: Tensor) -> tuple[End, Tensor, Tensor]:
        potential, chains = self.potential, state.value.shape
        position, momentum, gradient = state.position, state.momentum, state.gradient
        if potential.feed:
            gradient = self.evaluate(position, *potential.draw_batches(chains))[1].contiguous()
        work = torch.zeros_like(state.value)
        for step in range(self.num_steps):
            if step:
                momentum = self.refreshed(momentum, torch.randn_like(momentum))
            position, momentum, gradient, work, value = self._leapfrog(
                position, momentum, gradient, work, step_size, *potential.draw_batches(chains)
            )
        if potential.feed:
            (value,) = self.call(self._exact_value, position)
        return End(position, momentum, gradient), work, value

    def _exact_value(self, position: Tensor) -> tuple[Tensor]:
        return (self.potential.value(position).detach(),)
