"""The regression table of Louizos and Welling (2016). Name data sets to run only those.

With --validate, the last tenth of each split's training rows stands in for its test rows.
"""

import math
import sys
from functools import partial
from typing import Any

import numpy as np
import torch

import pyrobnn
from benchmarks.common import header, load, mean_and_error, remembered, row, with_error
from benchmarks.together import fit_together
from pyrobnn import evaluation, guides, models, priors

# From the authors' slides: RMSE and its standard error, then log-likelihood and its.
PUBLISHED_VMG = {
    "boston": (2.81, 0.11, -2.54, 0.08),
    "concrete": (4.70, 0.14, -2.98, 0.03),
    "energy": (1.16, 0.03, -1.45, 0.03),
    "kin8nm": (0.08, 0.00, 1.14, 0.01),
    "naval": (0.00, 0.00, 5.84, 0.00),
    "power": (3.88, 0.03, -2.78, 0.01),
    "protein": (4.14, 0.01, -2.84, 0.00),
    "wine": (0.61, 0.01, -0.93, 0.02),
    "yacht": (0.77, 0.06, -1.29, 0.02),
}
ROUNDING = 0.005
LARGE, LARGEST = 5000, 30_000  # training rows
# Chosen with --validate, for the two sets where the common settings fall short.
VALIDATED: dict[tuple[str, str], dict[str, Any]] = {
    ("power", "VMG"): {"steps": 60_000, "rate": 0.006, "max_noise": 1e-6},
    ("wine", "VMG"): {"steps": 5000, "max_noise": 0.05},
}
SCORES = ("rmse", "log_likelihood")
METHODS = ("mean-field", "PBP", "dropout", "VMG")


def settings(name: str, method: str, rows: int) -> dict[str, Any]:
    """Steps, batch size, first learning rate, and the cap on the pseudo data's noise."""
    found = {"steps": 12_000, "batch_size": 64, "rate": 0.02, "max_noise": 0.005}
    if rows > LARGE:
        found |= {"steps": 30_000, "max_noise": 1e-5}
    if rows > LARGEST:
        found |= {"steps": 40_000, "batch_size": 256}
    return found | VALIDATED.get((name, method), {})


def build(method: str, inputs: int, rows: int, max_noise: float) -> Any:
    net = models.MLP(inputs, 100 if rows > LARGEST else 50, 1)
    if method == "mean-field":
        return guides.AutoMeanField(pyrobnn.BNN(net), "local")
    if method == "dropout":
        return guides.AutoDropout(pyrobnn.BNN(net, priors.Normal(1.0)), 0.005)
    counts = {"0.weight": min(inputs, 10), "2.weight": 10}
    model = pyrobnn.BNN(net, priors.MatrixNormal())
    return guides.AutoInducingPoint(model, counts, max_noise=max_noise)


def propagated(x: torch.Tensor, y: torch.Tensor) -> pyrobnn.Posterior:
    """At its defaults. All splits share one piece of native code."""
    net = models.MLP(x.shape[1], 100 if len(x) > LARGEST else 50, 1)
    return pyrobnn.PBP(pyrobnn.BNN(net), compile=True).fit(x, y, progress=False)


class Splits:
    """A set's standardised training rows, with a leading axis of splits."""

    def __init__(self, name: str, validate: bool) -> None:
        data = load(f"uci/{name}.npz")
        train, test = data["train_index"], data["test_index"]
        if validate:
            train, test = np.split(train, [train.shape[1] * 9 // 10], axis=1)
        x, y = data["x"], data["y"]
        centre, spread = x[train].mean(1, keepdims=True), x[train].std(1, keepdims=True)
        spread[spread < 1e-9] = 1  # constant columns
        self._loc, self._scale = y[train].mean(1, keepdims=True), y[train].std(1, keepdims=True)
        self.x = torch.tensor((x[train] - centre) / spread).float()
        self.y = torch.tensor((y[train] - self._loc) / self._scale).float()
        self._x_test, self._y_test = (x[test] - centre) / spread, y[test]

    def scores(self, split: int, posterior: pyrobnn.Posterior) -> dict[str, float]:
        prediction = posterior.predict(self._x_test[split], num_samples=200, compile=False)
        prediction = prediction.rescale(self._loc[split], self._scale[split])
        return {s: getattr(evaluation, s)(prediction, self._y_test[split]) for s in SCORES}


def measure(
    name: str, method: str, validate: bool, first: int | None = None
) -> dict[str, list[float]]:
    splits = Splits(name, validate)
    count, rows, inputs = splits.x[:first].shape
    torch.manual_seed(0)
    if method == "PBP":
        posteriors = [propagated(splits.x[split], splits.y[split]) for split in range(count)]
    else:
        schedule = settings(name, method, rows)
        max_noise = schedule.pop("max_noise")
        fitted = [build(method, inputs, rows, max_noise) for _ in range(count)]
        fit_together(fitted, splits.x[:first], splits.y[:first], **schedule)
        posteriors = [guide.posterior() for guide in fitted]
    found = [splits.scores(split, posterior) for split, posterior in enumerate(posteriors)]
    return {score: [scores[score] for scores in found] for score in SCORES}


def matches(values: list[float], published: float, error: float, sign: int) -> bool:
    """Whether ours is as good, within two combined standard errors and the slides' rounding."""
    mean, own_error = mean_and_error(values)
    return sign * (published - mean) <= 2 * math.hypot(error, own_error) + ROUNDING


if __name__ == "__main__":
    torch.set_num_threads(1)
    validate = "--validate" in sys.argv
    names = [name for name in sys.argv[1:] if name != "--validate"] or list(PUBLISHED_VMG)
    prefix = "uci-validation" if validate else "uci"
    results = {
        (name, method): remembered(
            f"{prefix}-{name}-{method}", partial(measure, name, method, validate)
        )
        for method in reversed(METHODS)
        for name in names
    }
    for score, first, sign in (("rmse", 0, -1), ("log_likelihood", 2, 1)):
        header(score, *METHODS, "VMG, published", "Matched")
        for name in names:
            value, error = PUBLISHED_VMG[name][first : first + 2]
            digits = {"kin8nm": 3, "naval": 4}.get(name, 2) if score == "rmse" else 2
            cells = [with_error(results[name, method][score], digits) for method in METHODS]
            verdict = matches(results[name, "VMG"][score], value, error, sign)
            row(name, *cells, f"{value:.2f} ± {error:.2f}", "yes" if verdict else "no")
