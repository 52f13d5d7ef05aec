"""Hamiltonian Monte Carlo (Duane et al. 1987; Neal 2011).

A transition draws m ~ N(0, T), takes leapfrog steps

    m ← m - h ∇U(θ) / 2,    θ ← θ + h m,    m ← m - h ∇U(θ) / 2

and accepts their end with probability exp(-ΔH / T), for H = U + |m|² / 2. It targets exp(-U / T)
exactly.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.calls import Model
from pyrobnn.engine.recorder import Function
from pyrobnn.kernels.metropolis import MetropolisKernel, MetropolisSampler
from pyrobnn.kernels.sampler import DIVERGENCE, temperatures
from pyrobnn.kernels.stepping import Point, StepSize

_JITTER = 0.2  # of the step size; paths of one length can return to their start


class Path(NamedTuple):
    position: Tensor
    value: Tensor
    gradient: Tensor
    momentum: Tensor  # whitened
    acceptance: Tensor
    divergences: Tensor  # so far


class HamiltonianSampler(MetropolisSampler):
    """Only the leapfrog is compiled, so the number of steps costs no compile time."""

    rate_power = 0.5
    stability_limit = 1.4  # of 2, with room for the jitter
    retention = 0.0  # of the momentum from one transition to the next

    def first_state(self, point: Point) -> Path:
        momentum = self.temperature.sqrt() * torch.randn_like(point.position)
        return Path(*point, momentum, torch.ones_like(point.value), torch.zeros_like(point.value))

    def guess(self, langevin_step: Tensor) -> Tensor:
        return langevin_step.sqrt()

    def refreshed(self, momentum: Tensor, noise: Tensor) -> Tensor:
        spread = ((1 - self.retention**2) * self.temperature).sqrt()
        return self.retention * momentum + spread * noise

    def leapfrog(
        self,
        position: Tensor,
        gradient: Tensor,
        start: Tensor,
        work: Tensor,
        size: Tensor,
        *batch: Tensor,
    ) -> tuple[Tensor, ...]:
        """Also adds the change in kinetic energy to `work`, and gives the potential last."""
        momentum = start - size / 2 * self.metric.force(gradient)
        position = position + self.metric.move(size * momentum)
        value, gradient = self.potential.value_and_gradient(position, *batch)
        momentum = momentum - size / 2 * self.metric.force(gradient)
        work = work + ((momentum - start) * (momentum + start)).sum(-1) / 2
        return tuple(t.contiguous() for t in (position, gradient, momentum, work, value))

    def transition(self, inputs: Sequence[Tensor], calls: int, upcoming: int) -> Function:
        state, steps, generator = (
            self.state,
            self.kernel.num_steps,
            torch.Generator(self.size.device),
        )
        example: tuple[Tensor, ...] = (
            state.position,
            state.gradient,
            state.momentum,
            state.value,
            self.size[:, None] * 1,
        )
        if self.potential.batches:
            example += self.potential.draw_batches(self.size.shape, generator)
        fast = self.program.prepare(
            self.leapfrog, example, calls=calls * steps, upcoming=upcoming * steps
        )
        self._leapfrog = fast or self.leapfrog
        return lambda *tensors: self.step(Path(*tensors[: len(state)]), *tensors[len(state) :])

    def propose(self, state: Path, size: Tensor) -> tuple[Path, Tensor]:
        """The end of the path, and the kinetic energy that the leapfrog steps added."""
        size = size * (1 + _JITTER * (2 * torch.rand_like(size) - 1))
        end: Sequence[Tensor] = state.position, state.gradient, state.momentum, 0 * state.value
        for _ in range(self.kernel.num_steps):
            *end, value = self._leapfrog(*end, size)
        position, gradient, momentum, work = end
        return Path(position, value, gradient, momentum, *state[4:]), work

    def step(self, state: Path, control: Tensor, noise: Tensor, *more: Tensor) -> Path:
        state = state._replace(momentum=self.refreshed(state.momentum, noise))
        end, work = self.propose(state, (self.size * control[0])[:, None])
        log_ratio = (state.value - end.value - work) / self.temperature
        # Without the reversal, a chain that keeps some of its momentum would not be exact.
        chosen: Path = self.decide(
            state._replace(momentum=-state.momentum), end, log_ratio, control, *more
        )
        return chosen._replace(divergences=state.divergences + ~(log_ratio > -DIVERGENCE))

    def statistics(self, states: Path) -> dict[str, Tensor]:
        squares = states.momentum.square()
        return {
            **super().statistics(states),
            "energy": (states.value + squares.sum(-1) / 2) / self.temperature,
            "diverging": self.newly_diverged(states.divergences),
            **temperatures("kinetic", self.potential.layout, squares),
        }


class HMC(MetropolisKernel):
    """`num_steps` leapfrog steps of about h = `step_size`, by default tuned to accept 80%.

    Each transition's h is within 20% of that. The other arguments are `MALA`'s.
    """

    sampler_class = HamiltonianSampler
    usual_acceptance = 0.8

    def __init__(
        self, model: Model, step_size: StepSize = None, *, num_steps: int = 32, **options: Any
    ) -> None:
        super().__init__(model, step_size, **options)
        self.num_steps = checks.count("num_steps", num_steps)
        self.refuse_riemannian()
