"""An 8-50-1 network on split 0 of the concrete data, with every setting at its default."""

import time
from functools import partial

import torch
from torch import nn

import pyrobnn
from benchmarks.common import load, remembered
from pyrobnn import evaluation, guides, kernels


def fit(method: str, model: pyrobnn.BNN, x: object, y: object) -> pyrobnn.Posterior:
    if method == "SVI":
        guide = guides.AutoMeanField(model)
        pyrobnn.SVI(model, guide).fit(x, y, progress=False)
        return guide.posterior()
    if method == "NUTS":
        mcmc = pyrobnn.MCMC(kernels.NUTS(model), 500, 500, num_chains=4, progress=False)
    else:
        kernel = kernels.SGLD(model, batch_size=128)
        mcmc = pyrobnn.MCMC(kernel, 500, 20_000, num_chains=4, thinning=100, progress=False)
    return mcmc.run(x, y).posterior()


def measure(method: str, seed: int) -> dict[str, float]:
    data = load("uci/concrete.npz")
    train, test = data["train_index"][0], data["test_index"][0]
    x = (data["x"] - data["x"][train].mean(0)) / data["x"][train].std(0)
    loc, scale = data["y"][train].mean(), data["y"][train].std()
    torch.manual_seed(seed)
    model = pyrobnn.BNN(nn.Sequential(nn.Linear(8, 50), nn.ReLU(), nn.Linear(50, 1)))
    start = time.perf_counter()
    posterior = fit(method, model, x[train], (data["y"][train] - loc) / scale)
    seconds = time.perf_counter() - start
    prediction = posterior.predict(x[test]).rescale(loc, scale)
    return {**evaluation.scores(prediction, data["y"][test]), "seconds": seconds}


if __name__ == "__main__":
    torch.set_num_threads(1)
    for method, seeds in (("SVI", range(5)), ("SGLD", range(1)), ("NUTS", range(1))):
        for seed in seeds:
            scores = remembered(f"concrete-{method}-{seed}", partial(measure, method, seed))
            print(method, f"seed {seed}:", *(f"{k} {v:.3f}" for k, v in scores.items()), flush=True)
