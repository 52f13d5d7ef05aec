"""Likelihoods for real-valued targets."""

import pyro.distributions as dist
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import Distribution

from pyrobnn import checks
from pyrobnn.likelihoods.base import Likelihood, Setting, WithPositiveSettings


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
    output) fixes it, and a distribution is its prior.
    """

    def __init__(self, scale: Setting = None) -> None:
        super().__init__(scale=scale)

    def distribution(self, output: Tensor, **latents: Tensor) -> Distribution:
        return dist.Normal(output.squeeze(-1), self.setting("scale", output, latents))


class StudentT(_WithNoiseScale):
    """y ~ StudentT(df, output, scale), for targets with outliers.

    `scale` is as in `Gaussian`. `df=None` infers the degrees of freedom under Gamma(2, 0.1).
    """

    def __init__(self, df: Setting = 4.0, scale: Setting = None) -> None:
        super().__init__(df=df, scale=scale)

    def distribution(self, output: Tensor, **latents: Tensor) -> Distribution:
        df, scale = (self.setting(name, output, latents) for name in ("df", "scale"))
        return dist.StudentT(df, output.squeeze(-1), scale)


class HeteroscedasticGaussian(Likelihood):
    """y ~ N(mean, (softplus(raw) + min_scale)²): the network gives all means, then all raws."""

    def __init__(self, min_scale: float = 1e-3) -> None:
        super().__init__()
        self.min_scale: Tensor
        floor = checks.positive("min_scale", min_scale, or_zero=True)
        self.register_buffer("min_scale", torch.tensor(floor, dtype=torch.float64))

    def distribution(self, output: Tensor, **latents: Tensor) -> Distribution:
        if output.shape[-1] % 2:
            raise ValueError(
                "HeteroscedasticGaussian needs two outputs for each target, a mean and a noise "
                f"level; the network has {output.shape[-1]}."
            )
        mean, raw = output.chunk(2, dim=-1)
        return dist.Normal(mean.squeeze(-1), F.softplus(raw.squeeze(-1)) + self.min_scale.to(raw))
