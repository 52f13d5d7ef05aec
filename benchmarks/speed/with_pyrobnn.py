"""The workloads through pyrobnn's public API."""

import os
from itertools import cycle, islice

import pyro
import pyro.distributions as dist
import torch
from torch import nn

import pyrobnn
from benchmarks.speed.workloads import (
    CHAINS,
    GROUPS,
    MCLMC_LENGTH,
    MCLMC_STEP_SIZE,
    NUTS_STEP_SIZE,
    SGLD_STEP_SIZE,
    Timed,
    Workload,
)
from pyrobnn import guides, kernels, likelihoods
from pyrobnn.estimators import BNNRegressor, networks, noise

torch.set_num_threads(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1)


def build(work: Workload) -> pyrobnn.BNN:
    torch.manual_seed(0)
    if work.is_estimators:
        net = networks.build(work.sizes[1:-1], work.sizes[0], 2, with_relevance=True)
        return pyrobnn.BNN(net, likelihood=noise.VaryingStudentT([0.001]))
    layers = [part for shape in work.layers() for part in (nn.Linear(*shape), nn.ReLU())]
    likelihood = likelihoods.Categorical() if work.classifies else likelihoods.Gaussian()
    return pyrobnn.BNN(nn.Sequential(*layers[:-1]), likelihood=likelihood, num_data=work.total_rows)


def _stepper(
    work: Workload, compile: bool | str = True, guide: str = "AutoMeanField", **settings: object
) -> pyrobnn.SVI:
    model, optim = build(work), pyro.optim.Adam({"lr": 1e-3})
    return pyrobnn.SVI(model, getattr(guides, guide)(model, **settings), optim, compile=compile)


def svi(work: Workload, **settings) -> Timed:
    stepper = _stepper(work, **settings)
    batches = cycle([tuple(map(torch.tensor, batch)) for batch in work.batches()])

    def run() -> int:
        for x, y in islice(batches, work.units):
            stepper.step(x, y)
        return work.units

    return run


def fit(work: Workload, **settings) -> Timed:
    """A whole `fit`, its set-up and its shuffling included."""
    stepper = _stepper(work, **settings)
    options = {"num_steps": work.units, "batch_size": work.rows, "progress": False}
    return lambda: len(stepper.fit(*work.data(), **options).losses)


def nuts(work: Workload, step_size: float = NUTS_STEP_SIZE) -> Timed:
    return _leapfrogs(build(work), work.data(), work.units, step_size)


def hierarchical(work: Workload) -> Timed:
    def model(x, groups, counts):
        slopes = pyro.sample("slopes", dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))
        spread = pyro.sample("spread", dist.HalfNormal(1.0))
        with pyro.plate("groups", GROUPS):
            effects = pyro.sample("effects", dist.Normal(0.0, spread))
        with pyro.plate("data", len(x)):
            pyro.sample("counts", dist.Poisson((x @ slopes + effects[groups]).exp()), obs=counts)

    return _leapfrogs(model, work.counts(), work.units, NUTS_STEP_SIZE, adapt_step_size=False)


def _leapfrogs(model, data, trees: int, step_size: float, **settings) -> Timed:
    """A whole `run`, its set-up included."""
    kernel = kernels.NUTS(model, step_size=step_size, **settings)
    options = {"num_chains": CHAINS, "compile": True, "progress": False}
    start = pyrobnn.MCMC(kernel, 1, 10 * (step_size == NUTS_STEP_SIZE), **options).run(*data)
    mcmc = pyrobnn.MCMC(kernel, trees, 0, init=start.last_state, **options)
    return lambda: int(mcmc.run(*data).sample_stats()["n_steps"].sum())


def mclmc(work: Workload) -> Timed:
    """A whole `run`, its set-up included."""
    kernel = kernels.MCLMC(build(work), MCLMC_STEP_SIZE, decoherence_length=MCLMC_LENGTH)
    options = {"num_chains": CHAINS, "compile": True, "progress": False}
    mcmc = pyrobnn.MCMC(kernel, 10, 0, thinning=work.units // 10, **options)
    return lambda: mcmc.run(*work.data()) and CHAINS * work.units


def regressor(work: Workload, compile: bool | str = "auto") -> Timed:
    estimator = BNNRegressor(method="mclmc", random_state=0, compile=compile)
    return lambda: estimator.fit(*work.data()) and 1


def sgld(work: Workload, compile: bool | str = True) -> Timed:
    """A whole `run`, its set-up included."""
    kernel, data = kernels.SGLD(build(work), SGLD_STEP_SIZE, work.rows), work.data()
    mcmc = pyrobnn.MCMC(kernel, 10, 0, thinning=work.units // 10, compile=compile, progress=False)
    return lambda: mcmc.run(*data) and work.units


def predict(work: Workload, compile: bool | str = True) -> Timed:
    x, y = map(torch.tensor, work.data())
    posterior = guides.AutoMeanField(build(work)).posterior(x, y)

    def run() -> int:
        for _ in range(work.units):
            posterior.predict(x, num_samples=work.draws, compile=compile).sample()
        return work.units

    return run
