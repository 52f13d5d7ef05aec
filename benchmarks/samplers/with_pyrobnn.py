"""Each of pyrobnn's kernels, with about the same time for all."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import torch

import pyrobnn
from benchmarks.samplers.problem import CHAINS, HIDDEN, SHARES, Problem
from pyrobnn import kernels, models

DRAWS, BATCH = 200, 64


def chains(kernel: Callable, transitions: int, **options: object):
    """A third of the transitions are warm-up."""
    return lambda model: pyrobnn.MCMC(
        kernel(model, **options),
        DRAWS,
        transitions // 3,
        num_chains=CHAINS,
        thinning=max(2 * transitions // (3 * DRAWS), 1),
        init="optimised",
        compile=True,
        progress=False,
    )


PLAIN = {"batch_size": BATCH, "preconditioner": None, "bias": 0.05}
METHODS = {
    "MILE": partial(pyrobnn.MILE, progress=False),
    "MCLMC": chains(kernels.MCLMC, 30_000),  # as many steps as BlackJAX takes
    "Gibbs(MCLMC)": chains(lambda model: kernels.Gibbs(kernels.MCLMC(model), every=50), 9000),
    "NUTS, depth 6": chains(kernels.NUTS, 300, max_tree_depth=6),
    "HMC": chains(kernels.HMC, 600),
    "MALA": chains(kernels.MALA, 24_000),
    "RandomWalk": chains(kernels.RandomWalk, 30_000),
    "GGMC": chains(kernels.GGMC, 1800, batch_size=BATCH, preconditioner=None),
    "SGLD": chains(kernels.SGLD, 90_000, **PLAIN),
    "SGHMC": chains(kernels.SGHMC, 90_000, **PLAIN),
    "SGHMC, Kronecker, bias 1": chains(
        kernels.SGHMC, 60_000, batch_size=BATCH, preconditioner="kronecker", bias=1.0
    ),
    "ConstantSGD": chains(kernels.ConstantSGD, 90_000),
}


def run(make: Callable, problem: Problem, seed: int = 0) -> Iterator[dict[str, float]]:
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    mcmc = make(pyrobnn.BNN(models.MLP(problem.x.shape[1], HIDDEN, 1)))
    total, seconds = mcmc.num_samples, 0.0
    for share in SHARES:
        start = time.perf_counter()
        if seconds:
            mcmc.extend(int(share * total) - mcmc.num_samples)
        else:
            mcmc.num_samples = int(share * total)
            mcmc.run(problem.x, problem.y)
        seconds += time.perf_counter() - start
        scales = mcmc.get_samples(group_by_chain=True)["likelihood.scale"]
        means = mcmc.posterior().predict(problem.held_x).means.unflatten(0, scales.shape)
        yield problem.score(means.numpy(), scales.numpy(), seconds)
