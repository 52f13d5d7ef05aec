"""A short run of every method. Each entry takes a device, and gives a model's posterior and data.

Networks start on the CPU, so they are the same everywhere, and the data stay there.
"""

import tempfile
from functools import partial
from pathlib import Path

import pyro
import pyro.distributions as dist
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pyrobnn
from pyrobnn import (
    BNN,
    MCMC,
    SVI,
    guides,
    kernels,
    likelihoods,
    meta,
    models,
    preconditioners,
    priors,
    selection,
)

X = (torch.arange(48.0).reshape(16, 3) ** 1.3).sin()
Y = X[:, 0] - X[:, 1] * X[:, 2]
LABELS = (X[:, 0] > 0).long() + (X[:, 1] > 0)
QUIET = {"seed": 1, "progress": False}


def mlp(*middle, outputs=1):
    return nn.Sequential(nn.Linear(3, 3), *middle, nn.Tanh(), nn.Linear(3, outputs))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(1, 2, batch_first=True), nn.Linear(2, 1)

    def forward(self, x):
        return self.head(self.lstm(x[:, :2, None])[0][:, -1])


def problem(net=mlp, prior=None, likelihood=None, x=X, y=Y, **options):
    def build(device):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return BNN(net(), prior, likelihood, **options).to(device), x, y

    return build


def observing(likelihood, y=Y, outputs=1):
    return problem(partial(mlp, outputs=outputs), likelihood=likelihood, y=y)


PLAIN = problem()
LINEAR = problem(lambda: nn.Linear(3, 1), likelihood=likelihoods.Gaussian(0.5))
CLASSES = observing(likelihoods.Categorical(), LABELS, 3)
DROPPING = problem(lambda: mlp(nn.Dropout(0.2)))
NORMALISED = problem(lambda: mlp(nn.Tanh(), nn.BatchNorm1d(3)), only=["0.*", "4.*"])
RECURRENT = problem(lambda: Recurrent().eval())
GAMMA = problem(prior=priors.NormalGamma(5.0), likelihood=likelihoods.Gaussian(precision=4.0))
FILTERS = problem(
    lambda: nn.Sequential(nn.Conv1d(1, 2, 2), nn.Tanh(), nn.Flatten(), nn.Linear(4, 1)),
    priors.CorrelatedFilters(),
    x=X[:, None],
)
SNGP = problem(
    lambda: models.SNGP(nn.Linear(3, 3), 3, 1, noise_rank=1, num_random_features=4),
    likelihood=likelihoods.HeteroscedasticGaussian(),
)
ATTENTION = problem(
    lambda: models.Transformer(
        3, num_tokens=3, width=4, num_heads=2, num_layers=1, attention="gaussian"
    ),
    likelihood=likelihoods.Categorical(),
    x=(X > 0).long() + 1,
    y=LABELS,
    only=(),
)
IMAGES = problem(
    lambda: nn.Sequential(nn.Flatten(), nn.Linear(9, 3)),
    likelihood=likelihoods.Invariant(likelihoods.Categorical(), {"rotation": 0.3}, num_views=2),
    x=(X[:, :, None] * X[:, None])[:, None],
    y=LABELS,
)


def method(fit, build=PLAIN):
    """`fit(model, x, y)` gives the posterior."""

    def run(device):
        model, x, y = build(device)
        return fit(model, x, y), x, y

    return run


def batches(x, y):
    return DataLoader(TensorDataset(x, y), 8, shuffle=True)


def guided(kind=guides.AutoMeanField, build=PLAIN, **options):
    def fit(model, x, y):
        guide = kind(model)
        SVI(model, guide, **options).fit(x, y, num_steps=4, batch_size=8, **QUIET)
        return pyrobnn.Posterior.from_guide(model, guide, x, y)

    return method(fit, build)


def fitted(kind, build=PLAIN, **options):
    def fit(model, x, y):
        fitter = kind(model, **options)
        found = fitter.fit(x, y, num_steps=4, batch_size=8, **QUIET)
        return fitter.posterior() if isinstance(found, pyrobnn.History) else found

    return method(fit, build)


def sampled(kind, build=PLAIN, warmup=4, compile=False, init=None, **options):
    def fit(model, x, y):
        kernel = kind(model, **options)
        mcmc = MCMC(kernel, 4, warmup, num_chains=2, init=init, compile=compile, **QUIET)
        return mcmc.run(x, y).posterior()

    return method(fit, build)


def preconditioned(kind):
    """Fitting one takes a hundred steps."""
    return sampled(kernels.SGLD, LINEAR, 100, "graph", step_size=1e-3, preconditioner=kind)


def langevin(state, evaluate, noise):
    position = state.position - 1e-3 * state.gradient + 2e-3**0.5 * noise
    return kernels.State(position, *evaluate(position), state.momentum)


def mile(model, x, y):
    options = {"num_chains": 2, "thinning": 1, "init": pyrobnn.Optimised(5)}
    return pyrobnn.MILE(model, 4, 10, preconditioner=None, **options, **QUIET).run(x, y).posterior()


def from_loader(model, x, y):
    return pyrobnn.Ensemble(model, 2).fit(batches(x, y), num_steps=4, **QUIET)


def propagated(model, x, y):
    return pyrobnn.PBP(model).fit(x, y, epochs=1, **QUIET)


def mixed(model, x, y):
    parts = [pyrobnn.Ensemble(model, 2).fit(x, y, num_steps=steps, **QUIET) for steps in (2, 4)]
    return pyrobnn.Mixture(parts, [0.3, 0.7])


def learned_prior(model, x, y):
    return selection.learn_prior(model, x, y, num_updates=2, num_steps=6, **QUIET).posterior


def pacoh(model, x, y):
    tasks = [(x[:7], y[:7]), (x[7:], y[7:]), (x[3:9], -y[3:9])]
    prior = meta.PACOH(model, 2).fit(tasks, num_steps=3, tasks_per_step=2, **QUIET)
    with tempfile.TemporaryDirectory() as folder:
        prior.save(Path(folder, "prior"))
        loaded = meta.load_prior(Path(folder, "prior"))
    return loaded.adapt(model, x, y, size=2, num_steps=3, **QUIET)


swag = partial(pyrobnn.SWAG, rank=2, num_iterates=3, collect_every=2, num_samples=4)

METHODS = {
    "mean field": guided(compile="graph"),
    "mean field, classes": guided(build=CLASSES),
    "mean field, Student-t": guided(partial(guides.AutoMeanField, family="student_t", df=9)),
    "mean field, Flipout": guided(partial(guides.AutoMeanField, estimator="flipout"), DROPPING),
    "mean field, filters": guided(build=FILTERS),
    "mean field, LSTM": guided(partial(guides.AutoMeanField, estimator="weights"), RECURRENT),
    "matrix normal": guided(guides.AutoMatrixNormal),
    "matrix normal, low rank": guided(partial(guides.AutoMatrixNormal, covariance="low_rank")),
    "matrix normal, full": guided(partial(guides.AutoMatrixNormal, covariance="full")),
    "inducing point": guided(partial(guides.AutoInducingPoint, num_inducing=2)),
    "global inducing": guided(partial(guides.AutoGlobalInducing, num_inducing=3)),
    "dropout": guided(guides.AutoDropout),
    "DropConnect": guided(guides.AutoDropConnect),
    "variational dropout": guided(
        guides.AutoVariationalDropout, problem(prior=priors.LogUniform())
    ),
    "mixture guide": guided(partial(guides.AutoMixture, size=2)),
    "HetSNGP": guided(guides.AutoHetSNGP, SNGP),
    "attention": guided(guides.AutoAttention, ATTENTION),
    "Pyro's guide": guided(pyro.infer.autoguide.AutoNormal, loss=pyro.infer.Trace_ELBO()),
    "IVON": fitted(pyrobnn.IVON, NORMALISED, compile="graph"),
    "VOGN": fitted(pyrobnn.VOGN),
    "noisy K-FAC": fitted(pyrobnn.NoisyKFAC),
    "NUTS": sampled(kernels.NUTS, max_tree_depth=2),
    "HMC": sampled(kernels.HMC, num_steps=2),
    "MALA": sampled(kernels.MALA),
    "random walk": sampled(kernels.RandomWalk),
    "MCLMC": sampled(kernels.MCLMC),
    "SGLD": sampled(kernels.SGLD, batch_size=8),
    "SGLD, LSTM": sampled(kernels.SGLD, RECURRENT, step_size=1e-4),
    "SGHMC": sampled(kernels.SGHMC, CLASSES, batch_size=8),
    "GGMC": sampled(kernels.GGMC, batch_size=8, num_steps=2),
    "constant SGD": sampled(
        kernels.ConstantSGD, LINEAR, 1, "graph", batch_size=4, covariance="full"
    ),
    "Gibbs": sampled(lambda model: kernels.Gibbs(kernels.MALA(model)), GAMMA),
    "custom kernel": sampled(kernels.Custom, step=langevin),
    "diagonal preconditioner": preconditioned("diagonal"),
    "low-rank preconditioner": preconditioned(preconditioners.LowRank(2)),
    "Kronecker preconditioner": preconditioned("kronecker"),
    "last-layer preconditioner": preconditioned("last_layer"),
    "Riemannian preconditioner": preconditioned("riemannian"),
    "fixed preconditioner": sampled(
        kernels.SGLD, preconditioner=preconditioners.Fixed(torch.eye(17) + 0.1)
    ),
    "MILE": method(mile),
    "ensemble": fitted(pyrobnn.Ensemble, DROPPING, size=2, compile="graph"),
    "ensemble, loader": method(from_loader),
    "bootstrap": fitted(pyrobnn.Ensemble, NORMALISED, size=2, bootstrap=True),
    "SVGD": fitted(pyrobnn.Ensemble, size=3, repulsion="svgd"),
    "repulsion, SGE": fitted(pyrobnn.Ensemble, size=3, repulsion="sge"),
    "repulsion of functions": fitted(pyrobnn.Ensemble, size=3, repulsion="function_ssge"),
    "mixture of posteriors": method(mixed),
    "SWAG": fitted(swag),
    "SWAG, batch norm": fitted(swag, NORMALISED),
    "Laplace, K-FAC": fitted(pyrobnn.Laplace, CLASSES),
    "Laplace, full": fitted(pyrobnn.Laplace, curvature="full"),
    "Laplace, diagonal": fitted(pyrobnn.Laplace, curvature="diagonal", information="empirical"),
    "Laplace, LSTM": fitted(pyrobnn.Laplace, RECURRENT, curvature="diagonal"),
    "learn_prior": method(learned_prior),
    "learn_prior, invariance": method(learned_prior, IMAGES),
    "PBP": method(propagated, problem(lambda: models.MLP(3, 3, 1))),
    "Laplace, Student-t": fitted(pyrobnn.Laplace, problem(prior=priors.StudentT())),
    "PACOH": method(pacoh),
}

# What a model is made of. Each is fitted by the mean-field guide.
PARTS = {
    "a distribution": problem(prior=dist.Normal(0.0, 1.0)),
    "a transformed distribution": problem(
        prior=dist.TransformedDistribution(
            dist.Normal(0.0, 1.0), dist.transforms.AffineTransform(torch.zeros(1), 2.0).inv
        )
    ),
    "a function": problem(prior=lambda name, value: dist.StudentT(4.0, 0.0, 1.0)),
    "a hyperprior": problem(prior=priors.Hierarchical(dist.HalfCauchy(1.0))),
    "horseshoe": problem(prior=priors.Horseshoe()),
    "a prior of the scale": observing(likelihoods.Gaussian(dist.HalfNormal(1.0))),
    "a prior of the precision": observing(likelihoods.Gaussian(precision=dist.Gamma(2.0, 1.0))),
    "Student-t": observing(likelihoods.StudentT()),
    "evidential": observing(likelihoods.Evidential(), outputs=4),
    "mixture density": observing(likelihoods.MixtureDensity(2), outputs=6),
    "Weibull": observing(likelihoods.Weibull(), Y.exp()),
    "counts": observing(likelihoods.NegativeBinomial(), LABELS),
    "ordinal": observing(likelihoods.Ordinal(3, [-1.0, 1.0]), LABELS),
    "class weights": problem(
        partial(mlp, outputs=3), None, likelihoods.Categorical(), y=LABELS, class_weights=[1, 2, 3]
    ),
}
METHODS |= {name: guided(build=build) for name, build in PARTS.items()}
