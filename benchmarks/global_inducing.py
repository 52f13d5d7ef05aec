"""`AutoGlobalInducing` and `AutoMixture` at their defaults: on the UCI sets, and on MNIST.

Name data sets to run only those.
"""

import sys
from functools import partial

import numpy as np
import torch

import pyrobnn
from benchmarks import uci
from benchmarks.common import header, remembered, row
from benchmarks.training import images
from pyrobnn import evaluation, guides, likelihoods, models

ON_TABLES = {"global inducing": guides.AutoGlobalInducing, "mixture": guides.AutoMixture}
ON_IMAGES = {"mean-field": guides.AutoMeanField, "global inducing": guides.AutoGlobalInducing}


def on_table(name: str, method: str, split: int) -> dict[str, float]:
    splits = uci.Splits(name, validate=False)
    x, y = splits.x[split], splits.y[split]
    torch.manual_seed(split)
    model = pyrobnn.BNN(models.MLP(x.shape[1], 100 if len(x) > uci.LARGEST else 50, 1))
    guide = ON_TABLES[method](model)
    batch_size = 256 if len(x) > uci.LARGE else 100
    pyrobnn.SVI(model, guide).fit(x, y, batch_size=batch_size, progress=False)
    return splits.scores(split, guide.posterior())


def on_images(method: str) -> dict[str, float]:
    (x, y), (x_test, y_test) = images("mnist", "train"), images("mnist", "test")
    torch.manual_seed(0)
    net = models.LeNet(10, channels=(8, 16), hidden=64)
    guide = ON_IMAGES[method](pyrobnn.BNN(net, likelihood=likelihoods.Categorical()))
    history = pyrobnn.SVI(guide.model, guide).fit(x, y, batch_size=100, progress=False)
    prediction = guide.posterior().predict(x_test, num_samples=30, compile=False)
    return {
        "ELBO per row": -float(np.mean(history.losses[-600:])) / len(x),
        "Log-likelihood": evaluation.log_likelihood(prediction, y_test),
        "Accuracy": evaluation.accuracy(prediction, y_test),
    }


def tabulate(names: list[str]) -> None:
    """Small sets differ much from split to split, so VMG is fitted to the same two splits."""
    methods = [*ON_TABLES, "VMG"]
    header("Set", *(f"{score}: {method}" for score in uci.SCORES for method in methods))
    for name in names:
        count = 1 if uci.Splits(name, validate=False).y.shape[1] > uci.LARGE else 2
        found = {"VMG": {score: [np.nan] for score in uci.SCORES}}
        for method in ON_TABLES:
            runs = [
                remembered(f"inducing/{name}-{method}-{i}", partial(on_table, name, method, i))
                for i in range(count)
            ]
            found[method] = {score: [run[score] for run in runs] for score in uci.SCORES}
        if count > 1:
            measure = partial(uci.measure, name, "VMG", False, count)
            found["VMG"] = remembered(f"inducing/{name}-VMG", measure)
        means = (np.mean(found[m][score]) for score in uci.SCORES for m in methods)
        row(name, *(f"{mean:.3g}".replace("nan", "") for mean in means))


if __name__ == "__main__":
    torch.set_num_threads(1)
    chosen = sys.argv[1:] or [*uci.PUBLISHED_VMG, "mnist"]
    if tables := [name for name in chosen if name != "mnist"]:
        tabulate(tables)
    for index, kind in enumerate(ON_IMAGES if "mnist" in chosen else ()):
        scores = remembered(f"inducing/mnist-{kind}", partial(on_images, kind))
        if not index:
            header("Guide", *scores)
        row(kind, *(f"{value:.4f}" for value in scores.values()))
