"""Runs whose models have been corrected since they were saved, in files/checkpoints-v1-as-is."""

import torch
from torch import nn

from pyrobnn import BNN, MCMC, SVI, guides, kernels, likelihoods

X = torch.linspace(-1, 1, 12).reshape(4, 1, 3)
PROBLEMS = {
    "channels": lambda: (BNN(nn.Conv1d(1, 2, 1)), X, X.repeat(1, 2, 1)),
    "sigmoid": lambda: (
        BNN(nn.Sequential(nn.Linear(3, 1), nn.Sigmoid()), likelihood=likelihoods.Bernoulli()),
        X[:, 0],
        torch.tensor([0, 0, 1, 1]),
    ),
    "padding": lambda: (BNN(nn.Embedding(3, 1, 0)), torch.tensor([0, 1, 2, 0]), X[:, 0, 0]),
    "bfloat16": lambda: (BNN(nn.Linear(3, 1).bfloat16()), X[:, 0], X[:, 0, 0]),
}


def fitted(name, folder, steps):
    torch.manual_seed(0)
    model, x, y = PROBLEMS[name]()
    svi = SVI(model, guides.AutoMeanField(model), compile=False)
    path = folder / f"{name}.safetensors"
    return svi.fit(x, y, num_steps=steps, checkpoint=path, progress=False)


def sampled(name, folder, steps):
    torch.manual_seed(0)
    model, x, y = PROBLEMS[name]()
    kernel = kernels.SGLD(model, step_size=1e-4, batch_size=2)
    options = {"seed": 0, "checkpoint": folder / name, "compile": False, "progress": False}
    return MCMC(kernel, steps, 2, num_chains=1, **options).run(x, y)
