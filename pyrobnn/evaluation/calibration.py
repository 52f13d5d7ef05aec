"""Stated probabilities against observed frequencies, and temperature scaling (Guo et al. 2017)."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.data import as_tensor
from pyrobnn.core.devices import precise
from pyrobnn.errors import warn
from pyrobnn.evaluation import terms
from pyrobnn.posterior import Posterior, Prediction, held_out, pieces

_LOG_TEMPERATURES = [math.log(10) * step / 4 for step in range(-16, 17)]


@dataclass(frozen=True)
class Reliability:
    """The points of a reliability diagram, as `reliability` returns them.

    For a calibrated prediction, `observed` is close to `stated`. Each tensor has shape (points,).
    For classes there is a point for each bin that is not empty.

    Attributes:
        stated: For classes, the mean probability of the most probable class in each bin. For a
            numeric target, the quantile levels.
        observed: For classes, the accuracy in each bin. For a numeric target, the share of targets
            below each quantile.
        counts: The number of targets behind each point.
    """

    stated: Tensor
    observed: Tensor
    counts: Tensor  # the targets behind each point

    @property
    def error(self) -> float:
        """The calibration error: the mean of |stated - observed|, weighted by `counts`."""
        return float((self.stated - self.observed).abs() @ self.counts / self.counts.sum())


def reliability(prediction: terms.Scored, y: Any, bins: int = 15) -> Reliability:
    """Compare stated probabilities with observed frequencies, for a reliability diagram.

    These are the points that `calibration_error` summarises and `plots.reliability` draws.

    Args:
        prediction: The `Prediction` of the test rows. If `y` is a `DataLoader`, this may be the
            `Posterior` itself, which is then scored a few batches at a time with seed 0.
        y: The targets, with shape (rows, ...), or a `DataLoader` of inputs and targets.
        bins: For classes, the number of equally wide bins of confidence. For a numeric target, the
            number of evenly spaced quantile levels. The default is 15.

    Returns:
        A `Reliability`, with the tensors `stated`, `observed` and `counts`.

    Raises:
        TypeError: If a `Posterior` is given without a `DataLoader`.
        ValueError: If `y` has the wrong shape or an impossible value.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.randn(40, 3), torch.randn(40)
        >>> ensemble = pyrobnn.Ensemble(pyrobnn.BNN(torch.nn.Linear(3, 1)), 4)
        >>> posterior = ensemble.fit(x[:20], y[:20], num_steps=10, progress=False)
        >>> points = pyrobnn.evaluation.reliability(posterior.predict(x[20:]), y[20:], bins=3)
        >>> points.stated.tolist()
        [0.25, 0.5, 0.75]
    """
    return summed(terms.of_rows(partial(tallies, bins=bins), prediction, y, "reliability"))


def tallies(prediction: Prediction, y: Any, bins: int) -> Tensor:
    """What each row adds to each point: (rows, [stated, observed, count], bins)."""
    checks.count("bins", bins)
    if prediction.is_classification:
        confidence, best = precise(prediction.probs).max(-1)
        index = (confidence * bins).ceil().long().clamp(1, bins) - 1
        counted = torch.nn.functional.one_hot(index, bins).double()
        stated, observed = (
            confidence[..., None],
            (best == terms.labels_of(prediction, y).to(best))[..., None],
        )
    else:
        upper = precise(prediction.cdf(y))[..., None]
        stated = torch.arange(1, bins + 1).to(upper) / (bins + 1)
        observed = upper <= stated
        if prediction.is_discrete:
            lower = precise(prediction.cdf(precise(as_tensor(y, "y")) - 1))[..., None]
            observed = ((stated - lower) / (upper - lower).clamp(min=1e-300)).clamp(0, 1)
        counted = upper.new_ones(observed.shape)
    parts = torch.stack([counted * stated, counted * observed, counted], -2)
    return parts.reshape(len(parts), -1, 3, bins).sum(1)


def summed(rows: Tensor) -> Reliability:
    total = rows.sum(0)
    stated, observed, counts = total[:, total[2] > 0]
    return Reliability(stated / counts, observed / counts, counts)


def temperature_scaled(posterior: Posterior, *data: Any, **kwargs: Any) -> Posterior:
    """Recalibrate a posterior by temperature scaling on held-out rows (Guo et al. 2017).

    One temperature is chosen for all outputs, to give the best log-likelihood. For classes, each
    draw's logits are divided by it. For a numeric target, each draw's noise variance is multiplied
    by it. No weight changes, so this is not the temperature of a cold posterior.

    The search covers temperatures from 0.0001 to 10,000. If the best is at either end, the function
    warns and returns the posterior unchanged.

    Args:
        posterior: The posterior to recalibrate. It is not changed.
        *data: The inputs and then the targets, or one `DataLoader`. Use rows that neither the
            training nor the final test uses.
        **kwargs: The options of `Posterior.predict` (`num_samples`, `site`, `resample`,
            `chunk_size`, `seed` and `compile`), and the model's keyword arguments.

    Returns:
        A posterior whose predictions are scaled by its `temperature`. It can be saved like any
        other.

    Raises:
        TypeError: If `posterior` is not a `Posterior`.
        ValueError: If the target's distribution has neither logits nor a location and a scale, as
            for counts.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.randn(40, 3), torch.randn(40)
        >>> ensemble = pyrobnn.Ensemble(pyrobnn.BNN(torch.nn.Linear(3, 1)), 4)
        >>> posterior = ensemble.fit(x[:20], y[:20], num_steps=10, progress=False)
        >>> scaled = pyrobnn.evaluation.temperature_scaled(posterior, x[20:], y[20:])
        >>> torch.allclose(scaled.predict(x).mean, posterior.predict(x).mean)
        True
    """
    from scipy.optimize import minimize_scalar

    parts = held_out.scored(require_posterior(posterior), data, "temperature_scaled", **kwargs)
    first, y = next(parts)
    first._require_room(pieces.count_rows(data))
    kept = [(first, y), *parts]

    def loss(log_temperature: float) -> float:
        tempered = ((part.tempered(math.exp(log_temperature)), y) for part, y in kept)
        return -float(terms.joined(terms.log_densities, tempered).mean())

    # A mixture's loss may have several minima, so a grid comes first.
    losses = [loss(value) for value in _LOG_TEMPERATURES]
    best = losses.index(min(losses))
    if best in (0, len(losses) - 1):
        warn(
            "No temperature from 0.0001 to 10,000 is best, so the posterior is left as it is. "
            + (
                "It predicts these rows no better than chance, or the targets have other units."
                if best
                else "These rows want no noise at all: use more of them, and none from training."
            )
        )
        return posterior
    bounds = _LOG_TEMPERATURES[best - 1], _LOG_TEMPERATURES[best + 1]
    found = minimize_scalar(loss, bounds=bounds, method="bounded", options={"xatol": 1e-4})
    return posterior._tempered(math.exp(found.x), data[:-1] or data, kwargs)


def require_posterior(given: Any) -> Posterior:
    if not isinstance(given, Posterior):
        raise TypeError(
            f"This needs a Posterior, such as guide.posterior(); got {type(given).__name__}."
        )
    return given
