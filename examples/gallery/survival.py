"""Lifetimes, some of which outlast the study. A survivor's row is a factor in the data plate.

`BNN(net, likelihood=likelihoods.Censored(likelihoods.Weibull(1.0)))` is the same model.
"""

import arviz as az
import pyro
import pyro.distributions as dist
import torch
from pyro import poutine

import pyrobnn
from pyrobnn import guides, kernels, models


def log_lifetime(x):
    return x[:, 0].tanh()


def simulate(rows):
    x = torch.randn(rows, 1)
    lifetime = dist.Exponential((-log_lifetime(x)).exp()).sample()
    return x, lifetime.clamp(max=1.5), lifetime < 1.5


def build(hidden=(8,)):
    f = pyrobnn.BayesianNet(models.MLP(1, hidden, 1, activation=torch.nn.Tanh), name="f")

    def model(x, time=None, died=True):
        rate = (-f(x).squeeze(-1)).exp()
        with pyro.plate("data", len(x)):
            with poutine.mask(mask=died):
                pyro.sample("time", dist.Exponential(rate), obs=time)
            if time is not None:
                pyro.factor("survived", torch.where(died, 0.0, -rate * time))

    return model


if __name__ == "__main__":
    pyro.set_rng_seed(0)
    model, (x, time, died) = build(), simulate(300)

    guide = guides.AutoMeanField(model)
    svi = pyrobnn.SVI(model, guide)
    for _ in range(1000):
        svi.step(x, time, died)
    kernel = kernels.NUTS(model, max_tree_depth=6)
    mcmc = pyrobnn.MCMC(kernel, 200, num_chains=2, init=guide, compile="graph")
    mcmc.run(x, time, died)

    mcmc.posterior().save("survival.safetensors")
    posterior = pyrobnn.load("survival.safetensors", build())
    print(az.loo(posterior.to_arviz(x, time, died)))  # a term for every row, survivors included

    # The prediction is of the whole lifetime, also where that is beyond the end of the study.
    new_x = torch.linspace(-1.5, 1.5, 7)[:, None]
    medians = posterior.predict(new_x).quantile(0.5)
    true_medians = log_lifetime(new_x).exp() * torch.tensor(2.0).log()
    print(f"censored: {1 - died.float().mean():.2f}")
    print(f"relative error of the medians: {(medians / true_medians - 1).abs().mean():.2f}")
