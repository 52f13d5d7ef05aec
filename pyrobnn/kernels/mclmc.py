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
from pyrobnn.core.snapshot import Names
from pyrobnn.kernels.adaptation import FEWEST_STEPS_TO_FIT
from pyrobnn.kernels.metropolis import SelfTuningSampler
from pyrobnn.kernels.sampler import DIVERGENCE, choose
from pyrobnn.kernels.stepping import Point, PreconditionerLike, SteppingKernel, StepSize

_OUTER_KICK = 0.1931833275037836  # the splitting of McLachlan (1995)
_MEMORY = 99 / 101
_FIRST_LENGTH = 30  # L in steps, until it is measured
_WARM_UP_DIVERGENCE = 10.0  # in expected errors
_LARGEST_GROWTH = 1.1  # of ε in one step
_WATCHED_COORDINATES = 128
_USUAL_ENERGY_VARIANCE = 5e-4


class Orbit(NamedTuple):
    position: Tensor
    value: Tensor
    gradient: Tensor
    velocity: Tensor  # whitened
    energy_error: Tensor
    divergences: Tensor  # so far


def kick(velocity: Tensor, force: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
    """The velocity after a constant force has acted over `length`, and the energy it gained."""
    freedom = velocity.shape[-1] - 1
    norm = force.square().sum(-1, keepdim=True).sqrt()
    downhill = -force / norm.clamp(min=1e-30)
    cosine = (velocity * downhill).sum(-1, keepdim=True).double().clamp(-1, 1)
    rapidity = (length * norm).double() / freedom
    decay = (-rapidity).exp()
    along = (1 - decay) * (1 + decay + cosine * (1 - decay))
    turned = along.to(force) * downhill + 2 * decay.to(force) * velocity
    gained = freedom * (rapidity + ((1 - cosine) / 2 * (decay.square() - 1)).log1p())
    return normalize(turned, dim=-1), gained[:, 0]


class _MCLMCSampler(SelfTuningSampler):
    """Warm-up tunes ε throughout. L is set from the spread of the draws between 80% and 90% of
    it, and in the end from their autocorrelation over the last 10%."""

    saved: Names = (
        "length",
        "_follows_step",
        "_error_sum",
        "_weight_sum",
        "_largest",
        "_trail",
        "_watched",
    )

    smooth_fields = slice(4)
    stability_limit = 2.0  # of 2.55

    def first_state(self, point: Point) -> Orbit:
        chains, size = point.position.shape
        if size < 2:
            raise ValueError("MCLMC needs at least two latent numbers to move; use NUTS or MALA.")
        given = self.kernel.decoherence_length
        self.length = self.size.new_full((chains,), given or 1.0)
        self._follows_step = torch.ones_like(self.length, dtype=torch.bool)
        self._error_sum, self._weight_sum = (self.size.double() * 0 for _ in range(2))
        self._largest = torch.full_like(self._error_sum, math.inf)
        self._watched = torch.randperm(size, device=self.size.device)[:_WATCHED_COORDINATES]
        self._trail = self.size.new_empty(0, chains, len(self._watched))
        velocity = normalize(torch.randn_like(point.position), dim=-1)
        return Orbit(*point, velocity, *(torch.zeros_like(point.value) for _ in range(2)))

    def guess(self, langevin_step: Tensor) -> Tensor:
        return (self.potential.layout.size * self.temperature * langevin_step).sqrt()

    def integrate(self, state: Orbit, size: Tensor) -> tuple[Orbit, Tensor]:
        """One step without noise, and its energy error."""
        position, value, gradient, velocity = state[:4]
        error = -value.double() / self.temperature
        for index, share in enumerate((_OUTER_KICK, 1 - 2 * _OUTER_KICK, _OUTER_KICK)):
            if index:
                position = position + self.metric.move(size / 2 * velocity)
                value, gradient = self.potential.value_and_gradient(position)
            force = self.metric.force(gradient) / self.temperature
            velocity, gained = kick(velocity, force, share * size)
            error = error + gained
        error = error + value.double() / self.temperature
        return Orbit(position, value, gradient, velocity, error.to(value), state.divergences), error

    def step(self, state: Orbit, control: Tensor, noise: Tensor, *more: Tensor) -> Orbit:
        size, dimension = (self.size * control[0])[:, None], noise.shape[-1]
        moved, error = self.integrate(state, size)
        # An error below the rounding of U says nothing about ε.
        rounding = 2 * torch.finfo(noise.dtype).eps * state.value.double() / self.temperature
        is_tuning = control[2] > 0
        variance = torch.where(is_tuning, control[2], self.kernel.energy_variance[1])
        expected = dimension * variance + rounding.square()
        limit = (
            torch.where(is_tuning, _WARM_UP_DIVERGENCE, DIVERGENCE) * expected.clamp(min=1).sqrt()
        )
        is_sound = error.abs() < limit
        # A step that fails is taken back, and a new direction keeps it from failing again.
        stayed = state._replace(
            velocity=noise, energy_error=0 * state.value, divergences=state.divergences + 1
        )
        chosen: Orbit = choose(is_sound, moved, stayed)
        if self.tunes:
            self._adapt(error.square() / expected, is_tuning)
        if not self.kernel.decoherence_length:
            self.length.copy_(
                torch.where(self._follows_step, _FIRST_LENGTH * self.size, self.length)
            )
        spread = (((2 * size / self.length[:, None]).clamp(max=20).exp() - 1) / dimension).sqrt()
        return chosen._replace(velocity=normalize(chosen.velocity + spread * noise, dim=-1))

    def _adapt(self, excess: Tensor, is_tuning: Tensor) -> None:
        """The squared error grows as ε⁶; each step's estimate counts less the further off it is."""
        size, is_finite = self.size.double(), excess.isfinite()
        excess = (excess + 1e-8).clamp(max=1e30)
        weight = (-0.5 * (excess.log() / 9).square()).exp()
        error_sum = _MEMORY * self._error_sum + torch.where(
            is_finite, weight * excess / size**6, 0.0
        )
        weight_sum = _MEMORY * self._weight_sum + torch.where(is_finite, weight, 0.0)
        largest = torch.where(is_finite, self._largest, 0.8 * size)
        wanted = torch.where(is_finite, (error_sum / weight_sum) ** (-1 / 6), size)
        wanted = wanted.minimum(_LARGEST_GROWTH * size).minimum(largest)
        self.size.copy_(torch.where(is_tuning, wanted, size))
        self._error_sum.copy_(error_sum)
        self._weight_sum.copy_(weight_sum)
        self._largest.copy_(largest)

    @property
    def _phases(self) -> tuple[int, int]:
        return 8 * self.timetable.warmup // 10, 9 * self.timetable.warmup // 10

    def adaptation(self, step: int) -> float:
        first, last = self.kernel.energy_variance
        return float(self.tunes * (first + (last - first) * min(step / max(self._phases[0], 1), 1)))

    def tuning_steps(self) -> Sequence[int]:
        half = self.timetable.warmup // 2
        return [*(10 * 2**p for p in range(half.bit_length()) if 10 * 2**p < half), *self._phases]

    def observe(self, first: int, states: Sequence[Any]) -> None:
        if first >= self._phases[0] and states:
            whitened = (state[0] / self.metric.scale for state in states)
            watched = torch.stack([position[:, self._watched] for position in whitened])
            self._trail = torch.cat([self._trail, watched])

    def tune(self, step: int) -> None:
        super().tune(step)
        if step < self._phases[0]:  # errors from the way down would hold ε back for long
            self._error_sum.zero_(), self._weight_sum.zero_(), self._largest.fill_(math.inf)
        trail, self._trail = self._trail, self._trail[:0]
        if self.kernel.decoherence_length or self.timetable.warmup < FEWEST_STEPS_TO_FIT:
            return
        if step == self._phases[1]:
            length = (trail.var(0).mean(-1) * self.potential.layout.size).sqrt()
        elif step == self.timetable.warmup:
            ess = effective_sample_size(trail.double()[None]).clamp(1, len(trail))
            length = 0.4 * self.size * (len(trail) / ess).nanmean(-1).to(self.size)
        else:
            return
        self._follows_step &= ~(length > 0)
        self.length.copy_(torch.where(length > 0, length.maximum(self.size), self.length))

    def statistics(self, states: Orbit) -> dict[str, Tensor]:
        return {
            "energy_error": states.energy_error,
            "energy_variance": states.energy_error.square() / self.potential.layout.size,
            "decoherence_length": self.length[:, None].clone(),
            "diverging": self.newly_diverged(states.divergences),
        }


class MCLMC(SteppingKernel):
    """MCLMC on the whole data set, with ε = `step_size` and L = `decoherence_length`.

    Warm-up tunes what is left out. It aims ε at `energy_variance`, the variance of a step's energy
    error divided by the dimension: larger is faster and more biased. A pair lets it fall from the
    first value to the second. `preconditioner` is as in `MALA`.
    """

    sampler_class = _MCLMCSampler

    def __init__(
        self,
        model: Model,
        step_size: StepSize = None,
        *,
        decoherence_length: float | None = None,
        energy_variance: float | tuple[float, float] = _USUAL_ENERGY_VARIANCE,
        temperature: float = 1.0,
        preconditioner: PreconditionerLike = "auto",
        init: Any = None,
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
