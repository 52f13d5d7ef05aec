"""Every way to fit a regression, trained on [-0.5, 0.5] and drawn on [-1.5, 1.5], beside NUTS.

NUTS stands for all the exact kernels. This takes a few minutes; name methods to draw only those.
"""

import math
import sys
from pathlib import Path

import torch
from matplotlib import pyplot
from torch import nn

import pyrobnn
from pyrobnn import evaluation, guides, kernels, likelihoods, models, plots, priors

STEPS, WIDTH = 1500, 16


def make_data(rows):
    x = torch.rand(rows, 1) - 0.5
    return x, (5 * x[:, 0]).sin() + 0.15 * torch.randn(rows)


torch.manual_seed(0)
(x, y), held_out = make_data(120), make_data(500)


def body():
    return models.MLP(1, WIDTH, None, activation=nn.Tanh)


def bnn(prior=None):
    net = models.MLP(1, WIDTH, 1, activation=nn.Tanh)
    return pyrobnn.BNN(net, prior or {"0.*": priors.Normal(2.0), "*": priors.Normal(0.5)})


def sample(kernel, warmup, thinning):
    options = {"num_chains": 4, "thinning": thinning, "init": "optimised", "progress": False}
    return pyrobnn.MCMC(kernel, 100, warmup, **options).run(x, y).posterior()


def variational(guide):
    pyrobnn.SVI(guide.model, guide).fit(x, y, progress=False)
    return guide.posterior(x, y)


def natural(kind, rate):
    stepper = kind(bnn(), lr=lambda step: rate * 0.05 ** (step / STEPS))
    stepper.fit(x, y, num_steps=STEPS, progress=False)
    return stepper.posterior()


def descend(fitter):
    return fitter.fit(x, y, num_steps=STEPS, learning_rate=0.05, progress=False)


def sngp(noise_rank, likelihood):
    net = models.SNGP(nn.Identity(), 1, 1, noise_rank, num_random_features=128, lengthscale=0.4)
    return variational(guides.AutoHetSNGP(pyrobnn.BNN(net, priors.Normal(1.0), likelihood)))


def evidential():
    net = nn.Sequential(body(), models.EvidentialHead(WIDTH))
    return pyrobnn.BNN(net, likelihood=likelihoods.Evidential(), only=[])


METHODS = {
    "NUTS": lambda: sample(kernels.NUTS(bnn(), max_tree_depth=8), 100, 1),
    "mixture": lambda: variational(guides.AutoMixture(bnn())),
    "global inducing": lambda: variational(guides.AutoGlobalInducing(bnn())),
    "SGHMC": lambda: sample(kernels.SGHMC(bnn(), batch_size=60), 5000, 100),
    "mean-field": lambda: variational(guides.AutoMeanField(bnn())),
    "MCLMC": lambda: sample(kernels.MCLMC(bnn()), 1500, 30),
    "MILE": lambda: pyrobnn.MILE(bnn(), 40, 1000, progress=False).run(x, y).posterior(),
    "SGLD": lambda: sample(kernels.SGLD(bnn(), batch_size=60), 5000, 100),
    "matrix normal": lambda: variational(guides.AutoMatrixNormal(bnn())),
    "inducing points": lambda: variational(guides.AutoInducingPoint(bnn())),
    "dropout": lambda: variational(guides.AutoDropout(bnn(), 0.02)),
    "variational dropout": lambda: variational(
        guides.AutoVariationalDropout(bnn(priors.LogUniform()))
    ),
    "IVON": lambda: natural(pyrobnn.IVON, 1.0),
    "VOGN": lambda: natural(pyrobnn.VOGN, 0.06),
    "noisy K-FAC": lambda: natural(pyrobnn.NoisyKFAC, 0.1),
    "SNGP": lambda: sngp(0, likelihoods.Gaussian()),
    "HetSNGP": lambda: sngp(1, likelihoods.HeteroscedasticGaussian()),
    "constant SGD": lambda: sample(kernels.ConstantSGD(bnn()), 1000, 50),
    "SWAG": lambda: descend(pyrobnn.SWAG(bnn())),
    "Laplace": lambda: descend(pyrobnn.Laplace(bnn(), "full")),
    "evidential": lambda: descend(pyrobnn.Ensemble(evidential(), 1)),
    "weight decay": lambda: descend(pyrobnn.Ensemble(bnn(), 1)),
    "deep ensemble": lambda: descend(pyrobnn.Ensemble(bnn(), 20)),
    "bootstrap": lambda: descend(pyrobnn.Ensemble(bnn(), 20, bootstrap=True)),
    "SVGD": lambda: descend(pyrobnn.Ensemble(bnn(), 20, repulsion="svgd")),
    "repulsive, weights": lambda: descend(pyrobnn.Ensemble(bnn(), 20, repulsion="kde")),
    "repulsive, functions": lambda: descend(pyrobnn.Ensemble(bnn(), 20, repulsion="function_kde")),
}
posteriors = {name: METHODS[name]() for name in sys.argv[1:] or METHODS}
print(evaluation.compare(posteriors, *held_out, num_samples=100))


def draw(names, file):
    columns, rows = min(len(names), 5), math.ceil(len(names) / 5)
    size = max(2.4 * columns, 8), 0.9 + 1.75 * rows
    options = {"sharex": True, "sharey": True, "squeeze": False, "layout": "constrained"}
    figure, axes = pyplot.subplots(rows, columns, figsize=size, **options)
    grid = torch.linspace(-1.5, 1.5, 150)[:, None]
    for ax, name in zip(axes.flat, names, strict=False):
        plots.predictive_bands(posteriors[name], grid, data=(x, y), ax=ax, legend=False)
        ax.set(title=name, ylim=(-3, 3))
        ax.label_outer()
    legend = ax.get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=3, frameon=False)
    for ax in axes.flat[len(names) :]:
        ax.set_axis_off()
    figure.savefig(f"output/{file}.png", dpi=100)


Path("output").mkdir(exist_ok=True)
draw([*posteriors], "every_method")
draw([*posteriors][:2], "first_methods")
