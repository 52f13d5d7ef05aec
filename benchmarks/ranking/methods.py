"""How each method is fitted. All share the network, prior and likelihood where they can."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

import pyrobnn
from benchmarks.ranking.tasks import HIDDEN, Task
from benchmarks.training import cosine_adam
from pyrobnn import Posterior, guides, kernels, likelihoods, models

STEPS, BATCH, RATE, MEMBERS, CHAINS, DRAWS = 4000, 100, 0.02, 20, 4, 100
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


def variational(make_guide: Callable[[Any], Any], make_model: Any = Task.model) -> Method:
    def fit(task: Task) -> Posterior:
        guide, epochs = make_guide(make_model(task)), STEPS * BATCH // len(task.train[0])
        optim = cosine_adam(RATE, epochs)
        pyrobnn.SVI(guide.model, guide, optim).fit(
            *task.train,
            epochs=epochs,
            batch_size=BATCH,
            callbacks=[lambda _: optim.step()],
            progress=False,
        )
        return guide.posterior(*task.train)

    return fit


def sngp(task: Task) -> pyrobnn.BNN:
    net = models.SNGP(task.network(None), HIDDEN, task.outputs, num_random_features=256)
    return pyrobnn.BNN(net, likelihood=task.likelihood())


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
    "mean-field": variational(partial(guides.AutoMeanField, estimator="local")),
    "matrix normal": variational(
        partial(guides.AutoMatrixNormal, covariance="full", estimator="local")
    ),
    "inducing points": variational(guides.AutoInducingPoint),
    "dropout": variational(guides.AutoDropout),
    "SNGP": variational(guides.AutoHetSNGP, sngp),
    "IVON": natural(pyrobnn.IVON, 0.1),
    "noisy K-FAC": natural(pyrobnn.NoisyKFAC, 0.03),
    "SGLD": chains(kernels.SGLD, 15_000, batch_size=BATCH),
    "SGHMC": chains(kernels.SGHMC, 15_000, batch_size=BATCH),
    "SGHMC, diagonal, bias 1": chains(
        kernels.SGHMC, 15_000, batch_size=BATCH, preconditioner="diagonal", bias=1.0
    ),
    "MCLMC": chains(kernels.MCLMC, 3000),
    "MILE": lambda task: (
        pyrobnn.MILE(task.model(), 40, 1000, progress=False).run(*task.train).posterior()
    ),
    "NUTS, depth 6": chains(kernels.NUTS, 150, max_tree_depth=6),
}
ONLY_FOR_REGRESSION = {"evidential"}
