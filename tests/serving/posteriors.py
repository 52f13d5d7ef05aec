"""A small posterior of every kind, each with inputs for it."""

from functools import cache

import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoNormal
from pyro.nn import PyroModule, PyroSample
from torch import nn

import pyrobnn
from pyrobnn import (
    BNN,
    MCMC,
    SVI,
    BayesianNet,
    Mixture,
    Posterior,
    guides,
    kernels,
    likelihoods,
    models,
)
from tests.guides import catalogue
from tests.problems import mlp

QUIET = {"progress": False}


def numbers(rows):
    return (torch.randn(rows, 3),)


def sequences(rows):
    return (torch.randn(rows, 2, 3),)


def tokens(rows):
    return (torch.randint(5, (rows, 4)),)


def grouped(rows):
    return torch.randn(rows, 3), torch.randint(4, (rows,))


def regression(**options):
    return BNN(mlp(3, 4, options.pop("outputs", 1)), **options)


def classifier():
    return regression(outputs=3, likelihood=likelihoods.Categorical())


def labels(rows=12):
    return torch.arange(rows) % 3


def by_guide(model, inputs, y, guide=guides.AutoMeanField):
    svi = SVI(model, guide(model))
    svi.fit(*inputs(12), y, num_steps=3, **QUIET)
    return svi.posterior(), inputs


def by_fitter(kind, *arguments, model=regression, y=None, **options):
    y = torch.randn(12) if y is None else y
    return kind(model(), *arguments).fit(*numbers(12), y, **options, **QUIET), numbers


def counts_by_group(subsample_size=None):
    f = BayesianNet(mlp(3, 4, 1), name="f")

    def model(x, group, y=None):
        offset = pyro.sample("offset", dist.Normal(0, 1).expand([4]).to_event(1))
        rate = (f(x).squeeze(-1) + offset[..., group]).exp()
        with pyro.plate("data", len(x), subsample_size=subsample_size) as rows:
            return pyro.sample("y", dist.Poisson(rate[rows]), obs=None if y is None else y[rows])

    return model


class Line(PyroModule):
    def __init__(self):
        super().__init__()
        self.linear = PyroModule[nn.Linear](3, 1)
        self.linear.weight = PyroSample(dist.Normal(0.0, 1.0).expand([1, 3]).to_event(2))

    def forward(self, x, y=None):
        mean = self.linear(x).squeeze(-1)
        with pyro.plate("data", x.shape[0]):
            return pyro.sample("obs", dist.Normal(mean, 0.5), obs=y)


def two_regimes(x, y=None):
    slopes = pyro.sample("slopes", dist.Normal(0, 1).expand([2]).to_event(1))
    with pyro.plate("data", len(x)):
        regime = pyro.sample("regime", dist.Bernoulli(0.3)).long()
        return pyro.sample("y", dist.Normal(slopes[regime] * x[:, 0], 0.5), obs=y)


def of_catalogue(name):
    model = BNN(catalogue.network(name), catalogue.prior(name))
    return by_guide(model, sequences, torch.randn(12), catalogue.GUIDES[name])


def sampled():
    mcmc = MCMC(kernels.MALA(regression(), 1e-3), 4, 0, num_chains=2, **QUIET)
    return mcmc.fit(*numbers(12), torch.randn(12)), numbers


def of_likelihood(likelihood, outputs, y):
    return by_guide(regression(likelihood=likelihood, outputs=outputs), numbers, y)


GUIDES = ("matrix", "inducing", "dropout", "global inducing", "mixture", "sngp")
BUILDERS = {
    "mean-field": lambda: by_guide(regression(), numbers, torch.randn(12)),
    **{name: lambda name=name: of_catalogue(name) for name in GUIDES},
    "classes": lambda: by_guide(classifier(), numbers, labels()),
    "bernoulli": lambda: of_likelihood(likelihoods.Bernoulli(), 1, labels() % 2),
    "two outputs": lambda: of_likelihood(
        likelihoods.HeteroscedasticGaussian(), 4, torch.randn(12, 2)
    ),
    "student": lambda: of_likelihood(likelihoods.StudentT(df=4.0), 1, torch.randn(12)),
    "mcmc": sampled,
    "ensemble": lambda: by_fitter(pyrobnn.Ensemble, 3, num_steps=3),
    "swag": lambda: by_fitter(pyrobnn.SWAG, num_steps=40),
    "laplace": lambda: by_fitter(pyrobnn.Laplace, num_steps=3),
    "laplace, classes": lambda: by_fitter(
        pyrobnn.Laplace, model=classifier, y=labels(), num_steps=3
    ),
    "pbp": lambda: by_fitter(pyrobnn.PBP, model=lambda: BNN(models.MLP(3, 4, 1)), epochs=1),
    "point": lambda: (
        Posterior.from_model(
            regression(likelihood=likelihoods.Gaussian(0.3), only=[]), *numbers(2)
        ),
        numbers,
    ),
    "weighted": lambda: (Mixture([built("mcmc")[0], built("laplace")[0]], [1, 3]), numbers),
    "hand-written": lambda: by_guide(counts_by_group(), grouped, labels().float()),
    "subsampled": lambda: by_guide(counts_by_group(6), grouped, labels().float()),
    "pyro module": lambda: by_guide(Line(), numbers, torch.randn(12), AutoNormal),
    "discrete site": lambda: by_guide(two_regimes, numbers, torch.randn(12)),
    "transformer": lambda: by_guide(
        BNN(
            models.Transformer(3, num_tokens=5, width=4, num_heads=1, num_layers=1),
            likelihood=likelihoods.Categorical(),
        ),
        tokens,
        labels(),
    ),
}


@cache
def built(name):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return BUILDERS[name]()


def expected(posterior, inputs, **options):
    """What a module must return."""
    prediction = posterior.predict(*inputs, compile=False, **options)
    names = ["mean", "variance", "epistemic", "means", *["probs"] * prediction.is_classification]
    return {name: getattr(prediction, name) for name in names}
