"""The default estimators on tables as pandas reads them, beside two of scikit-learn's models."""

import time
import warnings
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import stats
from sklearn import datasets
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import BayesianRidge, LogisticRegression
from sklearn.model_selection import KFold

from benchmarks.common import data_file, header, remembered, row
from pyrobnn.estimators import BNNClassifier, BNNRegressor

FOLDS = 3
# Each table's target, and whether that is a label.
FILES = {
    "penguins": ("body_mass_g", False),
    "auto_mpg": ("mpg", False),
    "airquality": ("Ozone", False),
    "mcycle": ("accel", False),
    "penguins_raw": ("Sex", True),
    "titanic": ("survived", True),
}
SHIPPED = {"diabetes": False, "breast_cancer": True, "digits": True}


def table(name: str) -> tuple[pd.DataFrame, pd.Series, bool]:
    if name in SHIPPED:
        x, y = getattr(datasets, f"load_{name}")(return_X_y=True, as_frame=True)
        return x, y, SHIPPED[name]
    target, is_label = FILES[name]
    rows = pd.read_csv(data_file(f"tables/{name}.csv")).dropna(subset=target)
    return rows.drop(columns=[target, "rownames"], errors="ignore"), rows[target], is_label


def log_likelihoods(fitted: Any, x: Any, y: Any, x_test: Any, y_test: Any) -> list[np.ndarray]:
    """Ours, a linear model's and a forest's, which get our encoding of the table."""
    inputs, test_inputs = fitted.encode(x), fitted.encode(x_test)
    if isinstance(fitted, BNNClassifier):
        peers = LogisticRegression(max_iter=1000), RandomForestClassifier(300, random_state=0)
        probs = [peer.fit(inputs, y).predict_proba(test_inputs) for peer in peers]
        own = np.arange(len(y_test)), np.searchsorted(fitted.classes_, y_test)
        return [np.log(p[own].clip(1e-6)) for p in (fitted.predict_proba(x_test), *probs)]
    forest = RandomForestRegressor(300, oob_score=True, random_state=0).fit(inputs, y)
    return [
        fitted.predict_dist(x_test).log_prob(y_test).numpy(),
        stats.norm.logpdf(y_test, *BayesianRidge().fit(inputs, y).predict(test_inputs, True)),
        stats.norm.logpdf(y_test, forest.predict(test_inputs), np.std(y - forest.oob_prediction_)),
    ]


def measure(name: str) -> list[float]:
    (x, y, is_label), found, seconds = table(name), [], 0.0
    for train, test in KFold(FOLDS, shuffle=True, random_state=0).split(x):
        parts, start = (x.iloc[train], y.iloc[train]), time.perf_counter()
        fitted = (BNNClassifier if is_label else BNNRegressor)(random_state=0).fit(*parts)
        seconds += (time.perf_counter() - start) / FOLDS
        found.append(log_likelihoods(fitted, *parts, x.iloc[test], y.iloc[test]))
    return [*np.concatenate(found, 1).mean(1), seconds]


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("once")
    header("Table", "pyrobnn", "Linear", "Forest", "Seconds")
    for label in (*FILES, *SHIPPED):
        *scores, took = remembered(f"tables/{label}", partial(measure, label))
        row(label, *(f"{score:.3f}" for score in scores), f"{took:.0f}")
