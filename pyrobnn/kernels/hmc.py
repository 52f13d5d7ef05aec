"""Hamiltonian Monte Carlo (Duane et al. 1987; Neal 2011).

A transition draws m ~ N(0, T), takes leapfrog steps

    m ← m - h ∇U(θ) / 2,    θ ← θ + h m,    m ← m - h ∇U(θ) / 2

and accepts their end with probability exp(-ΔH / T), for H = U + |m|² / 2. It targets exp(-U / T)
exactly.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.calls import Model
from pyrobnn.engine.backends import CBackend, Tensors
from pyrobnn.engine.states import States
from pyrobnn.kernels.draws import DIVERGENCE, temperatures
from pyrobnn.kernels.integrators import End, choose, leapfrog
from pyrobnn.kernels.metropolis import MetropolisKernel
from pyrobnn.kernels.stepping import Point, StepInputs, StepSize, stacked
from pyrobnn.run.method import with_first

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
    """Hamiltonian Monte Carlo, an exact method with trajectories of a fixed number of steps.

    Each transition draws a new momentum, takes `num_steps` leapfrog steps on the whole data set,
    and accepts or rejects the end point by a Metropolis test (Duane et al. 1987; Neal 2011). The
    step size varies at random by up to 20% between transitions, because trajectories of one fixed
    length can return to their start.

    Args:
        model: The Pyro model, such as a `BNN`.
        step_size: The size of a leapfrog step. Give a number, a schedule from `pyrobnn.schedules`,
            or a function from the step's number to the step size. With `None`, the default, warm-up
            tunes it.
        num_steps: The number of leapfrog steps in a transition. The default is 32.
        **options: Any of the following keyword arguments.

            - `temperature` is T, by default 1. The chains sample the posterior density raised to
              the power 1 / T.
            - `preconditioner` gives each direction a step size of its own. It is `None`,
              `"diagonal"`, `"low_rank"`, `"kronecker"`, `"last_layer"`, or an object from
              `pyrobnn.preconditioners` other than `Riemannian`. The default, `"auto"`, is diagonal
              if the step size is tuned and warm-up has at least 100 steps, and otherwise `None`.
            - `target_accept_prob` is the acceptance rate that tuning aims at, by default 0.8.
            - `init` is where chains start, unless `MCMC` has an `init` of its own. It is
              `"network"`, `"fresh"`, `"prior"`, `"map"`, `"optimised"`, an `Optimised`, a guide, a
              `Posterior` or a dict of values. The default, `None`, means `"network"`, which is near
              the network's own weights.
            - `thinning` is the number of transitions for each draw that is kept, by default 1. It
              multiplies the `thinning` of `pyrobnn.MCMC`.

    Raises:
        TypeError: If `model` is not a Pyro program.
        ValueError: If a setting is out of its range, or the preconditioner is Riemannian.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.randn(20, 2), torch.randn(20)
        >>> model = pyrobnn.BNN(torch.nn.Linear(2, 1))
        >>> kernel = pyrobnn.kernels.HMC(model, step_size=0.05, num_steps=3)
        >>> mcmc = pyrobnn.MCMC(kernel, 5, 0, progress=False).run(x, y)
        >>> mcmc.get_samples()["weight"].shape
        torch.Size([5, 1, 2])
    """

    usual_acceptance = 0.8
    rate_power = 0.5
    stability_limit = 1.4  # the leapfrog is unstable at 2, and the jitter needs room
    momentum = 0.0  # the share of it that one transition leaves to the next
    has_plain_paths = True  # a path takes no noise and no batches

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

    def scan(self, inputs: Iterable[Tensors], count: int, upcoming: int) -> States[Any]:
        """One leapfrog step is compiled, so the number of steps costs no compile time."""
        state, steps, (inputs, first) = self.state, self.num_steps, with_first(inputs)
        end = state.position, state.momentum, state.gradient
        if self.has_plain_paths:
            start, ends = (*state, *end, state.value), self._path_ends()
            example, total = (*start, ends[0], state.value, *first), self.steps_taken + upcoming
            options = {"carried": len(start), "smooth": slice(len(state), len(start) - 1)}
            if backend := self.program.in_c(
                self._along_path, example, upcoming=total * steps, **options
            ):
                self.program.count(count * steps)
                return self._whole_paths(backend, start, ends, inputs)
        batch = self.potential.draw_batches(state.value.shape, torch.Generator(state.value.device))
        example = (*end, state.value, state.step_size[:, None] * 1, *batch)
        self._leapfrog = self.program.backend(
            self.leapfrog_step, example, calls=count * steps, upcoming=upcoming * steps
        )
        return States.of(state := self.apply(state, *own) for own in inputs)

    def _path_ends(self) -> Tensors:
        """For each step of a path, whether it is the first and whether it is the last."""
        flags = [[step == 0, step == self.num_steps - 1] for step in range(self.num_steps)]
        return self.state.value.new_tensor(flags).unbind()

    def _along_path(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """A leapfrog step that may also begin or end a transition, so that C can run many."""
        state, (*end, work, ends, jitter), given = (
            HMCState(*tensors[:7]),
            tensors[7:13],
            tensors[13:],
        )
        inputs = self.step_inputs(*given)
        is_first, is_last = (flag.expand_as(work) > 0 for flag in ends)
        refreshed = state._replace(momentum=self.refreshed(state.momentum, inputs.noise))
        state = choose(is_first, refreshed, state)
        start = choose(is_first, End(state.position, state.momentum, state.gradient), End(*end))
        step_size = _jittered(state.step_size * inputs.step_factor, jitter)[:, None]
        *end, work, value = self.leapfrog_step(*start, work.where(~is_first, 0), step_size)
        decided = self._tested(state, End(*end), work, value, inputs)
        return (*choose(is_last, decided, state), *end, work)

    def _whole_paths(
        self, backend: CBackend, start: Tensors, ends: Tensors, inputs: Iterable[Tensors]
    ) -> States[Any]:
        def steps() -> Iterator[Tensors]:
            for own in inputs:
                jitter = torch.rand_like(self.state.value)
                yield from ((flags, jitter, *own) for flags in ends)

        found = backend.scan(start, steps(), every=self.num_steps)
        return replace(found, columns=found.columns[: len(self.state)])

    def propose(self, state: HMCState, step_size: Tensor) -> tuple[End, Tensor, Tensor]:
        """The end of the path, the work along it, and U there."""
        step_size = _jittered(step_size, torch.rand_like(step_size))
        end, work = [state.position, state.momentum, state.gradient], 0 * state.value
        for _ in range(self.num_steps):
            *end, work, value = self._leapfrog(*end, work, step_size)
        return End(*end), work, value

    def step(self, state: HMCState, inputs: StepInputs) -> HMCState:
        state = state._replace(momentum=self.refreshed(state.momentum, inputs.noise))
        path = self.propose(state, (state.step_size * inputs.step_factor)[:, None])
        return self._tested(state, *path, inputs)

    def _tested(
        self, state: HMCState, end: End, work: Tensor, value: Tensor, inputs: StepInputs
    ) -> HMCState:
        log_ratio = (state.value - value - work) / inputs.temperature
        proposal = state._replace(value=value, **end._asdict())
        # Without the reversal, a chain that keeps some of its momentum would not be exact.
        reversal = state._replace(momentum=-state.momentum)
        chosen: HMCState = self.decide(reversal, proposal, log_ratio, inputs)
        return chosen._replace(divergences=state.divergences + ~(log_ratio > -DIVERGENCE))

    def statistics(self, states: States[HMCState]) -> dict[str, Tensor]:
        squares = stacked(states, "momentum").square()
        return {
            **super().statistics(states),
            "energy": (stacked(states, "value") + squares.sum(-1) / 2) / self.temperature,
            "diverging": self.newly_diverged(states),
            **temperatures("kinetic", self.potential.layout, squares),
        }


def _jittered(step_size: Tensor, uniform: Tensor) -> Tensor:
    return step_size * (1 + _JITTER * (2 * uniform - 1))
