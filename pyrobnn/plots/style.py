"""The look that the plots share. It changes no setting of matplotlib's."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pyrobnn.core.data import as_tensor
from pyrobnn.evaluation.comparison import named

# Of Okabe and Ito, which stay apart for colour-blind readers; markers do that in grey.
COLOURS: tuple[str, ...] = (
    "#0072B2",
    "#D55E00",
    "#009E73",
    "#CC79A7",
    "#E69F00",
    "#56B4E9",
    "#000000",
)
COLOURS += ("#8C8C8C", "#882255", "#999933")  # two of Tol's make it ten, for digits
_MARKERS = "os^Dv<>PX*h"


def axes(ax: Any, size: tuple[float, float] = (4.4, 3.3)) -> Any:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=size, layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def line(index: int) -> dict[str, Any]:
    colour, marker = COLOURS[index % len(COLOURS)], _MARKERS[index % len(_MARKERS)]
    return {"color": colour, "marker": marker, "markersize": 3.5, "linewidth": 1.3}


def series(given: Any, kind: type) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Each item of a dict or list, or a lone one, with the style of its line."""
    is_lone = not isinstance(given, Mapping | list | tuple)
    for index, (name, item) in enumerate(named(given, (kind,)).items()):
        yield item, {**line(index), "label": None if is_lone else name}


def legend(ax: Any, wanted: bool = True, **options: Any) -> None:
    if wanted and ax.get_legend_handles_labels()[0]:
        ax.legend(**{"frameon": False, "fontsize": "small", **options})


def numbers(value: Any, name: str = "data") -> np.ndarray:
    return as_tensor(value, name).detach().cpu().double().numpy()
