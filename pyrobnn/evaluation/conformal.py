"""Split conformal prediction (Vovk et al. 2005; Lei et al. 2018).

With n calibration scores, the threshold is the ⌈(n + 1) mass⌉-th smallest.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.devices import precise
from pyrobnn.evaluation import calibration, terms
from pyrobnn.posterior import Posterior, Prediction, held_out, pieces

_FOR_NUMBERS = ("scaled", "quantile", "absolute")
_ROUNDINGS = 32
_FOR_CLASSES = ("probability", "adaptive")


class Conformal:
    """Intervals or sets of classes with guaranteed coverage, calibrated on held-out rows.

    This is split conformal prediction (Vovk et al. 2005; Lei et al. 2018). A score measures how far
    each calibration target is from its prediction. A new row's interval or set then holds every
    value whose score is within a threshold taken from those scores.

    A new row from the same source is covered with a probability of at least `mass`, however wrong
    the posterior is. With n calibration rows and no tied scores, the probability is also below mass
    + 1 / (n + 1). This is an average over rows and calibration sets, for each output separately. It
    does not hold for a particular region of the inputs, or if the data shift.

    Args:
        posterior: The posterior whose predictions are calibrated.
        *data: The inputs and then the targets, or one `DataLoader`. Use rows that neither the
            training nor the final test uses.
        mass: The probability of covering the target, strictly between 0 and 1. The default is 0.9.
        score: For a numeric target, "scaled" (the default) uses |y - mean| / stddev, "absolute"
            uses |y - mean|, and "quantile" uses the distance outside the posterior's own interval
            (Romano et al. 2019). For classes, "probability" (the default) uses the label's
            probability and gives the smallest sets. "adaptive" is randomised, and gives larger sets
            to harder rows (Romano et al. 2020).
        site: The name of the site to predict. The default is the one target that is not observed.
        num_samples: How many draws to use. The default is all the stored draws, or 500 from a
            distribution.
        seed: The seed that fixes the draws, so that the calibration rows and new rows are predicted
            with the same ones. The default is 0.
        **kwargs: The model's keyword arguments.

    Attributes:
        posterior: The posterior that was given.
        mass: The probability of covering the target.
        score: The name of the score in use.
        threshold: The largest score that is covered, as a tensor with one entry for each output.

    Raises:
        TypeError: If `posterior` is not a `Posterior`.
        ValueError: If there are fewer than mass / (1 - mass) calibration rows, if `score` does not
            suit the target, or if the score needs a mean or variance that is not finite.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.randn(40, 3), torch.randn(40)
        >>> ensemble = pyrobnn.Ensemble(pyrobnn.BNN(torch.nn.Linear(3, 1)), 4)
        >>> posterior = ensemble.fit(x[:20], y[:20], num_steps=10, progress=False)
        >>> conformal = pyrobnn.evaluation.Conformal(posterior, x[20:], y[20:], mass=0.9)
        >>> lower, upper = conformal.interval(torch.randn(5, 3))
        >>> lower.shape, conformal.score
        (torch.Size([5]), 'scaled')
    """

    def __init__(
        self,
        posterior: Posterior,
        *data: Any,
        mass: float = 0.9,
        score: str | None = None,
        site: str | None = None,
        num_samples: int | None = None,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        self.posterior = calibration.require_posterior(posterior)
        self.mass = checks.fraction("mass", mass)
        seed = checks.count("seed", seed, minimum=0)
        self._options: dict[str, Any] = {"site": site, "num_samples": num_samples, "seed": seed}
        self._generator = torch.Generator().manual_seed(seed)
        parts = held_out.scored(posterior, data, "Conformal", **self._options, **kwargs)
        first, y = next(parts)
        known = _FOR_CLASSES if first.is_classification else _FOR_NUMBERS
        self.score = checks.one_of("score", score or known[0], known)
        scores = terms.joined(self._scores, chain([(first, y)], parts))
        share = Fraction(self.mass).limit_denominator(10**9)  # 0.9 × 10 must not exceed 9
        rank = math.ceil((len(scores) + 1) * share)
        if rank > len(scores):
            raise ValueError(
                f"mass={mass} needs at least {math.ceil(share / (1 - share))} calibration rows; "
                f"got {len(scores)}."
            )
        self.threshold: Tensor = scores.kthvalue(rank, dim=0).values

    def interval(self, *inputs: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Compute the calibrated interval of a numeric target at new inputs.

        Args:
            *inputs: The model's arguments without the targets, or one `DataLoader`.
            **kwargs: The model's keyword arguments.

        Returns:
            The tensors (lower, upper), each of shape (rows, ...). The ends belong to the interval.
            If lower exceeds upper, the interval is empty.

        Raises:
            ValueError: If the target is a class.
        """
        if self.score not in _FOR_NUMBERS:
            raise ValueError("Classes have no intervals; use sets.")
        lower, upper = self._of_rows(self._interval, inputs, kwargs)
        return lower, upper

    def _interval(self, prediction: Prediction) -> tuple[Tensor, Tensor]:
        lower, upper, unit = self._band(prediction)
        (dtype, device), margin = prediction._format, self.threshold * unit
        # A row that ties with the threshold stays inside, however its batch was rounded.
        margin = margin + _ROUNDINGS * torch.finfo(dtype).eps * (
            lower.abs() + upper.abs() + margin.abs()
        )
        return (lower - margin).to(device, dtype), (upper + margin).to(device, dtype)

    def sets(self, *inputs: Any, **kwargs: Any) -> Tensor:
        """Compute the calibrated set of classes at new inputs.

        Args:
            *inputs: The model's arguments without the targets, or one `DataLoader`.
            **kwargs: The model's keyword arguments.

        Returns:
            Booleans of shape (rows, classes), which are True for the classes in each row's set. A
            set may be empty. With the score "adaptive", the sets can differ from call to call.

        Raises:
            ValueError: If the target is numeric.
        """
        if self.score not in _FOR_CLASSES:
            raise ValueError("Numeric targets have no sets of classes; use interval.")
        found: Tensor = self._of_rows(self._sets, inputs, kwargs)
        return found

    def _of_rows(self, read: Callable[[Prediction], Any], inputs: Any, kwargs: Any) -> Any:
        pieces.warn_if_shuffled(inputs)
        parts = held_out.predictions(self.posterior, inputs, "unused", **self._options, **kwargs)
        return terms.joined(lambda prediction, _: read(prediction), parts)

    def _scores(self, prediction: Prediction, y: Any) -> Tensor:
        if prediction.is_classification:
            labels, scores = terms.labels_of(prediction, y), self._class_scores(prediction)
            return scores.gather(-1, labels[..., None].to(scores.device)).squeeze(-1)
        (lower, upper, unit), target = self._band(prediction), precise(prediction.aligned(y))
        return torch.maximum(lower - target, target - upper) / unit

    def _sets(self, prediction: Prediction) -> Tensor:
        slack = _ROUNDINGS * torch.finfo(prediction.probs.dtype).eps * self.threshold.abs()
        is_inside = self._class_scores(prediction) <= (self.threshold + slack)[..., None]
        return is_inside.to(prediction._format.device)

    def _band(self, prediction: Prediction) -> tuple[Tensor, Tensor, Tensor | float]:
        """Two ends, and the unit of a distance beyond them."""
        if self.score == "quantile":
            lower, upper = prediction.interval(self.mass)
            return precise(lower), precise(upper), 1.0
        mean = precise(prediction.mean)
        unit = precise(prediction.stddev) if self.score == "scaled" else torch.ones_like(mean)
        if not (mean.isfinite() & unit.isfinite() & (unit > 0)).all():
            raise ValueError(
                f'score="{self.score}" needs a finite mean, and "scaled" a finite and positive '
                f'variance, which {prediction!r} lacks. Use score="quantile".'
            )
        return mean, mean, unit

    def _class_scores(self, prediction: Prediction) -> Tensor:
        probs = precise(prediction.probs)
        if self.score == "probability":
            return -probs  # 1 - p would round the small ones together
        ordered, order = probs.sort(descending=True, stable=True)
        share = torch.rand(*probs.shape[:-1], 1, generator=self._generator, device="cpu").to(probs)
        return torch.empty_like(probs).scatter(-1, order, ordered.cumsum(-1) - share * ordered)
