"""Split conformal prediction (Vovk et al. 2005; Lei et al. 2018).

With n calibration scores, the threshold is the ⌈(n + 1) mass⌉-th smallest. A new row that is
exchangeable with them then falls within it with probability at least `mass` and, without ties,
less than mass + 1 / (n + 1). That is an average over rows and calibration sets, and a shift in the
data voids it.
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
    """Intervals or sets that hold `mass`, calibrated on held-out `data`: inputs, then targets.

    For numbers `score` is "scaled" (|y - mean| / stddev, the default), "quantile" (the distance
    outside the posterior's own interval; Romano et al. 2019) or "absolute" (|y - mean|). For
    classes it is "probability" (the default, with the smallest sets) or "adaptive" (randomised,
    with larger sets for harder rows; Romano et al. 2020). Each output has its own `threshold`.

    `seed` and `num_samples` fix the draws, so that every row meets the same predictor. Other
    keywords go to the model. One `DataLoader` may stand for the data, here and in the methods.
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
        """(lower, upper) for each row, ends included. If lower exceeds upper it is empty."""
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
        """For each row and class, whether the class is in the row's set. A set may be empty."""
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
