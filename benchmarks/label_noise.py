"""HetSNGP beside SNGP where the labels' noise depends on the input. Name tasks to run only those.

"classes" and "regression" have a known truth. "cifar10n" needs the `pretrained` extra.
With --validate, other problems are drawn, and no test image is used.
"""

import sys
import time
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import pyrobnn
from benchmarks.common import RESULTS, header, load, remembered, row, with_error
from benchmarks.training import train
from pyrobnn import evaluation, guides, likelihoods, models

ROWS, INPUTS, CLASSES, SEEDS = 2000, 4, 5, range(3)
STEPS = {"SNGP": 10_000, "HetSNGP": 5000}  # SNGP's steps are cheaper, and it gets the more time
TEMPERATURES = {"SNGP": 1.0, "HetSNGP": 0.1}  # each the best of four, with --validate


def fit(variant: str, outputs: int, likelihood: Any, x: Tensor, y: Tensor) -> tuple[Any, float]:
    backbone = models.MLP(INPUTS, [32, 32], None, residual=True)
    rank = min(outputs, 2) * (variant == "HetSNGP")
    net = models.SNGP(backbone, 32, outputs, rank, num_random_features=256)
    guide = guides.AutoHetSNGP(pyrobnn.BNN(net, likelihood=likelihood))
    svi, start = pyrobnn.SVI(guide.model, guide, compile="graph"), time.process_time()
    svi.fit(x, y, num_steps=STEPS[variant], batch_size=100, progress=False)
    return guide.posterior(x, y), time.process_time() - start


def classes(variant: str, seed: int, validate: bool) -> dict[str, float]:
    """A label is the largest of five utilities. Where x₀ > 0, two pairs of them get mixed up."""
    torch.manual_seed(seed + 100 * validate)
    x = torch.randn(2 * ROWS, INPUTS)
    utility = 4 * (x @ torch.randn(INPUTS, 8) / 2).tanh() @ torch.randn(8, CLASSES) / 8**0.5
    pairs, strength = torch.tensor([[1.0, -1, 0, 0, 0], [0, 0, 1, -1, 0]]), (4 * x[:, :1]).sigmoid()

    def labels() -> Tensor:
        confusion = 5 * strength * (torch.randn(len(x), 2) @ pairs)
        return (utility + confusion + 0.3 * torch.randn_like(utility)).argmax(1)

    y, truth = labels(), sum(F.one_hot(labels(), CLASSES) for _ in range(2000))[ROWS:] / 2000
    likelihood = likelihoods.HeteroscedasticCategorical(TEMPERATURES[variant], num_samples=32)
    posterior, seconds = fit(variant, CLASSES, likelihood, x[:ROWS], y[:ROWS])
    probs = posterior.predict(x[ROWS:], num_samples=100, compile=False).probs
    return {
        "KL from the truth": float(F.kl_div(probs.log(), truth, reduction="batchmean")),
        "processor seconds": seconds,
    }


def regression(variant: str, seed: int, validate: bool) -> dict[str, float]:
    torch.manual_seed(seed + 100 * validate)
    x = torch.randn(2 * ROWS, INPUTS)
    mean = (x @ torch.randn(INPUTS, 8) / 2).tanh() @ torch.randn(8) / 8**0.5
    truth = torch.distributions.Normal(mean, 0.1 + 0.7 * (4 * x[:, 0]).sigmoid())
    y, is_noisy = truth.sample(), variant == "HetSNGP"
    likelihood = likelihoods.HeteroscedasticGaussian() if is_noisy else likelihoods.Gaussian()
    posterior, seconds = fit(variant, 1, likelihood, x[:ROWS], y[:ROWS])
    found = evaluation.log_likelihood(posterior.predict(x[ROWS:], compile=False), y[ROWS:])
    return {
        "KL from the truth": float(truth.log_prob(y)[ROWS:].mean()) - found,
        "processor seconds": seconds,
    }


@cache
@torch.no_grad()
def features(part: str) -> Tensor:
    """Of an ImageNet ResNet-18, on images enlarged to 96 pixels."""
    path = RESULTS / f"cifar10-{part}-features.pt"
    if not path.exists():
        from transformers import AutoModel

        net = AutoModel.from_pretrained("microsoft/resnet-18").eval()
        pixels = torch.tensor(load(f"cifar10/{part}.npz")["x"]).permute(0, 3, 1, 2) / 255
        blocks = (F.interpolate(block, 96, mode="bilinear") for block in pixels.split(100))
        found = [net((block - 0.45) / 0.225).pooler_output.flatten(1) for block in blocks]
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(torch.cat(found), path)
    return torch.load(path)


def cifar10n(variant: str, seed: int, validate: bool) -> dict[str, float]:
    """The settings of Fortuin et al. (2022), with one trained layer for their wide ResNet."""

    def part(name: str, labels: str) -> tuple[Tensor, Tensor]:
        return features(name), torch.tensor(load(f"cifar10/{name}.npz")[labels]).long()

    x, y = part("train", "y_worst")
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    training, held_out = ((x[rows], y[rows]) for rows in order.split(9000))
    torch.manual_seed(seed)
    backbone = nn.Sequential(
        nn.Linear(512, 256),
        nn.ReLU(),
        nn.Linear(256, 128, bias=False).requires_grad_(False),
        nn.LayerNorm(128, elementwise_affine=False),
    )
    net = models.SNGP(backbone, 128, 10, 6 * (variant == "HetSNGP"), lengthscale=20)
    model = pyrobnn.BNN(net, likelihood=likelihoods.HeteroscedasticCategorical(0.3, 100))
    # Their penalty is 3e-4 times the squared weights, on the mean loss.
    guide = guides.AutoHetSNGP(model, "shared", backbone_scale=(6e-4 * 9000) ** -0.5)
    train(guide, training, 8, 1e-3, validation=held_out, patience=8)
    predict = partial(guide.posterior(*training).predict, num_samples=30, compile=False)
    noisy = held_out if validate else part("holdout", "y_worst")
    found = {"log-likelihood, noisy labels": evaluation.log_likelihood(predict(noisy[0]), noisy[1])}
    if not validate:
        x_test, y_test = part("test", "y")
        found["log-likelihood, clean"] = evaluation.log_likelihood(predict(x_test), y_test)
        found["accuracy, clean"] = evaluation.accuracy(predict(x_test), y_test)
    return found


TASKS = {"classes": classes, "regression": regression, "cifar10n": cifar10n}

if __name__ == "__main__":
    torch.set_num_threads(1)
    validate = "--validate" in sys.argv
    for task in [name for name in sys.argv[1:] if name != "--validate"] or TASKS:
        for index, variant in enumerate(STEPS):
            runs = [
                remembered(
                    f"label-noise{'-validation' * validate}/{task}-{variant}-{seed}",
                    partial(TASKS[task], variant, seed, validate),
                )
                for seed in SEEDS
            ]
            if not index:
                header(task, *runs[0])
            row(variant, *(with_error([run[key] for run in runs]) for key in runs[0]))
