"""The improper prior of variational dropout, p(w) ∝ 1 / |w|, and fitted forms of its KL."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor
from torch import distributions as td

TINY = 1e-16  # added to a squared weight, which may be exactly zero
_CUBIC = (1.16145124, -1.50204118, 0.58629921)
# With this constant the KL tends to zero as the noise grows.
_LOG_NORMALISER = -0.63518 - 0.5 * math.log(2 * math.pi * math.e)


class LogUniform(TorchDistribution):
    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    support = constraints.real

    def __init__(self, batch_shape: Any = ()) -> None:
        super().__init__(torch.Size(batch_shape), validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "LogUniform":
        return LogUniform(batch_shape)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        """From the part with 1e-4 < |w| < 1: Pyro runs a model on its prior to learn its shapes."""
        level = 2 * torch.rand(self._extended_shape(sample_shape)) - 1
        return level.sign() * 1e-4 ** level.abs()

    def log_prob(self, value: Tensor) -> Tensor:
        density = _LOG_NORMALISER - 0.5 * (value.square() + TINY).log()
        return density.expand(torch.broadcast_shapes(density.shape, self.batch_shape))


@td.register_kl(td.Normal, LogUniform)
def _kl_for_any_noise(q: td.Normal, p: LogUniform) -> Tensor:
    """Molchanov et al. (2017); within 0.01 of the exact value."""
    log_alpha = 2 * q.scale.log() - (q.loc.square() + TINY).log()
    return 0.63576 * torch.sigmoid(-1.87320 - 1.48695 * log_alpha) + 0.5 * F.softplus(-log_alpha)


def kl_below_cap(cap: Tensor, log_rows: Tensor, log_columns: Tensor) -> Tensor:
    """The summed KL of entries w (1 + √α ξ), α_ij = cap rows_i columns_j, less that at the cap.

    This is the cubic of Kingma et al. (2015), for α ≤ 1. Each power of α sums axis by axis.
    """
    count = len(log_rows) * len(log_columns)
    powers = torch.arange(1, 4, dtype=log_rows.dtype, device=log_rows.device)[:, None]
    means = (powers * log_rows).exp().mean(-1) * (powers * log_columns).exp().mean(-1)
    weights = means.new_tensor(_CUBIC) * cap ** powers[:, 0]
    return count * ((weights * (1 - means)).sum() - (log_rows.mean() + log_columns.mean()) / 2)
