"""The predictive distribution, which is a mixture over the posterior's draws."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor
from torch import distributions as td

from pyrobnn.core import checks, data
from pyrobnn.core.devices import moved, precise, with_float64
from pyrobnn.core.memory import require_memory
from pyrobnn.core.randomness import seeded
from pyrobnn.distributions.family import Family
from pyrobnn.posterior import bells, families, quantiles, shares
from pyrobnn.primitives.observations import check_support
from pyrobnn.target.loaders import UNEVEN

_FIXED_SAMPLES = 4000
_PLAIN_TARGETS = (
    "To leave some targets out, use prediction.subset(mask). Soft and censored ones are scored by "
    "Posterior.log_likelihood."
)


class _Block(NamedTuple):
    """Draws of one family, which count equally."""

    draws: Any
    is_stacked: bool  # or else it is one draw, without an axis for them

    @property
    def size(self) -> int:
        return int(self.draws.batch_shape[0]) if self.is_stacked else 1

    def map(self, function: Callable[[Any], Tensor]) -> Tensor:
        return function(self.draws) if self.is_stacked else function(self.draws)[None]

    def sample(self, count: int) -> Tensor:
        rounds = math.ceil(count / self.size)
        values = torch.cat([self.map(lambda draws: draws.sample()) for _ in range(rounds)])
        return values[torch.randperm(len(values))[:count]]


class Prediction:
    """The predictive distribution of some rows, as `Posterior.predict` returns it.

    Each posterior draw gives one distribution of the target, and the prediction is the mixture of
    them all. It is never reduced to a single Gaussian, so intervals and densities reflect any skew
    or several modes.

    Results have shape (rows,) for one output and (rows, K) for K outputs. For a numeric target,
    `epistemic` and `aleatoric` add up to `variance`. For classes, which means a categorical or
    Bernoulli target, they add up to `entropy`.

    Args:
        draws: A torch distribution with batch shape (draws, rows, ...), or a list with one
            distribution for each draw.
        row_axis: The axis of the target that counts the rows. The default is 0.

    Attributes:
        means: Each draw's mean, with shape (draws, rows, ...). For classes, its probabilities.
        num_samples: The number of draws.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.randn(40, 3), torch.randn(40)
        >>> ensemble = pyrobnn.Ensemble(pyrobnn.BNN(torch.nn.Linear(3, 1)), 4)
        >>> posterior = ensemble.fit(x[:20], y[:20], num_steps=10, progress=False)
        >>> prediction = posterior.predict(x[20:])
        >>> lower, upper = prediction.interval(0.9)
        >>> bool(((lower < prediction.mean) & (prediction.mean < upper)).all())
        True
    """

    def __init__(self, draws: td.Distribution | Sequence[td.Distribution], *, row_axis: int = 0):
        is_stacked = isinstance(draws, td.Distribution)
        given: Any = [draws] if is_stacked else draws
        self._hold([_Block(families.elementwise(d), is_stacked) for d in given], None, row_axis)

    def _hold(self, blocks: list[_Block], weights: Tensor | None, row_axis: int) -> None:
        self._blocks, self._weights, self._row_axis = blocks, weights, row_axis
        self._example, is_stacked = blocks[0]
        self.num_samples = sum(block.size for block in blocks)
        self._target_shape = (*self._example.batch_shape, *self._example.event_shape)[is_stacked:]

    def _like(self, blocks: list[_Block], weights: Tensor | None) -> "Prediction":
        other = Prediction.__new__(Prediction)
        other._hold(blocks, weights, self._row_axis)
        return other

    def _changed(self, change: Callable[[Any], Any]) -> "Prediction":
        return self._like([b._replace(draws=change(b.draws)) for b in self._blocks], self._weights)

    @classmethod
    def mixture(cls, predictions: Sequence["Prediction"], weights: Any = None) -> "Prediction":
        """Mix finished predictions of the same rows.

        Args:
            predictions: A list of predictions of the same shape. They must all be of real numbers,
                all of counts, or all of the same classes.
            weights: One non-negative number for each prediction. They are scaled to sum to 1. By
                default they are equal.

        Returns:
            A prediction that holds the draws of all those with a positive weight.

        Raises:
            ValueError: If the predictions differ in shape or kind, or the weights are not valid.
        """
        first = predictions[0]
        for other in predictions:
            first._require_alike(other)
        pairs = zip(shares.normalised(weights, len(predictions)), predictions, strict=True)
        used = [(share, part) for share, part in pairs if share]
        blocks = [block for _, part in used for block in part._blocks]
        return first._like(blocks, torch.cat([share * part.weights.cpu() for share, part in used]))

    @staticmethod
    def _of_pieces(pieces: Iterator["Prediction"], rows: int = 0) -> "Prediction":
        """Predictions of successive rows at the same draws, as one. There are about `rows`."""
        parts = [first := next(pieces)]
        if (second := next(pieces, None)) is None:
            return first
        if not all(block.is_stacked for block in first._blocks):
            raise ValueError(f"{first!r} cannot be joined from batches; pass the rows as arrays.")
        axis, kinds = 1 + first._row_axis, [Family.of(block.draws) for block in first._blocks]

        def tensors(part: Prediction) -> list[dict[str, Tensor]]:
            return [k.parameters(b.draws) for k, b in zip(kinds, part._blocks, strict=True)]

        first._require_room(rows)
        parts += [second, *pieces]
        try:
            tables = data.join(lambda own: torch.cat(own, axis), [*map(tensors, parts)])
        except RuntimeError:
            raise ValueError(UNEVEN) from None
        blocks = [_Block(k.build(table), True) for k, table in zip(kinds, tables, strict=True)]
        return first._like(blocks, first._weights)

    def _require_room(self, rows: int) -> None:
        """Refuse at once if a prediction like this one, of so many rows, would not fit."""
        stacked = [block.draws for block in self._blocks if block.is_stacked]
        held = (t for draws in stacked for t in Family.of(draws).parameters(draws).values())
        size = rows * sum(t.nbytes // t.shape[min(1 + self._row_axis, t.dim() - 1)] for t in held)
        what = f"A prediction of {rows:,} rows at {self.num_samples:,} draws"
        require_memory(size, self._format.device, what)

    def _require_alike(self, other: "Prediction", any_rows: bool = False) -> None:
        (shape, *kind), (own_shape, *own_kind) = other._kind, self._kind
        if kind != own_kind or shape[any_rows:] != own_shape[any_rows:]:
            raise ValueError(
                f"Cannot mix {self!r} with {other!r}: they must predict the same shape, and all be "
                "real, or counts, or the same classes."
            )

    @property
    def _kind(self) -> tuple[Any, ...]:
        family = [isinstance(self._example, kind) for kind in families.CLASSES]
        classes = self._draw_probs.shape[-1] if self.is_classification else None
        return self._target_shape, self._row_axis, self.is_discrete, family, classes

    @property
    def weights(self) -> Tensor:
        """The weight of each draw, with shape (draws,), in float64.

        The weights sum to 1. They are equal unless the prediction comes from a mixture.
        """
        if self._weights is None:
            return torch.full((self.num_samples,), 1 / self.num_samples, dtype=torch.float64)
        return self._weights.clone()

    def __repr__(self) -> str:
        family = " and ".join(dict.fromkeys(type(block.draws).__name__ for block in self._blocks))
        return f"Prediction({self.num_samples} draws of {family}, shape {self._target_shape})"

    @property
    def is_classification(self) -> bool:
        """Whether the target is categorical or Bernoulli."""
        return isinstance(self._example, families.CLASSES)

    @property
    def is_discrete(self) -> bool:
        """Whether the target takes discrete values, as classes and counts do."""
        return bool(self._example.support.is_discrete)

    @cached_property
    def means(self) -> Tensor:
        """Each draw's mean, with shape (draws, rows, ...). For classes, its probabilities."""
        if isinstance(self._example, td.Categorical):
            return self._draw_probs
        return self._moment("mean", attrgetter("mean"))

    @property
    def mean(self) -> Tensor:
        """The predictive mean, with shape (rows, ...).

        For a categorical target it is the probability of each class, and for a Bernoulli target the
        probability of a 1.
        """
        return self._average(self.means)

    @property
    def variance(self) -> Tensor:
        """The predictive variance, noise included, in the shape of `mean`.

        For classes it is p (1 - p), the variance of the indicator of a class with probability p.
        """
        if self.is_classification:
            return self.mean * (1 - self.mean)
        return self.epistemic + self.aleatoric

    @property
    def stddev(self) -> Tensor:
        """The predictive standard deviation, which is the square root of `variance`."""
        return self.variance.sqrt()

    @property
    def epistemic(self) -> Tensor:
        """The uncertainty that comes from not knowing the weights, with shape (rows, ...).

        For a numeric target it is the variance of the draws' means. An evidential likelihood adds
        its own variance of the mean. For classes it is the mutual information between the label and
        the weights, in nats, with one number for each label.
        """
        if self.is_classification:
            return (self.entropy - self.aleatoric).clamp(min=0)
        spread = (self.means - self.mean).square()
        if any(isinstance(block.draws, families.EvidentialStudentT) for block in self._blocks):
            spread = spread + self._moment("variance", lambda d: families.variance_parts(d)[0])
        return self._average(spread)

    @property
    def aleatoric(self) -> Tensor:
        """The uncertainty that comes from noise in the target, in the shape of `epistemic`.

        For a numeric target it is the mean of the draws' noise variances. For classes it is the
        mean of the draws' entropies, in nats.
        """
        if self.is_classification:
            return self._average(torch.special.entr(self._draw_probs).sum(-1))
        return self._average(self._noise_variances())

    def _noise_variances(self) -> Tensor:
        """Each draw's, in the shape of `means`."""
        return self._moment("variance", lambda d: families.variance_parts(d)[1])

    @property
    def probs(self) -> Tensor:
        """The class probabilities, averaged over the draws, with shape (rows, ..., classes).

        A Bernoulli target has two classes. For a numeric target, this raises an `AttributeError`.
        """
        return self._average(self._draw_probs)

    @property
    def entropy(self) -> Tensor:
        """The entropy of `probs` in nats, with one number for each label. For classes only."""
        total: Tensor = torch.special.entr(self.probs).sum(-1)
        return total

    def log_prob(self, y: Any) -> Tensor:
        """Compute the log predictive density of each row's target, jointly over its outputs.

        Args:
            y: The targets, in the shape in which the model observes them. To leave some out, use
                `subset`. Soft and censored targets are scored by `Posterior.log_likelihood`.

        Returns:
            A tensor of shape (rows,). For a discrete target it holds log probabilities.

        Raises:
            ValueError: If `y` has the wrong shape or an impossible value.
        """
        terms = self._draw_log_probs(y)
        if self._weights is None:
            return terms.logsumexp(0) - math.log(self.num_samples)
        return (terms + self._weights.log().to(terms)[:, None]).logsumexp(0)

    def _draw_log_probs(self, y: Any) -> Tensor:
        target = self._as_target(y)
        terms = (block.map(lambda draws: draws.log_prob(target)) for block in self._blocks)
        return torch.cat([sum_within_rows(part, self._row_axis, 1) for part in terms])

    def sample(self, *, seed: int | None = None) -> Tensor:
        """Simulate one value of the targets from each draw, noise included.

        In a mixture the draws are chosen according to their weights, so the simulated values always
        count equally.

        Args:
            seed: A non-negative integer that makes the result repeatable. With None, the default,
                torch's global generator is used.

        Returns:
            A tensor of shape (draws, rows, ...).
        """
        with seeded(seed):
            return self._tidy(self._sample(self.num_samples))

    def interval(self, mass: float = 0.9) -> tuple[Tensor, Tensor]:
        """Compute the central predictive interval of each row and output.

        The ends are quantiles, so the interval includes the noise and need not be symmetric about
        the mean. It carries no gradient.

        Args:
            mass: The probability that the interval holds, strictly between 0 and 1. The default is
                0.9, which gives the 5% and 95% quantiles.

        Returns:
            The tensors (lower, upper), each of shape (rows, ...).

        Raises:
            ValueError: If the target is a class, or `mass` is out of range.
        """
        tail = (1 - checks.fraction("mass", mass)) / 2
        lower, upper = self._quickly(tail, (1, -1)) or map(self.quantile, (tail, 1 - tail))
        return lower, upper

    @torch.no_grad()
    def _quickly(self, tail: float, signs: tuple[int, ...]) -> list[Tensor] | None:
        """The quantiles of a lower (1) or upper (-1) `tail`, for the families with a fast way."""
        if not all(block.is_stacked and not block.draws.event_shape for block in self._blocks):
            return None
        stacked, found = [block.draws for block in self._blocks], None
        if len(stacked) == 1 and isinstance(self._example, td.Poisson | td.NegativeBinomial):
            levels = [tail if sign > 0 else 1 - tail for sign in signs]
            found = quantiles.of_small_counts(self._example, self.weights, levels)
        elif isinstance(loc := vars(families.components(self._example)).get("loc"), Tensor):
            weights = self.weights.to(torch.promote_types(loc.dtype, torch.float32)).to(loc.device)
            mixture = bells.Bells.of(stacked, weights)
            found = None if mixture is None else bells.quantiles(mixture, tail, signs)
        if found is None:
            return None
        (dtype, device), shape = self._format, (len(signs), *self._target_shape)
        return [*self._tidy(found.to(dtype).to(device).reshape(shape))]

    @torch.no_grad()
    def quantile(self, level: float) -> Tensor:
        """Compute a predictive quantile: the smallest value at which the CDF reaches `level`.

        It is exact for the built-in likelihoods, and for real-valued distributions that have a CDF.
        For others it is estimated from a fixed set of 4,000 samples. It carries no gradient.

        Args:
            level: A probability strictly between 0 and 1, such as 0.5 for the median.

        Returns:
            A tensor of shape (rows, ...).

        Raises:
            ValueError: If the target is a class, or `level` is out of range.
        """
        checks.fraction("level", level)
        self._require_ordered()
        if fast := self._quickly(min(level, 1 - level), (1 if level <= 0.5 else -1,)):
            return fast[0]
        if self._has_cdf:
            (dtype, device), guesses = self._format, self._some_sample
            eps = torch.finfo(dtype).eps
            found = quantiles.from_cdf(self._cdf, level, guesses, self.is_discrete, eps)
            quantile = found.to(device, dtype)
        else:
            quantile = self._samples.kthvalue(math.ceil(level * len(self._samples)), dim=0).values
        return self._tidy(quantile[None])[0]

    def cdf(self, y: Any) -> Tensor:
        """Compute the probability that the target is at most `y`, for each row and output.

        It is exact for the built-in likelihoods, and for real-valued distributions that have a CDF.
        For others it is estimated from a fixed set of 4,000 samples.

        Args:
            y: The thresholds, in the shape of the targets.

        Returns:
            A tensor of shape (rows, ...).

        Raises:
            ValueError: If the target is a class, or `y` has the wrong shape or is not finite.
        """
        self._require_ordered()
        value = self._as_numbers(y)
        below = self._cdf(value) if self._has_cdf else precise(self._samples <= value).mean(0)
        return self._tidy(below[None])[0].to(value)

    def rescale(self, loc: Any, scale: Any) -> "Prediction":
        """Predict `loc + scale * y`, which undoes a standardisation of the targets `y`.

        Args:
            loc: The shift, as one number or one for each output.
            scale: The positive factor, as one number or one for each output.

        Returns:
            A new prediction, in the new units.

        Raises:
            ValueError: If the target's distribution has no location and scale, as for classes and
                counts, or if `loc` or `scale` has a wrong shape or value.
        """
        like = self._format
        loc, scale = (
            data.as_tensor(v, "loc and scale").to(like.device, like.dtype) for v in (loc, scale)
        )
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
        return self._changed(lambda draws: families.rescaled(draws, loc, scale))

    def tempered(self, temperature: float) -> "Prediction":
        """Make the prediction less confident, or more confident, by temperature scaling.

        For classes, each draw's logits are divided by the temperature. For a numeric target, each
        draw's variance is multiplied by it.

        Args:
            temperature: A positive number. Above 1, the prediction becomes less confident.

        Returns:
            A new prediction.

        Raises:
            ValueError: If the temperature is not positive, or the target's distribution has neither
                logits nor a location and a scale, as for counts.
        """
        temperature = checks.positive("temperature", temperature)
        return self._changed(lambda draws: families.tempered(draws, temperature))

    def subset(self, mask: Any) -> "Prediction":
        """Select some rows or entries, such as those whose target is not missing.

        Args:
            mask: Booleans, one for each row or one for each entry of the target.

        Returns:
            The prediction of `y[mask]`, where `y` is the target. Each chosen entry becomes a row.

        Raises:
            ValueError: If `mask` is not boolean or has the wrong shape, or the rows are not the
                target's first axis.
        """
        chosen = data.as_tensor(mask, "mask").to(self._format.device)
        batch = self._target_shape[: len(self._target_shape) - len(self._example.event_shape)]
        if chosen.dtype != torch.bool or self._row_axis or chosen.shape != batch[: chosen.dim()]:
            raise ValueError(
                f"mask needs booleans whose shape begins {batch}, with the rows first; got "
                f"{chosen.dtype} of shape {tuple(chosen.shape)}."
            )

        def cut(block: _Block) -> _Block:
            index = (slice(None), chosen) if block.is_stacked else chosen
            return block._replace(
                draws=Family.of(block.draws).mapped(block.draws, lambda t: t[index])
            )

        return self._like([*map(cut, self._blocks)], self._weights)

    def _as_target(self, y: Any) -> Tensor:
        """`y` as a tensor in the model's own shape, checked against the support."""
        try:
            target = self._as_numbers(y)
            for kind, draws in {type(block.draws): block.draws for block in self._blocks}.items():
                if not issubclass(kind, dist.Delta):
                    check_support(draws, target, "y")
        except ValueError as error:
            error.args = (f"{error} {_PLAIN_TARGETS}",)
            raise
        return target.long() if isinstance(self._example, td.Categorical) else target

    def aligned(self, y: Any, *, check: bool = True) -> Tensor:
        """`y` in the shape of this prediction's results."""
        target = self._as_target(y) if check else y.expand(self._target_shape)
        return self._tidy(target[None])[0]

    def _as_numbers(self, y: Any) -> Tensor:
        value = data.as_tensor(y, "y").to(self._format.device, self._format.dtype)
        data.check_values(value, "y")
        shape = self._target_shape
        if len(shape) > 1 and value.dim() > 1 and data.differ_by_a_channel(value.shape, shape):
            return value.reshape(shape)
        return data.match_shape(value, shape, "y")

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
        with seeded(0):
            return self._sample(max(_FIXED_SAMPLES, self.num_samples))

    def _sample(self, count: int) -> Tensor:
        """At least `count` values that count equally."""
        if self._weights is None:
            rounds = math.ceil(count / self.num_samples)
            return torch.cat([self._map(lambda draw: draw.sample()) for _ in range(rounds)])
        parts = self._weights.split([block.size for block in self._blocks])
        counts = shares.allot(torch.stack([part.sum() for part in parts]), count)
        return torch.cat([b.sample(n) for b, n in zip(self._blocks, counts, strict=True) if n])

    @cached_property
    def _draw_probs(self) -> Tensor:
        if not self.is_classification:
            raise AttributeError(f"{self!r} is not over classes; use mean and variance.")
        probs = self._map(lambda draw: draw.probs)
        if isinstance(self._example, td.Bernoulli):
            probs = self._tidy(probs)
            return torch.stack([1 - probs, probs], dim=-1)
        return probs.movedim(1 + self._row_axis, 1)

    def _gaussians(self) -> tuple[Tensor, Tensor] | None:
        """Each draw's means and variances, if every output of every draw is Gaussian."""
        if not all(isinstance(block.draws, families.GAUSSIANS) for block in self._blocks):
            return None
        return self.means, self._moment("variance", attrgetter("variance"))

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
        device = with_float64(self._format.device)
        below = self._map(lambda draw: families.cdf(moved(draw, device), value.to(device)))
        return self._average(below.double())

    def _moment(self, name: str, read: Callable[[Any], Tensor]) -> Tensor:
        try:
            return self._tidy(self._map(read))
        except NotImplementedError:
            raise NotImplementedError(
                f"{type(self._example).__name__} has no formula for its {name}; use log_prob, "
                "interval or sample."
            ) from None

    def _map(self, function: Callable[[Any], Tensor]) -> Tensor:
        parts = [block.map(function) for block in self._blocks]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _average(self, values: Tensor) -> Tensor:
        if self._weights is None:
            return values.mean(0)
        return torch.tensordot(self._weights.to(values), values, 1)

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
