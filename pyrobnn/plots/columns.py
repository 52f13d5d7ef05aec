"""Plots of the tables that an estimator's `column_importance` and `column_effect` return."""

from typing import Any

from pyrobnn.core import checks
from pyrobnn.plots import style


def column_importance(importance: Any, *, most: int = 20, ax: Any = None) -> Any:
    """Plot each column's importance as a point, and its credible interval as a line.

    Args:
        importance: The table that an estimator's `column_importance` returned. If it covers several
            targets, pick one with `.loc`.
        most: How many of the most important columns to show. The default is 20.
        ax: The matplotlib axes to draw on. By default a new figure is made.

    Returns:
        The axes.

    Raises:
        TypeError: If `importance` is not such a table.
        ValueError: If it covers several targets.
    """
    if _checked(importance, "column_importance").index.nlevels > 1:
        raise ValueError("This is the importance for several targets; pick one, as with .loc[0].")
    shown = importance.nlargest(checks.count("most", most), "mean")[::-1]
    ax, places = style.axes(ax, (4.4, 1 + 0.22 * len(shown))), range(len(shown))
    ax.hlines(places, shown["lower"], shown["upper"], style.COLOURS[0])
    ax.plot(shown["mean"].to_numpy(), places, **style.line(0), linestyle="none")
    ax.set_yticks(places, [*map(str, shown.index)], parse_math=False)
    ax.set(xlim=(0, None), xlabel="spread of the prediction")
    return ax


def column_effect(effect: Any, *, ax: Any = None, legend: bool = True) -> Any:
    """Plot the average prediction at each value of one column, with its credible interval.

    Args:
        effect: The table that an estimator's `column_effect` returned. Each class or target gets a
            line.
        ax: The matplotlib axes to draw on. By default a new figure is made.
        legend: Whether to draw a legend of the classes or targets. The default is True.

    Returns:
        The axes.

    Raises:
        TypeError: If `effect` is not such a table.
    """
    index, ax = _checked(effect, "column_effect").index, style.axes(ax)
    outer = [*range(index.nlevels - 1)]
    groups = (
        effect.groupby(level=outer if outer[1:] else 0, sort=False) if outer else [("", effect)]
    )
    for number, (name, own) in enumerate(groups):
        values, look = own.index.get_level_values(-1), style.line(number) | {"label": str(name)}
        if values.dtype.kind in "fiuM":
            own = own.iloc[values.argsort()]
            places = values.sort_values().to_numpy()
            ax.fill_between(
                places, own["lower"], own["upper"], color=look["color"], alpha=0.2, lw=0
            )
        else:
            places, look["linestyle"] = range(len(own)), "none"
            ax.vlines(places, own["lower"], own["upper"], look["color"])
            labels = [*map(str, values)]
            ax.set_xticks(places, labels, rotation=45, ha="right", parse_math=False)
        ax.plot(places, own["mean"].to_numpy(), **look)
    ax.set_xlabel(str(index.names[-1]), parse_math=False)
    ax.set_ylabel("average probability" if "class" in index.names[:-1] else "average prediction")
    style.legend(ax, legend and bool(outer))
    return ax


def _checked(table: Any, method: str) -> Any:
    if not {"mean", "lower", "upper"} <= {*getattr(table, "columns", ())}:
        raise TypeError(
            f"This plots what an estimator's {method} returns; got {type(table).__name__}."
        )
    return table
