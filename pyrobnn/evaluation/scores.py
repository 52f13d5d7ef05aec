"""Each score takes a `Prediction` and targets in any array type, and returns a float.

A `DataLoader` may stand for the targets. With one, a `Posterior` may stand for the prediction, and
is then scored a piece at a time.
"""

from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from pyrobnn.core.devices import precise
from pyrobnn.evaluation import calibration, terms
from pyrobnn.evaluation.terms import Scored
from pyrobnn.posterior import Prediction


def log_likelihood(prediction: Scored, y: Any) -> float:
    """The mean over rows of the log predictive density. Higher is better."""
    return float(terms.of_rows(terms.log_densities, prediction, y, "log_likelihood").mean())


def rmse(prediction: Scored, y: Any) -> float:
    """The root mean squared error of the predictive mean."""
    return float(terms.of_rows(terms.squared_errors, prediction, y, "rmse").mean().sqrt())


def accuracy(prediction: Scored, y: Any) -> float:
    """The share of labels that equal the most probable class."""
    return float(terms.of_rows(terms.hits, prediction, y, "accuracy").mean())


def brier_score(prediction: Scored, y: Any) -> float:
    """The squared distance of the probabilities from the label, summed over classes; 0 is best.

    For two classes it is halved, to (p - y)², as in scikit-learn.
    """
    return float(terms.of_rows(terms.brier, prediction, y, "brier_score").mean())


def crps(prediction: Scored, y: Any) -> float:
    """The continuous ranked probability score, in the target's units; 0 is best.

    Exact for a mixture of up to 512 Gaussians, and otherwise read from 4,000 fixed samples.
    """
    return float(terms.of_rows(terms.crps, prediction, y, "crps").mean())


def interval_coverage(prediction: Scored, y: Any, mass: float = 0.9) -> float:
    """The share of targets inside the central interval of `mass`, ends included."""
    covered = partial(_covered, mass=mass)
    return float(terms.of_rows(covered, prediction, y, "interval_coverage").mean())


def _covered(prediction: Prediction, y: Any, mass: float = 0.9) -> Tensor:
    return terms.inside(prediction.interval(mass), prediction.aligned(y))


def interval_width(prediction: Prediction, mass: float = 0.9) -> float:
    """The mean length of the central intervals of `mass`. It needs no targets."""
    terms.require_predictions("interval_width", prediction)
    lower, upper = prediction.interval(mass)
    return float(precise(upper - lower).mean())


def calibration_error(prediction: Scored, y: Any, bins: int = 15) -> float:
    """How far stated probabilities are from observed frequencies; 0 is best.

    For classes, the expected calibration error of the top class over `bins` equal bins (Guo et
    al. 2017). Otherwise the mean of |share of targets below the q-quantile - q| over `bins`
    evenly spaced levels q; a count's probability is spread evenly over its step in the CDF.
    """
    tallies = partial(calibration.tallies, bins=bins)
    return calibration.summed(terms.of_rows(tallies, prediction, y, "calibration_error")).error


def ood_auroc(
    familiar: Prediction,
    unfamiliar: Prediction,
    uncertainty: Literal["epistemic", "total"] = "epistemic",
) -> float:
    """The ROC area for telling out-of-distribution rows by their uncertainty; 0.5 is chance.

    Needs scikit-learn. "total" is the entropy for classes, and the variance otherwise.
    """
    from sklearn.metrics import roc_auc_score

    terms.require_predictions("ood_auroc", familiar, unfamiliar)
    values = [terms.uncertainty(p, uncertainty) for p in (familiar, unfamiliar)]
    labels = [0] * len(values[0]) + [1] * len(values[1])
    return float(roc_auc_score(labels, torch.cat(values).cpu().numpy()))


def scores(prediction: Scored, y: Any) -> dict[str, float]:
    """The main scores for this kind of target, by name. `compare` gives more, with errors."""
    return main_scores(terms.of_rows(main_terms, prediction, y, "scores"))


def main_scores(rows: dict[str, Tensor]) -> dict[str, float]:
    calibrated = calibration.summed(rows.pop("tallies")).error
    means = {
        name: float(own.mean()) ** (0.5 if name == "rmse" else 1) for name, own in rows.items()
    }
    return means | {"calibration_error": calibrated}


def main_terms(prediction: Prediction, y: Any) -> dict[str, Tensor]:
    of_numbers = {"rmse": terms.squared_errors, "interval_coverage": _covered}
    specific: Any = {"accuracy": terms.hits} if prediction.is_classification else of_numbers
    named = {"log_likelihood": terms.log_densities, **specific}
    found = {name: term(prediction, y) for name, term in named.items()}
    return found | {"tallies": calibration.tallies(prediction, y, 15)}
