"""Kernels whose step adapts its own size in warm-up, from a guess that the curvature gives."""

from abc import abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from pyrobnn.core.snapshot import Names
from pyrobnn.engine.states import States
from pyrobnn.kernels.stepping import ChainState, SteppingKernel, stacked


class SelfTuningKernel(SteppingKernel):
    """Its state has the field `step_size`, and `divergences` if it has a `stability_limit`."""

    saved: Names = ("_divergences",)

    takes_batches = False
    # For an integrator that can diverge, the longest step, in units of guess(1 / curvature).
    stability_limit: ClassVar[float | None] = None
    _divergences: float | list[float] = 0.0  # each chain's, up to its last draw

    @abstractmethod
    def guess(self, langevin_step: Tensor) -> Tensor:
        """A step size, from a Langevin step that is stable."""

    @property
    def step_sizes(self) -> Tensor:
        sizes: Tensor = self.state.step_size
        return sizes

    def newly_diverged(self, states: States[ChainState]) -> Tensor:
        """For each kept draw, whether any step since the one before diverged."""
        counts = stacked(states, "divergences")
        before = counts.new_tensor(self._divergences).expand(len(counts))[:, None]
        self._divergences = counts[:, -1].tolist()
        return counts.diff(prepend=before) > 0

    def tune_step_size(self, step: int) -> None:
        sizes = self.step_sizes
        if self.tunes and not step:
            sizes.copy_(self.guess(self.stiffness().stable_step.clamp(min=1e-20)))
        if step == self.plan.warmup and self.stability_limit:
            self._divergences = self.state.divergences.tolist()
            if self.tunes:
                # Tuning can settle at the very edge, where a frozen step soon fails.
                probe_length = self.temperature**0.5 * sizes / self.guess(torch.ones_like(sizes))
                curvature = self.stiffness(probe_length).curvature
                sizes.copy_(sizes.fmin(self.stability_limit * self.guess(1 / curvature)))

    def refit(self, gradients: Tensor) -> None:
        before = self.stiffness().curvature
        super().refit(gradients)
        if self.tunes:
            change = self.guess(1 / self.stiffness().curvature) / self.guess(1 / before)
            self.step_sizes.mul_(change.nan_to_num(1.0, 1.0).clamp(1e-4, 1e4))
