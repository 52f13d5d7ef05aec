"""A linear-Gaussian problem with a constrained site, and the exact laws of chains on it."""

from typing import NamedTuple

import pyro
import pyro.distributions as dist
import torch

from pyrobnn import MCMC

_generator = torch.Generator().manual_seed(0)
_mixing = torch.tensor([[1.0, 0.6, 0.2], [0.0, 0.8, 0.3], [0.0, 0.0, 0.5]])
X = torch.randn(60, 3, generator=_generator) @ _mixing / 2
Y = X @ torch.tensor([0.5, -0.5, 0.3]) + torch.randn(60, generator=_generator)
PRECISION = X.double().T @ X.double() + torch.eye(3)
COVARIANCE = PRECISION.inverse()
MEAN = COVARIANCE @ X.double().T @ Y.double()


def model(x, y=None):
    """The third weight is log s, so the posterior is Gaussian only with the right Jacobian."""
    w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    s = pyro.sample("s", dist.LogNormal(0.0, 1.0))
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal(x[:, :2] @ w + x[:, 2] * s.log(), 1.0), obs=y)


def weights(mcmc):
    draws = mcmc.get_samples(group_by_chain=True)
    return torch.cat([draws["w"], draws["s"].log()[..., None]], -1)


def run(kernel, *data, draws=100, warmup=200, thinning=4, chains=48, **options):
    mcmc = MCMC(
        kernel, draws, warmup, num_chains=chains, thinning=thinning, progress=False, **options
    )
    return mcmc.run(*data)


def row_terms():
    """The Hessian and the gradient at the mode of each row's estimate of the potential."""
    x, y = X.double(), Y.double()
    hessians = len(x) * x[:, :, None] * x[:, None] + torch.eye(3)
    return hessians, hessians @ MEAN - len(x) * x * y[:, None]


def gradient_noise(batch_size):
    return row_terms()[1].T.cov(correction=0) / batch_size


class Recursion(NamedTuple):
    """v ← β v - a Q ĝ + σ Q^½ ξ, then θ ← θ + b v: every kernel that never rejects, but MCLMC."""

    beta: float
    a: float
    b: float
    noise_variance: float
    q: torch.Tensor | None = None

    @classmethod
    def sgld(cls, h, temperature=1.0):
        return cls(0.0, h, 1.0, 2 * h * temperature)

    @classmethod
    def sghmc(cls, h, beta, temperature=1.0):
        return cls(beta, h, h, 2 * (1 - beta) * temperature)

    @classmethod
    def ggmc(cls, h, beta, temperature=1.0):
        return cls(beta, h * (1 + beta) / 2, h, (1 - beta**2) * temperature)

    def covariance(self, batch_size=None, terms=None):
        """Of θ at equilibrium, where a batch has a random curvature and a random gradient."""
        hessians, gradients = terms or row_terms()
        size, share = gradients.shape[1], 1 / batch_size if batch_size else 0.0
        eye = torch.eye(size, dtype=torch.float64)
        q = eye if self.q is None else self.q.double()
        into_state = torch.cat([self.b * eye, eye])
        keeps = torch.block_diag(eye, 0 * eye)
        velocities = torch.cat([-self.a * q @ hessians, self.beta * eye.expand_as(hessians)], -1)
        maps = keeps + into_state @ velocities
        mean = torch.kron(maps.mean(0), maps.mean(0))
        square = mean + share * (torch.stack([torch.kron(m, m) for m in maps]).mean(0) - mean)
        noise = share * self.a**2 * q @ (gradients.T @ gradients / len(gradients)) @ q
        source = into_state @ (noise + self.noise_variance * q) @ into_state.T
        moments = torch.linalg.solve(torch.eye(len(square)) - square, source.flatten())
        return moments.reshape(2 * size, -1)[:size, :size]
