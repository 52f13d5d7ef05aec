"""Two outputs, with gaps in each. `obs_mask` says which cells were measured.

`BNN(net, ignore=float("nan"))` is the same model.
"""

import arviz as az
import pyro
import pyro.distributions as dist
import torch

import pyrobnn
from pyrobnn import guides, kernels, models


def curves(x):
    return torch.cat([x.sin(), x.cos()], 1)


def simulate(rows):
    x = torch.randn(rows, 1)
    y = curves(x) + torch.tensor([0.2, 0.4]) * torch.randn(rows, 2)
    return x, y.where(torch.rand(rows, 2) < 0.6, torch.nan)


def build(hidden=(8,)):
    f = pyrobnn.BayesianNet(models.MLP(1, hidden, 2, activation=torch.nn.Tanh), name="f")

    def model(x, y=None):
        mean, outputs = f(x), pyro.plate("output", 2, dim=-1)
        with outputs:
            noise = pyro.sample("noise", dist.LogNormal(-0.5, 0.5))
        is_measured = None if y is None else ~y.isnan()
        with pyro.plate("data", len(x), dim=-2), outputs:
            return pyro.sample("y", dist.Normal(mean, noise), obs=y, obs_mask=is_measured)

    return model


if __name__ == "__main__":
    pyro.set_rng_seed(0)
    model, (x, y) = build(), simulate(150)

    guide = guides.AutoMeanField(model)
    svi = pyrobnn.SVI(model, guide)
    for _ in range(1500):
        svi.step(x, y)
    kernel = kernels.NUTS(model, max_tree_depth=6)
    mcmc = pyrobnn.MCMC(kernel, 200, num_chains=2, init=guide, compile="graph")
    mcmc.run(x, y)

    mcmc.posterior().save("missing_targets.safetensors")
    posterior = pyrobnn.load("missing_targets.safetensors", build())
    exported = posterior.to_arviz(x, y, coords={"output": ["sine", "cosine"]})
    print(az.loo(exported))  # rows with no measurement at all are left out

    error = (posterior.predict(x).mean - curves(x))[y.isnan()]
    print(f"error in the gaps: {error.square().mean().sqrt():.2f}")
    print("noise:", exported["posterior"]["noise"].mean(("chain", "draw")).to_series().to_dict())
