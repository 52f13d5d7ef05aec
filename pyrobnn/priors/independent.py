"""Priors under which every entry of a parameter is independent."""

import math

import pyro.distributions as dist
from torch import Tensor
from torch.distributions import Distribution

from pyrobnn.core import checks
from pyrobnn.distributions import NormalScaleMixture, log_uniform
from pyrobnn.priors.base import Parameter, Prior


class LocationScale(Prior):
    """The base class of priors that have a centre and a `scale`.

    A number gives every parameter that scale and the centre 0. With `None`, the scale is
    √(2 / fan-in) for weights and 1 for other parameters, and gains are centred on 1. At an equal
    scale, the families differ in variance (Fortuin et al. 2022).
    """

    def __init__(self, scale: float | None = None) -> None:
        self.scale = None if scale is None else checks.positive("scale", scale)

    def loc_and_scale(self, parameter: Parameter) -> tuple[Tensor, Tensor]:
        if self.scale is None:
            return parameter.default_loc, parameter.constant(parameter.default_scale)
        return parameter.constant(0.0), parameter.constant(self.scale)


class Normal(LocationScale):
    """Independent Gaussians for all entries. This is the default prior.

    Args:
        scale: The standard deviation. A number applies to every parameter, with mean 0. `None`
            means √(2 / fan-in) for weights and 1 for other parameters, and centres the gains of
            normalisation layers on 1.

    Raises:
        ValueError: If `scale` is not positive.

    Examples:
        >>> import pyro, torch, pyrobnn
        >>> f = pyrobnn.BayesianNet(torch.nn.Linear(8, 1), pyrobnn.priors.Normal())
        >>> sites = pyro.poutine.trace(f).get_trace(torch.randn(5, 8)).nodes
        >>> sites["weight"]["fn"].stddev.unique(), sites["bias"]["fn"].stddev
        (tensor([0.5000]), tensor([1.]))
    """

    def distribution(self, parameter: Parameter) -> Distribution:
        return dist.Normal(*self.loc_and_scale(parameter))


class Laplace(LocationScale):
    """Independent Laplace distributions, with a sharper peak and heavier tails than a Gaussian.

    Args:
        scale: The scale, which gives the variance 2 scale². A number applies to every parameter,
            with mean 0. `None` means √(2 / fan-in) for weights and 1 for other parameters, and
            centres the gains of normalisation layers on 1.

    Raises:
        ValueError: If `scale` is not positive.

    Examples:
        >>> import torch, pyrobnn
        >>> model = pyrobnn.BNN(torch.nn.Linear(4, 1), {"weight": pyrobnn.priors.Laplace(0.5)})
        >>> [row.prior for row in model.net.summary()]
        ['Laplace(scale=0.5)', 'Normal()']
    """

    def distribution(self, parameter: Parameter) -> Distribution:
        return dist.Laplace(*self.loc_and_scale(parameter))


class Logistic(LocationScale):
    """Independent logistic distributions, which resemble Gaussians but have exponential tails.

    Args:
        scale: The scale, which gives the variance (π scale)² / 3. A number applies to every
            parameter, with mean 0. `None` means √(2 / fan-in) for weights and 1 for other
            parameters, and centres the gains of normalisation layers on 1.

    Raises:
        ValueError: If `scale` is not positive.

    Examples:
        >>> import torch, pyrobnn
        >>> model = pyrobnn.BNN(torch.nn.Linear(4, 1), {"weight": pyrobnn.priors.Logistic(0.5)})
        >>> [row.prior for row in model.net.summary()]
        ['Logistic(scale=0.5)', 'Normal()']
    """

    def distribution(self, parameter: Parameter) -> Distribution:
        return dist.Logistic(*self.loc_and_scale(parameter))


class StudentT(LocationScale):
    """Independent Student-t distributions, for weights with heavy tails (Fortuin et al. 2022).

    Args:
        df: The degrees of freedom, 3 by default. Smaller values give heavier tails. Above 2, the
            variance is scale² df / (df - 2).
        scale: The scale. A number applies to every parameter, centred on 0. `None` means
            √(2 / fan-in) for weights and 1 for other parameters, and centres the gains of
            normalisation layers on 1.

    Raises:
        ValueError: If `df` or `scale` is not positive.

    Examples:
        >>> import torch, pyrobnn
        >>> model = pyrobnn.BNN(torch.nn.Linear(4, 1), {"weight": pyrobnn.priors.StudentT(df=5)})
        >>> [row.prior for row in model.net.summary()]
        ['StudentT(df=5.0)', 'Normal()']
    """

    def __init__(self, df: float = 3.0, scale: float | None = None) -> None:
        self.df = checks.positive("df", df)
        super().__init__(scale)

    def distribution(self, parameter: Parameter) -> Distribution:
        return dist.StudentT(parameter.constant(self.df), *self.loc_and_scale(parameter))


class Cauchy(LocationScale):
    """Independent Cauchy distributions, whose tails are so heavy that they have no variance.

    Args:
        scale: The scale. A number applies to every parameter, centred on 0. `None` means
            √2 / fan-in for weights, because the scales of Cauchy variables add up in a sum. Other
            parameters then have the scale 1, and the gains of normalisation layers the centre 1.

    Raises:
        ValueError: If `scale` is not positive.

    Examples:
        >>> import torch, pyrobnn
        >>> model = pyrobnn.BNN(torch.nn.Linear(4, 1), {"weight": pyrobnn.priors.Cauchy()})
        >>> [row.prior for row in model.net.summary()]
        ['Cauchy()', 'Normal()']
    """

    def distribution(self, parameter: Parameter) -> Distribution:
        loc, scale = self.loc_and_scale(parameter)
        if self.scale is None and parameter.kind == "weight":
            scale = parameter.constant(math.sqrt(2) / parameter.fan_in)
        return dist.Cauchy(loc, scale)


class LogUniform(Prior):
    """The improper prior of variational dropout (Kingma et al. 2015).

    A weight w has a density proportional to 1 / |w|. Biases are N(0, 1), and the gains of
    normalisation layers are N(1, 1).

    The exact posterior is improper too, so use this prior only with a Gaussian guide, such as
    `guides.AutoVariationalDropout`. The guide's loss is then not a bound on the evidence.
    pyrobnn's MCMC kernels and prior predictions raise an error. Pyro's own `Predictive` does not,
    and draws from the part of the prior where 1e-4 < |w| < 1.

    Examples:
        >>> import torch, pyrobnn
        >>> model = pyrobnn.BNN(torch.nn.Linear(4, 1), pyrobnn.priors.LogUniform())
        >>> guide = pyrobnn.guides.AutoVariationalDropout(model)
        >>> model.summary()[0].prior
        'LogUniform()'
    """

    def distribution(self, parameter: Parameter) -> Distribution:
        if parameter.kind in ("bias", "gain"):
            return dist.Normal(parameter.default_loc, 1.0)
        return log_uniform.LogUniform()


class ScaleMixture(Prior):
    """A mixture of a wide and a narrow Gaussian, which favours weights near zero.

    Every entry of every parameter independently has this distribution (Blundell et al. 2015):

        weight N(0, scale1²) + (1 - weight) N(0, scale2²)

    Args:
        weight: The probability of the first component, 0.5 by default.
        scale1: The standard deviation of the first component, 1 by default.
        scale2: The standard deviation of the second component; by default exp(-6), about 0.0025.

    Raises:
        ValueError: If `weight` is not strictly between 0 and 1, or a scale is not positive.

    Examples:
        >>> import torch, pyrobnn
        >>> prior = pyrobnn.priors.ScaleMixture(weight=0.25, scale2=0.01)
        >>> pyrobnn.BNN(torch.nn.Linear(4, 1), prior).summary()[0].prior
        'ScaleMixture(weight=0.25, scale1=1.0, scale2=0.01)'
    """

    def __init__(
        self, weight: float = 0.5, scale1: float = 1.0, scale2: float = math.exp(-6)
    ) -> None:
        self.weight = checks.fraction("weight", weight)
        self.scale1 = checks.positive("scale1", scale1)
        self.scale2 = checks.positive("scale2", scale2)

    def distribution(self, parameter: Parameter) -> Distribution:
        return NormalScaleMixture(parameter.constant(self.weight), self.scale1, self.scale2)
