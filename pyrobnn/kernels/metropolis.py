"""What the kernels with a Metropolis-Hastings test share: the test, and tuning by its outcome."""

from abc import abstractmethod
from bisect import bisect_right
from typing import Any, ClassVar

import torch
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.calls import Model
from pyrobnn.core.snapshot import Names
from pyrobnn.kernels.sampler import choose
from pyrobnn.kernels.stepping import PreconditionerLike, SteppingKernel, SteppingSampler, StepSize

_GAIN_DECAY = 0.6
_SETTLING_SHARE = 0.15  # of warm-up


class MetropolisKernel(SteppingKernel):
    usual_acceptance: float

    def __init__(
        self,
        model: Model,
        step_size: StepSize = None,
        *,
        temperature: float = 1.0,
        preconditioner: PreconditionerLike = "auto",
        target_accept_prob: float | None = None,
        init: Any = None,
        thinning: int = 1,
    ) -> None:
        super().__init__(model, step_size, temperature, preconditioner, init, thinning)
        target = self.usual_acceptance if target_accept_prob is None else target_accept_prob
        self.target_accept_prob = checks.fraction("target_accept_prob", target)


class SelfTuningSampler(SteppingSampler):
    """Its step changes `size` in warm-up, from a first guess that the curvature gives."""

    saved: Names = ("_divergences",)

    takes_batches = False
    # For an integrator that can diverge, the longest step, in units of guess(1 / curvature).
    stability_limit: ClassVar[float | None] = None
    _divergences: Any = 0.0  # each chain's, up to its last draw

    def newly_diverged(self, counts: Tensor) -> Tensor:
        """From the running counts at kept draws, whether any step since the one before diverged."""
        before = torch.cat(
            [counts.new_tensor(self._divergences).expand(len(counts))[:, None], counts], 1
        )
        self._divergences = counts[:, -1].tolist()
        return before.diff() > 0

    @abstractmethod
    def guess(self, langevin_step: Tensor) -> Tensor:
        """A step size, from a Langevin step that is stable."""

    def tune(self, step: int) -> None:
        if self.tunes and not step:
            self.size.copy_(self.guess(self.stiffness().stable_step.clamp(min=1e-20)))
        if step == self.timetable.warmup and self.stability_limit:
            self._divergences = self.state.divergences.tolist()
            if self.tunes:
                # Tuning can settle at the very edge, where a frozen step soon fails.
                per_unit = self.guess(torch.ones_like(self.size))
                reach = self.temperature.sqrt() * self.size / per_unit
                limit = self.stability_limit * self.guess(1 / self.stiffness(reach).curvature)
                self.size.copy_(self.size.fmin(limit))

    def refit(self, gradients: Tensor) -> None:
        before = self.stiffness().curvature
        super().refit(gradients)
        if self.tunes:
            change = self.guess(1 / self.stiffness().curvature) / self.guess(1 / before)
            self.size.mul_(change.nan_to_num(1.0, 1.0).clamp(1e-4, 1e4))


class MetropolisSampler(SelfTuningSampler):
    """Its state has the field `acceptance`."""

    rejects = True

    def adaptation(self, step: int) -> float:
        """The gain of a Robbins-Monro update, which starts anew at each refit and ends at zero."""
        restarts, warmup = [0, *self.refits], self.timetable.warmup
        age = step - restarts[bisect_right(restarts, step) - 1]
        settling = min((warmup - step) / (_SETTLING_SHARE * warmup), 1.0)
        return float(self.tunes * settling * (1 + age / 10) ** -_GAIN_DECAY)

    def tune(self, step: int) -> None:
        super().tune(step)
        if step == self.timetable.warmup:
            self.check_resolution(self.state.value)

    def decide(
        self, old: Any, new: Any, log_ratio: Tensor, control: Tensor, uniform: Tensor
    ) -> Any:
        """For each chain, `new` with probability exp(log_ratio), or else `old`."""
        is_valid = new.value.isfinite() & ~log_ratio.isnan()
        acceptance = torch.where(is_valid, log_ratio.clamp(max=0).exp(), 0.0)
        self.size.mul_((control[2] * (acceptance - self.kernel.target_accept_prob)).exp())
        return choose(uniform < acceptance, new, old)._replace(acceptance=acceptance)

    def statistics(self, states: Any) -> dict[str, Tensor]:
        return {"acceptance_rate": states.acceptance}
