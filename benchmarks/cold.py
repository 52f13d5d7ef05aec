"""Cold-posterior curves on Fashion-MNIST, after Fortuin et al. (2022)."""

import math
from functools import partial

import torch
from torch import Tensor, nn

import pyrobnn
from benchmarks.common import RESULTS, header, remembered, row
from benchmarks.training import images
from pyrobnn import kernels, likelihoods, models, priors, schedules

ROWS, BATCH, RATE, MOMENTUM = 10_000, 128, 0.005, 0.98
CYCLE, WARMUP_CYCLES = 1000, 3
CYCLES = {"dense": 15, "convolutional": 10}
TEMPERATURES = (0.001, 0.01, 0.1, 0.3, 1.0)
PRIORS = {
    "Gaussian": priors.Normal,
    "Laplace": priors.Laplace,
    "Student-t": priors.StudentT,
    "correlated": priors.CorrelatedFilters,
}
CURVES = [
    *(("dense", p, a) for a in ("none", "losses") for p in ("Gaussian", "Laplace", "Student-t")),
    *(("convolutional", p, a) for a in ("none", "losses") for p in ("Gaussian", "correlated")),
]


def shifted_and_flipped(x: Tensor) -> Tensor:
    """Each image moves by up to two pixels each way, and half of them are mirrored."""
    rows, pixels = len(x), torch.arange(28)
    down, right = torch.randint(5, (2, rows, 1))
    across = torch.where(torch.rand(rows, 1) < 0.5, pixels, 27 - pixels)
    places = (pixels + down)[:, :, None] * 32 + (across + right)[:, None]
    padded = nn.functional.pad(x, (2, 2, 2, 2)).flatten(1)
    return padded.gather(1, places.flatten(1)).reshape(x.shape)


class Standardise(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return (x - 0.29) / 0.35  # the training pixels' mean and standard deviation


def network(kind: str) -> nn.Module:
    if kind == "dense":
        return nn.Sequential(Standardise(), nn.Flatten(), *models.MLP(784, 100, 10))
    convolutions = nn.Conv2d(1, 16, 5, 2), nn.ReLU(), nn.Conv2d(16, 16, 5, 2), nn.ReLU()
    return nn.Sequential(Standardise(), *convolutions, nn.Flatten(), nn.Linear(256, 10))


def measure(kind: str, prior: str, average: str) -> dict[str, list[float]]:
    torch.manual_seed(0)
    likelihood = likelihoods.Categorical()
    if average != "none":
        likelihood = likelihoods.Augmented(
            likelihood, shifted_and_flipped, average=average, num_views=1
        )
    model = pyrobnn.BNN(network(kind), PRIORS[prior](), likelihood)
    schedule = schedules.Cyclical(math.sqrt(RATE / ROWS), CYCLE, collect=0.04)
    mcmc = pyrobnn.MCMC(
        kernels.SGHMC(model, schedule, BATCH, momentum=MOMENTUM),
        4 * (CYCLES[kind] - WARMUP_CYCLES),
        WARMUP_CYCLES * CYCLE,
        thinning=10,
        seed=0,
        compile=True,
        progress=False,
    )
    train = tuple(part[:ROWS] for part in images("fashion_mnist", "train"))
    sweep = pyrobnn.temperature_sweep(mcmc, train, images("fashion_mnist", "test"), TEMPERATURES)
    return sweep.scores


def draw(results: dict[tuple[str, str, str], dict[str, list[float]]]) -> None:
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(2, 2, figsize=(9, 6.4), sharex=True, layout="constrained")
    for (kind, prior, average), scores in results.items():
        ax = panels[list(CYCLES).index(kind), int(average != "none")]
        sweep = pyrobnn.TemperatureSweep(list(TEMPERATURES), scores, [])
        sweep.plot(ax=ax, label=prior, color=f"C{list(PRIORS).index(prior)}")
        ax.set_title(f"{kind}, {'without' if average == 'none' else 'with'} augmentation")
    figure.savefig(RESULTS / "cold-posteriors.png", dpi=100)


if __name__ == "__main__":
    torch.set_num_threads(1)
    results = {}
    labels = [f"T = {temperature:g}" for temperature in TEMPERATURES]
    header("Network", "Prior", "Augmentation", *labels, "Kinetic / T, coldest and warmest")
    for curve in CURVES:
        scores = results[curve] = remembered(f"cold/{'-'.join(curve)}", partial(measure, *curve))
        pairs = zip(scores["log_likelihood"], scores["accuracy"], strict=True)
        ratios = (scores["kinetic_temperature"][end] / TEMPERATURES[end] for end in (0, -1))
        row(*curve, *(f"{a:.3f}, {b:.1%}" for a, b in pairs), ", ".join(f"{r:.2f}" for r in ratios))
    draw(results)
