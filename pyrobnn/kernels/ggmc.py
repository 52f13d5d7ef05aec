"""Gradient-guided Monte Carlo (Garriga-Alonso and Fortuin 2021).

    m ← β m + sqrt((1 - β²) T) ξ
    m ← m - h ∇Û(θ) / 2,    θ ← θ + h m,    m ← m - h ∇Û(θ) / 2

The first line joins the paper's two refreshes at √β. Unlike SGHMC's, this step can be reversed, so
a Metropolis test on the whole data set after several steps makes it target exp(-U / T) exactly,
minibatches included. Without the test its variance on N(0, 1) is 1 / (1 - h² / 4).
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.calls import Model
from pyrobnn.kernels.hmc import HamiltonianSampler, Path
from pyrobnn.kernels.sampler import temperatures
from pyrobnn.kernels.sghmc import MomentumKernel, MomentumSampler, Phase
from pyrobnn.kernels.stepping import Point, StepSize


class _UnadjustedGGMCSampler(MomentumSampler):
    def size_for(self, langevin_step: Tensor) -> Tensor:
        return (2 * (1 - self.momentum) / (1 + self.momentum) * langevin_step).sqrt()

    def step(self, state: Phase, control: Tensor, noise: Tensor, *batch: Tensor) -> Phase:
        size, frame = (self.size * control[0])[:, None], self.metric.at(state.position)
        correction = self.correction(control)
        spread = ((1 - self.momentum**2) * self.temperature * control[1]).sqrt()
        momentum = self.momentum * state.momentum + spread * noise
        force = frame.force(state.gradient, correction)
        momentum = momentum - self.braked(size, force) / 2 * force
        position = state.position + frame.move(self.braked(size, force) * momentum)
        value, gradient = self.potential.value_and_gradient(position, *batch)
        force = self.metric.at(position).force(gradient, correction)
        momentum = momentum - self.braked(size, force) / 2 * force
        return Phase(position, value, gradient, momentum)

    def statistics(self, states: Phase) -> dict[str, Tensor]:
        return temperatures("kinetic", self.potential.layout, states.momentum.square())


class _GGMCSampler(HamiltonianSampler):
    """Batches are independent and h is fixed within a transition, so a path is as likely as its
    reverse. The state's potential is that of all the data."""

    def first_state(self, point: Point) -> Path:
        self.retention = self.kernel.momentum
        return super().first_state(point)

    def gradient_at(self, state: Path) -> Tensor:
        if not self.potential.batches:
            return state.gradient
        # The last batch helped to decide the test, so it says nothing fair about the position.
        return self.evaluate(state.position, *self.fresh_batches())[1]

    def propose(self, state: Path, size: Tensor) -> tuple[Path, Tensor]:
        potential, chains = self.potential, self.size.shape
        position, gradient, momentum = state.position, state.gradient, state.momentum
        if potential.batches:
            gradient = self.evaluate(position, *potential.draw_batches(chains))[1].contiguous()
        work = torch.zeros_like(state.value)
        for step in range(self.kernel.num_steps):
            if step:
                momentum = self.refreshed(momentum, torch.randn_like(momentum))
            batch: Sequence[Tensor] = potential.draw_batches(chains)
            position, gradient, momentum, work, value = self._leapfrog(
                position, gradient, momentum, work, size, *batch
            )
        if potential.batches:
            (value,) = self.aside(self._exact_value, position)
        return Path(position, value, gradient, momentum, *state[4:]), work

    def _exact_value(self, position: Tensor) -> tuple[Tensor]:
        return (self.potential.value(position).detach(),)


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
        self.sampler_class = _GGMCSampler if metropolis else _UnadjustedGGMCSampler
        if metropolis:
            self.refuse_riemannian()

    def accepts_noisy_gradients(self) -> bool:
        return not self.metropolis
