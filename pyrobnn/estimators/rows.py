"""Training rows with their targets and weights."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.utils import check_array

from pyrobnn.errors import warn
from pyrobnn.estimators import targets

Targets = list[tuple[str, pd.Series]]

_ROWS_TO_REPEAT = 10_000  # beyond twice the table's own
_USUAL_WEIGHTS = 0.5, 2.0  # their mean


class Rows(NamedTuple):
    table: pd.DataFrame
    targets: Targets
    weights: np.ndarray  # all positive
    is_original: np.ndarray  # false for a repeat that stands for a weight

    @classmethod
    def of(cls, table: pd.DataFrame, y: Any, sample_weight: Any, estimator: str) -> "Rows":
        """A row of weight w counts as w rows, so small whole weights become repeats."""
        ones = np.ones(len(table))
        rows = cls(table, targets.columns_of(y, len(table), estimator), ones, ones > 0)
        if sample_weight is None:
            return rows
        weights, places = _checked(sample_weight, len(table)), np.arange(len(table))
        is_whole = not (weights % 1).any()
        if is_whole and weights.sum() <= 2 * len(table) + _ROWS_TO_REPEAT:
            return rows.taken(places.repeat(weights.astype(int)))
        rows = rows._replace(weights=weights).taken(places[weights > 0])
        if not is_whole and not _USUAL_WEIGHTS[0] <= rows.weights.mean() <= _USUAL_WEIGHTS[1]:
            warn(
                f"sample_weight makes {len(rows.table):,} rows count as {weights.sum():,.6g}, "
                "which changes the uncertainty. If the weights only say which rows matter more, "
                "divide them by their mean."
            )
        return rows

    def taken(self, places: np.ndarray) -> "Rows":
        """`places` are in rising order."""
        own = [(name, column.iloc[places]) for name, column in self.targets]
        return Rows(
            self.table.iloc[places], own, self.weights[places], np.diff(places, prepend=-1) > 0
        )

    def copied(self) -> "Rows":
        """The caller may fill the same arrays with the next rows."""
        own = [(name, column.copy()) for name, column in self.targets]
        return Rows(self.table.copy(), own, self.weights.copy(), self.is_original)

    def followed_by(self, new: "Rows") -> "Rows":
        table = pd.concat([self.table, new.table.set_axis(self.table.columns, axis=1)])
        # pandas forgets that codes are categories when two parts have different ones.
        for place, dtype in enumerate(self.table.dtypes):
            if isinstance(dtype, pd.CategoricalDtype):
                table.isetitem(place, table.iloc[:, place].astype("category"))
        pairs = zip(self.targets, new.targets, strict=True)
        own = [(name, pd.concat([first, second])) for (name, first), (_, second) in pairs]
        weights = np.r_[self.weights, new.weights]
        return Rows(table, own, weights, np.r_[self.is_original, new.is_original])


def _checked(sample_weight: Any, rows: int) -> np.ndarray:
    given = np.full(rows, sample_weight) if np.isscalar(sample_weight) else sample_weight
    weights: np.ndarray = check_array(
        given, ensure_2d=False, dtype=float, ensure_non_negative=True, input_name="sample_weight"
    )
    if weights.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"X has {rows} rows, but sample_weight has shape {weights.shape}.")
    if not weights.any():
        raise ValueError("Every sample_weight is zero, so there is nothing to fit.")
    return weights.ravel()
