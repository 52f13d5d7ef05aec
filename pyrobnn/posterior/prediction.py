"""The predictive distribution: an equal mixture over posterior draws."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch import distributions as td

from pyrobnn import checks, data, sites
from pyrobnn.posterior import families
from pyrobnn.randomness import seeded

_CLASSES = (td.Categorical, td.OneHotCategorical, td.Bernoulli)
_LOCATION_SCALE = (td.Normal, td.StudentT, td.Laplace, td.Cauchy, dist.Logistic)
_SAMPLES_FOR_QUANTILES = 4000
_MOST_BISECTIONS = 200


class Prediction:
    """The mixture of the target's distributions over draws, never collapsed to one Gaussian.

    Results have shape (rows,) for one output and (rows, K) for several. For classes, `probs` is
    (rows, classes), and `epistemic` and `aleatoric` split `entropy` instead of `variance`.

    `draws` is a distribution with batch shape (draws, rows, ...), or a list with one for each draw.
    """

    def __init__(self, draws: td.Distribution | Sequence[td.Distribution], *, row_axis: int = 0):
        self._row_axis = row_axis
        self._draws: Any
        if isinstance(draws, td.Distribution):
            self._draws = self._example = families.elementwise(draws)
            self.num_samples, *batch_shape = self._example.batch_shape
        else:
            self._draws = [families.elementwise(draw) for draw in draws]
            self._example, self.num_samples = self._draws[0], len(draws)
            batch_shape = self._example.batch_shape
        self._target_shape = (*batch_shape, *self._example.event_shape)

    def __repr__(self) -> str:
        family = type(self._example).__name__
        return f"Prediction({self.num_samples} draws of {family}, shape {self._target_shape})"

    @property
    def is_classification(self) -> bool:
        return isinstance(self._example, _CLASSES)

    @property
    def is_discrete(self) -> bool:
        return bool(self._example.support.is_discrete)

    @cached_property
    def means(self) -> Tensor:
        """Each draw's mean, with shape (draws, rows, ...); for classes, its probabilities."""
        if isinstance(self._example, td.Categorical):
            return self._draw_probs
        return self._moment("mean")

    @property
    def mean(self) -> Tensor:
        return self.means.mean(0)

    @property
    def variance(self) -> Tensor:
        if self.is_classification:
            return self.mean * (1 - self.mean)
        return self.epistemic + self.aleatoric

    @property
    def stddev(self) -> Tensor:
        return self.variance.sqrt()

    @property
    def epistemic(self) -> Tensor:
        """The variance of the draws' means; for classes, the mutual information in nats."""
        if self.is_classification:
            return (self.entropy - self.aleatoric).clamp(min=0)
        return (self.means - self.mean).square().mean(0)

    @property
    def aleatoric(self) -> Tensor:
        """The mean of the draws' variances; for classes, the mean of their entropies."""
        if self.is_classification:
            return torch.special.entr(self._draw_probs).sum(-1).mean(0)
        return self._moment("variance").mean(0)

    @property
    def probs(self) -> Tensor:
        """Class probabilities, averaged over draws. A Bernoulli target has two classes."""
        return self._draw_probs.mean(0)

    @property
    def entropy(self) -> Tensor:
        """The entropy of `probs`, in nats."""
        total: Tensor = torch.special.entr(self.probs).sum(-1)
        return total

    def log_prob(self, y: Any) -> Tensor:
        """The log of the mixture's density at each row of `y`, jointly over its outputs."""
        target = self._as_target(y)
        terms = self._map(lambda draw: draw.log_prob(target))
        return sum_within_rows(terms, self._row_axis, 1).logsumexp(0) - math.log(self.num_samples)

    def sample(self, *, seed: int | None = None) -> Tensor:
        """One value of the targets from each draw, noise included: (draws, rows, ...)."""
        with seeded(seed):
            return self._tidy(self._map(lambda draw: draw.sample()))

    def interval(self, mass: float = 0.9) -> tuple[Tensor, Tensor]:
        """The central interval that holds `mass` of the mixture, as (lower, upper)."""
        tail = (1 - checks.fraction("mass", mass)) / 2
        return self.quantile(tail), self.quantile(1 - tail)

    def quantile(self, level: float) -> Tensor:
        """The least value at which the mixture's CDF reaches `level`.

        Exact for Poisson and negative binomial targets, and for real-valued families with a CDF.
        For others it is read from a fixed set of 4,000 samples.
        """
        checks.fraction("level", level)
        self._require_ordered()
        if self._has_cdf:
            quantile = self._bisect(level)
        else:
            quantile = self._samples.kthvalue(math.ceil(level * len(self._samples)), dim=0).values
        return self._tidy(quantile[None])[0]

    def cdf(self, y: Any) -> Tensor:
        """P(Y <= y) under the mixture, for each row and output; exact where `quantile` is."""
        self._require_ordered()
        value = self._as_numbers(y)
        below = self._cdf(value) if self._has_cdf else (self._samples <= value).double().mean(0)
        return self._tidy(below[None])[0].to(value.dtype)

    def rescale(self, loc: Any, scale: Any) -> "Prediction":
        """The prediction of `loc + scale * y`, which undoes a standardisation of the targets."""
        if not isinstance(self._draws, (*_LOCATION_SCALE, td.LowRankMultivariateNormal)):
            raise ValueError(f"{self!r} has no location and scale, so it cannot be rescaled.")
        draws: Any = self._draws
        loc, scale = (data.as_tensor(v, "loc and scale").to(draws.loc) for v in (loc, scale))
        for value in (loc, scale):
            if value.numel() != 1 and (
                self._row_axis or value.shape != self._target_shape[1:][-1:]
            ):
                raise ValueError(
                    f"loc and scale need one entry, or one for each output of {self!r}; got shape "
                    f"{tuple(value.shape)}."
                )
        if not (loc.isfinite().all() and scale.isfinite().all() and (scale > 0).all()):
            raise ValueError(f"loc must be finite and scale positive; got {loc} and {scale}.")
        loc, scale = loc.squeeze(), scale.squeeze()
        if isinstance(draws, td.LowRankMultivariateNormal):
            factor, diagonal = scale[..., None] * draws.cov_factor, scale**2 * draws.cov_diag
            others = {"cov_factor": factor, "cov_diag": diagonal}
        else:
            others = {"scale": scale * draws.scale}
            others |= {"df": draws.df} if isinstance(draws, td.StudentT) else {}
        moved = type(draws)(loc=loc + scale * draws.loc, **others)
        return Prediction(moved, row_axis=self._row_axis)

    def _as_target(self, y: Any) -> Tensor:
        """`y` as a tensor in the model's own shape, checked against the support."""
        target = self._as_numbers(y)
        if not isinstance(self._example, dist.Delta):
            sites.check_support(self._example, target, "y")
        return target.long() if isinstance(self._example, td.Categorical) else target

    def aligned(self, y: Any, *, check: bool = True) -> Tensor:
        """`y` in the shape of this prediction's results."""
        target = self._as_target(y) if check else y.expand(self._target_shape)
        return self._tidy(target[None])[0]

    def _as_numbers(self, y: Any) -> Tensor:
        value = data.as_tensor(y, "y").to(self._format.device, self._format.dtype)
        data.check_values(value, "y")
        return data.match_shape(value, self._target_shape, "y")

    @cached_property
    def _format(self) -> data.TensorFormat:
        floats = [v for v in vars(self._example).values() if torch.is_tensor(v)]
        floats = [value for value in floats if value.is_floating_point()] or [self._some_sample]
        found = data.TensorFormat.of(floats[0])
        return found if found.dtype.is_floating_point else data.TensorFormat.default()

    @cached_property
    def _some_sample(self) -> Tensor:
        with seeded(0):
            return self._map(lambda draw: draw.sample())

    @cached_property
    def _samples(self) -> Tensor:
        rounds = math.ceil(_SAMPLES_FOR_QUANTILES / self.num_samples)
        with seeded(0):
            return torch.cat([self._map(lambda draw: draw.sample()) for _ in range(rounds)])

    @cached_property
    def _draw_probs(self) -> Tensor:
        if not self.is_classification:
            raise AttributeError(f"{self!r} is not over classes; use mean and variance.")
        probs = self._map(lambda draw: draw.probs)
        if isinstance(self._example, td.Bernoulli):
            probs = self._tidy(probs)
            return torch.stack([1 - probs, probs], dim=-1)
        return probs.movedim(1 + self._row_axis, 1)

    def _require_ordered(self) -> None:
        if self.is_classification:
            raise ValueError("Classes have no intervals or quantiles; use probs and entropy.")

    @cached_property
    def _has_cdf(self) -> bool:
        try:
            self._cdf(self._some_sample[0])
        except NotImplementedError:
            return False
        return True

    def _cdf(self, value: Tensor) -> Tensor:
        return self._map(lambda draw: families.cdf(draw, value)).double().mean(0)

    def _bisect(self, level: float) -> Tensor:
        samples = self._some_sample.double()
        lower, upper = samples.amin(0), samples.amax(0)
        width = (upper - lower).clamp(min=1.0 if self.is_discrete else 1e-12)
        for _ in range(_MOST_BISECTIONS):
            too_high, too_low = self._cdf(lower) >= level, self._cdf(upper) < level
            if not (too_high | too_low).any():
                break
            lower, upper, width = lower - width * too_high, upper + width * too_low, 4 * width
        for _ in range(_MOST_BISECTIONS):
            middle = (lower + upper) / 2
            middle = middle.floor() if self.is_discrete else middle
            resolution = torch.finfo(self._format.dtype).eps * (middle.abs() + 1e-6 * width)
            if ((middle - lower <= resolution) | ~middle.isfinite()).all():
                break
            reached = self._cdf(middle) >= level
            lower, upper = torch.where(reached, lower, middle), torch.where(reached, middle, upper)
        return upper.to(self._format.dtype)

    def _moment(self, name: str) -> Tensor:
        try:
            return self._tidy(self._map(attrgetter(name)))
        except NotImplementedError:
            raise NotImplementedError(
                f"{type(self._example).__name__} has no formula for its {name}; use log_prob, "
                "interval or sample."
            ) from None

    def _map(self, function: Callable[[Any], Tensor]) -> Tensor:
        if isinstance(self._draws, list):
            return torch.stack([function(draw) for draw in self._draws])
        return function(self._draws)

    def _tidy(self, values: Tensor) -> Tensor:
        """Rows after the draws, and no axis for a single output."""
        if self._row_axis:
            values = values.movedim(1 + self._row_axis, 1)
        return values.squeeze(-1) if values.dim() > 2 else values


def sum_within_rows(terms: Tensor, row_axis: int, leading: int = 0) -> Tensor:
    """One term for each row, after `leading` axes of draws."""
    if terms.dim() == leading:
        return terms.unsqueeze(-1)
    by_row = terms.movedim(leading + row_axis, leading)
    return by_row.reshape(*by_row.shape[: leading + 1], -1).sum(-1)
