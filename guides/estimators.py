"""Layer rules that give each row its own noise, for less noisy gradients of a mean-field guide."""

from dataclasses import dataclass
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from pyrobnn.guides.factorised import takes_rule
from pyrobnn.primitives.layer_rules import Layer, LayerRule
from pyrobnn.primitives.sites import Site

# Exact classes, because a subclass may sample something else. Their entries are independent.
NORMAL = (dist.Normal, torch.distributions.Normal)
SYMMETRIC = (
    *NORMAL,
    *(dist.StudentT, dist.Laplace, dist.Cauchy, dist.Logistic, dist.SoftLaplace),
    *(torch.distributions.StudentT, torch.distributions.Laplace, torch.distributions.Cauchy),
)


@dataclass(frozen=True)
class _GaussianRule(LayerRule):
    loc: Tensor
    scale: Tensor


class LocalReparameterisation(_GaussianRule):
    """output = x μ + sqrt(x² σ²) ∘ noise (Kingma et al. 2015)."""

    def __call__(self, layer: Layer) -> Tensor:
        bias_mean, bias_variance = layer.bias, None
        if isinstance(layer.bias_rule, _GaussianRule):
            bias_mean, bias_variance = layer.bias_rule.loc, layer.bias_rule.scale.square()
        mean = layer(layer.input, self.loc, bias_mean)
        variance = layer(layer.input.square(), self.scale.square(), bias_variance)
        # The root of an exact zero, from a row of zeros, has an infinite gradient.
        deviation = variance.clamp(min=torch.finfo(variance.dtype).tiny).sqrt()
        return mean + deviation * torch.randn(mean.shape, dtype=mean.dtype, device=mean.device)


class Flipout(_GaussianRule):
    """output = x μ + ((x ∘ s) ΔW) ∘ r, with random signs s and r for each row (Wen et al. 2018)."""

    def __call__(self, layer: Layer) -> Tensor:
        bias_mean, bias_shift = layer.bias, None
        if isinstance(layer.bias_rule, _GaussianRule) and layer.bias is not None:
            bias_mean, bias_shift = layer.bias_rule.loc, layer.bias - layer.bias_rule.loc
        flipped = _flip(layer, layer.input)
        shift = _flip(layer, layer(flipped, layer.weight - self.loc, bias_shift))
        return layer(layer.input, self.loc, bias_mean) + shift


def rule_for(estimator: str, site: Site, q: Any) -> LayerRule | None:
    """The rule of a site with the distribution `q`, unless it would change the objective."""
    if estimator == "weights" or not takes_rule(site):
        return None
    if type(q) not in (NORMAL if estimator == "local" else SYMMETRIC):
        needs = {
            "local": "Gaussian: a Normal",
            "flipout": "symmetric: a Normal, StudentT, Laplace, Cauchy, Logistic or SoftLaplace",
        }
        raise ValueError(
            f"estimator={estimator!r} needs entries that are independent and {needs[estimator]}, "
            f"and no subclass. {site['name']!r} has a {type(q).__name__}. Use "
            f"estimator={'flipout' if type(q) in SYMMETRIC else 'weights'!r}."
        )
    rule, shape = LocalReparameterisation if estimator == "local" else Flipout, site["value"].shape
    return rule(q.loc.reshape(shape), q.scale.reshape(shape))


def _flip(layer: Layer, activations: Tensor) -> Tensor:
    coins = torch.rand(layer.per_channel_shape(activations), device=activations.device)
    return torch.where(coins < 0.5, activations, -activations)
