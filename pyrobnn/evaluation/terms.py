"""What each row adds to a score: float64, with shape (rows,), averaged over any outputs."""

import math
from collections.abc import Callable, Iterable
from itertools import starmap
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot
from torch.utils.data import DataLoader

from pyrobnn.core import checks
from pyrobnn.core.data import join
from pyrobnn.core.devices import precise
from pyrobnn.posterior import Posterior, Prediction, held_out

_MOST_EXACT_DRAWS = 512  # the exact CRPS takes every pair of them

Scored = Prediction | Posterior


def of_rows(term: Callable[[Prediction, Any], Any], given: Scored, y: Any, caller: str) -> Any:
    """`term` of every row, where `y` is the targets or a `DataLoader`."""
    if isinstance(given, Posterior) and not isinstance(y, DataLoader):
        raise TypeError(
            f"{caller} needs a Prediction: pass posterior.predict(x). Or pass the posterior with a "
            "DataLoader of inputs and targets."
        )
    data = (y,) if isinstance(y, DataLoader) else (None, y)
    return joined(term, held_out.scored(given, data, caller, seed=0))


def joined(term: Callable[[Prediction, Any], Any], pieces: Iterable[tuple[Prediction, Any]]) -> Any:
    return join(torch.cat, [*starmap(term, pieces)])


def require_predictions(caller: str, *given: Any) -> None:
    if any(isinstance(one, Posterior) for one in given):
        raise TypeError(f"{caller} needs a Prediction: pass posterior.predict(x).")


def log_densities(prediction: Prediction, y: Any) -> Tensor:
    return precise(prediction.log_prob(y))


def by_row(values: Tensor) -> Tensor:
    return precise(values).reshape(len(values), -1).mean(1)


def labels_of(prediction: Prediction, y: Any, score: str = "accuracy") -> Tensor:
    if not prediction.is_classification:
        raise ValueError(f"{score} is for classes; for numeric targets use rmse or crps.")
    labels = prediction.aligned(y)
    return labels.argmax(-1) if labels.shape == prediction.probs.shape else labels.long()


def _numbers(prediction: Prediction, y: Any, score: str) -> Tensor:
    if prediction.is_classification:
        raise ValueError(
            f"{score} is for numeric targets; for classes use accuracy or brier_score."
        )
    return precise(prediction.aligned(y))


def hits(prediction: Prediction, y: Any) -> Tensor:
    return by_row(labels_of(prediction, y) == prediction.probs.argmax(-1))


def squared_errors(prediction: Prediction, y: Any) -> Tensor:
    return by_row((_numbers(prediction, y, "rmse") - precise(prediction.mean)).square())


def brier(prediction: Prediction, y: Any) -> Tensor:
    labels, probs = labels_of(prediction, y, "brier_score"), precise(prediction.probs)
    classes = probs.shape[-1]
    squares = (probs - one_hot(labels.to(probs.device), classes)).square().sum(-1)
    return by_row(squares / 2 if classes == 2 else squares)


def inside(interval: tuple[Tensor, Tensor], target: Tensor) -> Tensor:
    return by_row((interval[0] <= target) & (target <= interval[1]))


def uncertainty(prediction: Prediction, kind: str) -> Tensor:
    """Entropy for classes, and variance otherwise."""
    checks.one_of("uncertainty", kind, ("epistemic", "aleatoric", "total"))
    if kind != "total":
        return by_row(getattr(prediction, kind))
    return by_row(prediction.entropy if prediction.is_classification else prediction.variance)


def crps(prediction: Prediction, y: Any) -> Tensor:
    """E |Y - y| - E |Y - Y'| / 2."""
    target = _numbers(prediction, y, "crps")
    gaussians = prediction._gaussians() if prediction.num_samples <= _MOST_EXACT_DRAWS else None
    if gaussians is None:
        samples = precise(prediction._tidy(prediction._samples)).sort(0).values
        count = len(samples)
        ranks = torch.arange(1 - count, count, 2).to(samples) / count**2
        return by_row((samples - target).abs().mean(0) - torch.tensordot(ranks, samples, 1))
    loc, variance = (precise(part) for part in gaussians)
    weights = prediction.weights.to(loc)
    total = torch.tensordot(weights, _mean_distance(loc - target, variance), 1)
    for draw, weight in enumerate(weights):
        pairs = _mean_distance(loc[draw:] - loc[draw], variance[draw:] + variance[draw])
        pairs[0] /= 2
        total -= weight * torch.tensordot(weights[draw:], pairs, 1)
    return by_row(total)


def _mean_distance(loc: Tensor, variance: Tensor) -> Tensor:
    """E |N(loc, variance)|."""
    width = (2 * variance).sqrt()
    ratio = loc / width
    return loc * ratio.erf() + width * (-ratio.square()).exp() / math.sqrt(math.pi)
