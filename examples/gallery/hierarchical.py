"""A network for all rows, and an effect for each group. New groups get new effects."""

import arviz as az
import pyro
import pyro.distributions as dist
import torch

import pyrobnn
from pyrobnn import guides, kernels, models


def simulate(rows, groups):
    x, group = torch.randn(rows, 1), torch.arange(rows) % groups
    return x, group, x[:, 0].sin() + 0.7 * torch.randn(groups)[group] + 0.3 * torch.randn(rows)


def build(hidden=(8,)):
    f = pyrobnn.BayesianNet(models.MLP(1, hidden, 1, activation=torch.nn.Tanh), name="f")

    def model(x, group, y=None, *, groups):
        spread = pyro.sample("spread", dist.HalfNormal(1.0))
        noise = pyro.sample("noise", dist.LogNormal(-0.5, 0.5))
        with pyro.plate("group", groups):
            effect = spread * pyro.sample("effect", dist.Normal(0.0, 1.0))
        mean = f(x).squeeze(-1) + effect[group]
        with pyro.plate("data", len(x)):
            return pyro.sample("y", dist.Normal(mean, noise), obs=y)

    return model


if __name__ == "__main__":
    pyro.set_rng_seed(0)
    model, (x, group, y) = build(), simulate(120, 12)

    guide = guides.AutoMeanField(model)
    svi = pyrobnn.SVI(model, guide)
    for _ in range(2000):
        svi.step(x, group, y, groups=12)
    kernel = kernels.NUTS(model, max_tree_depth=6)
    mcmc = pyrobnn.MCMC(kernel, 200, num_chains=2, init=guide, compile="graph")
    mcmc.run(x, group, y, groups=12).summary(max_rows=3)

    mcmc.posterior().save("hierarchical.safetensors")
    posterior = pyrobnn.load("hierarchical.safetensors", build())
    print(az.loo(posterior.to_arviz(x, group, y, groups=12)))

    # A known group keeps its effect. One that was never seen needs a new draw from the prior.
    new_x, new_group, new_y = simulate(400, 100)
    known = posterior.predict(x, group, groups=12)
    new = posterior.predict(new_x, new_group, groups=100, resample=["effect"])
    lower, upper = new.interval(0.9)
    print(f"deviation in known groups: {known.stddev.mean():.2f}")
    print(f"deviation in new groups: {new.stddev.mean():.2f}")
    print(f"coverage: {((lower <= new_y) & (new_y <= upper)).float().mean():.2f}")
