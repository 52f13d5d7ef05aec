"""Deterministic, heteroscedastic, SNGP and HetSNGP heads on one backbone. Name tasks to run those.

With --validate no test image is used: held-out training rows stand in, and Omniglot is unfamiliar.
"""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor

import pyrobnn
from benchmarks.common import header, load, remembered, row, with_error
from benchmarks.training import images, train
from pyrobnn import evaluation, guides, likelihoods, models

# Whether each has the Gaussian-process head, and the noise head.
VARIANTS = {
    "deterministic": (False, False),
    "heteroscedastic": (False, True),
    "SNGP": (True, False),
    "HetSNGP": (True, True),
}
SEEDS = range(3)


def build(variant: str, backbone: Any, bound: float) -> guides.AutoHetSNGP:
    is_gp, is_noisy = VARIANTS[variant]
    head = (
        {"norm_bound": bound, "num_random_features": 512}
        if is_gp
        else {"norm_bound": None, "num_random_features": 0}
    )
    net = models.SNGP(backbone, backbone.num_features, 10, 6 * is_noisy, **head)
    likelihood = likelihoods.HeteroscedasticCategorical(num_samples=32)
    model = pyrobnn.BNN(net, pyrobnn.priors.Normal(1.0), likelihood)
    return guides.AutoHetSNGP(model, "per_output" if is_gp else None, backbone_scale=None)


def predictor(guide: guides.AutoHetSNGP, x: Tensor, y: Tensor) -> Any:
    draws = 30 if guide.covariance else 1
    return partial(guide.posterior(x, y).predict, num_samples=draws, compile=False)


def unfamiliar(known: str, other: str, variant: str, seed: int, validate: bool) -> dict[str, float]:
    x, y = images(known, "train")
    test, strange = images(known, "test"), images(other, "test")[0]
    if validate:
        test = x[-2000:], y[-2000:]
        strange = torch.tensor(load("omniglot.npz")["x"][::16])[:, None] / 255
    x, y = x[:20_000], y[:20_000]
    torch.manual_seed(seed)
    guide = build(variant, models.LeNet(None, channels=(8, 16), hidden=128), 6.0)
    train(guide, (x, y), 5, 3e-3)
    predict = predictor(guide, x, y)
    familiar = predict(test[0])
    area = evaluation.ood_auroc(familiar, predict(strange), "total")
    return {"ROC area": area, **_scores(familiar, test[1])}


def noisy_labels(variant: str, seed: int, validate: bool) -> dict[str, float]:
    def part(name: str, labels: str) -> tuple[Tensor, Tensor]:
        data = load(f"cifar10/{name}.npz")
        pixels = torch.tensor(data["x"]).permute(0, 3, 1, 2).contiguous()
        return (pixels / 255 - 0.47) / 0.25, torch.tensor(data[labels]).long()

    x, y = part("train", "y_worst")
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    training, held_out = ((x[rows], y[rows]) for rows in order.split(9000))
    torch.manual_seed(seed)
    backbone = models.LeNet(None, in_channels=3, image_size=32, channels=(16, 32), hidden=128)
    guide = build(variant, backbone, 3.0)
    train(guide, training, 10, 3e-3, validation=held_out, patience=10)
    predict = predictor(guide, *training)
    noisy = held_out if validate else part("holdout", "y_worst")
    found = {"log-likelihood, noisy labels": evaluation.log_likelihood(predict(noisy[0]), noisy[1])}
    if validate:
        return found
    x_test, y_test = part("test", "y")
    return found | _scores(predict(x_test), y_test)


def _scores(prediction: pyrobnn.Prediction, y: Tensor) -> dict[str, float]:
    return {
        "log-likelihood": evaluation.log_likelihood(prediction, y),
        "accuracy": evaluation.accuracy(prediction, y),
    }


TASKS = {
    "mnist": partial(unfamiliar, "mnist", "fashion_mnist"),
    "fashion_mnist": partial(unfamiliar, "fashion_mnist", "mnist"),
    "cifar10n": noisy_labels,
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    validate = "--validate" in sys.argv
    for task in [name for name in sys.argv[1:] if name != "--validate"] or TASKS:
        for index, variant in enumerate(VARIANTS):
            runs = [
                remembered(
                    f"sngp{'-validation' * validate}-{task}-{variant}-{seed}",
                    partial(TASKS[task], variant, seed, validate),
                )
                for seed in SEEDS
            ]
            if not index:
                header(f"Trained on {task}", *runs[0])
            row(variant, *(with_error([run[key] for run in runs]) for key in runs[0]))
