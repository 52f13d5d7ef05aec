"""Priors learned by the evidence during training, beside one chosen on held-out rows.

Name rows, such as "mnist MLP", to measure only those.
"""

import sys
from functools import partial
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor, nn

import pyrobnn
from benchmarks.common import header, load, remembered, row
from benchmarks.training import images
from pyrobnn import evaluation, likelihoods, models, priors, selection

OPTIONS = {"batch_size": 128, "learning_rate": 2e-3, "progress": False}
PRECISIONS = (1.0, 10.0, 100.0)
SIZES = {"MLP": (60_000, 30, 15), "CNN": (10_000, 18, 6)}  # rows, epochs and updates
# Accuracies of Immer et al. (2021): cross-validated, KFAC, and diagonal.
PUBLISHED = {
    "mnist MLP": (98.22, 98.38, 97.05),
    "fashion_mnist MLP": (88.09, 89.83, 85.72),
    "mnist CNN": (99.40, 99.46, 99.45),
    "fashion_mnist CNN": (91.39, 92.06, 91.69),
    "cifar10 CNN": (77.41, 80.46, 80.17),
}
Data = tuple[Tensor, Tensor]


def standardised(name: str, rows: int) -> tuple[Data, Data]:
    def read(part: str) -> Data:
        if name != "cifar10":
            return images(name, part)
        found = load(f"cifar10/{part}.npz")
        return torch.tensor(found["x"]).permute(0, 3, 1, 2) / 255, torch.tensor(found["y"]).long()

    (x, y), (x_test, y_test) = read("train"), read("test")
    kept = torch.randperm(len(x))[:rows]
    spread, mean = torch.std_mean(x[kept])
    return ((x[kept] - mean) / spread, y[kept]), ((x_test - mean) / spread, y_test)


def classifier(kind: str, x: Tensor, prior: Any = None) -> pyrobnn.BNN:
    net: nn.Module = nn.Sequential(nn.Flatten(), *models.MLP(784, 400, 10))
    if kind == "CNN":
        shape = {"in_channels": x.shape[1], "image_size": x.shape[2]}
        net = models.LeNet(channels=(16, 32), hidden=128, **shape)
    return pyrobnn.BNN(net, prior, likelihoods.Categorical())


def cross_validated(kind: str, train: Data, test: Data) -> dict[str, Any]:
    """Each precision trains on five sixths of the rows for a third of the epochs."""

    def scores(precision: float, rows: Data, held: Data, epochs: int) -> dict[str, float]:
        model = classifier(kind, rows[0], priors.Normal(precision**-0.5))
        mode = pyrobnn.Ensemble(model, 1).fit(*rows, epochs=epochs, **OPTIONS)
        return evaluation.scores(mode.predict(held[0]), held[1])

    epochs, parts = SIZES[kind][1], zip(*(t.split(len(t) * 5 // 6 + 1) for t in train), strict=True)
    first, last = parts
    best = max(PRECISIONS, key=lambda p: scores(p, first, last, epochs // 3)["log_likelihood"])
    return {"precision": best, **scores(best, train, test, epochs)}


def by_evidence(kind: str, train: Data, test: Data, **method: str) -> dict[str, Any]:
    rows, epochs, updates = SIZES[kind]
    model = classifier(kind, train[0], priors.Normal(1.0))
    found = selection.learn_prior(
        model, *train, epochs=epochs, num_updates=updates, burn_in=0, **method, **OPTIONS
    )
    with torch.no_grad():
        at_mode = dist.Categorical(logits=found.model.net.module(test[0])[None])
    scores = evaluation.scores(pyrobnn.Prediction(at_mode), test[1])
    return {"evidence": found.log_evidence / rows, "precisions": found.precisions, **scores}


METHODS = {
    "cross-validated": cross_validated,
    "KFAC": by_evidence,
    "diagonal": partial(by_evidence, curvature="diagonal", information="empirical"),
}


def measure(problem: str, method: str) -> dict[str, Any]:
    torch.manual_seed(0)
    name, kind = problem.split()
    return METHODS[method](kind, *standardised(name, SIZES[kind][0]))


if __name__ == "__main__":
    torch.set_num_threads(1)
    header(
        "Data and network", "Prior", "Accuracy", "Published", "Log-likelihood", "Evidence per row"
    )
    for case in sys.argv[1:] or PUBLISHED:
        for way, published in zip(METHODS, PUBLISHED[case], strict=True):
            result = remembered(f"evidence/{case}-{way}", partial(measure, case, way))
            row(
                case,
                f"{way}, {result['precision']:g}" if "precision" in result else way,
                f"{result['accuracy']:.2%}",
                f"{published:.2f}%",
                f"{result['log_likelihood']:.3f}",
                f"{result['evidence']:.3f}" if "evidence" in result else "",
            )
