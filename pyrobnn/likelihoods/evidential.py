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
    """Deep evidential regression, in which one deterministic network predicts its own uncertainty.

    The network gives the parameters γ, ν, α and β of a normal-inverse-gamma distribution over a
    target's mean and variance (Amini et al. 2020). End it with `models.EvidentialHead`, and pass
    `only=[]` to `BNN`. For K targets, the output holds K values of γ and then K raw values each of
    ν, α and β. A softplus makes ν, α - 1 and β positive.

    The prediction is a Student-t with 2α degrees of freedom, mean γ and squared scale
    β (1 + ν) / (ν α). Its aleatoric variance is β / (α - 1), and its epistemic variance is
    β / (ν (α - 1)). The data determine only their sum, and the regulariser decides the split.

    Args:
        regularisation: The weight λ of the penalty λ |y - γ| (2ν + α) for a target y, 0.01 by
            default. The penalty is part of the training loss, but not of predictions or scores.

    Raises:
        ValueError: If `regularisation` is negative or, when the model runs, if the number of
            outputs is not a multiple of four.

    Examples:
        >>> import torch, pyrobnn
        >>> net = pyrobnn.models.EvidentialHead(2)
        >>> model = pyrobnn.BNN(net, likelihood=pyrobnn.likelihoods.Evidential(), only=[])
        >>> model(torch.randn(5, 2)).shape
        torch.Size([5])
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
