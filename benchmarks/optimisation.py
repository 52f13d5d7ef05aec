"""Regret of Bayesian optimisation: `BNNModel`, BoTorch's default Gaussian process, random search.

    python -m benchmarks.optimisation [development] [problem ...]

The surrogate's defaults were chosen on the `development` problems, and on no other.
"""

import sys
import time
import warnings
from functools import partial

import torch
from botorch import test_functions
from botorch.acquisition import qLogExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf
from gpytorch.mlls import ExactMarginalLogLikelihood

from benchmarks.common import header, remembered, row, with_error
from pyrobnn.botorch import BNNModel

BATCH, FIRST_POINTS = 4, 12


class Xiong:
    """The sum, over four inputs, of the curve of Xiong et al. (2007): fast at 0, and slow at 1."""

    dim, bounds = 4, torch.tensor([[0.0] * 4, [1.0] * 4], dtype=torch.float64)

    def __call__(self, x):
        shifted = x - 0.9
        return ((30 * shifted**4).sin() * (2 * shifted).cos() + shifted / 2).sum(-1)

    @property
    def optimal_value(self):
        return self.dim * float(self(torch.linspace(0, 1, 10**6).double()[:, None]).min())


# Each is minimised, in so many rounds.
PROBLEMS = {
    "Branin": (test_functions.Branin(), 10),
    "Hartmann-6": (test_functions.Hartmann(6), 22),
    "Ackley-10": (test_functions.Ackley(10), 22),
    "Xiong-4": (Xiong(), 22),
}
DEVELOPMENT = {
    "Hartmann-3": (test_functions.Hartmann(3), 10),
    "Levy-5": (test_functions.Levy(5), 15),
    "Michalewicz-5": (test_functions.Michalewicz(5), 15),
    "Camel": (test_functions.SixHumpCamel(), 10),
}


def gaussian_process(model, x, y, cube):
    model = SingleTaskGP(x, y)
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    return model


def network(model, x, y, cube):
    return model.update(x[-BATCH:], y[-BATCH:]) if model else BNNModel(x, y, bounds=cube).fit()


def run(surrogate, problem, rounds, seed):
    def values(points):
        lower, upper = problem.bounds
        return -problem((lower + points * (upper - lower)).clamp(lower, upper))[:, None]

    torch.manual_seed(seed)
    cube = torch.tensor([[0.0], [1.0]], dtype=torch.float64).expand(2, problem.dim)
    x = torch.quasirandom.SobolEngine(problem.dim, True, seed).draw(FIRST_POINTS).double()
    model, y, start = None, values(x), time.perf_counter()
    for _ in range(rounds):
        new = torch.rand(BATCH, problem.dim, dtype=torch.float64)
        if surrogate:
            model = surrogate(model, x, y, cube)
            acquisition = qLogExpectedImprovement(model, best_f=y.max())
            new, _ = optimize_acqf(acquisition, cube, BATCH, 8, 256, options={"maxiter": 60})
        x, y = torch.cat([x, new]), torch.cat([y, values(new)])
    regret = -y[:, 0].cummax(0).values - problem.optimal_value
    return {"regret": regret.tolist(), "seconds": time.perf_counter() - start}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    problems, seeds = (DEVELOPMENT, 2) if "development" in sys.argv else (PROBLEMS, 5)
    methods = {"BNNModel": network, "Gaussian process": gaussian_process, "random": None}
    header("Problem", "Evaluations", *methods, "Seconds a run")
    for name in [name for name in problems if name in sys.argv] or problems:
        cells, seconds = [], []
        for method, surrogate in methods.items():
            key, measure = f"optimisation/{name}-{method}", partial(run, surrogate, *problems[name])
            runs = [remembered(f"{key}-{seed}", partial(measure, seed)) for seed in range(seeds)]
            cells.append(with_error([found["regret"][-1] for found in runs]))
            seconds.append(f"{sum(found['seconds'] for found in runs) / seeds:.0f}")
        row(name, len(runs[0]["regret"]), *cells, " and ".join(seconds[:2]))
