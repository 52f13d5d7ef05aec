"""The LeNet study in Louizos and Welling's slides (2016): MNIST under three shifts.

Name methods to measure only those; without names the table and the figures follow.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

import pyrobnn
from benchmarks.common import RESULTS, header, remembered, row
from benchmarks.training import images, train
from pyrobnn import evaluation, guides, kernels, likelihoods, models, plots, priors, schedules

ROWS, BATCH, RATE, DRAWS, SHIFTED = 50_000, 100, 3e-3, 100, 500
SHIFTS = ("rotation", "translation", "scaling")
TABULATED = (("rotation", 90), ("translation", 8), ("scaling", 0.25), ("scaling", 4))
FOLDER = RESULTS / "lenet"
Data = tuple[Tensor, Tensor]


def lenet(outputs: int | None = 10) -> Any:
    return models.LeNet(outputs, channels=(16, 32), hidden=128)


def classifier(prior: Any = None) -> pyrobnn.BNN:
    return pyrobnn.BNN(lenet(), prior or priors.Normal(1.0), likelihoods.Categorical())


def without_prior() -> pyrobnn.BNN:
    return classifier(dist.ImproperUniform(dist.constraints.real, (), ()))


def het_sngp() -> pyrobnn.BNN:
    net = models.SNGP(lenet(None), 128, 10, 6, norm_bound=6.0, num_random_features=512)
    likelihood = likelihoods.HeteroscedasticCategorical(num_samples=32)
    return pyrobnn.BNN(net, priors.Normal(1.0), likelihood)


def ensemble(model: Any, data: Data, size: int, epochs: int, **kind: Any) -> pyrobnn.Posterior:
    return pyrobnn.Ensemble(model, size, **kind).fit(
        *data, epochs=epochs, batch_size=BATCH, learning_rate=RATE, progress=False
    )


def variational(model: Any, data: Data, guide: Callable[[Any], Any]) -> pyrobnn.Posterior:
    fitted = guide(model)
    train(fitted, data, 10, RATE)
    return fitted.posterior(*data)


def sgld(model: Any, data: Data) -> pyrobnn.Posterior:
    """Five epochs of warm-up, and a draw every 50 steps of the next ten."""
    step = schedules.Polynomial(0.2 / ROWS, offset=2500.0)
    kernel = kernels.SGLD(model, step, BATCH)
    return pyrobnn.MCMC(kernel, DRAWS, 2500, thinning=50, progress=False).run(*data).posterior()


HALF_OF_HIDDEN_UNITS = {"0.weight": 0.0, "*": 0.5}
METHODS: dict[str, tuple[Callable[[], Any], Callable[[Any, Data], pyrobnn.Posterior]]] = {
    "weight decay": (classifier, partial(ensemble, size=1, epochs=10)),
    "dropout": (
        classifier,
        partial(variational, guide=partial(guides.AutoDropout, rate=HALF_OF_HIDDEN_UNITS)),
    ),
    "matrix Gaussian": (
        classifier,
        partial(variational, guide=partial(guides.AutoInducingPoint, num_inducing=20)),
    ),
    "SGLD": (classifier, sgld),
    "bootstrap": (without_prior, partial(ensemble, size=20, epochs=3, bootstrap=True)),
    "HetSNGP": (
        het_sngp,
        partial(variational, guide=partial(guides.AutoHetSNGP, backbone_scale=None)),
    ),
    "repulsive": (classifier, partial(ensemble, size=10, epochs=3, repulsion="function_kde")),
}


def fitted(method: str) -> pyrobnn.Posterior:
    build, fit = METHODS[method]
    path = FOLDER / f"{method}.safetensors"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        torch.manual_seed(0)
        x, y = images("mnist", "train")
        fit(build(), (x[:ROWS], y[:ROWS])).save(path)
    return pyrobnn.load(path, build())


def responses(method: str, test: Data) -> dict[str, Any]:
    """The test scores, each shift's mean curves, and what becomes of the first test 3."""
    posterior, (x, y) = fitted(method), test
    options: dict[str, Any] = {"num_samples": DRAWS, "compile": False}
    parts = [posterior.predict(rows, seed=0, **options) for rows in x.split(500)]
    found: dict[str, Any] = {
        name: sum(map(score, parts, y.split(500))) / len(parts)
        for name, score in {
            "accuracy": evaluation.accuracy,
            "fit": evaluation.log_likelihood,
        }.items()
    }
    for shift in SHIFTS:
        response = evaluation.shift_response(
            posterior, x[:SHIFTED], y[:SHIFTED], shift=shift, **options
        )
        kept = ("amounts", "probs", "entropy", "epistemic", "accuracy", "log_likelihood")
        found[shift] = {name: getattr(response, name).tolist() for name in kept}
    return found


def draw(results: dict[str, dict[str, evaluation.ShiftResponse]], digit: int) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(3, 3, figsize=(10, 8), sharey="row", layout="constrained")
    for panels, quantity in zip(axes, ("accuracy", "entropy", "epistemic"), strict=True):
        for ax, shift in zip(panels, SHIFTS, strict=True):
            plots.shift_curves(
                {m: r[shift] for m, r in results.items()}, quantity, ax=ax, legend=False
            )
            ax.label_outer()
    figure.legend(
        *axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=7, frameon=False
    )
    figure.savefig(FOLDER / "shifts.png", dpi=100)
    figure, axes = pyplot.subplots(len(results), 3, figsize=(11, 12), layout="constrained")
    for index, (method, by_shift) in enumerate(results.items()):
        for ax, shift in zip(axes[index], SHIFTS, strict=True):
            plots.shift_probabilities(by_shift[shift], digit, ax=ax, thumbnails=not index)
            ax.set_ylabel(method)
            ax.label_outer()
    figure.savefig(FOLDER / "shifted_digit.png", dpi=80)


def report(test: Data) -> None:
    x, y = (part[:SHIFTED] for part in test)
    header("Method", "Error", "Log-likelihood", *(f"{s} {a:g}" for s, a in TABULATED))
    results: dict[str, dict[str, evaluation.ShiftResponse]] = {}
    for method in METHODS:
        found = remembered(f"lenet/{method}", partial(responses, method, test))
        results[method], cells = {}, []
        for shift in SHIFTS:
            tensors = {name: torch.tensor(value) for name, value in found[shift].items()}
            results[method][shift] = evaluation.ShiftResponse(shift, images=x, fill=0.0, **tensors)
        for shift, amount in TABULATED:
            response = results[method][shift]
            place = (response.amounts - amount).abs().argmin()
            is_wrong, is_sure = response.accuracy[place] == 0, response.confidence[place] > 0.9
            cells.append(
                f"{is_wrong.double().mean():.0%}, {(is_wrong & is_sure).double().mean():.0%}"
            )
        row(method, f"{1 - found['accuracy']:.2%}", f"{found['fit']:.3f}", *cells)
    draw(results, int((y == 3).nonzero()[0]))


if __name__ == "__main__":
    torch.set_num_threads(1)
    test_data = images("mnist", "test")
    for name in sys.argv[1:]:
        remembered(f"lenet/{name}", partial(responses, name, test_data))
    if not sys.argv[1:]:
        report(test_data)
