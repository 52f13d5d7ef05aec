"""The regressor's kinds of noise, and a test of whether one suits the training rows."""

from collections.abc import Sequence

import numpy as np
import pyro.distributions as dist
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import Distribution

from pyrobnn.distributions.student_t import SharedStudentT, StudentTPair
from pyrobnn.likelihoods import Gaussian, Likelihood
from pyrobnn.posterior import Prediction

_WILD = 10.0  # in the target's standard deviations, as is the next
_LARGEST_BIAS = 0.05
_LEAST_COVERAGE = 0.8  # of 90% intervals
_STANDARD_ERRORS, _FEWEST_ROWS = 3.0, 30


class Constant(Gaussian):
    outputs = 1  # of the network, for each target

    def __init__(self, floors: Sequence[float]) -> None:
        super().__init__()

    def starts(self) -> dict[str, float]:
        """A short run would not climb from the usual start to the noise of a noisy table."""
        return {"scale": 0.5}


class VaryingStudentT(Likelihood):
    """y ~ StudentT(2 + tail, mean, floor + scale * (1 + elu(raw / 2))), for (means..., raws...).

    Each target has its own floor, `scale` ~ HalfNormal(1) and `tail` ~ Gamma(2, 0.1). The width
    falls exponentially but grows linearly, or a few draws would blow up the variance far from data.
    """

    outputs = 2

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
        parameters = 2 + latents["tail"], mean, self._width(raw, latents["scale"])
        return SharedStudentT(*(part.squeeze(-1) for part in parameters))

    def _width(self, raw: Tensor, scale: Tensor) -> Tensor:
        return self.floors.to(raw) + scale * (1 + F.elu(raw / 2))


class VaryingPair(VaryingStudentT):
    """A mixture of two such. The outputs are those of each in turn, then the second's log odds."""

    outputs = 5

    def distribution(self, output: Tensor, **latents: Tensor) -> Distribution:
        first, raw, second, second_raw, odds = output.chunk(5, dim=-1)
        distance = second - first
        width, second_width = (self._width(part, latents["scale"]) for part in (raw, second_raw))
        mean = first + odds.sigmoid() * distance
        parameters = 2 + latents["tail"], mean, width, distance / width, second_width / width, odds
        df, loc, scale, gap, ratio, odds = (part.squeeze(-1) for part in parameters)
        return StudentTPair(df, loc, scale, gap, ratio, odds)


KINDS: dict[str, type[Constant | VaryingStudentT]] = {
    "constant": Constant,
    "varying": VaryingStudentT,
    "mixture": VaryingPair,
}


def misfit(prediction: Prediction, observed: np.ndarray) -> str | None:
    """Heavy tails let a fit write off a second mode, or the long side of a skew, as outliers."""
    parts = observed, prediction.mean.cpu().numpy(), prediction.cdf(observed).cpu().numpy()
    for values, means, levels in zip(*(p.reshape(len(p), -1).T for p in parts), strict=True):
        is_tame = np.abs(values) < _WILD
        errors, is_inside = (values - means)[is_tame], np.abs(levels[is_tame] - 0.5) < 0.45
        if len(errors) < _FEWEST_ROWS:
            continue
        margin = _STANDARD_ERRORS / len(errors) ** 0.5
        if abs(errors.mean()) > max(_LARGEST_BIAS, margin * errors.std()):
            return f"the predictions are off by {-errors.mean():+.2f} of the target's spread"
        if is_inside.mean() < min(_LEAST_COVERAGE, 0.9 - margin * (0.9 * 0.1) ** 0.5):
            return f"90% intervals hold only {is_inside.mean():.0%} of the targets"
    return None
