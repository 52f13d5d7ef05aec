"""SGLD in the posteriors library."""

import warnings

with warnings.catch_warnings(action="ignore", category=FutureWarning):
    import posteriors

import torch
import torch.nn.functional as F

from benchmarks.speed.workloads import SGLD_STEP_SIZE, Timed, Workload

torch.set_num_threads(1)


def sgld(work: Workload) -> Timed:
    x, y = map(torch.tensor, work.data())

    def log_density(position, rows):
        log_scale = position["log_scale"]
        hidden, total = x[rows], log_scale - log_scale.exp() ** 2 / 2
        for i, (weight, bias) in enumerate(position["layers"]):
            total = total - weight.square().sum() * weight.shape[1] / 4 - bias.square().sum() / 2
            hidden = F.linear(hidden.relu() if i else hidden, weight, bias)
        if work.classifies:
            misfit = F.cross_entropy(hidden, y[rows])
        else:
            misfit = ((hidden[:, 0] - y[rows]) / log_scale.exp()).square().mean() / 2 + log_scale
        return total - work.total_rows * misfit, torch.empty(0)

    layers = [(torch.randn(out, n) / n**0.5, torch.zeros(out)) for n, out in work.layers()]
    sampler = posteriors.sgmcmc.sgld.build(log_density, lr=SGLD_STEP_SIZE)
    state = sampler.init({"layers": layers, "log_scale": torch.zeros(())})
    steps = max(work.units // 400, 20)

    def run() -> int:
        nonlocal state
        for _ in range(steps):
            state, _ = sampler.update(state, torch.randint(work.total_rows, (work.rows,)))
        return steps

    return run
