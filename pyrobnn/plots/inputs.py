"""Uncertainty over a space of one or two inputs."""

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
    """The mean and the central interval of `mass` along one input `x`, over `data` = (x, y).

    The inner band is that interval, shrunk towards the mean by the epistemic share of the standard
    deviation. With a `Prediction`, `x` only places its rows. To overlay methods, give each a
    `color` and a `label`. Other keywords go to `predict`.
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
    """Entropy, or standard deviation, over a rectangle of two inputs, under `data` = (x, y).

    Give several maps one `vmax` to put them on one scale. Other keywords go to `predict`.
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
