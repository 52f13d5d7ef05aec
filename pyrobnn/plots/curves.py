"""Plots that compare predictions with their targets."""

from typing import Any

from pyrobnn import evaluation
from pyrobnn.plots import style
from pyrobnn.plots.style import numbers
from pyrobnn.posterior import Prediction


def reliability(
    predictions: Any, y: Any, *, bins: int = 10, ax: Any = None, legend: bool = True
) -> Any:
    """Plot observed frequencies against stated probabilities, to check the calibration.

    The points of a calibrated prediction lie on the diagonal. For classes they show accuracy
    against confidence. For a numeric target they show the share of targets below each quantile
    against its level. The bars span one standard error each way (Wilson's interval).

    Args:
        predictions: One `Prediction`, a list of them, or a dict from a label to a `Prediction`.
        y: The targets of the predicted rows, with shape (rows, ...).
        bins: The number of bins of confidence, or of quantile levels. The default is 10.
        ax: The matplotlib axes to draw on. By default a new figure is made.
        legend: Whether to draw a legend. The default is True.

    Returns:
        The axes.

    Raises:
        TypeError: If `predictions` holds anything but predictions.
    """
    lines = list(style.series(predictions, Prediction))
    ax = style.axes(ax, (3.8, 3.6))
    ax.axline((0, 0), slope=1, color="0.6", lw=0.8, ls="--")
    for prediction, look in lines:
        points = evaluation.reliability(prediction, y, bins)
        stated, share, count = map(numbers, (points.stated, points.observed, points.counts))
        centre = (count * share + 0.5) / (count + 1)
        half_width = (count * share * (1 - share) + 0.25) ** 0.5 / (count + 1)
        ax.vlines(
            stated, centre - half_width, centre + half_width, look["color"], lw=0.8, alpha=0.6
        )
        ax.plot(stated, share, clip_on=False, **look)
    of_classes = lines[0][0].is_classification
    names = (
        ("confidence", "accuracy") if of_classes else ("quantile level", "share of targets below")
    )
    # No confidence is below chance.
    least = min(1 / p.probs.shape[-1] for p, _ in lines) if of_classes else 0
    ax.set(xlim=(least, 1), ylim=(0, 1), xlabel=names[0], ylabel=names[1], box_aspect=1)
    style.legend(ax, legend)
    return ax


def risk_coverage(
    predictions: Any, y: Any, *, uncertainty: Any = "total", ax: Any = None, legend: bool = True
) -> Any:
    """Plot the error against the share of rows kept, as the most uncertain rows are set aside.

    The error is the error rate for classes, and the mean squared error otherwise.

    Args:
        predictions: One `Prediction`, a list of them, or a dict from a label to a `Prediction`.
        y: The targets of the predicted rows, with shape (rows, ...).
        uncertainty: What the rows are ranked by: "total" (the default), "epistemic" or "aleatoric".
        ax: The matplotlib axes to draw on. By default a new figure is made.
        legend: Whether to draw a legend. The default is True.

    Returns:
        The axes.

    Raises:
        TypeError: If `predictions` holds anything but predictions.
    """
    lines = list(style.series(predictions, Prediction))
    ax = style.axes(ax)
    for prediction, look in lines:
        curve = evaluation.risk_coverage(prediction, y, uncertainty)
        ax.plot(numbers(curve.coverage), numbers(curve.risk), markevery=0.15, **look)
    risk = "error rate" if lines[0][0].is_classification else "mean squared error"
    ax.set(xlim=(0, 1), ylim=(0, None), xlabel="share of rows kept", ylabel=risk)
    style.legend(ax, legend)
    return ax
