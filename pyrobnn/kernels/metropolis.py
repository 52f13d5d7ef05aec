"""What the kernels with a Metropolis-Hastings test share: the test, and tuning by its outcome."""

from bisect import bisect_right

import torch
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.calls import Model
from pyrobnn.engine.states import States
from pyrobnn.kernels.integrators import choose
from pyrobnn.kernels.self_tuning import SelfTuningKernel
from pyrobnn.kernels.starts import Init
from pyrobnn.kernels.stepping import ChainState, PreconditionerLike, StepInputs, StepSize, stacked

_GAIN_DECAY = 0.6
_SETTLING_SHARE = 0.15  # of warm-up


class MetropolisKernel(SelfTuningKernel):
    """Its state has the field `acceptance`."""

    rejects = True
    usual_acceptance: float

    def __init__(
        self,
        model: Model,
        step_size: StepSize = None,
        *,
        temperature: float = 1.0,
        preconditioner: PreconditionerLike = "auto",
        target_accept_prob: float | None = None,
        init: Init = None,
        thinning: int = 1,
    ) -> None:
        super().__init__(model, step_size, temperature, preconditioner, init, thinning)
        target = self.usual_acceptance if target_accept_prob is None else target_accept_prob
        self.target_accept_prob = checks.fraction("target_accept_prob", target)

    def adaptation(self, step: int) -> float:
        """The gain of a Robbins-Monro update, which starts anew at each refit and ends at zero."""
        restarts, warmup = [0, *self.refits], self.plan.warmup
        age = step - restarts[bisect_right(restarts, step) - 1]
        settling = min((warmup - step) / (_SETTLING_SHARE * warmup), 1.0)
        return float(self.tunes * settling * (1 + age / 10) ** -_GAIN_DECAY)

    def tune_step_size(self, step: int) -> None:
        super().tune_step_size(step)
        if step == self.plan.warmup:
            self.check_resolution(self.state.value)

    def decide(
        self, old: ChainState, new: ChainState, log_ratio: Tensor, inputs: StepInputs
    ) -> ChainState:
        """For each chain, `new` with probability exp(log_ratio), or else `old`."""
        assert inputs.uniform is not None
        is_valid = new.value.isfinite() & ~log_ratio.isnan()
        acceptance = torch.where(is_valid, log_ratio.clamp(max=0).exp(), 0.0)
        growth = (inputs.adaptation * (acceptance - self.target_accept_prob)).exp()
        chosen = choose(inputs.uniform < acceptance, new, old)
        return chosen._replace(acceptance=acceptance, step_size=old.step_size * growth)

    def statistics(self, states: States[ChainState]) -> dict[str, Tensor]:
        return {"acceptance_rate": stacked(states, "acceptance")}
