"""Four problems on which NUTS mixes, its predictions there, and the distance from them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import pyrobnn
from benchmarks.samplers.problem import Problem
from pyrobnn import kernels, likelihoods, models
from pyrobnn.diagnostics import ess_and_rhat

ROWS, HELD_OUT, HIDDEN = 400, 200, 20
LEVELS = ((torch.arange(10) + 0.5) / 10).tolist()


@dataclass(frozen=True)
class Task:
    train: tuple[Tensor, Tensor]
    test: tuple[Tensor, Tensor]
    far: Tensor  # inputs unlike the training rows
    outputs: int
    likelihood: Callable[[], Any]
    layers: int = 1
    activation: type[nn.Module] = nn.Tanh

    def network(self, outputs: int | None) -> nn.Module:
        hidden = [HIDDEN] * self.layers
        return models.MLP(self.far.shape[1], hidden, outputs, activation=self.activation)

    def model(self) -> pyrobnn.BNN:
        return pyrobnn.BNN(self.network(self.outputs), likelihood=self.likelihood())


def _split(x: Tensor, y: Tensor, validate: bool) -> tuple[Any, Any]:
    """Training rows, and test rows or else others that no reported figure uses."""
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    train, test, validation = order[: ROWS + 2 * HELD_OUT].split([ROWS, HELD_OUT, HELD_OUT])
    held = validation if validate else test
    return (x[train], y[train]), (x[held], y[held])


def concrete(validate: bool) -> Task:
    problem = Problem.of("concrete", 0)
    train, test = _split(torch.tensor(problem.x), torch.tensor(problem.y), validate)
    return Task(train, test, 3 * test[0], 1, likelihoods.Gaussian)


def digits(validate: bool) -> Task:
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    train, test = _split((x.float() - 5) / 6, y, validate)
    transposed = test[0].unflatten(1, (8, 8)).mT.flatten(1)
    return Task(train, test, transposed, 10, likelihoods.Categorical)


def gap(validate: bool) -> Task:
    """A noisy curve seen on two intervals. The far inputs lie between and beyond them."""
    generator = torch.Generator().manual_seed(1)
    x = torch.rand(ROWS + 2 * HELD_OUT, 1, generator=generator) + 0.5
    x[::2] *= -1
    y = (2.5 * x[:, 0]).sin() + 0.4 * x[:, 0] + 0.15 * torch.randn(len(x), generator=generator)
    (x, y), test = _split(x, y, validate)
    far = torch.cat([torch.linspace(*ends, 20) for ends in [(-3, -2), (-0.3, 0.3), (2, 3)]])
    return Task((x[:100], y[:100]), test, far[:, None], 1, likelihoods.Gaussian, 1, nn.ReLU)


def two_layers(validate: bool) -> Task:
    problem = Problem.of("kin8nm", 0)
    train, test = _split(torch.tensor(problem.x), torch.tensor(problem.y), validate)
    return Task(train, test, 3 * test[0], 1, likelihoods.Gaussian, 2, nn.ReLU)


TASKS = {"concrete": concrete, "gap": gap, "two layers": two_layers, "digits": digits}


def summary(posterior: pyrobnn.Posterior, task: Task) -> dict[str, Any]:
    """Class probabilities, or quantiles, of each row near the data and far from them."""
    found = {}
    for place, x in {"near": task.test[0], "far": task.far}.items():
        prediction = posterior.predict(x, seed=0, compile=False)
        if prediction.is_classification:
            found[place] = prediction.probs.tolist()
        else:
            found[place] = torch.stack([prediction.quantile(q) for q in LEVELS], -1).tolist()
        found[f"{place} epistemic"] = float(prediction.epistemic.median())
        if place == "near":
            found["log-likelihood"] = pyrobnn.evaluation.log_likelihood(prediction, task.test[1])
    return found


def distance(task: Task, found: list[list[float]], reference: list[list[float]]) -> float:
    """Total variation for classes. Otherwise Wasserstein-1, relative to the reference's spread."""
    ours, theirs = torch.tensor(found), torch.tensor(reference)
    gaps = (ours - theirs).abs()
    return float((gaps.sum(-1) / 2 if task.outputs > 1 else gaps.mean(-1) / theirs.std(-1)).mean())


def reference(name: str, seed: int) -> dict[str, Any]:
    task = TASKS[name](False)
    torch.manual_seed(seed)
    # Kinks make trajectories long, and ReLU networks mix well enough with shorter ones.
    kernel = kernels.NUTS(task.model(), max_tree_depth=8 if task.activation is nn.ReLU else 10)
    mcmc = pyrobnn.MCMC(kernel, 1000, 500, num_chains=8, seed=seed, compile=True, progress=False)
    posterior = mcmc.run(*task.train).posterior()
    found: dict[str, Any] = {"test": summary(posterior, task)}
    found["validation"] = summary(posterior, TASKS[name](True))
    for place, x in {"near": task.test[0], "far": task.far}.items():
        means = posterior.predict(x).means.flatten(1)[:, :200].unflatten(0, (8, -1))
        ess, rhat = ess_and_rhat(means.double().numpy())
        found[place] = {"worst R-hat": float(rhat.max()), "least ESS": float(ess.min())}
    return found | {"divergences": int(mcmc.sample_stats()["diverging"].sum())}
