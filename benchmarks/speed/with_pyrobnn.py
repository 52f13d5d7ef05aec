"""The workloads through pyrobnn's public API."""

from itertools import cycle, islice

import pyro
import torch
from torch import nn

import pyrobnn
from benchmarks.speed.workloads import CHAINS, NUTS_STEP_SIZE, SGLD_STEP_SIZE, Timed, Workload
from pyrobnn import guides, kernels, likelihoods

torch.set_num_threads(1)


def build(work: Workload) -> pyrobnn.BNN:
    torch.manual_seed(0)
    layers = [part for shape in work.layers() for part in (nn.Linear(*shape), nn.ReLU())]
    likelihood = likelihoods.Categorical() if work.classifies else likelihoods.Gaussian()
    return pyrobnn.BNN(nn.Sequential(*layers[:-1]), likelihood=likelihood, num_data=work.total_rows)


def svi(
    work: Workload, compile: bool | str = True, guide: str = "AutoMeanField", **options: object
) -> Timed:
    model = build(work)
    optim = pyro.optim.Adam({"lr": 1e-3})
    stepper = pyrobnn.SVI(model, getattr(guides, guide)(model, **options), optim, compile=compile)
    batches = cycle([tuple(map(torch.tensor, batch)) for batch in work.batches()])

    def run() -> int:
        for x, y in islice(batches, work.units):
            stepper.step(x, y)
        return work.units

    return run


def nuts(work: Workload, compile: bool | str = True, step_size: float = NUTS_STEP_SIZE) -> Timed:
    """A whole `run`, its set-up included."""
    kernel = kernels.NUTS(build(work), step_size=step_size)
    options = {"num_chains": CHAINS, "compile": compile, "progress": False}
    start = (
        pyrobnn.MCMC(kernel, 1, 10 * (step_size == NUTS_STEP_SIZE), **options)
        .run(*work.data())
        .last_state
    )
    mcmc = pyrobnn.MCMC(kernel, work.units, 0, init=start, **options)
    return lambda: int(mcmc.run(*work.data()).sample_stats()["n_steps"].sum())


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
