"""Problems with exact answers, and comparisons whose tolerance is the Monte Carlo error."""

import math
from dataclasses import dataclass

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import nn

import pyrobnn
from pyrobnn import likelihoods, priors
from pyrobnn.diagnostics import ess_and_rhat

SIGMAS = 4.0
LEAST_ESS = 20  # chains that mix worse get no wider tolerance, which stuck ones would pass


@dataclass(frozen=True)
class LinearGaussian:
    """y = x w + N(0, 1) with w ~ N(0, I)."""

    x: torch.Tensor
    y: torch.Tensor

    def model(self, **options):
        net = nn.Linear(self.x.shape[1], 1, bias=False)
        return pyrobnn.BNN(net, priors.Normal(1.0), likelihoods.Gaussian(1.0), **options)

    @property
    def data(self):
        return self.x, self.y

    @property
    def precision(self):
        return self.x.T @ self.x + torch.eye(self.x.shape[1])

    @property
    def covariance(self):
        return self.precision.inverse()

    @property
    def mean(self):
        return self.covariance @ self.x.T @ self.y

    def share_of_variance(self, posterior):
        """The posterior's variance of the predicted means, over the exact one."""
        found = posterior.predict(self.x, compile=False).epistemic.sum()
        return float(found / (self.x @ self.covariance * self.x).sum())

    def exact_posterior(self, draws=4000, chains=1):
        weights = dist.MultivariateNormal(self.mean, self.covariance).sample((chains, draws, 1))
        return pyrobnn.Posterior.from_samples(
            self.model(), {"weight": weights}, group_by_chain=True
        )

    def exact_guide(self, x, y=None):
        """For a single weight."""
        posterior = dist.Normal(self.mean[None], self.covariance.sqrt())
        pyro.sample("weight", posterior.to_event(2))


# Posterior N(11/15, 1/15), minus log evidence 4.5775, leave-one-out elpd -3.6866.
ONE_WEIGHT = LinearGaussian(torch.tensor([[1.0], [2.0], [3.0]]), torch.tensor([1.0, 2.0, 2.0]))
_SEEDED = torch.Generator().manual_seed(0)
TEN_WEIGHTS = LinearGaussian(
    torch.randn(30, 10, generator=_SEEDED), torch.randn(30, generator=_SEEDED)
)
# Posterior mean (7/8, 3/8), covariance [[3, -1], [-1, 3]] / 8.
TWO_WEIGHTS = LinearGaussian(
    torch.tensor([[1.0, 0.0], [1.0, 1.0], [0.0, 1.0]]), torch.tensor([1.0, 2.0, 0.0])
)


def mlp(*sizes, activation=nn.Tanh):
    layers = []
    for inputs, outputs in zip(sizes[:-1], sizes[1:], strict=True):  # noqa: RUF007
        layers += [nn.Linear(inputs, outputs), activation()]
    return nn.Sequential(*layers[:-1])


def regression_data(rows=20, features=3):
    x = torch.randn(rows, features)
    return x, x[:, 0].sin() + 0.1 * torch.randn(rows)


def sites_of(model, *args, **values):
    """The sample sites of one run, with any `values` fixed."""
    trace = poutine.trace(poutine.condition(model, values)).get_trace(*args)
    return dict(pyrobnn.primitives.sites.sample_sites(trace))


def assert_mean(draws, expected, *, chained=False, slack=0.0):
    """Independent draws along axis 0, or (chains, draws, ...) if `chained`."""
    values = np.asarray(draws.detach(), dtype=float)
    values = values if chained else values[None]
    count = ess_and_rhat(values)[0] if chained else values.shape[1]
    count = np.minimum(count, math.prod(values.shape[:2]))
    count = np.maximum(count, LEAST_ESS) if chained else count
    error = values.std((0, 1)) / np.sqrt(count)
    gap = np.abs(values.mean((0, 1)) - np.asarray(expected))
    assert (gap <= SIGMAS * error + slack + 1e-6).all(), (
        f"mean {values.mean((0, 1))}, expected {expected}, standard error {error}"
    )


def assert_moments(draws, mean, covariance, *, chained=False):
    """`draws` end with one axis of coordinates."""
    assert_mean(draws, mean, chained=chained)
    centred = draws - torch.as_tensor(mean)
    assert_mean(centred[..., :, None] * centred[..., None, :], covariance, chained=chained)


def averaged_fit(svi, guide, step, site="weight", steps=2000):
    """The mean and variance at `site` along a settled run, as one chain each.

    A constant learning rate makes the parameters a stationary chain around the optimum.
    """
    means, variances = [], []
    for index in range(steps + steps // 3):
        step(svi)
        if index >= steps // 3:
            means.append(guide.stored_parameter(f"loc.{site}").detach().flatten().clone())
            rho = guide.stored_parameter(f"rho.{site}").detach().flatten()
            variances.append((2 * rho).exp())
    return torch.stack(means)[None], torch.stack(variances)[None]


def assert_same_mean(first, second):
    """Two sets of independent draws along axis 0."""
    error = (first.var(0) / len(first) + second.var(0) / len(second)).sqrt()
    gap = (first.mean(0) - second.mean(0)).abs()
    assert (gap <= SIGMAS * error + 1e-4).all(), f"means {first.mean(0)} and {second.mean(0)}"


def settled(step, read, steps=1500):
    """What `read` gives along a run after its first third, as one chain."""
    values = []
    for index in range(steps):
        step()
        if index >= steps // 3:
            values.append(read().detach().flatten().clone())
    return torch.stack(values)[None]
