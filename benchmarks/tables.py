"""The default estimators on sixteen real tables, beside CatBoost, a linear model and RealMLP.

Name methods or tables to run only those. Each fit has one core, and two run at once.
"""

import sys
import warnings
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from joblib import Parallel, delayed
from scipy import stats
from sklearn.metrics import log_loss, root_mean_squared_error

from benchmarks.common import data_file, header, remembered, row
from benchmarks.table_peers import PEERS
from pyrobnn.estimators import BNNClassifier, BNNRegressor

# The default was developed on these, without the rows that the first fold tests.
DEVELOPED = (
    *("email", "rodents", "leaves", "mortgages"),
    *("hotel_rates", "ames", "doctor_visits", "personality_age"),
)
RIVALS = ("CatBoost", "stopped", "linear")
LARGE = 5000  # rows
LEVELS = (np.arange(50) + 0.5) / 50


def index() -> pd.DataFrame:
    return pd.read_csv(data_file("tabular/index.csv"), index_col="name")


def folds(name: str) -> range:
    return range(1 if name in DEVELOPED or index().rows[name] > LARGE else 3)


def split(name: str, fold: int) -> tuple[pd.DataFrame, np.ndarray, pd.DataFrame, np.ndarray]:
    """Every third row is tested. The files' rows are shuffled."""
    table = pd.read_csv(data_file(f"tabular/{name}.csv.gz"))
    x, y, is_test = table.iloc[:, :-1], table.iloc[:, -1].to_numpy(), table.index % 3 == fold
    y = np.unique(y, return_inverse=True)[1] if has_labels(name) else y.astype(float)
    return x[~is_test], y[~is_test], x[is_test], y[is_test]


def has_labels(name: str) -> bool:
    return index().task[name] == "classification"


def crps(quantiles: np.ndarray, y: np.ndarray) -> float:
    """Twice the quantile loss, averaged over `LEVELS`."""
    errors = y[:, None] - quantiles
    return 2 * np.maximum(LEVELS * errors, (LEVELS - 1) * errors).mean()


def measure(method: str, name: str, fold: int) -> dict[str, float]:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    (x, y, new, truth), is_label = split(name, fold), has_labels(name)
    if method == "pyrobnn":
        fitted: Any = (BNNClassifier if is_label else BNNRegressor)(random_state=0).fit(x, y)
        answer = fitted.predict_proba(new) if is_label else fitted.predict(new)
    else:
        answer = PEERS[method](x, y, new, is_label)
    if is_label:
        return {"loss": log_loss(truth, answer, labels=np.unique(y))}
    found = {}
    if method == "pyrobnn":
        found["crps"] = crps(fitted.predict_quantiles(new, LEVELS), truth)
    elif method == "NGBoost":
        answer, scale = answer
        found["crps"] = crps(stats.norm.ppf(LEVELS, answer[:, None], scale[:, None]), truth)
    return found | {"loss": root_mean_squared_error(truth, answer)}


def results(methods: list[str], names: list[str]) -> pd.DataFrame:
    runs = [
        (method, name, fold)
        for method in methods
        for name in names
        for fold in folds(name)
        if method != "NGBoost" or not has_labels(name)
    ]
    found = Parallel(n_jobs=1 if "--alone" in sys.argv else 2)(
        delayed(remembered)("tables/" + "-".join(map(str, run)), partial(measure, *run))
        for run in runs
    )
    return pd.DataFrame(found, pd.MultiIndex.from_tuples(runs)).groupby(level=[0, 1]).mean()


def report(found: pd.DataFrame, names: list[str]) -> None:
    losses, shown = found.loss.unstack(0), ["pyrobnn", *RIVALS, "RealMLP"]
    ratios = losses.div(losses[[*RIVALS]].min(axis=1), axis=0)
    header("Table", "Rows", *shown, "Ratio")
    for name in names:
        cells = (f"{loss:.4g}" for loss in losses.loc[name, shown])
        row(name, index().rows[name], *cells, f"{ratios.pyrobnn[name]:.3f}")
    header("Geometric mean ratio", *shown)
    is_developed = ratios.index.isin(DEVELOPED)
    for label, part in ("all", ...), ("developed", is_developed), ("others", ~is_developed):
        row(label, *(f"{mean:.3f}" for mean in stats.gmean(ratios[shown].to_numpy()[part])))
    header("CRPS", "pyrobnn", "NGBoost", "Ratio")
    for name, own in found.crps.unstack(0)[["pyrobnn", "NGBoost"]].dropna().iterrows():
        row(name, *(f"{score:.4g}" for score in own), f"{own.pyrobnn / own.NGBoost:.3f}")


if __name__ == "__main__":
    everyone = ["pyrobnn", *PEERS]
    methods = [method for method in everyone if method in sys.argv] or everyone
    names = [name for name in index().index if name in sys.argv] or [*index().index]
    found = results(methods, names)
    report(found, names) if methods == everyone else print(found.to_string())
