"""Every guide of the library, each with a small model that suits it."""

from functools import partial

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import nn

from pyrobnn import BayesianNet, guides, models, priors
from tests.guides.own_guides import LowRank, SharedScale, Student

GUIDES = {
    "mean-field": guides.AutoMeanField,
    "laplace": partial(guides.AutoMeanField, family="laplace", estimator="flipout"),
    "logistic": partial(guides.AutoMeanField, family="logistic"),
    "student_t": partial(guides.AutoMeanField, family="student_t", df=9),
    "matrix": guides.AutoMatrixNormal,
    "matrix, low rank": partial(guides.AutoMatrixNormal, covariance="low_rank", estimator="local"),
    "matrix, full": partial(guides.AutoMatrixNormal, covariance="full", estimator="local"),
    "inducing": partial(guides.AutoInducingPoint, num_inducing=2),
    "inducing, full": partial(guides.AutoInducingPoint, covariance="full"),
    "dropout": partial(guides.AutoDropout, rate=0.05),
    "dropconnect": partial(guides.AutoDropConnect, rate=0.05),
    "variational dropout": guides.AutoVariationalDropout,
    "sparse dropout": partial(guides.AutoVariationalDropout, max_rate=None, estimator="weights"),
    "global inducing": partial(guides.AutoGlobalInducing, num_inducing=5),
    "mixture": partial(guides.AutoMixture, size=2),
    "mixture, mean-field": partial(guides.AutoMixture, component=guides.AutoMeanField, size=2),
    "sngp": guides.AutoHetSNGP,
    "own, shared scale": partial(SharedScale, estimator="local"),
    "own, student": partial(Student, estimator="flipout"),
    "own, low rank": LowRank,
}


def network(name):
    """A convolution and a dense layer, for inputs of shape (2, 3)."""
    body = nn.Sequential(nn.Conv1d(2, 3, 2), nn.Tanh(), nn.Flatten())
    if name == "sngp":
        return models.SNGP(body, 6, 1, num_random_features=16)
    return body.append(nn.Linear(6, 1))


def prior(name):
    return {"variational dropout": priors.LogUniform(), "inducing": priors.MatrixNormal()}.get(name)


def program(name, dtype=torch.float32):
    """A hand-written model, with a positive site and a plate of offsets beside the network."""
    f = BayesianNet(network(name).to(dtype), prior(name), name="f")
    one = torch.ones((), dtype=dtype)

    def model(x, y=None):
        noise = pyro.sample("noise", dist.LogNormal(-one, 0.2))
        with pyro.plate("groups", 1):
            offset = pyro.sample("offset", dist.Normal(0 * one, 0.1))
        mean = f(x).squeeze(-1)
        mean = mean.reshape(*offset.shape[:-1], -1) + offset
        with pyro.plate("data", len(x)):
            return pyro.sample("y", dist.Normal(mean, noise), obs=y)

    return model


def data(rows=8):
    x = torch.randn(rows, 2, 3)
    return x, x[:, 0, 0] + 0.1 * torch.randn(rows)


def shaken(guide, *args, by=0.3):
    """The guide with all its parameters away from their starts, and its scales large."""
    with torch.no_grad(), poutine.block():
        guide(*args)
        for name, parameter in guide.named_parameters():
            parameter += by * torch.randn_like(parameter)
            if name.startswith(("rho", "output_rho")):
                parameter.copy_(-1.5 + by * torch.randn_like(parameter))
    return guide


def training_outputs(net, guide, x, repeats):
    """The network's outputs as a training step samples them."""

    def once(_):
        return poutine.replay(net, poutine.trace(guide).get_trace(x))(x)

    with torch.no_grad():
        return torch.stack([once(index) for index in range(repeats)])
