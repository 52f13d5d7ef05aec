"""Gaussian priors whose scales are themselves latent sites."""

import pyro.distributions as dist
from torch.distributions import Distribution

from pyrobnn.core import checks
from pyrobnn.priors.base import Parameter, Prior


class Hierarchical(Prior):
    """A Gaussian prior whose standard deviation is inferred for each parameter tensor.

    The entries of a tensor are N(0, σ²), or N(1, σ²) for the gains of normalisation layers. The
    standard deviation σ is the site `{name}_scale`, where `name` is the tensor's site (Neal 1996).

    Args:
        hyperprior: The prior of σ, a Pyro distribution over positive numbers. `None` means
            HalfNormal(s), where s is √(2 / fan-in) for weights and 1 for other parameters.
        per_input: Whether the weights that leave each input of a layer have their own σ, whose
            posterior then shows how relevant that input is. This applies to weights and
            embeddings. By default a tensor has a single σ.

    Raises:
        ValueError: If `hyperprior` allows negative values.

    Examples:
        >>> import pyro, torch, pyrobnn
        >>> prior = pyrobnn.priors.Hierarchical(per_input=True)
        >>> f = pyrobnn.BayesianNet(torch.nn.Linear(4, 2), prior)
        >>> pyro.poutine.trace(f).get_trace(torch.randn(5, 4)).nodes["weight_scale"]["value"].shape
        torch.Size([4])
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
    """A Gaussian prior with an inferred precision for each tensor, which suits `kernels.Gibbs`.

    The entries of a tensor have the variance s² / τ, where s is √(2 / fan-in) for weights and 1
    for other parameters (Neal 1996). Their mean is 0, or 1 for the gains of normalisation layers.
    The precision τ is the site `{name}_precision`, where `name` is the tensor's site. Its Gamma
    prior is conjugate, so `kernels.Gibbs` can draw it exactly.

    Args:
        concentration: The shape parameter of the Gamma prior of τ, 1 by default.
        rate: The rate of that prior, 1 by default. The mean of τ is `concentration / rate`.

    Raises:
        ValueError: If an argument is not positive.

    Examples:
        >>> import pyro, torch, pyrobnn
        >>> f = pyrobnn.BayesianNet(torch.nn.Linear(4, 2), pyrobnn.priors.NormalGamma(2.0, 2.0))
        >>> pyro.poutine.trace(f).get_trace(torch.randn(5, 4)).stochastic_nodes
        ['weight_precision', 'weight', 'bias_precision', 'bias']
    """

    def __init__(self, concentration: float = 1.0, rate: float = 1.0) -> None:
        self.concentration = checks.positive("concentration", concentration)
        self.rate = checks.positive("rate", rate)

    def distribution(self, parameter: Parameter) -> Distribution:
        gamma = dist.Gamma(parameter.constant(self.concentration), self.rate)
        precision = parameter.sample("precision", gamma, start=self.concentration / self.rate)
        return dist.Normal(parameter.default_loc, parameter.default_scale * precision.rsqrt())


class Horseshoe(Prior):
    """A sparsity prior, which shrinks most weights towards zero and lets a few stay large.

    Each weight is N(0, τ²λ²) (Carvalho et al. 2010). The global scale τ ~ HalfCauchy(`scale`) is
    shared by a tensor, and the local scale λ ~ HalfCauchy(1) belongs to one weight. Their sites
    are `{name}_global_scale` and `{name}_local_scale`, where `name` is the tensor's site. Biases
    are N(0, 1), and the gains of normalisation layers are N(1, 1).

    Args:
        scale: The scale of the prior of τ. `None` means √(2 / fan-in), or 1 for embeddings.

    Raises:
        ValueError: If `scale` is not positive.

    Examples:
        >>> import pyro, torch, pyrobnn
        >>> f = pyrobnn.BayesianNet(torch.nn.Linear(4, 2), pyrobnn.priors.Horseshoe())
        >>> pyro.poutine.trace(f).get_trace(torch.randn(5, 4)).stochastic_nodes
        ['weight_global_scale', 'weight_local_scale', 'weight', 'bias']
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
    """A matrix-normal prior with inferred row and column precisions (Louizos and Welling 2016).

    A weight matrix has the row covariance I / τ_row and the column covariance I / τ_column, where
    I is the identity. Each entry thus has mean 0 and variance 1 / (τ_row τ_column). The two scalar
    precisions are the sites `{name}_row_precision` and `{name}_column_precision`, where `name` is
    the matrix's site. Biases are N(0, 1), and the gains of normalisation layers are N(1, 1).

    Args:
        concentration: The shape parameter of each precision's Gamma prior, 1 by default.
        rate: The rate of that prior, 0.5 by default.

    Raises:
        ValueError: If an argument is not positive.

    Examples:
        >>> import pyro, torch, pyrobnn
        >>> f = pyrobnn.BayesianNet(torch.nn.Linear(4, 2), pyrobnn.priors.MatrixNormal())
        >>> pyro.poutine.trace(f).get_trace(torch.randn(5, 4)).stochastic_nodes
        ['weight_row_precision', 'weight_column_precision', 'weight', 'bias']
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
