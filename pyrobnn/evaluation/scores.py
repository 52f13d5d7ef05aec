"""Each score takes a `Prediction` and targets in any array type, and returns a float."""

from typing import Any, Literal

import torch

from pyrobnn.core.devices import precise
from pyrobnn.evaluation import calibration, terms
from pyrobnn.posterior import Prediction


@terms.of_prediction
def log_likelihood(prediction: Prediction, y: Any) -> float:
    """The mean over rows of the log predictive density. Higher is better."""
    return float(precise(prediction.log_prob(y)).mean())


@terms.of_prediction
def rmse(prediction: Prediction, y: Any) -> float:
    """The root mean squared error of the predictive mean."""
    return float(terms.squared_errors(prediction, y).mean().sqrt())


@terms.of_prediction
def accuracy(prediction: Prediction, y: Any) -> float:
    """The share of labels that equal the most probable class."""
    return float(terms.hits(prediction, y).mean())


@terms.of_prediction
def brier_score(prediction: Prediction, y: Any) -> float:
    """The squared distance of the probabilities from the label, summed over classes; 0 is best.

    For two classes it is halved, to (p - y)², as in scikit-learn.
    """
    return float(terms.brier(prediction, y).mean())


@terms.of_prediction
def crps(prediction: Prediction, y: Any) -> float:
    """The continuous ranked probability score, in the target's units; 0 is best.

    Exact for a mixture of up to 512 Gaussians, and otherwise read from 4,000 fixed samples.
    """
    return float(terms.crps(prediction, y).mean())


@terms.of_prediction
def interval_coverage(prediction: Prediction, y: Any, mass: float = 0.9) -> float:
    """The share of targets inside the central interval of `mass`, ends included."""
    return float(terms.inside(prediction.interval(mass), prediction.aligned(y)).mean())


@terms.of_prediction
def interval_width(prediction: Prediction, mass: float = 0.9) -> float:
    """The mean length of the central intervals of `mass`. It needs no targets."""
    lower, upper = prediction.interval(mass)
    return float(precise(upper - lower).mean())


@terms.of_prediction
def calibration_error(prediction: Prediction, y: Any, bins: int = 15) -> float:
    """How far stated probabilities are from observed frequencies; 0 is best.

    For classes, the expected calibration error of the top class over `bins` equal bins (Guo et
    al. 2017). Otherwise the mean of |share of targets below the q-quantile - q| over `bins`
    evenly spaced levels q; a count's probability is spread evenly over its step in the CDF.
    """
    return calibration.reliability(prediction, y, bins).error


@terms.of_prediction
def ood_auroc(
    familiar: Prediction,
    unfamiliar: Prediction,
    uncertainty: Literal["epistemic", "total"] = "epistemic",
) -> float:
    """The ROC area for telling out-of-distribution rows by their uncertainty; 0.5 is chance.

    Needs scikit-learn. "total" is the entropy for classes, and the variance otherwise.
    """
    from sklearn.metrics import roc_auc_score

    values = [terms.uncertainty(p, uncertainty) for p in (familiar, unfamiliar)]
    labels = [0] * len(values[0]) + [1] * len(values[1])
    return float(roc_auc_score(labels, torch.cat(values).cpu().numpy()))


@terms.of_prediction
def scores(prediction: Prediction, y: Any) -> dict[str, float]:
    """The main scores for this kind of target, by name. `compare` gives more, with errors."""
    specific = (accuracy,) if prediction.is_classification else (rmse, interval_coverage)
    return {f.__name__: f(prediction, y) for f in (log_likelihood, *specific, calibration_error)}
