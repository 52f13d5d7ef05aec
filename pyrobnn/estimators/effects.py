"""What each column does to a prediction, computed for every draw of the posterior."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from pyrobnn.core import checks
from pyrobnn.estimators.columns import Encoder
from pyrobnn.posterior import Prediction

_MOST_ROWS, _MOST_VALUES = 500, 25


class Explained(NamedTuple):
    table: pd.DataFrame
    encoder: Encoder
    predict: Callable[[np.ndarray], Prediction]
    classes: Any  # as `classes_`, or `None` for a regressor
    seed: int

    def some_rows(self) -> pd.DataFrame:
        return self.table.sample(min(len(self.table), _MOST_ROWS), random_state=self.seed)

    def prediction(self, numbers: np.ndarray) -> Prediction:
        return self.predict(self.encoder.features(torch.from_numpy(numbers)).numpy())

    def means(self, numbers: np.ndarray) -> np.ndarray:
        """(draws, rows, targets, classes), where a regressor has one class."""
        means = self.prediction(numbers).means.cpu().numpy()
        return means.reshape(*means.shape[:2], -1, 1 if self.classes is None else means.shape[-1])


def importance(model: Explained, mass: float) -> pd.DataFrame:
    """By the estimator of Jansen (1999), which swaps one column between two rows."""
    checks.fraction("mass", mass)
    if len(model.table) < 2:
        raise ValueError("column_importance compares rows, so X needs at least two.")
    numbers, sources = model.encoder.numbers(model.some_rows()), model.encoder.sources
    usual, others, spreads = model.means(numbers), np.roll(numbers, 1, axis=0), []
    for place, kind in enumerate(model.encoder.kinds):
        swapped = np.where(sources == place, others, numbers)
        change = usual - (usual if kind == "unused" else model.means(swapped))
        # What one class gains another loses, which would count twice.
        variance = np.square(change).sum(-1).mean(1) / (2 if model.classes is None else 4)
        spreads.append(np.sqrt(variance))
    weights = model.prediction(numbers[:1]).weights.numpy()
    index = pd.Index(model.encoder.names, name="column", tupleize_cols=False)
    tables = [
        _summary(draws, weights, mass, index).sort_values("mean", ascending=False, kind="stable")
        for draws in np.transpose(spreads)
    ]
    return tables[0] if len(tables) == 1 else pd.concat(dict(enumerate(tables)), names=["target"])


def effect(model: Explained, column: Hashable, values: Any, mass: float) -> pd.DataFrame:
    checks.fraction("mass", mass)
    if column not in model.encoder.names:
        raise ValueError(f"There is no column {column!r}; there are {model.encoder.names}.")
    place, rows = model.encoder.names.index(column), model.some_rows()
    cells = _typical_cells(model, place) if values is None else pd.Series(values)
    if cells.empty:
        raise ValueError(f"There are no values of the column {column!r} to try.")
    varied = rows.iloc[[0] * len(cells)].reset_index(drop=True)
    varied.isetitem(place, cells.reset_index(drop=True))
    if values is not None and model.encoder.kinds[place] == "category":
        model.encoder.require_known(place, cells)
    numbers, is_own = model.encoder.numbers(rows), model.encoder.sources == place
    tried = model.encoder.numbers(varied)
    means = np.stack([model.means(np.where(is_own, own, numbers)).mean(1) for own in tried], -1)
    weights, index = model.prediction(numbers[:1]).weights.numpy(), pd.Index(cells, name=column)
    labels: Any = model.classes if isinstance(model.classes, list) else [model.classes]
    tables = {
        (target, label): _summary(means[:, target, number], weights, mass, index)
        for target in range(means.shape[1])
        for number, label in enumerate([0] if model.classes is None else labels[target])
    }
    is_idle = {"target": means.shape[1] == 1, "class": model.classes is None}
    found = pd.concat(tables, names=[*is_idle]).rename_axis([*is_idle, None])
    found = found.droplevel([level for level in is_idle if is_idle[level]])
    return found.rename_axis([*found.index.names[:-1], column])


def _typical_cells(model: Explained, place: int) -> pd.Series:
    cells = model.table.iloc[:, place]
    if model.encoder.kinds[place] in ("category", "text", "unused"):
        counts = cells.value_counts()
        return pd.Series(counts[counts > 0].index[:_MOST_VALUES].tolist())
    numbers = model.encoder.numbers(model.table)[:, place]
    order = numbers.argsort()[: np.isfinite(numbers).sum()]
    if len(np.unique(numbers[order])) > _MOST_VALUES:
        order = order[np.linspace(0.01, 0.99, _MOST_VALUES).dot(len(order)).astype(int)]
    return cells.iloc[order[np.unique(numbers[order], return_index=True)[1]]]


def _summary(draws: np.ndarray, weights: np.ndarray, mass: float, index: pd.Index) -> pd.DataFrame:
    options: Any = {"weights": weights, "method": "inverted_cdf"}
    lower, upper = np.quantile(draws, [(1 - mass) / 2, (1 + mass) / 2], 0, **options)
    return pd.DataFrame({"mean": weights @ draws, "lower": lower, "upper": upper}, index)
