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
    """y ~ N(output, scale²).

    `scale=None` infers one scale for each output under HalfNormal(1), a number (or one for each
    output) fixes it, and a distribution is its prior. `precision` sets 1 / scale² instead.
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
    """y ~ StudentT(df, output, scale), for targets with outliers.

    `scale` is as in `Gaussian`. `df=None` infers the degrees of freedom under Gamma(2, 0.1).
    """

    def __init__(self, df: Setting = 4.0, scale: Setting = None) -> None:
        super().__init__(df=df, scale=scale)

    def distribution(self, output: Tensor, **latents: Tensor) -> Distribution:
        df, scale = (self.setting(name, output, latents) for name in ("df", "scale"))
        return dist.StudentT(df, output.squeeze(-1), scale)


class LogNormal(_WithNoiseScale):
    """Positive targets, with log y ~ N(output, scale²).

    Args:
        scale: As in `Gaussian`.

    Example:
        >>> model = BNN(nn.Linear(4, 1), likelihood=LogNormal())
    """

    def __init__(self, scale: Setting = None) -> None:
        super().__init__(scale=scale)

    def starts(self) -> dict[str, float]:
        return {"scale": 0.5} if self.priors.get("scale", False) is None else {}

    def distribution(self, output: Tensor, **latents: Tensor) -> Distribution:
        return dist.LogNormal(output.squeeze(-1), self.setting("scale", output, latents))


class Weibull(WithPositiveSettings):
    """Positive targets such as lifetimes, with P(y > t) = exp(-(t / exp(output)) ** concentration).

    Args:
        concentration: `None` infers one for each output under LogNormal(0, 1), a number fixes it,
            and a distribution is its prior. At 1 the targets are exponential.

    Example:
        >>> model = BNN(nn.Linear(4, 1), likelihood=Weibull())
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
