"""Random attention (Cinquin et al. 2021), for scores S of shape (rows, heads, queries, keys).

    Gaussian    softmax(S + σ ξ), with the noisy scores as the site
    Dirichlet   each query's weights ~ Dirichlet(a softmax(S))

Entries outside the mask take no part in a draw, a density or a KL.
"""

from dataclasses import dataclass
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import kl_divergence, register_kl

_SMALLEST_CONCENTRATION = 0.1  # at 0.01, four in ten Gamma draws underflow in float32


def masked_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    return scores.masked_fill(~mask, torch.finfo(scores.dtype).min).softmax(-1) * mask


class _Masked(dist.TorchDistribution):
    """One event for each row."""

    arg_constraints: Any = {}  # noqa: RUF012
    support = dist.constraints.independent(dist.constraints.real, 3)
    has_rsample = True

    def __init__(self, like: Tensor, kept: Tensor) -> None:
        self.kept = kept.expand_as(like)
        super().__init__(like.shape[:1], like.shape[1:], validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "_Masked":
        if tuple(batch_shape) != self.batch_shape:
            raise ValueError(
                "Random attention takes one draw at a time: leave out vectorize_particles and "
                "parallel=True."
            )
        return self

    def total(self, terms: Tensor) -> Tensor:
        return terms.where(self.kept, 0.0).sum((-3, -2, -1))


class MaskedNormal(_Masked):
    def __init__(self, loc: Tensor, scale: Any, kept: Tensor) -> None:
        super().__init__(loc, kept)
        self.normal = dist.Normal(loc, scale, validate_args=False)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        loc = self.normal.loc
        noise = torch.randn(self.shape(sample_shape), dtype=loc.dtype, device=loc.device)
        drawn: Tensor = loc + self.normal.scale * noise
        return drawn

    def log_prob(self, value: Tensor) -> Tensor:
        return self.total(self.normal.log_prob(value))


class MaskedDirichlet(_Masked):
    def __init__(self, concentration: Tensor, kept: Tensor) -> None:
        super().__init__(concentration, kept)
        self.concentration = concentration.where(kept, 1.0)
        # A query with no keys counts as having one, whose weight is certain.
        self.sums = concentration.where(kept, 0.0).sum(-1, True) + ~kept.any(-1, True)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        gamma = dist.Gamma(self.concentration, 1.0, validate_args=False)
        drawn: Tensor = gamma.rsample(sample_shape) * self.kept
        return drawn / (drawn.sum(-1, True) + ~self.kept.any(-1, True))

    def log_normaliser(self) -> Tensor:
        return self.total(self.concentration.lgamma()) - self.sums.lgamma().sum((-3, -2, -1))

    def log_prob(self, value: Tensor) -> Tensor:
        logs = value.clamp(min=torch.finfo(value.dtype).tiny).log()
        return self.total((self.concentration - 1) * logs) - self.log_normaliser()


@register_kl(MaskedNormal, MaskedNormal)
def _normal_kl(q: MaskedNormal, p: MaskedNormal) -> Tensor:
    return q.total(kl_divergence(q.normal, p.normal))


@register_kl(MaskedDirichlet, MaskedDirichlet)
def _dirichlet_kl(q: MaskedDirichlet, p: MaskedDirichlet) -> Tensor:
    expected_logs = q.concentration.digamma() - q.sums.digamma()
    gaps = q.total((q.concentration - p.concentration) * expected_logs)
    return gaps + p.log_normaliser() - q.log_normaliser()


@dataclass(frozen=True)
class Scores:
    """What a layer tells the guide, in its site's `infer` dict."""

    kind: str
    values: Tensor
    mask: Tensor

    def plain(self) -> Tensor:
        """The site's value without noise."""
        return self.values if self.kind == "gaussian" else masked_softmax(self.values, self.mask)

    def prior(self, setting: float) -> _Masked:
        """`setting` is the scores' standard deviation, or each key's concentration."""
        if self.kind == "gaussian":
            return MaskedNormal(torch.zeros_like(self.values), setting, self.mask)
        return MaskedDirichlet(torch.full_like(self.values, setting), self.mask)

    def posterior(self, spread: Tensor) -> _Masked:
        """`spread` is each head's σ, or its 1 / √a."""
        spread = spread[:, None, None]
        if self.kind == "gaussian":
            return MaskedNormal(self.values, spread, self.mask)
        return MaskedDirichlet(
            (self.plain() / spread**2).clamp(min=_SMALLEST_CONCENTRATION), self.mask
        )

    def weights(self, value: Tensor) -> Tensor:
        return masked_softmax(value, self.mask) if self.kind == "gaussian" else value
