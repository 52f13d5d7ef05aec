"""What prediction needs from a family of distributions: stacking draws, a CDF, and rescaling."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch import distributions as td
from torch.distributions.utils import lazy_property

from pyrobnn import sites
from pyrobnn.distributions.evidential import EvidentialStudentT
from pyrobnn.distributions.student_t import StudentTPair
from pyrobnn.randomness import forked_random_state

CLASSES = (td.Categorical, td.OneHotCategorical, td.Bernoulli)
GAUSSIANS = (td.Normal, td.MultivariateNormal, td.LowRankMultivariateNormal)
_LOCATION_SCALE = (td.Normal, td.StudentT, td.Laplace, td.Cauchy, dist.Logistic, StudentTPair)
# A distribution takes one of each group and derives the others.
_ALTERNATIVES = ({"probs", "logits"}, {"covariance_matrix", "precision_matrix", "scale_tril"})


def elementwise(distribution: Any, value: Tensor | None = None) -> Any:
    """The distribution of single entries, expanded to cover `value`."""
    base = sites.base_distribution(distribution)
    shape = distribution.batch_shape + distribution.event_shape
    if value is not None:
        shape = torch.broadcast_shapes(shape, value.shape)
    batch_shape = shape[: len(shape) - len(base.event_shape)]
    return base if base.batch_shape == batch_shape else base.expand(batch_shape)


@dataclass(frozen=True)
class Family:
    """A class of distributions, and the tensors that its constructor needs."""

    kind: type
    names: tuple[str, ...]

    @classmethod
    def of(cls, example: Any) -> "Family | None":
        """`None` if `example` cannot be built again from its parameters."""
        accepted = inspect.signature(type(example)).parameters
        try:
            names = [
                name
                for name in example.arg_constraints
                if name in accepted and not _is_derived(example, name)
            ]
            family = cls(type(example), tuple(names))
            twin = family.build({n: p[None] for n, p in family.parameters(example).items()})
            with forked_random_state():
                value = example.sample()
            same = torch.allclose(twin.log_prob(value)[0], example.log_prob(value), atol=1e-5)
        except (TypeError, ValueError, RuntimeError, AttributeError, IndexError):
            return None
        return family if same and twin.batch_shape == (1, *example.batch_shape) else None

    def parameters(self, distribution: Any) -> dict[str, Tensor]:
        parameters = {}
        for name in self.names:
            value = getattr(distribution, name)
            event_shape = value.shape[value.dim() - distribution.arg_constraints[name].event_dim :]
            parameters[name] = value.expand(distribution.batch_shape + event_shape)
        return parameters

    def build(self, parameters: Mapping[str, Tensor]) -> Any:
        return self.kind(**parameters, validate_args=False)


def _is_derived(distribution: Any, name: str) -> bool:
    if not isinstance(getattr(type(distribution), name, None), lazy_property):
        group = next((group for group in _ALTERNATIVES if name in group), None)
        return group is not None and name != ("logits" if "logits" in group else "scale_tril")
    group = next((group for group in _ALTERNATIVES if name in group), {name})
    return name != next((key for key in vars(distribution) if key in group), None)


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
    raise ValueError(
        f"Temperature scaling needs logits, or a location and a scale, and {type(base).__name__} "
        "has neither. Conformal intervals suit any target."
    )


def rewrapped(distribution: Any, change: Callable[[Any], Any]) -> Any:
    """With `change` applied under any `to_event` and `mask`, and without any penalty."""
    if isinstance(distribution, td.Independent):
        inner = rewrapped(distribution.base_dist, change)
        return inner.to_event(distribution.reinterpreted_batch_ndims)
    if isinstance(distribution, dist.MaskedDistribution):
        return rewrapped(distribution.base_dist, change).mask(vars(distribution)["_mask"])
    return change(
        distribution.base_dist if isinstance(distribution, sites.Penalised) else distribution
    )


def variance_parts(distribution: Any) -> tuple[Tensor, Tensor]:
    """The part of its variance that the distribution puts down to ignorance, and the noise."""
    if isinstance(distribution, EvidentialStudentT):
        return distribution.variance_of_mean, distribution.noise_variance
    return torch.zeros_like(distribution.variance), distribution.variance


def cdf(distribution: Any, value: Tensor) -> Tensor:
    """P(Y <= value). Raises `NotImplementedError` for a family that has no formula here."""
    if isinstance(distribution, td.StudentT):
        standard = (value - distribution.loc) / distribution.scale
        return _special("stdtr")(distribution.df, standard)
    if isinstance(distribution, StudentTPair):
        first, second = (cdf(component, value) for component in distribution.components())
        return first + distribution.share * (second - first)
    if isinstance(distribution, td.Poisson | td.NegativeBinomial):
        above = value.floor().clamp(min=0) + 1
        if isinstance(distribution, td.Poisson):
            mass = _special("gammaincc")(above, distribution.rate)
        else:
            success = torch.sigmoid(-distribution.logits.double())
            mass = _special("betainc")(distribution.total_count, above, success)
        return torch.where(value < 0, 0.0, mass)
    if distribution.support is not td.constraints.real:
        raise NotImplementedError  # torch's formulas hold inside the support only
    with pyro.validation_enabled(False):
        probability: Tensor = distribution.cdf(value)
    return probability


def _special(name: str) -> Callable[..., Tensor]:
    from scipy import special

    def call(*tensors: Tensor) -> Tensor:
        result = getattr(special, name)(*(t.detach().double().cpu().numpy() for t in tensors))
        return torch.as_tensor(result, device=tensors[0].device)

    return call
