"""What the kernels that never reject share: minibatches, and a step tuned for a given bias."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyrobnn import checks, sites
from pyrobnn.calls import Call, Model
from pyrobnn.engine.potential import Batching, holds_loader
from pyrobnn.engine.snapshot import Names
from pyrobnn.kernels.stepping import PreconditionerLike, SteppingKernel, SteppingSampler, StepSize

_EVEN_TUNINGS = 10
_DESCENT_SHARE = 0.65  # of warm-up
_LARGEST_GROWTH = 4.0


class MinibatchKernel(SteppingKernel):
    def __init__(
        self,
        model: Model,
        step_size: StepSize = None,
        batch_size: int | None = None,
        temperature: float = 1.0,
        *,
        preconditioner: PreconditionerLike = None,
        bias: float = 0.05,
        init: Any = None,
        batch_args: Sequence[str | int] | None = None,
        data_plate: str = sites.DATA_PLATE,
        thinning: int = 1,
    ) -> None:
        self.batch_size = None if batch_size is None else checks.count("batch_size", batch_size)
        self.batch_args, self.data_plate = batch_args, data_plate
        self.bias = checks.positive("bias", bias)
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


class UnadjustedSampler(SteppingSampler):
    """Finds, for each chain, the step that inflates no direction's variance by more than `bias`.

    A chain with momentum β diffuses like SGLD at some *Langevin step* e. Along a direction with
    curvature λ and gradient noise of variance V, its variance is then too large by a share of about
    e (λ (1 - β) / (1 + β) + V / T) / 2. The largest λ and V are estimated at the present point.
    """

    saved: Names = ("_langevin_step",)

    momentum = 0.0
    _langevin_step: Any = None  # a list, for each chain

    def size_for(self, langevin_step: Tensor) -> Tensor:
        return langevin_step

    def correction(self, control: Tensor) -> Tensor:
        """The weight of a position-dependent preconditioner's divergence in the force.

        Momentum carries a chain into regions of other steps, which does part of that work.
        """
        return 2 / (1 + self.momentum) * self.temperature * control[1]

    def tuning_steps(self) -> Sequence[int]:
        """Often at first, when the curvature changes fastest, then evenly until warm-up ends."""
        warmup = self.timetable.warmup if self.tunes else 0
        gap = max(warmup // _EVEN_TUNINGS, 20)
        early = (10 * 2**power for power in range(gap.bit_length()))
        return [*(step for step in early if step < min(gap, warmup)), *range(warmup, 0, -gap)]

    def tune(self, step: int) -> None:
        if not self.tunes:
            return
        previous = self._langevin_step and self.size.new_tensor(self._langevin_step)
        is_first = previous is None
        found = self.stiffness(None if is_first else (2 * self.temperature * previous).sqrt())
        curvature = found.curvature * (1 - self.momentum) / (1 + self.momentum)
        chosen = 2 * self.kernel.bias / (curvature + found.noise / self.temperature)
        chosen = found.limited(chosen.minimum(0.5 / curvature))
        if step < _DESCENT_SHARE * self.timetable.warmup:
            # On the way to the posterior's bulk, a step need only be stable.
            chosen = chosen.maximum(found.stable_step)
        if is_first:
            chosen = torch.where(chosen > 1e-30, chosen, 1e-8)
        else:
            largest = _LARGEST_GROWTH ** (3 if step in self.refits else 1) * previous
            chosen = chosen.minimum(largest).where(chosen > 1e-30, previous / _LARGEST_GROWTH)
        self._langevin_step = chosen.tolist()
        self.size.copy_(self.size_for(chosen))
