"""Diagonal against structured covariance as depth grows, on Fashion-MNIST (Farquhar et al. 2020).

It also plots the correlations of product matrices, in output/product_matrices.png.
"""

from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib import pyplot
from torch import Tensor, nn

import pyrobnn
from benchmarks.common import header, remembered, row, with_error
from benchmarks.training import images, train
from pyrobnn import evaluation, guides, likelihoods, models

DEPTHS, WIDTH, EPOCHS, SEEDS = (1, 2, 4), 50, 5, range(3)
GUIDES = {
    "mean-field": partial(guides.AutoMeanField, estimator="local"),
    "full matrix normal": partial(guides.AutoMatrixNormal, covariance="full", estimator="local"),
}
CENTRAL_PIXELS = range(7 * 14 + 4, 7 * 14 + 10)


def pooled(part: str) -> tuple[Tensor, Tensor]:
    x, y = images("fashion_mnist", part)
    return (F.avg_pool2d(x, 2).flatten(1) - 0.286) / 0.33, y


def measure(kind: str, depth: int, seed: int) -> dict[str, float]:
    torch.manual_seed(seed)
    net = models.MLP(196, [WIDTH] * depth, 10)
    guide = GUIDES[kind](pyrobnn.BNN(net, likelihood=likelihoods.Categorical()))
    (x, y), (x_test, y_test) = pooled("train"), pooled("test")
    history = train(guide, (x, y), EPOCHS, 1e-2)
    prediction = guide.posterior().predict(x_test, num_samples=100, compile=False)
    return {"ELBO": -history.epoch_losses[-1] / len(x), **evaluation.scores(prediction, y_test)}


def fitted(layers: int, activation: type[nn.Module]) -> pyrobnn.Posterior:
    torch.manual_seed(0)
    net = models.MLP(196, [16] * (layers - 1), 10, activation=activation)
    for layer in net[::2]:
        nn.init.orthogonal_(layer.weight)  # a deep, narrow network does not train from less
    guide = guides.AutoMeanField(pyrobnn.BNN(net, likelihood=likelihoods.Categorical()))
    train(guide, pooled("train"), 2, 5e-3)
    return guide.posterior()


def plot(path: Path) -> None:
    figure, axes = pyplot.subplots(1, 4, figsize=(13, 3), layout="constrained")
    for ax, layers in zip(axes, (1, 5, 10), strict=False):
        posterior = fitted(layers, nn.Identity)
        names = [f"{2 * index}.weight" for index in range(layers)]
        moments = ([table[name] for name in names] for table in (posterior.mean, posterior.stddev))
        evaluation.product_matrix(*moments, inputs=CENTRAL_PIXELS).plot(ax, limit=1)
        ax.set_title(f"{layers} linear layer{'s' * (layers > 1)}")
    local = evaluation.local_product_matrix(
        fitted(5, nn.LeakyReLU), pooled("test")[0][:1], num_samples=5000, inputs=CENTRAL_PIXELS
    )
    local.plot(axes[3], limit=1).set_title("5 leaky-ReLU layers, at one image")
    figure.savefig(path, dpi=70)


if __name__ == "__main__":
    torch.set_num_threads(1)
    header(
        "Hidden layers", "Guide", "ELBO per row", "Log-likelihood", "Accuracy", "Calibration error"
    )
    for depth in DEPTHS:
        for kind in GUIDES:
            runs = [
                remembered(f"depth-{depth}-{kind}-{seed}", partial(measure, kind, depth, seed))
                for seed in SEEDS
            ]
            row(depth, kind, *(with_error([run[key] for run in runs]) for key in runs[0]))
    plot(Path("output/product_matrices.png"))
