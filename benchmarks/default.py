"""The default regressor on the standard splits, beside NGBoost and a Gaussian process.

Name methods or data sets to run only those. With --develop, only splits 0 and 1 are used.
"""

import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from joblib import Parallel, delayed
from scipy import stats
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from benchmarks.common import header, load, remembered, row, with_error
from benchmarks.table_peers import ngboost_normal
from benchmarks.uci import PUBLISHED_VMG
from pyrobnn.estimators import BNNRegressor

BEST_PUBLISHED = dict(
    zip(PUBLISHED_VMG, (-2.27, -2.72, -0.53, 1.35, 7.31, -2.60, -2.47, -0.87, -0.16), strict=True)
)
MOST_ROWS_OF_A_GP, MOST_GRADES = 2000, 10

# Each row's log density and mean, and the ends of its 90% interval.
Answers = tuple[np.ndarray, ...]


def of_normal(loc: np.ndarray, scale: np.ndarray, y: np.ndarray) -> Answers:
    normal = stats.norm(loc, scale)
    return normal.logpdf(y), loc, *normal.interval(0.9)


def ours(x: np.ndarray, y: np.ndarray, x_test: np.ndarray, y_test: np.ndarray) -> Answers:
    found = BNNRegressor(random_state=0).fit(x, y).predict_dist(x_test)
    answers = [found.log_prob(y_test), found.mean, *found.interval(0.9)]
    if len(grades := np.unique(y)) <= MOST_GRADES:  # a density may sum to more than one over them
        densities = torch.stack([found.log_prob(0 * y_test + grade) for grade in grades])
        answers.append(answers[0] - densities.logsumexp(0))
    return tuple(own.numpy() for own in answers)


def ngboost(x: np.ndarray, y: np.ndarray, x_test: np.ndarray, y_test: np.ndarray) -> Answers:
    return of_normal(*ngboost_normal(x, y, x_test), y_test)


def gaussian_process(
    x: np.ndarray, y: np.ndarray, x_test: np.ndarray, y_test: np.ndarray
) -> Answers:
    """Matérn 5/2 with a length for each column, at the maximum of the marginal likelihood."""
    scaler = StandardScaler().fit(x)
    inputs, new = (torch.tensor(scaler.transform(rows)) for rows in (x, x_test))
    targets, identity = torch.tensor(stats.zscore(y)), torch.eye(len(x))
    logs = torch.tensor([0.0, -2.0] + [1.0] * x.shape[1], dtype=torch.float64, requires_grad=True)

    def kernel(rows: Tensor) -> Tensor:
        lengths = logs[2:].clamp(-3, 8).exp()
        distance = 5**0.5 * torch.cdist(rows / lengths, inputs / lengths)
        return logs[0].clamp(max=10).exp() * (1 + distance + distance**2 / 3) * (-distance).exp()

    def noise() -> Tensor:
        return logs[1].clamp(max=1).exp() + 1e-5

    def loss() -> Tensor:
        covariance = kernel(inputs) + noise() * identity
        root = torch.linalg.cholesky(covariance.detach())
        precision = torch.cholesky_inverse(root)
        weights, logs.grad = precision @ targets, None
        covariance.backward((precision - weights.outer(weights)) / 2)
        return targets @ weights / 2 + root.diagonal().log().sum()

    options = {"max_iter": 40, "tolerance_change": 1e-3, "line_search_fn": "strong_wolfe"}
    torch.optim.LBFGS([logs], **options).step(loss)
    with torch.no_grad():
        gains = torch.linalg.solve(kernel(inputs) + noise() * identity, kernel(new).T).T
        variance = logs[0].clamp(max=10).exp() + noise() - (gains * kernel(new)).sum(1)
    loc, scale = (gains @ targets).numpy(), variance.sqrt().numpy()
    return of_normal(y.mean() + y.std() * loc, y.std() * scale, y_test)


METHODS: dict[str, Callable[..., Answers]] = {
    "pyrobnn": ours,
    "NGBoost": ngboost,
    "GP": gaussian_process,
}


def measure(method: str, name: str, split: int) -> dict[str, Any]:
    data = load(f"uci/{name}.npz")
    x, y, train, test = data["x"], data["y"], data["train_index"][split], data["test_index"][split]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        answers = METHODS[method](x[train], y[train], x[test], y[test])
    log_density, mean, lower, upper, *of_grades = answers
    return {
        "log_likelihood": log_density.mean(),
        "of_grades": np.mean(of_grades or np.nan),
        "rmse": np.sqrt(np.mean((mean - y[test]) ** 2)),
        "coverage": np.mean((lower <= y[test]) & (y[test] <= upper)),
        "warnings": sorted({str(warning.message) for warning in caught}),
    }


def runs(method: str, name: str, develop: bool) -> list[dict[str, Any]]:
    splits, rows = load(f"uci/{name}.npz")["train_index"].shape
    if method == "GP" and rows > MOST_ROWS_OF_A_GP:
        return []
    folder = "default-develop" if develop else "default"
    return Parallel(n_jobs=2)(
        delayed(remembered)(f"{folder}/{method}-{name}-{k}", partial(measure, method, name, k))
        for k in range(2 if develop else splits)
    )


if __name__ == "__main__":
    methods = [method for method in METHODS if method in sys.argv] or list(METHODS)
    names = [name for name in BEST_PUBLISHED if name in sys.argv] or list(BEST_PUBLISHED)
    for method in methods:
        header(method, "Log-likelihood", "RMSE", "Inside 90%", "VMG", "Best published")
        for name in names:
            if found := runs(method, name, "--develop" in sys.argv):
                column = {key: [run[key] for run in found] for key in found[0]}
                row(
                    name,
                    with_error(column["log_likelihood"]),
                    with_error(column["rmse"], {"kin8nm": 4, "naval": 5}.get(name, 2)),
                    f"{np.mean(column['coverage']):.1%}",
                    PUBLISHED_VMG[name][2],
                    BEST_PUBLISHED[name],
                )
                if not np.isnan(column["of_grades"][0]):
                    row("as grades", with_error(column["of_grades"]))
