"""Gaussian priors whose scales are themselves latent sites."""

import pyro.distributions as dist
from torch.distributions import Distribution

from pyrobnn.core import checks
from pyrobnn.priors.base import Parameter, Prior


class Hierarchical(Prior):
    """Gaussian, with an inferred scale for each parameter at the site `{name}_scale`.

    `hyperprior` is the distribution of that standard deviation: by default half-normal, as wide
    as the default prior. With `per_input`, the weights that leave each input have a scale of
    their own, whose posterior tells the input's relevance (Neal 1996).
    """

    def __init__(self, hyperprior: Distribution | None = None, *, per_input: bool = False) -> None:
        if hyperprior is not None:
            checks.positive_support("hyperprior", hyperprior)
        self.hyperprior = hyperprior
        self.per_input = per_input

    def distribution(self, parameter: Parameter) -> Distribution:
        shape = [1] * len(parameter.shape)
        if self.per_input and parameter.kind in ("weight", "embedding"):
            shape[parameter.input_axis] = parameter.shape[parameter.input_axis]
        if self.hyperprior is None:
            width = parameter.default_scale
            hyperprior = dist.HalfNormal(parameter.constant(width))
            scale = parameter.sample("scale", hyperprior, tuple(shape), start=width)
        else:
            scale = parameter.sample("scale", self.hyperprior, tuple(shape))
        return dist.Normal(parameter.default_loc, scale)


class NormalGamma(Prior):
    """Gaussian, with a precision τ ~ Gamma(concentration, rate) for each parameter (Neal 1996).

    The standard deviation is the default prior's over √τ. The site `{name}_precision` is conjugate,
    so `kernels.Gibbs` can draw it.
    """

    def __init__(self, concentration: float = 1.0, rate: float = 1.0) -> None:
        self.concentration = checks.positive("concentration", concentration)
        self.rate = checks.positive("rate", rate)

    def distribution(self, parameter: Parameter) -> Distribution:
        gamma = dist.Gamma(parameter.constant(self.concentration), self.rate)
        precision = parameter.sample("precision", gamma, start=self.concentration / self.rate)
        return dist.Normal(parameter.default_loc, parameter.default_scale * precision.rsqrt())


class Horseshoe(Prior):
    """w ~ N(0, τ²λ²), λ ~ HalfCauchy(1) for each weight, τ ~ HalfCauchy(scale) for each tensor.

    From Carvalho et al. (2010). The sites are `{name}_local_scale` and `{name}_global_scale`.
    `scale` defaults to sqrt(2 / fan-in). Biases and gains keep the default Gaussian.
    """

    def __init__(self, scale: float | None = None) -> None:
        self.scale = None if scale is None else checks.positive("scale", scale)

    def distribution(self, parameter: Parameter) -> Distribution:
        if parameter.kind in ("bias", "gain"):
            return dist.Normal(parameter.default_loc, 1.0)
        width = self.scale or parameter.default_scale
        shared = parameter.sample(
            "global_scale", dist.HalfCauchy(parameter.constant(width)), start=width
        )
        local = parameter.sample(
            "local_scale", dist.HalfCauchy(parameter.constant(1.0)), parameter.shape, start=1.0
        )
        return dist.Normal(parameter.default_loc, shared * local)


class MatrixNormal(Prior):
    """W ~ MN(0, I / τ_row, I / τ_column), each precision Gamma(concentration, rate).

    From Louizos and Welling (2016). The sites are `{name}_row_precision` and
    `{name}_column_precision`. Biases and gains keep the default Gaussian.
    """

    def __init__(self, concentration: float = 1.0, rate: float = 0.5) -> None:
        self.concentration = checks.positive("concentration", concentration)
        self.rate = checks.positive("rate", rate)

    def distribution(self, parameter: Parameter) -> Distribution:
        if parameter.kind in ("bias", "gain"):
            return dist.Normal(parameter.default_loc, 1.0)
        gamma = dist.Gamma(parameter.constant(self.concentration), self.rate)
        mean = self.concentration / self.rate
        row = parameter.sample("row_precision", gamma, start=mean)
        column = parameter.sample("column_precision", gamma, start=mean)
        return dist.Normal(parameter.default_loc, (row * column).rsqrt())
