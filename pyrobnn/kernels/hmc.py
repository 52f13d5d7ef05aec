"""Hamiltonian Monte Carlo (Duane et al. 1987; Neal 2011).

A transition draws m ~ N(0, T), takes leapfrog steps

    m ← m - h ∇U(θ) / 2,    θ ← θ + h m,    m ← m - h ∇U(θ) / 2

and accepts their end with probability exp(-ΔH / T), for H = U + |m|² / 2. It targets exp(-U / T)
exactly.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.calls import Model
from pyrobnn.engine.backends import Tensors
from pyrobnn.kernels.draws import DIVERGENCE, temperatures
from pyrobnn.kernels.integrators import End, leapfrog
from pyrobnn.kernels.metropolis import MetropolisKernel
from pyrobnn.kernels.stepping import Point, StepInputs, StepSize, stacked

_JITTER = 0.2  # of the step size; paths of one length can return to their start


class HMCState(NamedTuple):
    position: Tensor
    value: Tensor
    gradient: Tensor
    momentum: Tensor  # whitened
    acceptance: Tensor
    divergences: Tensor  # so far
    step_size: Tensor


class HMC(MetropolisKernel):
    """`num_steps` leapfrog steps of about h = `step_size`, by default tuned to accept 80%.

    Each transition's h is within 20% of that. The other arguments are `MALA`'s.
    """

    usual_acceptance = 0.8
    rate_power = 0.5
    stability_limit = 1.4  # the leapfrog is unstable at 2, and the jitter needs room
    momentum = 0.0  # the share of it that one transition leaves to the next

    def __init__(
        self, model: Model, step_size: StepSize = None, *, num_steps: int = 32, **options: Any
    ) -> None:
        super().__init__(model, step_size, **options)
        self.num_steps = checks.count("num_steps", num_steps)
        self.refuse_riemannian()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_leapfrog"}

    def first_state(self, point: Point) -> HMCState:
        momentum = self.temperature**0.5 * torch.randn_like(point.position)
        acceptance, divergences = torch.ones_like(point.value), torch.zeros_like(point.value)
        return HMCState(*point, momentum, acceptance, divergences, self._step_sizes.clone())

    def guess(self, langevin_step: Tensor) -> Tensor:
        return langevin_step.sqrt()

    def refreshed(self, momentum: Tensor, noise: Tensor) -> Tensor:
        return self.momentum * momentum + ((1 - self.momentum**2) * self.temperature) ** 0.5 * noise

    def leapfrog_step(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """From an `End`, the work so far, the step size and a batch, to the first two and U.

        The work is the kinetic energy that the steps have added.
        """
        start, (work, step_size, *batch) = End(*tensors[:3]), tensors[3:]
        end, value = leapfrog(
            start, step_size, lambda at: self.potential.value_and_gradient(at, *batch), self.metric
        )
        work = (
            work + ((end.momentum - start.momentum) * (end.momentum + start.momentum)).sum(-1) / 2
        )
        return tuple(tensor.contiguous() for tensor in (*end, work, value))

    def scan(self, inputs: Iterator[Tensors], count: int, upcoming: int) -> Iterator[HMCState]:
        """Only the leapfrog is compiled, so the number of steps costs no compile time."""
        state, steps = self.state, self.num_steps
        batch = self.potential.draw_batches(state.value.shape, torch.Generator(state.value.device))
        end = state.position, state.momentum, state.gradient
        example = (*end, state.value, state.step_size[:, None] * 1, *batch)
        self._leapfrog = self.program.backend(
            self.leapfrog_step, example, calls=count * steps, upcoming=upcoming * steps
        )
        for own in inputs:
            state = self.apply(state, *own)
            yield state

    def propose(self, state: HMCState, step_size: Tensor) -> tuple[End, Tensor, Tensor]:
        """The end of the path, the work along it, and U there."""
        step_size = step_size * (1 + _JITTER * (2 * torch.rand_like(step_size) - 1))
        end, work = [state.position, state.momentum, state.gradient], 0 * state.value
        for _ in range(self.num_steps):
            *end, work, value = self._leapfrog(*end, work, step_size)
        return End(*end), work, value

    def step(self, state: HMCState, inputs: StepInputs) -> HMCState:
        state = state._replace(momentum=self.refreshed(state.momentum, inputs.noise))
        end, work, value = self.propose(state, (state.step_size * inputs.step_factor)[:, None])
        log_ratio = (state.value - value - work) / inputs.temperature
        proposal = state._replace(value=value, **end._asdict())
        # Without the reversal, a chain that keeps some of its momentum would not be exact.
        reversal = state._replace(momentum=-state.momentum)
        chosen: HMCState = self.decide(reversal, proposal, log_ratio, inputs)
        return chosen._replace(divergences=state.divergences + ~(log_ratio > -DIVERGENCE))

    def statistics(self, states: Sequence[HMCState]) -> dict[str, Tensor]:
        squares = stacked(states, "momentum").square()
        return {
            **super().statistics(states),
            "energy": (stacked(states, "value") + squares.sum(-1) / 2) / self.temperature,
            "diverging": self.newly_diverged(states),
            **temperatures("kinetic", self.potential.layout, squares),
        }
