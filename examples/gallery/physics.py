"""A physics-informed network: a few early measurements of u(t), and the law u' = -k u.

The law is a factor at collocation points, so it belongs to the prior and LOO leaves it out.
"""

import arviz as az
import pyro
import pyro.distributions as dist
import torch

import pyrobnn
from pyrobnn import guides, kernels, models


def solution(t):
    return 2 * (-t[:, 0]).exp()


def simulate(rows, noise=0.05):
    t = torch.rand(rows, 1)
    return t, solution(t) + noise * torch.randn(rows)


def build(hidden=(8,), points=20, tolerance=0.05, noise=0.05):
    u = pyrobnn.BayesianNet(models.MLP(1, hidden, 1, activation=torch.nn.Tanh), name="u")
    grid = torch.linspace(0, 3, points)[:, None]

    def model(t, y=None):
        k = pyro.sample("k", dist.LogNormal(0.0, 0.5))
        curve = u.draw()  # one draw of the weights, applied twice
        value, slope = torch.func.jvp(curve, (grid,), (torch.ones_like(grid),))
        with pyro.plate("collocation", points):
            pyro.factor("law", -((slope + k * value).squeeze(-1) / tolerance).square() / 2)
        mean = curve(t).squeeze(-1)
        with pyro.plate("data", len(t)):
            return pyro.sample("y", dist.Normal(mean, noise), obs=y)

    return model


if __name__ == "__main__":
    pyro.set_rng_seed(0)
    model, (t, y) = build(), simulate(20)

    guide = guides.AutoMeanField(model)
    svi = pyrobnn.SVI(model, guide)
    for _ in range(2000):
        svi.step(t, y)
    kernel = kernels.NUTS(model, max_tree_depth=6)
    mcmc = pyrobnn.MCMC(kernel, 200, num_chains=2, init=guide, compile="graph")
    mcmc.run(t, y)

    mcmc.posterior().save("physics.safetensors")
    posterior = pyrobnn.load("physics.safetensors", build())
    print(az.loo(posterior.to_arviz(t, y)))

    later = torch.linspace(1.5, 3, 10)[:, None]  # there are no data here
    print(f"k: {posterior.mean['k']:.2f} ± {posterior.stddev['k']:.2f} (truly 1)")
    errors = posterior.predict(later).mean - solution(later)
    print(f"error beyond the data: {errors.abs().max():.2f}")
