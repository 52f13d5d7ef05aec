"""Each score takes a `Prediction` and targets in any array type, and returns a float."""

from typing import Any, Literal

import torch
from torch import Tensor

from pyrobnn import checks
from pyrobnn.data import as_tensor
from pyrobnn.posterior import Prediction


def log_likelihood(prediction: Prediction, y: Any) -> float:
    """The mean over rows of the log predictive density. Higher is better."""
    return float(prediction.log_prob(y).double().mean())


def rmse(prediction: Prediction, y: Any) -> float:
    """The root mean squared error of the predictive mean."""
    if prediction.is_classification:
        raise ValueError("rmse is for numeric targets; for classes use accuracy.")
    return float((prediction.mean - prediction.aligned(y)).double().square().mean().sqrt())


def accuracy(prediction: Prediction, y: Any) -> float:
    """The share of labels that equal the most probable class."""
    return float(_confidence_and_hits(prediction, y)[1].mean())


def interval_coverage(prediction: Prediction, y: Any, mass: float = 0.9) -> float:
    """The share of targets inside the central interval of `mass`, ends included."""
    lower, upper = prediction.interval(mass)
    target = prediction.aligned(y)
    return float(((lower <= target) & (target <= upper)).double().mean())


def calibration_error(prediction: Prediction, y: Any, bins: int = 15) -> float:
    """How far stated probabilities are from observed frequencies; 0 is best.

    For classes, the expected calibration error of the top class over `bins` equal bins (Guo et
    al. 2017). Otherwise the mean of |share of targets below the q-quantile - q| over `bins`
    evenly spaced levels q; a count's probability is spread evenly over its step in the CDF.
    """
    checks.count("bins", bins)
    if prediction.is_classification:
        confidence, hits = _confidence_and_hits(prediction, y)
        index = (confidence * bins).ceil().long().clamp(1, bins) - 1
        gaps = confidence.new_zeros(bins).index_add(0, index, hits - confidence)
        return float(gaps.abs().sum() / len(hits))
    upper = prediction.cdf(y).double().flatten()
    levels = torch.arange(1, bins + 1).to(upper)[:, None] / (bins + 1)
    if prediction.is_discrete:
        lower = prediction.cdf(as_tensor(y, "y").double() - 1).double().flatten()
        below = ((levels - lower) / (upper - lower).clamp(min=1e-300)).clamp(0, 1)
    else:
        below = (upper <= levels).double()
    return float((below.mean(1, keepdim=True) - levels).abs().mean())


def ood_auroc(
    familiar: Prediction,
    unfamiliar: Prediction,
    uncertainty: Literal["epistemic", "total"] = "epistemic",
) -> float:
    """The ROC area for telling out-of-distribution rows by their uncertainty; 0.5 is chance.

    Needs scikit-learn. "total" is the entropy for classes, and the variance otherwise.
    """
    from sklearn.metrics import roc_auc_score

    checks.one_of("uncertainty", uncertainty, ("epistemic", "total"))
    values = [
        p.epistemic if uncertainty == "epistemic" else p.epistemic + p.aleatoric
        for p in (familiar, unfamiliar)
    ]
    per_row = torch.cat([value.reshape(len(value), -1).sum(1) for value in values])
    labels = [0] * len(values[0]) + [1] * len(values[1])
    return float(roc_auc_score(labels, per_row.double().cpu().numpy()))


def scores(prediction: Prediction, y: Any) -> dict[str, float]:
    """The scores that suit this kind of target, by name."""
    specific = (accuracy,) if prediction.is_classification else (rmse, interval_coverage)
    return {f.__name__: f(prediction, y) for f in (log_likelihood, *specific, calibration_error)}


def _confidence_and_hits(prediction: Prediction, y: Any) -> tuple[Tensor, Tensor]:
    if not prediction.is_classification:
        raise ValueError("accuracy is for classes; for numeric targets use rmse.")
    labels, probs = prediction.aligned(y), prediction.probs
    labels = labels.argmax(-1) if labels.shape == probs.shape else labels
    confidence, best = probs.max(-1)
    return confidence.double().flatten(), (best.flatten() == labels.flatten()).double()
