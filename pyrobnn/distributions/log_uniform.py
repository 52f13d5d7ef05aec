"""The improper prior of variational dropout, p(w) ∝ 1 / |w|, and fitted forms of its KL."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor
from torch import distributions as td

TINY = 1e-16  # added to a squared weight, which may be exactly zero
# With this constant the KL tends to zero as the noise grows.
_LOG_NORMALISER = -0.63518 - 0.5 * math.log(2 * math.pi * math.e)


class LogUniform(TorchDistribution):
    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    support = constraints.real

    def __init__(self, batch_shape: Any = ()) -> None:
        super().__init__(torch.Size(batch_shape), validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "LogUniform":
        return LogUniform(batch_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        density = _LOG_NORMALISER - 0.5 * (value.square() + TINY).log()
        return density.expand(torch.broadcast_shapes(density.shape, self.batch_shape))


@td.register_kl(td.Normal, LogUniform)
def _kl_for_any_noise(q: td.Normal, p: LogUniform) -> Tensor:
    """Molchanov et al. (2017); within 0.01 of the exact value."""
    log_alpha = 2 * q.scale.log() - (q.loc.square() + TINY).log()
    return 0.63576 * torch.sigmoid(-1.87320 - 1.48695 * log_alpha) + 0.5 * F.softplus(-log_alpha)


def kl_for_small_noise(log_alpha: Tensor) -> Tensor:
    """The KL of w (1 + √α ξ) for α ≤ 1, up to a constant (Kingma et al. 2015)."""
    alpha = log_alpha.exp()
    return -0.5 * log_alpha - alpha * (1.16145124 + alpha * (-1.50204118 + alpha * 0.58629921))
