"""Seconds for one default fit on all cores, once its native code is in the cache."""

import time
import warnings
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.datasets import make_classification, make_friedman1

from benchmarks.common import header, remembered, row
from pyrobnn.estimators import BNNClassifier, BNNRegressor

TASKS = ("regression", "skewed regression", "three classes", "mixed columns")


def problem(task: str, rows: int) -> tuple[Any, Any, np.ndarray]:
    random = np.random.default_rng(0)
    if task == "three classes":
        options = {"n_classes": 3, "n_informative": 5, "random_state": 0}
        return BNNClassifier, *make_classification(rows, 10, **options)
    x, y = make_friedman1(rows, 30 if task == "mixed columns" else 10, noise=1, random_state=0)
    if task == "skewed regression":  # which is fitted again, with the mixture
        return BNNRegressor, x, y + random.exponential(5, rows)
    table = pd.DataFrame(x).add_prefix("number ")
    for levels in (3, 5, 8, 12, 300) if task == "mixed columns" else ():
        codes = random.integers(levels, size=rows)
        table[f"one of {levels}"] = pd.Categorical(codes)
        y = y + random.normal(size=levels)[codes]
    return BNNRegressor, table, y


def seconds(task: str, rows: int) -> float:
    kind, x, y = problem(task, rows)
    kind(effort=0.5 if rows <= 1000 else 0.04, random_state=0).fit(x, y)  # fills the cache
    times = []
    for _ in range(3 if rows <= 1000 else 1):
        start = time.perf_counter()
        kind(random_state=0).fit(x, y)
        times.append(time.perf_counter() - start)
    return float(np.median(times))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    header("Rows", *TASKS)
    for count in (1000, 50_000):
        runs = (remembered(f"fits/{t}-{count}", partial(seconds, t, count)) for t in TASKS)
        row(f"{count:,}", *(f"{took:.1f}" for took in runs))
