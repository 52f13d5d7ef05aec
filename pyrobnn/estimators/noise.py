"""The regressor's default noise: heavy-tailed, and as wide as the network says at each input."""

import math
from collections.abc import Sequence

import pyro.distributions as dist
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import Distribution

from pyrobnn.likelihoods.base import Likelihood


class _StudentT(dist.StudentT):
    """Computes its normalising constant once for each `df`, and not once for each row."""

    def log_prob(self, value: Tensor) -> Tensor:
        df = self.df[tuple(slice(None) if step else slice(1) for step in self.df.stride())]
        half = df / 2
        constant = (half + 0.5).lgamma() - half.lgamma() - (math.pi * df).log() / 2
        distance = ((value - self.loc) / self.scale).square() / df
        return constant - self.scale.log() - (half + 0.5) * distance.log1p()


class VaryingStudentT(Likelihood):
    """y ~ StudentT(2 + tail, mean, floor + scale * (1 + elu(raw / 2))), for (means..., raws...).

    Each target has its own floor, `scale` ~ HalfNormal(1) and `tail` ~ Gamma(2, 0.1). The width
    falls exponentially but grows linearly, or a few draws would blow up the variance far from data.
    """

    def __init__(self, floors: Sequence[float]) -> None:
        super().__init__()
        self.floors: Tensor
        self.register_buffer("floors", torch.tensor(floors, dtype=torch.float64))

    def num_targets(self, outputs: int) -> int:
        return len(self.floors)

    def latents(self, like: Tensor) -> dict[str, Distribution]:
        one = torch.ones_like(like)
        return {"scale": dist.HalfNormal(one), "tail": dist.Gamma(2 * one, 0.1)}

    def starts(self) -> dict[str, float]:
        return {"scale": 0.3, "tail": 10.0}

    def distribution(self, output: Tensor, **latents: Tensor) -> Distribution:
        mean, raw = output.chunk(2, dim=-1)
        scale = self.floors.to(output) + latents["scale"] * (1 + F.elu(raw / 2))
        return _StudentT(*(part.squeeze(-1) for part in (2 + latents["tail"], mean, scale)))
