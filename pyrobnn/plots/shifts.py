"""Plots of the result of `evaluation.shift_response`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pyrobnn.core import checks
from pyrobnn.evaluation import ShiftResponse, shifted
from pyrobnn.plots import style
from pyrobnn.plots.style import numbers

_AXES = {
    "rotation": "rotation (degrees)",
    "translation": "translation (pixels)",
    "scaling": "scale",
}
_QUANTITIES = {"entropy": "entropy (nats)", "epistemic": "mutual information (nats)"}
_THUMBNAILS = 7
_VISIBLE = 0.15  # a class that never reaches this probability stays grey


def shift_curves(
    responses: Any, quantity: str = "entropy", *, ax: Any = None, legend: bool = True
) -> Any:
    """Plot the mean of a quantity over the images against the amount of a shift.

    A band shows one standard error each way.

    Args:
        responses: One `ShiftResponse`, a list of them, or a dict from a label to a `ShiftResponse`.
        quantity: "entropy" (the default), "epistemic", "confidence", "accuracy" or
            "log_likelihood". The last two need a response that was computed with labels.
        ax: The matplotlib axes to draw on. By default a new figure is made.
        legend: Whether to draw a legend. The default is True.

    Returns:
        The axes.

    Raises:
        TypeError: If `responses` holds anything but results of `shift_response`.
        ValueError: If the responses are of different shifts, or do not have the quantity.
    """
    lines = list(style.series(responses, ShiftResponse))
    if len(shifts := {response.shift for response, _ in lines}) > 1:
        raise ValueError(f"One plot shows one shift; these are of {sorted(shifts)}.")
    ax = style.axes(ax)
    for response, look in lines:
        if quantity in ("accuracy", "log_likelihood") and response.accuracy is None:
            raise ValueError(f"The {quantity} needs labels: shift_response(posterior, x, labels).")
        checks.one_of("quantity", quantity, list(response.curves))
        amounts, values = _in_order(response, getattr(response, quantity))
        values = values.reshape(len(values), -1)
        mean, error = values.mean(1), values.std(1) / max(values.shape[1] - 1, 1) ** 0.5
        ax.fill_between(amounts, mean - error, mean + error, color=look["color"], alpha=0.2, lw=0)
        ax.plot(amounts, mean, **look)
    _label_amounts(ax, shifts.pop())
    ax.set_ylabel(_QUANTITIES.get(quantity, quantity.replace("_", "-")))
    style.legend(ax, legend)
    return ax


def shift_probabilities(
    response: ShiftResponse,
    row: int = 0,
    *,
    class_names: Sequence[str] | None = None,
    ax: Any = None,
    thumbnails: bool = True,
) -> Any:
    """Plot the class probabilities of one image against the amount of a shift.

    Classes that never reach a probability of 0.15 are drawn in grey, without a name.

    Args:
        response: The result of `evaluation.shift_response`.
        row: The position of the image among those of the response. The default is 0.
        class_names: The name of each class. By default the classes are numbered.
        ax: The matplotlib axes to draw on. By default a new figure is made.
        thumbnails: Whether to draw small pictures of the shifted image above the curves. The
            default is True.

    Returns:
        The axes.

    Raises:
        ValueError: If `row` is out of range.
    """
    if not -len(response.images) <= row < len(response.images):
        raise ValueError(f"row is {row}, but the response has {len(response.images)} images.")
    amounts, probs = _in_order(response, response.probs[:, row])
    probs = probs.reshape(len(probs), -1)
    ax = style.axes(ax)
    for index, curve in enumerate(probs.T):
        if curve.max() < _VISIBLE:
            ax.plot(amounts, curve, color="0.8", lw=0.8, zorder=1)
        else:
            name = index if class_names is None else class_names[index]
            (line,) = ax.plot(amounts, curve, label=name, **style.line(index))
            peak, look = (amounts[curve.argmax()], curve.max()), {"color": line.get_color()}
            ax.annotate(name, peak, (0, 3), textcoords="offset points", ha="center", **look)
    _label_amounts(ax, response.shift)
    ax.set(ylim=(-0.02, 1.32 if thumbnails else 1.1), ylabel="probability")
    ax.set_yticks(np.linspace(0, 1, 6))
    ax.spines["left"].set_bounds(0, 1)
    if thumbnails:
        spaced = np.geomspace if response.shift == "scaling" else np.linspace
        count = min(_THUMBNAILS, len(amounts))
        _add_thumbnails(ax, response, row, spaced(amounts[0], amounts[-1], count))
    return ax


def _in_order(response: ShiftResponse, values: Any) -> tuple[np.ndarray, np.ndarray]:
    amounts = numbers(response.amounts)
    return np.sort(amounts), numbers(values)[amounts.argsort()]


def _label_amounts(ax: Any, shift: str) -> None:
    ax.set_xlabel(_AXES[shift])
    if shift == "scaling":
        ax.set_xscale("log", base=2)
        ax.xaxis.set_major_formatter("{x:g}")


def _add_thumbnails(ax: Any, response: Any, row: int, amounts: np.ndarray) -> None:
    from matplotlib.offsetbox import AnnotationBbox, OffsetImage

    image = response.images[row][None]
    low, span = float(image.min()), float(image.max() - image.min()) or 1.0
    for amount in amounts:
        moved = numbers(shifted(image, response.shift, amount, fill=response.fill)[0])
        planes = ((moved.reshape(-1, *moved.shape[-2:]) - low) / span).clip(0, 1)
        pixels = np.moveaxis(planes, 0, -1) if len(planes) == 3 else planes.mean(0)
        picture = OffsetImage(pixels, zoom=18 / max(moved.shape[-2:]), cmap="gray")
        picture.get_children()[0].set_clim(0, 1)  # type: ignore[attr-defined]
        ax.add_artist(AnnotationBbox(picture, (amount, 1.22), frameon=False))
    ax.margins(x=0.07)
