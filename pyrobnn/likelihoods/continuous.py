"""Likelihoods for real-valued targets."""

import pyro.distributions as dist
from torch import Tensor
from torch.distributions import Distribution

from pyrobnn.likelihoods.base import Setting, WithPositiveSettings


class _WithNoiseScale(WithPositiveSettings):
    def default_prior(self, name: str, like: Tensor) -> Distribution:
        if name == "df":
            return dist.Gamma(like.new_tensor(2.0), 0.1)
        return dist.HalfNormal(like.new_tensor(1.0))

    def starts(self) -> dict[str, float]:
        # From a large start, a fit explains all the data as noise and stays there.
        return {"scale": 0.1} if self.priors.get("scale", False) is None else {}


class Gaussian(_WithNoiseScale):
    """Real targets with Gaussian noise of a constant size. This is the default likelihood.

    The network gives the mean of each target, so that y ~ N(output, scale²).

    Args:
        scale: The standard deviation of the noise. A number, or one for each output, fixes it. A
            Pyro distribution is its prior, and `None` means the prior HalfNormal(1). With a prior,
            one value is inferred for each output, at the site `likelihood.scale`.
        precision: The precision 1 / scale², to give instead of `scale`: a number, one for each
            output, or a prior for the site `likelihood.precision`. With `None`, `scale` applies.

    Raises:
        ValueError: If both arguments are given, a number is not positive, or a prior allows
            negative values.

    Examples:
        >>> import torch, pyrobnn
        >>> model = pyrobnn.BNN(torch.nn.Linear(4, 1), likelihood=pyrobnn.likelihoods.Gaussian())
        >>> model.summary()[-1].name
        'likelihood.scale'
        >>> pyrobnn.likelihoods.Gaussian(0.5).distribution(torch.zeros(2, 1)).stddev
        tensor([0.5000, 0.5000])
    """

    def __init__(self, scale: Setting = None, *, precision: Setting = None) -> None:
        if scale is not None and precision is not None:
            raise ValueError("Give the noise's scale or its precision, not both.")
        self._by_precision = precision is not None
        super().__init__(**({"precision": precision} if self._by_precision else {"scale": scale}))

    def distribution(self, output: Tensor, **latents: Tensor) -> Distribution:
        value = self.setting("precision" if self._by_precision else "scale", output, latents)
        return dist.Normal(output.squeeze(-1), value.rsqrt() if self._by_precision else value)


class StudentT(_WithNoiseScale):
    """Real targets with heavy-tailed noise, so that outliers have little influence on the fit.

    The network gives the location of each target, so that y ~ StudentT(df, output, scale). A
    setting that has a prior is inferred for each output, at the site `likelihood.df` or
    `likelihood.scale`.

    Args:
        df: The degrees of freedom; smaller values give heavier tails. A number, or one for each
            output, fixes them, and the default is 4. A Pyro distribution is their prior, and
            `None` means the prior Gamma(2, 0.1).
        scale: The scale of the noise. A number, or one for each output, fixes it. A Pyro
            distribution is its prior, and the default, `None`, means the prior HalfNormal(1).

    Raises:
        ValueError: If a number is not positive, or a prior allows negative values.

    Examples:
        >>> import torch, pyrobnn
        >>> robust = pyrobnn.likelihoods.StudentT(df=None)
        >>> [row.name for row in pyrobnn.BNN(torch.nn.Linear(4, 1), likelihood=robust).summary()]
        ['weight', 'bias', 'likelihood.df', 'likelihood.scale']
    """

    def __init__(self, df: Setting = 4.0, scale: Setting = None) -> None:
        super().__init__(df=df, scale=scale)

    def distribution(self, output: Tensor, **latents: Tensor) -> Distribution:
        df, scale = (self.setting(name, output, latents) for name in ("df", "scale"))
        return dist.StudentT(df, output.squeeze(-1), scale)


class LogNormal(_WithNoiseScale):
    """Positive targets whose logarithm has Gaussian noise.

    The network gives the mean of the logarithm, so that log y ~ N(output, scale²).

    Args:
        scale: The standard deviation of log y. A number, or one for each output, fixes it. A Pyro
            distribution is its prior, and `None` means the prior HalfNormal(1). With a prior, one
            value is inferred for each output, at the site `likelihood.scale`.

    Raises:
        ValueError: If a number is not positive, or a prior allows negative values.

    Examples:
        >>> import torch, pyrobnn
        >>> model = pyrobnn.BNN(torch.nn.Linear(4, 1), likelihood=pyrobnn.likelihoods.LogNormal())
        >>> bool((model(torch.randn(5, 4)) > 0).all())
        True
    """

    def __init__(self, scale: Setting = None) -> None:
        super().__init__(scale=scale)

    def starts(self) -> dict[str, float]:
        return {"scale": 0.5} if self.priors.get("scale", False) is None else {}

    def distribution(self, output: Tensor, **latents: Tensor) -> Distribution:
        return dist.LogNormal(output.squeeze(-1), self.setting("scale", output, latents))


class Weibull(WithPositiveSettings):
    """Positive targets with a Weibull distribution, such as lifetimes.

    The network gives the logarithm of the scale. The probability that a target exceeds t is

        P(y > t) = exp(-(t / exp(output)) ** concentration)

    Args:
        concentration: The shape parameter; at 1 the targets are exponential. A number, or one for
            each output, fixes it. A Pyro distribution is its prior, and `None` means the prior
            LogNormal(0, 1). With a prior, one value is inferred for each output, at the site
            `likelihood.concentration`.

    Raises:
        ValueError: If a number is not positive, or a prior allows negative values.

    Examples:
        >>> import torch, pyrobnn
        >>> model = pyrobnn.BNN(torch.nn.Linear(4, 1), likelihood=pyrobnn.likelihoods.Weibull())
        >>> model.summary()[-1].name
        'likelihood.concentration'
    """

    def __init__(self, concentration: Setting = None) -> None:
        super().__init__(concentration=concentration)

    def default_prior(self, name: str, like: Tensor) -> Distribution:
        return dist.LogNormal(like, 1.0)

    def starts(self) -> dict[str, float]:
        return {"concentration": 1.0} if self.priors.get("concentration", False) is None else {}

    def distribution(self, output: Tensor, **latents: Tensor) -> Distribution:
        return dist.Weibull(
            output.squeeze(-1).exp(), self.setting("concentration", output, latents)
        )
