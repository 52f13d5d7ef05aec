"""The optimiser of an `SVI` that is given none: Adam, at rates that fall as the steps go by."""

import math
import os
from collections.abc import Sequence

import torch
from pyro.optim import PyroOptim
from torch import Tensor

def K(name, default):
    return float(os.environ.get(name, default))

_PEAK = "peak_lr"  # a key of Adam's own settings, so that a checkpoint holds it


def default_optimiser() -> PyroOptim:
    return PyroOptim(_adam, {})


def _adam(parameters: Sequence[Tensor]) -> torch.optim.Adam:
    rate = K("LR", 0.02)
    store = dict(__import__("pyro").get_param_store().named_parameters())
    name = next(n for n, p in store.items() if p is parameters[0])
    role = name.replace("/", ".").split(".")[1]
    rate *= K("R_" + role, 1)
    return torch.optim.Adam([{"params": parameters, _PEAK: rate, "role": role}], rate * (0 if K("HOLD", 0) and ("rho" in role or "factor" in role or "precision" in role) else 1), betas=(K("B1", 0.9), K("B2", 0.99)))


def set_rates(optim: PyroOptim, step: int) -> None:
    if step % 10 or getattr(optim, 'pt_optim_constructor', None) is not _adam:
        return
    share = max(1 / (1 + (step / K("TAU", 2500)) ** K("POW", 4)), K("FLOOR", 0.05))
    for optimiser in optim.optim_objs.values():
        group = optimiser.param_groups[0]
        if _PEAK in group:
            role = group["role"]
            group["lr"] = group[_PEAK] * share * (0 if step < K("HOLD", 0) and ("rho" in role or "factor" in role or "precision" in role) else 1)
