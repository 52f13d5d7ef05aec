"""Permutation-invariant MNIST. Name methods to run only those."""

import math
import sys
from functools import partial
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

import pyrobnn
from benchmarks.common import header, remembered, row
from benchmarks.training import images
from pyrobnn import evaluation, guides, likelihoods, models, priors

SIZES = {"3x150": [150] * 3, "2x400": [400] * 2}


class ScaledLinear(nn.Linear):
    """The authors divide inputs and bias by the root of their number, under a N(0, 1) prior."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) / math.sqrt(self.in_features + 1)


def classifier(net: nn.Module, prior: Any) -> pyrobnn.BNN:
    return pyrobnn.BNN(net, prior, likelihoods.Categorical(), num_data=60_000)


def maximum_likelihood(net: nn.Module) -> Any:
    flat = dist.ImproperUniform(dist.constraints.real, (), ())
    return guides.AutoDropout(classifier(net, flat), 0.0)


def dropout(net: nn.Module) -> Any:
    return guides.AutoDropout(classifier(net, priors.Normal(1.0)), {"0.weight": 0.2, "*": 0.3})


def variational_dropout(net: nn.Module) -> Any:
    return guides.AutoVariationalDropout(classifier(net, priors.LogUniform()), 0.2)


def bayes_by_backprop(net: nn.Module) -> Any:
    return guides.AutoMeanField(classifier(net, priors.ScaleMixture()))


def vmg(net: nn.Sequential) -> Any:
    """With the settings and the starting values of the authors' released run."""
    layers = list(net)
    for index, layer in list(enumerate(net))[::2]:
        layers[index] = ScaledLinear(layer.in_features, layer.out_features)
        nn.init.xavier_normal_(layers[index].weight, gain=math.sqrt(2))
        nn.init.zeros_(layers[index].bias)
    model = classifier(nn.Sequential(*layers), priors.Normal(1.0))
    guide = guides.AutoInducingPoint(
        model, 50, max_noise=1e-4, init_pseudo_scale=0.01, init_scale=1
    )
    guide(torch.zeros(1, 784))
    for name, parameter in guide.named_parameters():
        if name.startswith("pseudo_outputs"):
            nn.init.uniform_(parameter, -0.01, 0.01)
    return guide


# The guide, its epochs and its networks: those of the published rows, where they are of this size.
METHODS = {
    "vmg": (vmg, 80, ("3x150", "2x400")),
    "maximum_likelihood": (maximum_likelihood, 20, ("2x400",)),
    "dropout": (dropout, 30, ("2x400",)),
    "variational_dropout": (variational_dropout, 30, ("3x150",)),
    "bayes_by_backprop": (bayes_by_backprop, 20, ("2x400",)),
}


def train(guide: Any, x: Tensor, y: Tensor, epochs: int) -> None:
    """The authors' recipe: Adam at 0.001, and then a moving average over some 1,000 steps."""
    svi = pyrobnn.SVI(guide.model, guide, pyro.optim.Adam({"lr": 1e-3}), compile=True)
    guide(x[:100], y[:100])
    average = {name: value.clone() for name, value in guide.state_dict().items()}
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).split(100):
            svi.step(x[rows], y[rows])
            if svi.steps_taken % 10 == 0:
                for name, value in guide.state_dict().items():
                    average[name].lerp_(value, 0.01)
    guide.load_state_dict(average)


def score(guide: Any, x: Tensor, y: Tensor) -> dict[str, float]:
    centre = {name: value[None] for name, value in guide.median().items()}
    one_pass = pyrobnn.Posterior.from_samples(guide.model, centre).predict(x)
    sampled = guide.posterior().predict(x, num_samples=50, compile=False)
    return {
        "one_pass": 100 * (1 - evaluation.accuracy(one_pass, y)),
        "sampled": 100 * (1 - evaluation.accuracy(sampled, y)),
        "log_likelihood": evaluation.log_likelihood(sampled, y),
    }


def measure(method: str, size: str) -> dict[str, float]:
    build, epochs, _ = METHODS[method]
    (x, y), (x_test, y_test) = images("mnist", "train"), images("mnist", "test")
    torch.manual_seed(0)
    guide = build(models.MLP(784, SIZES[size], 10))
    train(guide, x.flatten(1), y, epochs)
    return score(guide, x_test.flatten(1), y_test)


if __name__ == "__main__":
    torch.set_num_threads(1)
    header("Method", "Layers", "Epochs", "Error, one pass", "Error, 50 draws", "Log-likelihood")
    for method in sys.argv[1:] or METHODS:
        _, epochs, sizes = METHODS[method]
        for size in sizes:
            found = remembered(f"mnist-{method}-{size}", partial(measure, method, size))
            errors = (f"{found[key]:.2f}%" for key in ("one_pass", "sampled"))
            row(method, size, epochs, *errors, f"{found['log_likelihood']:.3f}")
