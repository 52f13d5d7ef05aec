"""The regressor's kinds of noise, and a test of whether one suits the training rows."""

from collections.abc import Sequence

import numpy as np
import pyro.distributions as dist
import torch
import torch.nn.functional as F
from scipy import stats
from torch import Tensor
from torch.distributions import Distribution

from pyrobnn.distributions.student_t import SharedStudentT, StudentTPair
from pyrobnn.likelihoods import Gaussian, Likelihood
from pyrobnn.posterior import Prediction

_WILD = 10.0  # in the target's standard deviations, as is the next
_LARGEST_BIAS = 0.05
_LEAST_COVERAGE = 0.8  # of 90% intervals
_STANDARD_ERRORS, _FEWEST_ROWS = 3.0, 30
_LEAST_GAIN, _TAME_LEVELS = 0.005, (1e-3, 1 - 1e-3)
_LIGHT_TAIL = 20.0  # degrees of freedom
_FARTHEST_MEAN = 20.0  # times the largest target
_LEAST_VARIATION = 0.01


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
        return self.floors.to(raw) + scale * _rising(raw)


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


class VaryingTriple(VaryingStudentT):
    """A mixture of three, with tails too light to write off the long side of a skew.

    The outputs are the first one's mean and raw width; then, for the other two, how far their means
    lie from that, how far their raw widths do, and their log odds.
    """

    outputs = 8

    def distribution(self, output: Tensor, **latents: Tensor) -> Distribution:
        by_target = output.unflatten(-1, (self.outputs, -1)).mT
        mean, raw, *others = by_target.split([1, 1, 2, 2, 2], -1)
        shift, change, odds = (F.pad(part, (1, 0)) for part in others)
        width = self.floors.to(raw)[:, None] + latents["scale"][..., None] * _rising(raw + change)
        parameters = _LIGHT_TAIL + latents["tail"][..., None], mean + shift, width, odds
        *own, odds = (part.squeeze(-2) for part in parameters)
        shares = dist.Categorical(logits=odds, validate_args=False)
        return dist.MixtureSameFamily(shares, SharedStudentT(*own), validate_args=False)


class _OfPositiveMeans(Likelihood):
    """For targets in their own units. The first outputs are log means, about the targets' own."""

    def __init__(self, floors: Sequence[float]) -> None:
        super().__init__()
        self.logs: Tensor  # of each target's mean, and of the most that a prediction's can be
        self.register_buffer("logs", torch.zeros(2, len(floors), dtype=torch.float64))

    def fitted_to(self, observed: np.ndarray) -> None:
        values = observed.reshape(len(observed), -1)
        ends = np.stack([values.mean(0), _FARTHEST_MEAN * values.max(0)])
        self.logs.copy_(torch.tensor(np.where(ends > 0, ends, 1 / len(values))).log())

    def reaches(self, values: np.ndarray) -> bool:
        """Whether these targets are well below the ceiling."""
        return bool((4 * values <= self.logs[1].exp().cpu().numpy()).all())

    def num_targets(self, outputs: int) -> int:
        return self.logs.shape[1]

    def _log_mean(self, output: Tensor) -> Tensor:
        """Without a ceiling, one draw could swamp the mean far from the data."""
        usual, most = self.logs.to(output)
        return most - F.softplus(most - usual - output)


class Counts(_OfPositiveMeans):
    """Negative binomial, with the variance mean + mean² / concentration."""

    outputs = 1

    def latents(self, like: Tensor) -> dict[str, Distribution]:
        return {"concentration": dist.LogNormal(torch.ones_like(like), 2.0)}

    def distribution(self, output: Tensor, **latents: Tensor) -> Distribution:
        concentration = latents["concentration"]
        logits = self._log_mean(output) - concentration.log()
        return dist.NegativeBinomial(concentration.squeeze(-1), logits=logits.squeeze(-1))


class Positive(_OfPositiveMeans):
    """Gamma, whose standard deviation is the mean times 0.01 + scale * (1 + elu(raw / 2))."""

    outputs = 2

    def latents(self, like: Tensor) -> dict[str, Distribution]:
        return {"scale": dist.HalfNormal(torch.ones_like(like))}

    def starts(self) -> dict[str, float]:
        return {"scale": 0.5}

    def distribution(self, output: Tensor, **latents: Tensor) -> Distribution:
        own, raw = output.chunk(2, dim=-1)
        shape = (_LEAST_VARIATION + latents["scale"] * _rising(raw)).pow(-2)
        return dist.Gamma(shape.squeeze(-1), (shape / self._log_mean(own).exp()).squeeze(-1))


def _rising(raw: Tensor) -> Tensor:
    return 1 + F.elu(raw / 2)


Noise = Constant | VaryingStudentT | Counts | Positive

REAL: dict[str, type[Constant | VaryingStudentT]] = {
    "constant": Constant,
    "varying": VaryingStudentT,
    "mixture": VaryingPair,
}
UNSCALED: dict[str, type[Counts | Positive]] = {"count": Counts, "positive": Positive}
KINDS: dict[str, type[Noise]] = {**REAL, **UNSCALED}


def of_kind(name: str, floors: Sequence[float], for_default: bool) -> Noise:
    return (VaryingTriple if for_default and name == "mixture" else KINDS[name])(floors)


def is_misshapen(prediction: Prediction, observed: np.ndarray) -> bool:
    """Whether the residuals' normal scores are clearly skewed, or flatter than a normal's."""
    levels = prediction.cdf(observed).cpu().numpy().reshape(len(observed), -1)
    scores = stats.norm.ppf(levels.clip(*_TAME_LEVELS))
    if len(scores) < _FEWEST_ROWS or not np.ptp(scores, axis=0).all():
        return False
    # Each is about the gain in log-likelihood, for a row, from allowing for it.
    gains = stats.skew(scores) ** 2 / 12, stats.kurtosis(scores).clip(max=0) ** 2 / 48
    return bool(np.max(gains) > max(_LEAST_GAIN, _STANDARD_ERRORS**2 / (2 * len(scores))))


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
