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
    """Points of a reliability diagram, which lie on the diagonal if the prediction is calibrated.

    For classes they are the top class's mean confidence and accuracy in each bin that is not
    empty. Otherwise they are quantile levels, and the share of targets below each.
    """

    stated: Tensor
    observed: Tensor
    counts: Tensor  # the targets behind each point

    @property
    def error(self) -> float:
        return float((self.stated - self.observed).abs() @ self.counts / self.counts.sum())


def reliability(prediction: terms.Scored, y: Any, bins: int = 15) -> Reliability:
    """The points behind `calibration_error`."""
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
    """`posterior` at the `temperature` that best fits held-out `data`.

    `data` are the inputs and then the targets, or one `DataLoader`. Each draw's logits are divided
    by the temperature, or its noise variance is multiplied by it. Keywords go to `predict`. This
    is not the temperature of a cold posterior: no weight changes.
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
