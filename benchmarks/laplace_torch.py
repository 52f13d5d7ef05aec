"""Evidence, predictive and fitting time beside laplace-torch, on the same networks."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import laplace
import torch
from laplace.curvature import CurvlinopsEF, CurvlinopsGGN
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pyrobnn
from benchmarks.common import header, remembered, row
from benchmarks.training import images
from pyrobnn import likelihoods, models, priors

PRECISION, BATCH, ROUNDS = 2.0, 256, 3
STRUCTURES = {"full": "full", "kfac": "kron", "diagonal": "diag"}
BACKENDS = {"ggn": CurvlinopsGGN, "empirical": CurvlinopsEF}


def small_convolution() -> nn.Module:
    layers = [nn.Conv2d(2, 4, 3), nn.Tanh(), nn.Conv2d(4, 3, 3, 2, 1), nn.Tanh(), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(12, 4))


# A network, the shape of a row, and the noise of a regression.
SMALL: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...], float | None]] = {
    "dense regression": (lambda: models.MLP(5, [12, 8], 2, activation=nn.Tanh), (5,), 0.5),
    "dense classifier": (lambda: models.MLP(5, [12, 8], 4, activation=nn.Tanh), (5,), None),
    "convolutional classifier": (small_convolution, (2, 6, 6), None),
}
TIMED: dict[str, Callable[[], nn.Module]] = {
    "784-400-400-10": lambda: nn.Sequential(nn.Flatten(), *models.MLP(784, [400, 400], 10)),
    "LeNet": lambda: models.LeNet(channels=(16, 32), hidden=128),
}


def ours(net: nn.Module, data: Any, noise: float | None, curvature: str, **options: Any) -> Any:
    likelihood = likelihoods.Gaussian(noise) if noise else likelihoods.Categorical()
    model = pyrobnn.BNN(net, priors.Normal(PRECISION**-0.5), likelihood)
    return pyrobnn.Laplace(model, curvature, **options).fit(*data, num_steps=0, progress=False)


def theirs(
    net: nn.Module,
    data: Any,
    noise: float | None,
    curvature: str,
    information: str = "ggn",
    subset: str | None = None,
) -> Any:
    fitted = laplace.Laplace(
        net,
        "regression" if noise else "classification",
        subset or "all",
        STRUCTURES[curvature],
        prior_precision=PRECISION,
        sigma_noise=noise or 1.0,
        backend=BACKENDS[information],
    )
    fitted.fit(DataLoader(TensorDataset(*data), batch_size=BATCH))
    return fitted


def gaps(name: str, curvature: str, **options: Any) -> tuple[float, float]:
    """Relative, of the evidence and of the outputs' covariances at new rows."""
    torch.manual_seed(0)
    build, shape, noise = SMALL[name]
    net, x, new = build(), torch.randn(300, *shape), torch.randn(20, *shape)
    data = x, torch.randn(300, 2) if noise else torch.randint(4, (300,))
    own, other = (fit(net, data, noise, curvature, **options) for fit in (ours, theirs))
    covariance = other._glm_predictive_distribution(new)[1]
    return (
        abs(own.log_evidence / float(other.log_marginal_likelihood()) - 1),
        float((own.output_moments(new)[1] - covariance).abs().max() / covariance.abs().max()),
    )


def seconds(name: str) -> list[float]:
    net, data = TIMED[name](), tuple(part[:5000] for part in images("mnist", "train"))
    times: dict[Any, list[float]] = {ours: [], theirs: []}
    for fit in [*times] * ROUNDS:
        start = time.perf_counter()
        fit(net, data, None, "kfac")
        times[fit].append(time.perf_counter() - start)
    return [min(found) for found in times.values()]


def agreement() -> None:
    header("Network", "Information", "Weights", *STRUCTURES)
    for name in SMALL:
        for information, subset in (("ggn", None), ("ggn", "last_layer"), ("empirical", None)):
            found = (gaps(name, c, information=information, subset=subset) for c in STRUCTURES)
            row(name, information, subset or "all", *(f"{a:.0e}, {b:.0e}" for a, b in found))


if __name__ == "__main__":
    torch.set_num_threads(1)
    agreement()
    header("KFAC on 5,000 images", "pyrobnn, seconds", "laplace-torch, seconds")
    for network in TIMED:
        found = remembered(f"laplace_torch/{network}", partial(seconds, network))
        row(network, *(f"{value:.1f}" for value in found))
