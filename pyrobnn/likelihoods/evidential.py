"""Deep evidential regression (Amini et al. 2020).

    loss = -log StudentT(y; 2α, γ, scale² = β (1 + ν) / (ν α)) + λ |y - γ| (2ν + α)

The density depends on ν and β only through β (1 + ν) / ν, so the regulariser alone decides how the
variance is split.
"""

from typing import Any

import pyro.distributions as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import Distribution

from pyrobnn.core import checks
from pyrobnn.distributions.evidential import EvidentialStudentT
from pyrobnn.likelihoods.base import Likelihood
from pyrobnn.primitives import sites

_FLOOR = 1e-6  # keeps α above 1 in float32


class Evidential(Likelihood):
    """A Student-t from four outputs for each target, such as `models.EvidentialHead` gives.

    For K targets they are K values of γ, then of raw ν, α and β; softplus makes ν, α - 1 and β
    positive. `regularisation` is λ, and belongs to training: no prediction or score includes it.
    """

    def __init__(self, regularisation: float = 0.01) -> None:
        super().__init__()
        self.regularisation = checks.positive("regularisation", regularisation, or_zero=True)

    def extra_repr(self) -> str:
        return f"regularisation={self.regularisation}"

    def distribution(self, output: Tensor, **latents: Tensor) -> Distribution:
        if output.shape[-1] % 4:
            raise ValueError(
                f"Evidential needs four outputs for each target; the network has "
                f"{output.shape[-1]}. End it with models.EvidentialHead."
            )
        loc, *raw = (part.squeeze(-1) for part in output.chunk(4, -1))
        nu, excess, beta = (F.softplus(part) + _FLOOR for part in raw)
        return _Regularised(EvidentialStudentT(loc, nu, 1 + excess, beta), self.regularisation)


class _Regularised(dist.TorchDistribution, sites.Penalised):
    arg_constraints: Any = {}  # noqa: RUF012
    support = dist.constraints.real

    def __init__(self, base_dist: EvidentialStudentT, weight: float) -> None:
        self.base_dist, self._weight = base_dist, weight
        super().__init__(base_dist.batch_shape, validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "_Regularised":
        return _Regularised(self.base_dist.expand(batch_shape), self._weight)

    def log_prob(self, value: Tensor) -> Tensor:
        base = self.base_dist
        evidence = 2 * base.nu + base.alpha
        return base.log_prob(value) - self._weight * (value - base.loc).abs() * evidence

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.base_dist.sample(sample_shape)
