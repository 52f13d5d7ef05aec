"""What the kernels that never reject share: minibatches, and a step tuned for a given bias."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.calls import Call, Model
from pyrobnn.core.snapshot import Names
from pyrobnn.errors import warn
from pyrobnn.kernels.starts import Init
from pyrobnn.kernels.stepping import (
    PreconditionerLike,
    StepInputs,
    SteppingKernel,
    StepSize,
)
from pyrobnn.preconditioners.metrics import PositionMetric
from pyrobnn.primitives import sites
from pyrobnn.target.loaders import holds_loader
from pyrobnn.target.potential import Batching

_EVEN_PROBES, _COOLING_STAGES = 10, 30
_DESCENT_SHARE = 0.4  # of warm-up
_LARGEST_GROWTH = 4.0
_STEEPEST = 5.0  # times the usual force
_MEAN_BIAS, _WORST_BIAS = 0.05, 1.0  # over all directions, unless `bias` is given
_LARGEST_LEFTOVER = 1.0  # of the descent's heat, as a share of the temperature


class MinibatchKernel(SteppingKernel):
    def __init__(
        self,
        model: Model,
        step_size: StepSize = None,
        batch_size: int | None = None,
        temperature: float = 1.0,
        *,
        preconditioner: PreconditionerLike = "auto",
        bias: float | None = None,
        init: Init = None,
        batch_args: Sequence[str | int] | None = None,
        data_plate: str = sites.DATA_PLATE,
        thinning: int = 1,
    ) -> None:
        self.batch_size = None if batch_size is None else checks.count("batch_size", batch_size)
        self.batch_args, self.data_plate = batch_args, data_plate
        self.bias = None if bias is None else checks.positive("bias", bias)
        super().__init__(model, step_size, temperature, preconditioner, init, thinning)

    @property
    def settings(self) -> dict[str, Any]:
        return {**super().settings, "unadjusted": int(self.accepts_noisy_gradients())}

    def batching(self, call: Call) -> Batching:
        if holds_loader(call.args) and (self.batch_size, self.batch_args) != (None, None):
            raise ValueError(
                "A DataLoader makes its own batches; leave batch_size and batch_args out."
            )
        return Batching(self.batch_size, self.batch_args, self.data_plate)

    def accepts_noisy_gradients(self) -> bool:
        return True


class UnadjustedKernel(MinibatchKernel):
    """Finds, for each chain, the step that inflates no direction's variance by more than `bias`.

    A chain with momentum β diffuses like SGLD at some *Langevin step* e. Along a direction with
    curvature λ and gradient noise of variance V, its variance is then too large by a share of about
    e (λ (1 - β) / (1 + β) + V / T) / 2. The largest λ and V are estimated at the present point.

    Without a `bias`, the share may be 1 in the worst direction and 0.05 on average over all. A
    network has a few stiff directions among many soft ones, and gets a long step; in a small
    regression the directions are alike, and all of them come out accurately.

    That step can be too short to get anywhere, so warm-up first descends at one that is only
    stable, and then shortens it gradually, which lets the heat of its gradient noise drain.
    """

    saved: Names = (
        *("_final_step", "_descent_step", "_curvature", "_noise"),
        *("_heat", "_heat_at", "_steepest"),
    )

    momentum = 0.0

    def begin(self, start: Tensor) -> None:
        super().begin(start)
        self._final_step, self._descent_step, self._curvature, self._noise, self._heat = (
            torch.zeros_like(self.step_sizes) for _ in range(5)
        )
        self._heat_at, self._steepest = 0, torch.full_like(self.step_sizes, torch.inf)

    @property
    def _worst_bias(self) -> float:
        return self.bias or _WORST_BIAS

    def step_size_for(self, langevin_step: Tensor) -> Tensor:
        return langevin_step

    def braked(self, inputs: StepInputs, force: Tensor) -> Tensor:
        """The step size, shortened where the force is far beyond any that it was tuned for.

        A deep network's curvature can grow a thousandfold between two probes.
        """
        step_size = (self.step_sizes * inputs.step_factor)[:, None]
        if not self.tunes:
            return step_size
        return step_size / (force.norm(dim=-1) / self._steepest).clamp(min=1)[:, None]

    def correction(self, inputs: StepInputs) -> Tensor:
        """The weight of a position-dependent preconditioner's divergence in the force.

        Momentum carries a chain into regions of other steps, which does part of that work.
        """
        return 2 / (1 + self.momentum) * inputs.temperature * inputs.noise_factor

    def tuning_steps(self) -> Sequence[int]:
        warmup = self.plan.warmup if self.tunes else 0
        first = int(_DESCENT_SHARE * warmup)
        stages = range(first, warmup, max((warmup - first) // _COOLING_STAGES, 2))
        return [*self._probing_steps(), *stages]

    def _probing_steps(self) -> Sequence[int]:
        """Often at first, when the curvature changes fastest, then evenly until warm-up ends."""
        warmup = self.plan.warmup if self.tunes else 0
        gap = max(warmup // _EVEN_PROBES, 20)
        early = (10 * 2**power for power in range(gap.bit_length()))
        return [
            0,
            *(s for s in early if s < min(gap, warmup)),
            *range(warmup, 0, -gap),
            *self.refits,
        ]

    def tune_step_size(self, step: int) -> None:
        if not self.tunes:
            return
        previous = self._langevin_step(self._heat_at)
        self._follow_heat(step, previous)
        if step in self._probing_steps():
            self._probe_steps(step, previous)
        self.step_sizes.copy_(self.step_size_for(self._langevin_step(step)))
        if step == self.plan.warmup:
            self._warn_of_leftover_heat()

    def _langevin_step(self, step: int) -> Tensor:
        cooling = (1 - _DESCENT_SHARE) * self.plan.warmup
        share = min((self.plan.warmup - step) / max(cooling, 1), 1) ** 3
        return self._final_step.lerp(self._descent_step, share)

    def _probe_steps(self, step: int, previous: Tensor) -> None:
        probe_length = (2 * self.temperature * previous).sqrt() if step else None
        found, frame = self.stiffness(probe_length), self.metric.at(self.position)
        # Momentum eases the bias of curvature, but not that of a preconditioner that varies.
        varies = isinstance(self.metric, PositionMetric)
        ease = 1 if varies else (1 - self.momentum) / (1 + self.momentum)
        curvature = ease * found.curvature
        final = 2 * self._worst_bias / (curvature + found.noise / self.temperature)
        typical = found.curvature
        if self.bias is None:
            typical = typical.minimum(
                self._probe.mean_curvature(self.position, frame, probe_length)
            )
            mean_noise = found.mean_noise / self.temperature
            final = final.minimum(2 * _MEAN_BIAS / (ease * typical + mean_noise))
        # At equilibrium, the force's mean square is T times the trace of the Hessian.
        usual = found.force.square() + self.temperature * typical * self.position.shape[1]
        self._steepest.copy_((_STEEPEST * usual.sqrt()).nan_to_num(torch.inf, torch.inf))
        final = found.limited(final.minimum(0.5 / curvature))
        if varies and step > max([_DESCENT_SHARE * self.plan.warmup, *self.refits]):
            final = final.minimum(self._final_step)  # one point may lie where Q happens to be small
        largest = _LARGEST_GROWTH ** (3 if step in self.refits else 1) * self._descent_step
        descent = final.maximum(found.stable_step).minimum(largest if step else largest + torch.inf)
        is_found, fallback = final > 1e-30, previous / _LARGEST_GROWTH if step else 1e-8
        self._descent_step = descent.where(is_found, fallback)
        self._final_step = final.minimum(descent).where(is_found, fallback)
        self._curvature, self._noise = (
            found.curvature.nan_to_num(0.0),
            found.noise.to(self.step_sizes),
        )

    def _follow_heat(self, step: int, langevin_step: Tensor) -> None:
        """What gradient noise has added to the temperature of the stiffest direction by now."""
        kept = (-2 * langevin_step * self._curvature * (step - self._heat_at)).exp()
        self._heat = (langevin_step * self._noise / 2).lerp(self._heat, kept)
        self._heat_at = step

    def _warn_of_leftover_heat(self) -> None:
        excess = float((self._heat / self.temperature).median()) - self._worst_bias
        if excess > _LARGEST_LEFTOVER:
            warn(
                f"{self.name}'s warm-up was too short for gradients this noisy: the chains are "
                f"still about {1 + excess:.2g} times too hot in their stiffest direction, and the "
                "tuned step will take long to cool them. Try "
                f"warmup_steps={float(f'{3 * excess * self.plan.warmup:.1g}'):.0f}, a larger "
                "batch_size, or a step_size of your own."
            )
