"""Runs at defaults that have changed since they were saved, in files/checkpoints-v1-defaults."""

import torch
from torch import nn
from torch.utils.data import DataLoader

from pyrobnn import BNN, MCMC, SVI, guides, kernels, models, priors

X, Y = torch.linspace(-1, 1, 12).reshape(6, 2), torch.linspace(1, -1, 6)


def sngp(folder, steps):
    torch.manual_seed(0)
    model = BNN(models.SNGP(nn.Linear(2, 2), 2, 1, num_random_features=4))
    svi = SVI(model, guides.AutoHetSNGP(model), compile=False)
    return svi.fit(X, Y, num_steps=steps, checkpoint=folder / "sngp", progress=False).losses


def sampled(name, make, folder, steps):
    torch.manual_seed(0)
    kernel = make(BNN(nn.Linear(2, 1), priors.NormalGamma(5.0, 5.0)))
    options = {"seed": 0, "checkpoint": folder / name, "compile": False, "progress": False}
    return MCMC(kernel, steps, 200, **options).run(X, Y).get_samples()["bias"].flatten().tolist()


def ready_made():
    """Six rows, which were counted as three."""
    return DataLoader(list(zip(X.split(2), Y.split(2), strict=True)), None, shuffle=True)


def miscounted_chain(folder, steps):
    torch.manual_seed(0)
    options = {"seed": 0, "checkpoint": folder / "miscounted", "compile": False, "progress": False}
    mcmc = MCMC(kernels.SGLD(BNN(nn.Linear(2, 1)), 1e-3), steps, 5, **options)
    return mcmc.run(ready_made()).get_samples()["bias"].flatten().tolist()


def miscounted_fit(folder, steps):
    torch.manual_seed(0)
    model = BNN(nn.Linear(2, 1))
    svi, path = SVI(model, guides.AutoMeanField(model), compile=False), folder / "miscounted-fit"
    return svi.fit(ready_made(), num_steps=steps, checkpoint=path, progress=False).losses


RUNS = {
    "sngp": sngp,
    "sgld": lambda *where: sampled("sgld", kernels.SGLD, *where),
    "gibbs": lambda *where: sampled("gibbs", lambda m: kernels.Gibbs(kernels.SGHMC(m)), *where),
}
