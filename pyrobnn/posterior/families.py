"""What prediction needs from a family of distributions: a CDF, and rescaling."""

from collections.abc import Callable
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch import distributions as td

from pyrobnn.core.threads import exclusive
from pyrobnn.distributions.evidential import EvidentialStudentT
from pyrobnn.distributions.student_t import StudentTPair, student_variance
from pyrobnn.distributions.zero_inflated import ZeroInflated
from pyrobnn.primitives import masking, sites

CLASSES = (td.Categorical, td.OneHotCategorical, td.Bernoulli)
GAUSSIANS = (td.Normal, td.MultivariateNormal, td.LowRankMultivariateNormal)
_LOCATION_SCALE = (td.Normal, td.StudentT, td.Laplace, td.Cauchy, dist.Logistic, StudentTPair)


def elementwise(distribution: Any, value: Tensor | None = None) -> Any:
    """The distribution of single entries, expanded to cover `value`."""
    base = masking.without_nan_mask(sites.base_distribution(distribution))
    if sites.indirect(distribution):
        return base
    shape = distribution.batch_shape + distribution.event_shape
    if value is not None:
        shape = torch.broadcast_shapes(shape, value.shape)
    batch_shape = shape[: len(shape) - len(base.event_shape)]
    return base if base.batch_shape == batch_shape else base.expand(batch_shape)


def rescaled(distribution: Any, loc: Tensor, scale: Tensor) -> Any:
    """The distribution of `loc + scale * y`."""
    if isinstance(distribution, td.MixtureSameFamily):
        parts = distribution.component_distribution
        moved_parts = rewrapped(parts, lambda part: rescaled(part, loc, scale))
        return type(distribution)(distribution.mixture_distribution, moved_parts)
    if not has_location_and_scale(distribution):
        raise ValueError(
            f"{type(distribution).__name__} has no location and scale, so it cannot be rescaled."
        )
    return moved(distribution, loc + scale * distribution.loc, scale)


def components(distribution: Any) -> Any:
    """Those of a mixture, or else the distribution itself."""
    return getattr(distribution, "component_distribution", distribution)


def has_location_and_scale(distribution: Any) -> bool:
    return isinstance(distribution, (*_LOCATION_SCALE, td.LowRankMultivariateNormal))


def moved(distribution: Any, loc: Tensor, factor: Any) -> Any:
    """The distribution at `loc`, and `factor` times as wide."""
    if isinstance(distribution, EvidentialStudentT):
        beta = factor**2 * distribution.beta
        others = {"nu": distribution.nu, "alpha": distribution.alpha, "beta": beta}
    elif isinstance(distribution, td.LowRankMultivariateNormal):
        others = {
            "cov_factor": (factor * distribution.cov_factor.mT).mT,
            "cov_diag": factor**2 * distribution.cov_diag,
        }
    else:
        shape = distribution.arg_constraints.keys() - {"loc", "scale"}
        others = {name: getattr(distribution, name) for name in shape}
        others["scale"] = factor * distribution.scale
    return type(distribution)(loc=loc, **others)


def tempered(distribution: Any, temperature: float) -> Any:
    """Logits divided by `temperature`, or the variance multiplied by it."""
    base = sites.base_distribution(distribution)
    if isinstance(base, CLASSES):
        return type(base)(logits=base.logits / temperature)
    if has_location_and_scale(base):
        return moved(base, base.loc, temperature**0.5)
    if has_location_and_scale(parts := components(base)) and not base.event_shape:
        mean, factor = base.mean.unsqueeze(-1), temperature**0.5
        wider = moved(parts, mean + factor * (parts.loc - mean), factor)
        return type(base)(base.mixture_distribution, wider)
    raise ValueError(
        f"Temperature scaling needs logits, or a location and a scale, and {type(base).__name__} "
        "has neither. Conformal intervals suit any target."
    )


def rewrapped(distribution: Any, change: Callable[[Any], Any]) -> Any:
    """With `change` applied under any `to_event` and `mask`, and without weights or a penalty."""
    if isinstance(distribution, td.Independent):
        inner = rewrapped(distribution.base_dist, change)
        return inner.to_event(distribution.reinterpreted_batch_ndims)
    if isinstance(distribution, dist.MaskedDistribution):
        return rewrapped(distribution.base_dist, change).mask(vars(distribution)["_mask"])
    if isinstance(distribution, sites.Indirect):
        return distribution.around(rewrapped(distribution.base_dist, change))
    if isinstance(distribution, masking.Weighted | sites.Penalised):
        return rewrapped(distribution.base_dist, change)
    return change(distribution)


def variance_parts(distribution: Any) -> tuple[Tensor, Tensor]:
    """The part of its variance that the distribution puts down to ignorance, and the noise."""
    if isinstance(distribution, EvidentialStudentT):
        return distribution.variance_of_mean, distribution.noise_variance
    variance = variance_of(distribution)
    return torch.zeros_like(variance), variance


def variance_of(distribution: Any) -> Tensor:
    if type(distribution).variance is td.StudentT.variance:
        return student_variance(distribution)
    variance: Tensor = distribution.variance
    return variance


@exclusive
def cdf(distribution: Any, value: Tensor) -> Tensor:
    """P(Y <= value). Raises `NotImplementedError` for a family that has no formula here."""
    if isinstance(distribution, td.StudentT):
        standard = (value - distribution.loc) / distribution.scale
        return special("stdtr")(distribution.df, standard)
    if isinstance(distribution, StudentTPair):
        first, second = (cdf(component, value) for component in distribution.components())
        return first + distribution.share * (second - first)
    if isinstance(distribution, td.MixtureSameFamily):
        event = len(distribution.event_shape)
        parts = sites.base_distribution(distribution.component_distribution)
        shares = distribution.mixture_distribution.probs[(..., *[None] * event)]
        return (shares * cdf(parts, value.unsqueeze(-1 - event))).sum(-1 - event)
    if isinstance(distribution, ZeroInflated | dist.ZeroInflatedDistribution):
        gate = distribution.gate_logits.sigmoid()
        return gate * (value >= 0) + (1 - gate) * cdf(distribution.base_dist, value)
    if isinstance(distribution, td.LogNormal | td.Weibull | td.Exponential | td.Gamma):
        with pyro.validation_enabled(False):
            return torch.where(value > 0, distribution.cdf(torch.where(value > 0, value, 1)), 0.0)
    if isinstance(distribution, td.Poisson | td.NegativeBinomial):
        above = value.floor().clamp(min=0) + 1
        if isinstance(distribution, td.Poisson):
            mass = special("gammaincc")(above, distribution.rate)
        else:
            success = torch.sigmoid(-distribution.logits.double())
            mass = special("betainc")(distribution.total_count, above, success)
        return torch.where(value < 0, 0.0, mass)
    if distribution.support is not td.constraints.real:
        raise NotImplementedError  # torch's formulas hold inside the support only
    with pyro.validation_enabled(False):
        probability: Tensor = distribution.cdf(value)
    return probability


def special(name: str) -> Callable[..., Tensor]:
    import scipy.special

    def call(*tensors: Tensor) -> Tensor:
        result = getattr(scipy.special, name)(*(t.detach().cpu().double().numpy() for t in tensors))
        return torch.as_tensor(result, device=tensors[0].device)

    return call
