"""Priors under which every entry of a parameter is independent."""

import math

import pyro.distributions as dist
from torch import Tensor
from torch.distributions import Distribution

from pyrobnn.core import checks
from pyrobnn.distributions import NormalScaleMixture, log_uniform
from pyrobnn.priors.base import Parameter, Prior


class LocationScale(Prior):
    """A family with a `scale`: a number centres every parameter on zero with that scale.

    `None` gives weights sqrt(2 / fan-in) and everything else 1, and centres gains on one. The
    families match in scale, not in variance (Fortuin et al. 2022).
    """

    def __init__(self, scale: float | None = None) -> None:
        self.scale = None if scale is None else checks.positive("scale", scale)

    def loc_and_scale(self, parameter: Parameter) -> tuple[Tensor, Tensor]:
        if self.scale is None:
            return parameter.default_loc, parameter.constant(parameter.default_scale)
        return parameter.constant(0.0), parameter.constant(self.scale)


class Normal(LocationScale):
    """Gaussian with standard deviation `scale`; by default sqrt(2 / fan-in), and 1 for biases."""

    def distribution(self, parameter: Parameter) -> Distribution:
        return dist.Normal(*self.loc_and_scale(parameter))


class Laplace(LocationScale):
    """Laplace, with variance 2 scale²."""

    def distribution(self, parameter: Parameter) -> Distribution:
        return dist.Laplace(*self.loc_and_scale(parameter))


class Logistic(LocationScale):
    """Logistic, with variance (π scale)² / 3."""

    def distribution(self, parameter: Parameter) -> Distribution:
        return dist.Logistic(*self.loc_and_scale(parameter))


class StudentT(LocationScale):
    """Student-t with `df` degrees of freedom, and variance scale² df / (df - 2)."""

    def __init__(self, df: float = 3.0, scale: float | None = None) -> None:
        self.df = checks.positive("df", df)
        super().__init__(scale)

    def distribution(self, parameter: Parameter) -> Distribution:
        return dist.StudentT(parameter.constant(self.df), *self.loc_and_scale(parameter))


class Cauchy(LocationScale):
    """Cauchy. Its scales add up in a sum, so the default for weights is sqrt(2) / fan-in."""

    def distribution(self, parameter: Parameter) -> Distribution:
        loc, scale = self.loc_and_scale(parameter)
        if self.scale is None and parameter.kind == "weight":
            scale = parameter.constant(math.sqrt(2) / parameter.fan_in)
        return dist.Cauchy(loc, scale)


class LogUniform(Prior):
    """The improper p(w) ∝ 1 / |w| of variational dropout (Kingma et al. 2015).

    The exact posterior is improper too, so this is for Gaussian guides alone, and their loss
    bounds no evidence. Biases and gains keep the default Gaussian.
    """

    def distribution(self, parameter: Parameter) -> Distribution:
        if parameter.kind in ("bias", "gain"):
            return dist.Normal(parameter.default_loc, 1.0)
        return log_uniform.LogUniform()


class ScaleMixture(Prior):
    """`weight * N(0, scale1²) + (1 - weight) * N(0, scale2²)` (Blundell et al. 2015)."""

    def __init__(
        self, weight: float = 0.5, scale1: float = 1.0, scale2: float = math.exp(-6)
    ) -> None:
        self.weight = checks.fraction("weight", weight)
        self.scale1 = checks.positive("scale1", scale1)
        self.scale2 = checks.positive("scale2", scale2)

    def distribution(self, parameter: Parameter) -> Distribution:
        return NormalScaleMixture(parameter.constant(self.weight), self.scale1, self.scale2)
