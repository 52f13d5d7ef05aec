"""Scores of a `Prediction` against its targets, which may be of any array type.

A `DataLoader` may take the place of the targets. A `Posterior` may then take the place of the
prediction, and is scored a few batches at a time.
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
    """Compute the mean log predictive density of the rows, which judges accuracy and uncertainty.

    Args:
        prediction: The `Prediction` of the test rows. If `y` is a `DataLoader`, this may be the
            `Posterior` itself, which is then scored a few batches at a time with seed 0.
        y: The targets, with shape (rows, ...), or a `DataLoader` of inputs and targets.

    Returns:
        The score, in nats for each row. Higher is better.

    Raises:
        TypeError: If a `Posterior` is given without a `DataLoader`.
        ValueError: If `y` has the wrong shape or an impossible value.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.randn(40, 3), torch.randn(40)
        >>> ensemble = pyrobnn.Ensemble(pyrobnn.BNN(torch.nn.Linear(3, 1)), 4)
        >>> posterior = ensemble.fit(x[:20], y[:20], num_steps=10, progress=False)
        >>> prediction, score = posterior.predict(x[20:]), pyrobnn.evaluation.log_likelihood
        >>> score(prediction, y[20:]) > score(prediction, y[20:] + 100)
        True
    """
    return float(terms.of_rows(terms.log_densities, prediction, y, "log_likelihood").mean())


def rmse(prediction: Scored, y: Any) -> float:
    """Compute the root mean squared error of the predictive mean, over all rows and outputs.

    Args:
        prediction: The `Prediction` of the test rows. If `y` is a `DataLoader`, this may be the
            `Posterior` itself, which is then scored a few batches at a time with seed 0.
        y: The targets, with shape (rows, ...), or a `DataLoader` of inputs and targets.

    Returns:
        The error, in the target's units. Lower is better.

    Raises:
        TypeError: If a `Posterior` is given without a `DataLoader`.
        ValueError: If the target is a class, or `y` has the wrong shape or an impossible value.
    """
    return float(terms.of_rows(terms.squared_errors, prediction, y, "rmse").mean().sqrt())


def accuracy(prediction: Scored, y: Any) -> float:
    """Compute the share of labels that equal the most probable class.

    Args:
        prediction: The `Prediction` of the test rows. If `y` is a `DataLoader`, this may be the
            `Posterior` itself, which is then scored a few batches at a time with seed 0.
        y: The class labels, with shape (rows, ...), or a `DataLoader` of inputs and labels.

    Returns:
        A number from 0 to 1. Higher is better.

    Raises:
        TypeError: If a `Posterior` is given without a `DataLoader`.
        ValueError: If the target is numeric, or `y` has the wrong shape or an impossible value.
    """
    return float(terms.of_rows(terms.hits, prediction, y, "accuracy").mean())


def brier_score(prediction: Scored, y: Any) -> float:
    """Compute the mean squared distance between the class probabilities and the one-hot label.

    The squares are summed over the classes. For two classes the sum is halved, as in scikit-learn,
    which gives (p - y)² for a label y of 0 or 1 and a probability p of a 1.

    Args:
        prediction: The `Prediction` of the test rows. If `y` is a `DataLoader`, this may be the
            `Posterior` itself, which is then scored a few batches at a time with seed 0.
        y: The class labels, with shape (rows, ...), or a `DataLoader` of inputs and labels.

    Returns:
        The score. Lower is better, and 0 is best.

    Raises:
        TypeError: If a `Posterior` is given without a `DataLoader`.
        ValueError: If the target is numeric, or `y` has the wrong shape or an impossible value.
    """
    return float(terms.of_rows(terms.brier, prediction, y, "brier_score").mean())


def crps(prediction: Scored, y: Any) -> float:
    """Compute the continuous ranked probability score, an absolute error for distributions.

    For a target y and two independent values Y and Y' from its predictive distribution, it is

        E |Y - y| - E |Y - Y'| / 2

    It is exact for a mixture of up to 512 Gaussian draws. Otherwise it is estimated from a fixed
    set of 4,000 samples.

    Args:
        prediction: The `Prediction` of the test rows. If `y` is a `DataLoader`, this may be the
            `Posterior` itself, which is then scored a few batches at a time with seed 0.
        y: The targets, with shape (rows, ...), or a `DataLoader` of inputs and targets.

    Returns:
        The mean over rows and outputs, in the target's units. Lower is better, and 0 is best.

    Raises:
        TypeError: If a `Posterior` is given without a `DataLoader`.
        ValueError: If the target is a class, or `y` has the wrong shape or an impossible value.
    """
    return float(terms.of_rows(terms.crps, prediction, y, "crps").mean())


def interval_coverage(prediction: Scored, y: Any, mass: float = 0.9) -> float:
    """Compute the share of targets inside their central predictive intervals, ends included.

    Args:
        prediction: The `Prediction` of the test rows. If `y` is a `DataLoader`, this may be the
            `Posterior` itself, which is then scored a few batches at a time with seed 0.
        y: The targets, with shape (rows, ...), or a `DataLoader` of inputs and targets.
        mass: The probability that the central interval holds, strictly between 0 and 1. The default
            is 0.9.

    Returns:
        A number from 0 to 1, which should be close to `mass`.

    Raises:
        TypeError: If a `Posterior` is given without a `DataLoader`.
        ValueError: If the target is a class, or `y` has the wrong shape or an impossible value.
    """
    covered = partial(_covered, mass=mass)
    return float(terms.of_rows(covered, prediction, y, "interval_coverage").mean())


def _covered(prediction: Prediction, y: Any, mass: float = 0.9) -> Tensor:
    return terms.inside(prediction.interval(mass), prediction.aligned(y))


def interval_width(prediction: Prediction, mass: float = 0.9) -> float:
    """Compute the mean length of the central predictive intervals. It needs no targets.

    Args:
        prediction: The `Prediction` of the rows.
        mass: The probability that the central interval holds, strictly between 0 and 1. The default
            is 0.9.

    Returns:
        The length, in the target's units. At the same coverage, shorter is better.

    Raises:
        TypeError: If a `Posterior` is given.
        ValueError: If the target is a class.
    """
    terms.require_predictions("interval_width", prediction)
    lower, upper = prediction.interval(mass)
    return float(precise(upper - lower).mean())


def calibration_error(prediction: Scored, y: Any, bins: int = 15) -> float:
    """Measure how far the stated probabilities are from the observed frequencies.

    For classes this is the expected calibration error (Guo et al. 2017). The rows are binned by the
    probability of their most probable class. The gap between that probability and the accuracy is
    then averaged over the bins, weighted by their sizes.

    For a numeric target it is the mean, over evenly spaced levels q, of the gap between q and the
    share of targets below their q-quantile. For counts, the probability of each value is spread
    evenly over its step in the CDF.

    Args:
        prediction: The `Prediction` of the test rows. If `y` is a `DataLoader`, this may be the
            `Posterior` itself, which is then scored a few batches at a time with seed 0.
        y: The targets, with shape (rows, ...), or a `DataLoader` of inputs and targets.
        bins: The number of equally wide bins, or of quantile levels. The default is 15.

    Returns:
        A number from 0 to 1. Lower is better.

    Raises:
        TypeError: If a `Posterior` is given without a `DataLoader`.
        ValueError: If `y` has the wrong shape or an impossible value.
    """
    tallies = partial(calibration.tallies, bins=bins)
    return calibration.summed(terms.of_rows(tallies, prediction, y, "calibration_error")).error


def ood_auroc(
    familiar: Prediction,
    unfamiliar: Prediction,
    uncertainty: Literal["epistemic", "total"] = "epistemic",
) -> float:
    """Measure how well the uncertainty tells out-of-distribution rows from familiar ones.

    The result is the area under the ROC curve: the probability that an unfamiliar row is more
    uncertain than a familiar one. This needs scikit-learn.

    Args:
        familiar: The `Prediction` of test rows that are like the training rows.
        unfamiliar: The `Prediction` of rows that are unlike them.
        uncertainty: "epistemic", the default, or "total". The total is the entropy for classes, and
            the variance otherwise.

    Returns:
        A number from 0 to 1, where 0.5 is chance and 1 is perfect separation.

    Raises:
        TypeError: If a `Posterior` is given in place of a prediction.
    """
    from sklearn.metrics import roc_auc_score

    terms.require_predictions("ood_auroc", familiar, unfamiliar)
    values = [terms.uncertainty(p, uncertainty) for p in (familiar, unfamiliar)]
    labels = [0] * len(values[0]) + [1] * len(values[1])
    return float(roc_auc_score(labels, torch.cat(values).cpu().numpy()))


def scores(prediction: Scored, y: Any) -> dict[str, float]:
    """Compute the main scores for this kind of target.

    `compare` gives more scores, with standard errors.

    Args:
        prediction: The `Prediction` of the test rows. If `y` is a `DataLoader`, this may be the
            `Posterior` itself, which is then scored a few batches at a time with seed 0.
        y: The targets, with shape (rows, ...), or a `DataLoader` of inputs and targets.

    Returns:
        A dict of floats with `log_likelihood` and `calibration_error`. For classes it also has
        `accuracy`. For a numeric target it also has `rmse`, and the `interval_coverage` of 90%
        intervals.

    Raises:
        TypeError: If a `Posterior` is given without a `DataLoader`.
        ValueError: If `y` has the wrong shape or an impossible value.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.randn(40, 3), torch.randn(40)
        >>> ensemble = pyrobnn.Ensemble(pyrobnn.BNN(torch.nn.Linear(3, 1)), 4)
        >>> posterior = ensemble.fit(x[:20], y[:20], num_steps=10, progress=False)
        >>> list(pyrobnn.evaluation.scores(posterior.predict(x[20:]), y[20:]))
        ['log_likelihood', 'rmse', 'interval_coverage', 'calibration_error']
    """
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
