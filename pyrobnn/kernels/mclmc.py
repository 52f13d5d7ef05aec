"""Microcanonical Langevin Monte Carlo (Robnik et al. 2023).

A velocity u of length one moves the position, and turns towards -∇U as

    du/dt = -(I - u uᵀ) ∇U / (T (D - 1)).

A step of length ε is kick, drift, kick, drift, kick, and noise then turns u, so that it forgets
its direction over a distance L. No step is rejected: as ε shrinks the chain targets exp(-U / T),
and the variance of the energy error in a step tells how far off it is.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from pyro.ops.stats import effective_sample_size
from torch import Tensor
from torch.nn.functional import normalize

from pyrobnn.core import checks
from pyrobnn.core.calls import Model
from pyrobnn.core.devices import widened
from pyrobnn.core.snapshot import Names
from pyrobnn.engine.states import States
from pyrobnn.kernels.adaptation import FEWEST_STEPS_TO_FIT
from pyrobnn.kernels.draws import DIVERGENCE
from pyrobnn.kernels.integrators import choose
from pyrobnn.kernels.self_tuning import SelfTuningKernel
from pyrobnn.kernels.starts import Init
from pyrobnn.kernels.stepping import Point, PreconditionerLike, StepInputs, StepSize, stacked
from pyrobnn.run.method import Block

_OUTER_KICK = 0.1931833275037836  # the splitting of McLachlan (1995)
_MEMORY = 99 / 101
_FIRST_LENGTH = 30  # L in steps, until it is measured
_WARM_UP_DIVERGENCE = 10.0  # in expected errors
_LARGEST_GROWTH = 1.1  # of ε in one step
_WATCHED_COORDINATES = 128
_USUAL_ENERGY_VARIANCE = 5e-4


class MCLMCState(NamedTuple):
    position: Tensor
    value: Tensor
    gradient: Tensor
    velocity: Tensor  # whitened
    energy_error: Tensor
    divergences: Tensor  # so far
    step_size: Tensor
    length: Tensor  # L
    # Moving sums from which warm-up estimates the step size, and a bound that failures set on it.
    error_sum: Tensor
    weight_sum: Tensor
    largest_step: Tensor


def kick(velocity: Tensor, force: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
    """The velocity after a constant force has acted over `length`, and the energy it gained."""
    freedom = velocity.shape[-1] - 1
    norm = force.square().sum(-1, keepdim=True).sqrt()
    downhill = -force / norm.clamp(min=1e-30)
    cosine = widened((velocity * downhill).sum(-1, keepdim=True)).clamp(-1, 1)
    rapidity = widened(length * norm) / freedom
    decay = (-rapidity).exp()
    along = (1 - decay) * (1 + decay + cosine * (1 - decay))
    turned = along.to(force) * downhill + 2 * decay.to(force) * velocity
    gained = freedom * (rapidity + ((1 - cosine) / 2 * (decay.square() - 1)).log1p())
    return normalize(turned, dim=-1), gained[:, 0]


class MCLMC(SelfTuningKernel):
    """Microcanonical Langevin Monte Carlo, a method that accepts a small bias to gain speed.

    The chain moves at unit speed. The gradient on the whole data set turns it towards higher
    density, and noise gradually changes its direction (Robnik et al. 2023). A step costs two
    gradients. There is no Metropolis test, so the draws have a bias that shrinks with the step
    size. The model must have at least two unknowns.

    Args:
        model: The Pyro model, such as a `BNN`.
        step_size: The distance that one step moves. Give a number, a schedule from
            `pyrobnn.schedules`, or a function from the step's number to the step size. With `None`,
            the default, warm-up tunes it.
        decoherence_length: The distance over which the chain forgets its direction. With `None`,
            the default, it starts at 30 step sizes. A warm-up of at least 100 steps then sets it
            from the spread and the autocorrelation of the chain.
        energy_variance: What the tuning of the step size aims at: the variance of one step's energy
            error, divided by the number of unknowns. A larger value gives longer steps and more
            bias. With a pair, the target moves from the first value to the second during warm-up.
            The default is 5e-4.
        temperature: The temperature T. The chains sample the posterior density raised to the power
            1 / T. The default is 1.
        preconditioner: Gives each direction a step size of its own. It is `None`, `"diagonal"`,
            `"low_rank"`, `"kronecker"`, `"last_layer"`, or an object from `pyrobnn.preconditioners`
            other than `Riemannian`. The default, `"auto"`, is diagonal if the step size is tuned
            and warm-up has at least 100 steps, and otherwise `None`.
        init: Where chains start, unless `MCMC` has an `init` of its own. It is `"network"`,
            `"fresh"`, `"prior"`, `"map"`, `"optimised"`, an `Optimised`, a guide, a `Posterior` or
            a dict of values. The default, `None`, means `"network"`, which is near the network's
            own weights.
        thinning: The number of transitions for each draw that is kept, by default 1. It multiplies
            the `thinning` of `pyrobnn.MCMC`, and also works in `pyro.infer.MCMC`.

    Raises:
        TypeError: If `model` is not a Pyro program.
        ValueError: If a setting is out of its range, or the preconditioner is Riemannian.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.randn(20, 2), torch.randn(20)
        >>> model = pyrobnn.BNN(torch.nn.Linear(2, 1))
        >>> kernel = pyrobnn.kernels.MCLMC(model, step_size=0.05)
        >>> mcmc = pyrobnn.MCMC(kernel, 10, 0, progress=False).run(x, y)
        >>> mcmc.sample_stats()["energy_error"].shape
        torch.Size([1, 10])
    """

    saved: Names = ("_follows_step", "_positions", "_watched")

    smooth_fields = slice(4)  # up to the velocity
    stability_limit = 2.0  # the integrator is unstable at 2.55, and this leaves a margin

    def __init__(
        self,
        model: Model,
        step_size: StepSize = None,
        *,
        decoherence_length: float | None = None,
        energy_variance: float | tuple[float, float] = _USUAL_ENERGY_VARIANCE,
        temperature: float = 1.0,
        preconditioner: PreconditionerLike = "auto",
        init: Init = None,
        thinning: int = 1,
    ) -> None:
        super().__init__(model, step_size, temperature, preconditioner, init, thinning)
        self.refuse_riemannian()
        length = decoherence_length
        self.decoherence_length = (
            None if length is None else checks.positive("decoherence_length", length)
        )
        is_pair = isinstance(energy_variance, tuple | list)
        ends: Any = energy_variance if is_pair else [energy_variance] * 2
        if len(ends) != 2:
            raise ValueError(f"energy_variance must be a number or a pair; got {energy_variance}.")
        self.energy_variance = [checks.positive("energy_variance", end) for end in ends]

    @property
    def settings(self) -> dict[str, Any]:
        return {**super().settings, "unadjusted": 1, "energy_variance": self.energy_variance[1]}

    def first_state(self, point: Point) -> MCLMCState:
        (chains, dimension), value = point.position.shape, point.value
        if dimension < 2:
            raise ValueError("MCLMC needs at least two latent numbers to move; use NUTS or MALA.")
        self._follows_step = torch.ones_like(value, dtype=torch.bool)  # until L is measured
        self._watched = torch.randperm(dimension, device=value.device)[:_WATCHED_COORDINATES]
        self._positions = value.new_empty(0, chains, len(self._watched))
        return MCLMCState(
            *point,
            velocity=normalize(torch.randn_like(point.position), dim=-1),
            energy_error=torch.zeros_like(value),
            divergences=torch.zeros_like(value),
            step_size=self._step_sizes.clone(),
            length=torch.full_like(value, self.decoherence_length or 1.0),
            error_sum=torch.zeros_like(widened(value)),
            weight_sum=torch.zeros_like(widened(value)),
            largest_step=torch.full_like(widened(value), math.inf),
        )

    def guess(self, langevin_step: Tensor) -> Tensor:
        return (self.potential.layout.size * self.temperature * langevin_step).sqrt()

    def integrate(
        self, state: MCLMCState, step_size: Tensor, temperature: Tensor
    ) -> tuple[MCLMCState, Tensor]:
        """One step without noise, and its energy error."""
        point, velocity = Point(state.position, state.value, state.gradient), state.velocity
        error = -widened(point.value) / temperature
        for index, share in enumerate((_OUTER_KICK, 1 - 2 * _OUTER_KICK, _OUTER_KICK)):
            if index:
                position = point.position + self.metric.move(step_size / 2 * velocity)
                point = Point(position, *self.potential.value_and_gradient(position))
            force = self.metric.force(point.gradient) / temperature
            velocity, gained = kick(velocity, force, share * step_size)
            error = error + gained
        error = error + widened(point.value) / temperature
        moved = state._replace(
            velocity=velocity, energy_error=error.to(velocity), **point._asdict()
        )
        return moved, error

    def step(self, state: MCLMCState, inputs: StepInputs) -> MCLMCState:
        step_size, noise = (state.step_size * inputs.step_factor)[:, None], inputs.noise
        moved, error = self.integrate(state, step_size, inputs.temperature)
        # An error below the rounding of U says nothing about ε.
        rounding = 2 * torch.finfo(noise.dtype).eps * widened(state.value) / inputs.temperature
        is_tuning, dimension = inputs.adaptation > 0, noise.shape[-1]
        variance = torch.where(is_tuning, inputs.adaptation, self.energy_variance[1])
        expected = dimension * variance + rounding.square()
        limit = torch.where(is_tuning, _WARM_UP_DIVERGENCE, DIVERGENCE)
        # A step that fails is taken back, and a new direction keeps it from failing again.
        stayed = state._replace(
            velocity=noise, energy_error=0 * state.value, divergences=state.divergences + 1
        )
        state = choose(error.abs() < limit * expected.clamp(min=1).sqrt(), moved, stayed)
        if self.tunes:
            state = _adapted(state, error.square() / expected, is_tuning)
        length = state.length
        if not self.decoherence_length:
            length = torch.where(self._follows_step, _FIRST_LENGTH * state.step_size, length)
        spread = (((2 * step_size / length[:, None]).clamp(max=20).exp() - 1) / dimension).sqrt()
        velocity = normalize(state.velocity + spread * noise, dim=-1)
        return state._replace(velocity=velocity, length=length)

    @property
    def _phases(self) -> tuple[int, int]:
        """Warm-up tunes ε throughout. L is set from the spread of the positions between these two
        steps, and in the end from their autocorrelation after the second."""
        return 8 * self.plan.warmup // 10, 9 * self.plan.warmup // 10

    def adaptation(self, step: int) -> float:
        first, last = self.energy_variance
        return float(self.tunes * (first + (last - first) * min(step / max(self._phases[0], 1), 1)))

    def tuning_steps(self) -> Sequence[int]:
        half = self.plan.warmup // 2
        return [*(10 * 2**p for p in range(half.bit_length()) if 10 * 2**p < half), *self._phases]

    def observe(self, first: int, states: States[MCLMCState]) -> Block:
        if self._phases[0] <= first < self.plan.warmup:
            watched = states.stacked(lambda state: state.position) / self.metric.scale
            self._positions = torch.cat([self._positions, watched[..., self._watched]])
        return super().observe(first, states)

    def tune_step_size(self, step: int) -> None:
        super().tune_step_size(step)
        state, positions, self._positions = self.state, self._positions, self._positions[:0]
        if step < self._phases[0]:  # errors from the way down would hold ε back for long
            state.error_sum.zero_(), state.weight_sum.zero_(), state.largest_step.fill_(math.inf)
        if self.decoherence_length or self.plan.warmup < FEWEST_STEPS_TO_FIT:
            return
        if step == self._phases[1]:
            length = (positions.var(0).mean(-1) * self.potential.layout.size).sqrt()
        elif step == self.plan.warmup:
            ess = effective_sample_size(widened(positions)[None]).clamp(1, len(positions))
            length = 0.4 * state.step_size * (len(positions) / ess).nanmean(-1).to(positions)
        else:
            return
        self._follows_step &= ~(length > 0)
        state.length.copy_(torch.where(length > 0, length.maximum(state.step_size), state.length))

    def statistics(self, states: States[MCLMCState]) -> dict[str, Tensor]:
        errors = stacked(states, "energy_error")
        return {
            "energy_error": errors,
            "energy_variance": errors.square() / self.potential.layout.size,
            "decoherence_length": stacked(states, "length"),
            "diverging": self.newly_diverged(states),
        }


def _adapted(state: MCLMCState, excess: Tensor, is_tuning: Tensor) -> MCLMCState:
    """The squared error grows as ε⁶; each step's estimate counts less the further off it is."""
    step_size, is_finite = state.step_size.to(excess), excess.isfinite()
    excess = (excess + 1e-8).clamp(max=1e30)
    weight = (-0.5 * (excess.log() / 9).square()).exp()
    estimate = torch.where(is_finite, weight * excess / step_size**6, 0.0)
    error_sum = (_MEMORY * state.error_sum + estimate).nan_to_num()  # in float32 it can overflow
    weight_sum = _MEMORY * state.weight_sum + torch.where(is_finite, weight, 0.0)
    largest = torch.where(is_finite, state.largest_step, 0.8 * step_size)
    wanted = torch.where(is_finite, (error_sum / weight_sum).nan_to_num() ** (-1 / 6), step_size)
    wanted = wanted.minimum(_LARGEST_GROWTH * step_size).minimum(largest)
    step_size = torch.where(is_tuning, wanted, step_size).to(state.step_size)
    return state._replace(
        step_size=step_size, error_sum=error_sum, weight_sum=weight_sum, largest_step=largest
    )
