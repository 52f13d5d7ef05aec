"""The optimiser of an `SVI` that is given none: Adam, at rates that fall as the steps go by.

The rates follow the step's number and Adam's own state, so a plain loop, `fit` and a resumed run
all agree.
"""

import math
import sys
from collections.abc import Sequence

import torch
from pyro.optim import PyroOptim
from torch import Tensor

from pyrobnn.primitives import ownership

_PEAK_RATE, _HALF_RATE_STEP, _TAIL = 0.02, 2500, 3.5
_WIDE, _SHARE_OF_WEIGHTS = 1000, 0.15
_STEADY = 0.7  # of |mean| / root mean square of a gradient; noise alone gives 0.2
_STEPS_BETWEEN_CHANGES = 10


def default_optimiser() -> PyroOptim:
    return PyroOptim(_adam, {})


def _adam(parameters: Sequence[Tensor]) -> torch.optim.Adam:
    (values,) = parameters
    owner, name = ownership.owner_and_name(values)
    is_guide = hasattr(owner, "network_scale_rate")
    slow_rate = owner.network_scale_rate(name) if is_guide else None
    peak = slow_rate or _PEAK_RATE
    weights = values[0] if hasattr(owner, "over_components") else values
    if weights.dim() > 1 and weights.numel() > _WIDE and (not is_guide or name.startswith("loc.")):
        # A wide layer has small weights, and its outputs feel the steps of all of them.
        usual = 1 / math.sqrt(3 * weights[0].numel())  # as torch initialises it
        size = max(float(values.detach().square().mean().sqrt()), usual)
        peak = min(peak, _SHARE_OF_WEIGHTS * size)
    # As Adam's own settings, these go into checkpoints.
    group = {"params": parameters, "peak_lr": peak, "is_slow": slow_rate is not None}
    # With a longer memory, the huge gradients of the first steps would slow the next thousands.
    return torch.optim.Adam([group], peak, betas=(0.9, 0.99))


def steps_until_new_rates(optim: PyroOptim, step: int) -> int:
    is_default = getattr(optim, "pt_optim_constructor", None) is _adam
    return -step % _STEPS_BETWEEN_CHANGES if is_default else sys.maxsize


def set_rates(optim: PyroOptim, step: int) -> None:
    """Adam from an earlier release's checkpoint has no peak, and keeps its constant rate."""
    if steps_until_new_rates(optim, step):
        return
    share = max(1 / (1 + (step / _HALF_RATE_STEP) ** 4), min(_TAIL / math.sqrt(step + 1), 1))
    for parameter, optimiser in optim.optim_objs.items():
        if "peak_lr" in (group := optimiser.param_groups[0]):
            may_travel = step > _HALF_RATE_STEP and not group["is_slow"]
            haste = _haste(optimiser.state.get(parameter)) if may_travel else 0
            group["lr"] = group["peak_lr"] * max(share, haste)


def _haste(state: dict[str, Tensor] | None) -> float:
    """Up to 1 for a tensor that is still on its way, as towards a target in large units."""
    if not state:
        return 0
    steadiness = (state["exp_avg"].abs() / state["exp_avg_sq"].sqrt()).nan_to_num(0, 0).mean()
    return min((float(steadiness) - _STEADY) / (1 - _STEADY), 1)
