"""How each method is fitted. All share the network, prior and likelihood where they can."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

import pyrobnn
from benchmarks.ranking.tasks import HIDDEN, Task
from pyrobnn import Posterior, guides, kernels, likelihoods, models

STEPS, BATCH, RATE, MEMBERS, CHAINS, DRAWS = 4000, 100, 0.02, 20, 4, 100
NOISY = {
    likelihoods.Gaussian: likelihoods.HeteroscedasticGaussian,
    likelihoods.Categorical: likelihoods.HeteroscedasticCategorical,
}
Method = Callable[[Task], Posterior]


def descend(fitter: Any, task: Task) -> Posterior:
    return fitter.fit(
        *task.train, num_steps=STEPS, batch_size=BATCH, learning_rate=RATE, progress=False
    )


def ensemble(size: int = MEMBERS, **kind: Any) -> Method:
    return lambda task: descend(pyrobnn.Ensemble(task.model(), size, **kind), task)


def swag(rank: int) -> Method:
    return lambda task: descend(pyrobnn.SWAG(task.model(), rank), task)


def laplace(curvature: Any) -> Method:
    return lambda task: descend(pyrobnn.Laplace(task.model(), curvature), task)


def evidential(task: Task) -> Posterior:
    net = nn.Sequential(task.network(None), models.EvidentialHead(HIDDEN))
    model = pyrobnn.BNN(net, likelihood=likelihoods.Evidential(), only=[])
    return descend(pyrobnn.Ensemble(model, 1), task)


def variational(make_guide: Callable[[Any], Any]) -> Method:
    """At the defaults of `SVI` and of `fit`, which takes 5,000 steps."""

    def fit(task: Task) -> Posterior:
        guide = make_guide(task.model())
        pyrobnn.SVI(guide.model, guide).fit(*task.train, batch_size=BATCH, progress=False)
        return guide.posterior(*task.train)

    return fit


def sngp(is_noisy: bool, steps: int = 5000) -> Method:
    def fit(task: Task) -> Posterior:
        net = models.SNGP(
            task.network(None), HIDDEN, task.outputs, int(is_noisy), num_random_features=256
        )
        likelihood = NOISY[task.likelihood] if is_noisy else task.likelihood
        guide = guides.AutoHetSNGP(pyrobnn.BNN(net, likelihood=likelihood()))
        svi = pyrobnn.SVI(guide.model, guide)
        svi.fit(*task.train, num_steps=steps, batch_size=BATCH, progress=False)
        return guide.posterior(*task.train)

    return fit


def natural(kind: Any, rate: float) -> Method:
    def fit(task: Task) -> Posterior:
        stepper = kind(task.model(), lr=lambda k: rate * (1 + math.cos(math.pi * k / STEPS)) / 2)
        stepper.fit(*task.train, num_steps=STEPS, batch_size=BATCH, progress=False)
        return stepper.posterior()

    return fit


def chains(kernel: Any, transitions: int, **options: Any) -> Method:
    """A third of the transitions are warm-up."""

    def fit(task: Task) -> Posterior:
        return (
            pyrobnn.MCMC(
                kernel(task.model(), **options),
                DRAWS,
                transitions // 3,
                num_chains=CHAINS,
                thinning=2 * transitions // (3 * DRAWS),
                init="optimised",
                progress=False,
            )
            .run(*task.train)
            .posterior()
        )

    return fit


METHODS: dict[str, Method] = {
    "weight decay": ensemble(1),
    "deep ensemble": ensemble(),
    "bootstrap": ensemble(bootstrap=True),
    "SVGD": ensemble(repulsion="svgd"),
    "repulsive, weights": ensemble(repulsion="kde"),
    "repulsive, functions": ensemble(repulsion="function_kde"),
    "SWAG": swag(20),
    "SWAG, diagonal": swag(0),
    "Laplace, KFAC": laplace("kfac"),
    "Laplace, full": laplace("full"),
    "evidential": evidential,
    "mixture": variational(guides.AutoMixture),
    "global inducing": variational(guides.AutoGlobalInducing),
    "mean-field": variational(guides.AutoMeanField),
    "matrix normal": variational(guides.AutoMatrixNormal),
    "matrix normal, full": variational(
        partial(guides.AutoMatrixNormal, covariance="full", estimator="local")
    ),
    "inducing points": variational(guides.AutoInducingPoint),
    "dropout": variational(guides.AutoDropout),
    "SNGP": sngp(is_noisy=False),
    "HetSNGP": sngp(is_noisy=True),
    "SNGP, 20,000 steps": sngp(is_noisy=False, steps=20_000),
    "HetSNGP, 20,000 steps": sngp(is_noisy=True, steps=20_000),
    "IVON": natural(pyrobnn.IVON, 0.1),
    "noisy K-FAC": natural(pyrobnn.NoisyKFAC, 0.03),
    "SGLD": chains(kernels.SGLD, 15_000, batch_size=BATCH),
    "SGHMC": chains(kernels.SGHMC, 15_000, batch_size=BATCH),
    "MCLMC": chains(kernels.MCLMC, 3000),
    "MILE": lambda task: (
        pyrobnn.MILE(task.model(), 40, 1000, progress=False).run(*task.train).posterior()
    ),
    "NUTS, depth 6": chains(kernels.NUTS, 150, max_tree_depth=6),
}
ONLY_FOR_REGRESSION = {"evidential"}
