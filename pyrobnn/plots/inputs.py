"""Plots of the uncertainty over one or two inputs."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch

from pyrobnn.core import checks
from pyrobnn.evaluation import calibration, terms
from pyrobnn.plots import style
from pyrobnn.plots.style import numbers
from pyrobnn.posterior import Posterior, Prediction


def predictive_bands(
    posterior: Posterior | Prediction,
    x: Any,
    *,
    data: Sequence[Any] | None = None,
    mass: float = 0.95,
    output: int = 0,
    color: Any = None,
    label: str | None = None,
    ax: Any = None,
    legend: bool = True,
    **kwargs: Any,
) -> Any:
    """Plot the predictive mean and interval of a numeric target along one input.

    The outer band is the central predictive interval. The inner band shows the epistemic part: it
    is that interval shrunk towards the mean by the ratio of the epistemic standard deviation to the
    total one.

    Args:
        posterior: The posterior of a model with one input. For a slice through several inputs, pass
            the `Prediction` of the slice's rows instead.
        x: The input, with shape (rows, 1) or (rows,). With a `Prediction`, it is the column that
            varies, and only gives the rows their horizontal positions.
        data: A pair (x, y) of observations to draw as points. By default none are drawn.
        mass: The probability that the outer band holds. The default is 0.95.
        output: Which output to plot, if there are several. The default is 0.
        color: A matplotlib colour for the line and both bands, to tell overlaid methods apart. By
            default the inner band is blue and the outer one orange.
        label: The line's name in the legend. By default the legend names the mean and the two
            bands.
        ax: The matplotlib axes to draw on. By default a new figure is made.
        legend: Whether to draw a legend. The default is True.
        **kwargs: The options of `Posterior.predict` (`num_samples`, `site`, `resample`,
            `chunk_size`, `seed` and `compile`), and the model's keyword arguments.

    Returns:
        The axes.

    Raises:
        ValueError: If the target is a class, `x` has several columns or the wrong number of rows,
            or `output` is out of range.

    Examples:
        >>> import torch, pyrobnn
        >>> x = torch.linspace(-3, 3, 20)[:, None]
        >>> prior = pyrobnn.prior_predictive(pyrobnn.BNN(torch.nn.Linear(1, 1)), x, num_samples=10)
        >>> ax = pyrobnn.plots.predictive_bands(prior, x, label="prior")
        >>> ax.get_legend_handles_labels()[1]
        ['prior']
    """
    places = _column(x, "x")
    prediction = posterior
    if not isinstance(prediction, Prediction):
        prediction = calibration.require_posterior(prediction).predict(x, **kwargs)
    ends = prediction.interval(mass)
    if len(places) != len(ends[0]):
        raise ValueError(f"x has {len(places)} rows, but the prediction has {len(ends[0])}.")
    outputs = ends[0][0].numel()
    checks.one_of("output", output, range(outputs))
    share = (prediction.epistemic / prediction.variance).nan_to_num(0.0).sqrt()
    order = places.argsort()
    mean, share, lower, upper = (
        numbers(part).reshape(-1, outputs)[order, output]
        for part in (prediction.mean, share, *ends)
    )
    ax, places = style.axes(ax), places[order]
    main, noise = (style.COLOURS[0], style.COLOURS[4]) if color is None else (color, color)
    names = (None, None) if label else ("epistemic part", f"aleatoric part, to {100 * mass:g}%")
    inner = [mean + share * (end - mean) for end in (lower, upper)]
    ax.fill_between(places, *inner, color=main, alpha=0.4, lw=0, label=names[0])
    for near, far, name in zip(inner, (lower, upper), (names[1], None), strict=True):
        alpha = 0.35 if color is None else 0.15
        ax.fill_between(places, near, far, color=noise, alpha=alpha, lw=0, label=name)
    ax.plot(places, mean, color=main, lw=1.4, label=label or "mean")
    if data is not None:
        inputs = _column(data[0], "data's x")
        ax.plot(inputs, numbers(data[1]).reshape(len(inputs), -1)[:, output], "k.", ms=2.5)
    ax.margins(x=0)
    ax.set(xlabel="x", ylabel="y")
    style.legend(ax, legend)
    return ax


def uncertainty_map(
    posterior: Posterior,
    xlim: tuple[float, float],
    ylim: tuple[float, float],
    *,
    uncertainty: Literal["epistemic", "aleatoric", "total"] = "epistemic",
    data: Sequence[Any] | None = None,
    resolution: int = 80,
    vmax: float | None = None,
    ax: Any = None,
    colorbar: bool = True,
    **kwargs: Any,
) -> Any:
    """Plot the uncertainty of a model with two inputs over a rectangle of their values.

    The shade is in nats of entropy for classes, and is a standard deviation otherwise.

    Args:
        posterior: The posterior of a model whose input has shape (rows, 2).
        xlim: The lowest and highest value of the first input.
        ylim: The lowest and highest value of the second input.
        uncertainty: "epistemic" (the default), "aleatoric" or "total".
        data: A pair (x, y) of observations to draw as points, coloured by class for a classifier.
            By default none are drawn.
        resolution: The number of grid points along each axis. The default is 80.
        vmax: The uncertainty that is drawn darkest. Give several maps the same value to put them on
            one scale. The default is the largest value in the map.
        ax: The matplotlib axes to draw on. By default a new figure is made.
        colorbar: Whether to draw the colour bar and the legend of classes. The default is True.
        **kwargs: The options of `Posterior.predict` (`num_samples`, `site`, `resample`,
            `chunk_size`, `seed` and `compile`), and the model's keyword arguments.

    Returns:
        The axes.

    Raises:
        TypeError: If `posterior` is not a `Posterior`.
    """
    count = checks.count("resolution", resolution, minimum=2)
    across, up = (torch.linspace(*limits, count, dtype=torch.float64) for limits in (xlim, ylim))
    grid = torch.cartesian_prod(across, up)
    prediction = calibration.require_posterior(posterior).predict(grid, **kwargs)
    values = terms.uncertainty(prediction, uncertainty).reshape(count, count).T
    of_classes = prediction.is_classification
    ax = style.axes(ax)
    image = ax.pcolormesh(
        *map(numbers, (across, up, values if of_classes else values.sqrt())),
        cmap="Greys",
        vmin=0,
        vmax=vmax,
        shading="gouraud",
        rasterized=True,
    )
    if colorbar:
        unit = "entropy (nats)" if of_classes else "standard deviation"
        ax.figure.colorbar(image, ax=ax, label=f"{uncertainty} {unit}")
    if data is not None:
        points = numbers(data[0])
        labels = numbers(data[1]).reshape(len(points), -1)[:, 0] * of_classes
        for index in np.unique(labels).astype(int):
            look = {"c": style.line(index)["color"], "label": index if of_classes else None}
            ax.scatter(*points[labels == index].T, s=12, edgecolors="w", linewidths=0.3, **look)
        style.legend(ax, colorbar, title="class", frameon=True, loc="upper right")
    ax.set(xlim=xlim, ylim=ylim, xlabel="$x_1$", ylabel="$x_2$")
    return ax


def _column(value: Any, name: str) -> np.ndarray:
    array = numbers(value, name)
    if not array.ndim or array.size != len(array):
        raise ValueError(
            f"{name} must hold one input; got shape {array.shape}. For a slice through several, "
            "pass posterior.predict(rows) and the one column that varies."
        )
    return array.reshape(-1)
