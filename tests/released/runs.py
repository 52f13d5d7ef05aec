"""A short seeded run of every method. `python -m tests.released.runs` writes their results.

They are in float64, so that another processor's rounding does not grow into another result.
"""

import json
import warnings
from pathlib import Path

import pyro
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pyrobnn
from pyrobnn import BNN, MCMC, SVI, guides, kernels, meta, models, priors, schedules, selection

FILE = Path(__file__).parents[1] / "files" / "seeded-runs.json"
X = (torch.arange(42.0).reshape(14, 3).double() * 1.7).sin()
Y = X[:, 0] - X[:, 1] * X[:, 2]
QUIET = {"seed": 1, "progress": False}


def bnn(*middle, prior=None, **options):
    net = nn.Sequential(nn.Linear(3, 3), *middle, nn.Tanh(), nn.Linear(3, 1))
    return BNN(net.double(), prior, **options)


def loader():
    return (DataLoader(TensorDataset(X, Y), 4, shuffle=True),)


def numbers(*tensors):
    return [float(value) for tensor in tensors for value in torch.as_tensor(tensor).flatten()]


def predicted(posterior):
    prediction = posterior.predict(X[:2], num_samples=4, seed=0)
    return numbers(prediction.mean, prediction.variance)


def stepped(build, data=lambda: (X, Y), steps=12, **options):
    def run():
        svi = build()
        history = svi.fit(*data(), num_steps=steps, **options, **QUIET)
        return history.losses[-3:] + history.epoch_losses[-2:] + history.validation_losses[-2:]

    return run


def guided(kind, model=bnn, **options):
    def build():
        built = model()
        return SVI(built, kind(built), **options)

    return build


def sampled(build, data=lambda: (X, Y), warmup=100, **options):
    def run():
        mcmc = MCMC(build(), 2, warmup, num_chains=2, thinning=2, **options, **QUIET).run(*data())
        stats = {n: v for n, v in mcmc.sample_stats().items() if "." not in n}
        return numbers(
            mcmc.get_samples()["0.bias"][:, 0], *(stats[n][0, -1] for n in sorted(stats))
        )

    return run


def descended(build, data=lambda: (X, Y), steps=20, **options):
    def run():
        fitter = build()
        posterior = fitter.fit(*data(), num_steps=steps, **options, **QUIET)
        return predicted(posterior) + numbers(fitter.losses[-1])

    return run


def langevin(state, evaluate, noise):
    position = state.position - 1e-3 * state.gradient + 2e-3**0.5 * noise
    return kernels.State(position, *evaluate(position), state.momentum)


def in_pyro():
    mcmc = pyro.infer.MCMC(kernels.MALA(bnn()), 3, 10, disable_progbar=True)
    mcmc.run(X, Y)
    return numbers(mcmc.get_samples()["0.bias"])


def pacoh():
    tasks = [(X[:7], Y[:7]), (X[7:], Y[7:]), (X[3:9], -Y[3:9])]
    prior = meta.PACOH(bnn(), 2).fit(tasks, num_steps=8, tasks_per_step=2, **QUIET)
    return numbers(prior.locs["0.bias"], prior.scales["0.bias"])


def learned_prior():
    found = selection.learn_prior(bnn(), X, Y, num_updates=3, num_steps=20, batch_size=5, **QUIET)
    return [*found.history, *found.precisions.values()]


def sngp():
    return BNN(models.SNGP(nn.Linear(3, 3), 3, 1, num_random_features=4).double())


def gamma():
    return bnn(prior=priors.NormalGamma(5.0, 5.0))


def dropping():
    return bnn(nn.Dropout(0.2))


def normalised():
    return bnn(nn.BatchNorm1d(3), only=["0.*", "3.*"])


def few(model, **options):
    return pyrobnn.SWAG(model, 2, num_iterates=4, collect_every=3, num_samples=4, **options)


RUNS = {
    "mean field": stepped(guided(guides.AutoMeanField), batch_size=4),
    "mean field, recorded": stepped(guided(guides.AutoMeanField), steps=110),
    "mean field, loader": stepped(guided(guides.AutoMeanField, dropping), loader),
    "mean field, early stop": stepped(
        guided(guides.AutoMeanField), steps=40, batch_size=7, validation=(X, -Y), patience=2
    ),
    "matrix normal": stepped(guided(guides.AutoMatrixNormal, compile="graph")),
    "inducing point": stepped(guided(lambda model: guides.AutoInducingPoint(model, 2))),
    "global inducing": stepped(guided(lambda model: guides.AutoGlobalInducing(model, 3))),
    "mixture": stepped(guided(guides.AutoMixture)),
    "SNGP": stepped(guided(guides.AutoHetSNGP, sngp)),
    "Pyro's guide and loss": stepped(
        guided(pyro.infer.autoguide.AutoNormal, loss=pyro.infer.Trace_ELBO(), compile="graph")
    ),
    "IVON": stepped(lambda: pyrobnn.IVON(normalised(), compile="graph"), batch_size=7),
    "VOGN": stepped(lambda: pyrobnn.VOGN(bnn()), batch_size=4),
    "noisy K-FAC": stepped(lambda: pyrobnn.NoisyKFAC(bnn(), compile="graph"), loader, 30),
    "NUTS": sampled(lambda: kernels.NUTS(bnn(), max_tree_depth=3, temperature=0.5), warmup=25),
    "HMC": sampled(lambda: kernels.HMC(bnn(), num_steps=2), warmup=30),
    "MALA": sampled(lambda: kernels.MALA(bnn())),
    "MALA, in Pyro": in_pyro,
    "RandomWalk": sampled(lambda: kernels.RandomWalk(bnn())),
    "MCLMC": sampled(lambda: kernels.MCLMC(bnn()), init=pyrobnn.Optimised(20)),
    "SGLD": sampled(lambda: kernels.SGLD(bnn(), batch_size=7)),
    "SGLD, loader": sampled(lambda: kernels.SGLD(bnn(), 1e-3), loader, 10),
    "SGHMC": sampled(lambda: kernels.SGHMC(bnn(), schedules.Cyclical(cycle_length=8), 7)),
    "GGMC": sampled(lambda: kernels.GGMC(bnn(), None, 7, num_steps=2), warmup=20),
    "GGMC, unadjusted": sampled(lambda: kernels.GGMC(bnn(), None, 7, metropolis=False)),
    "ConstantSGD": sampled(lambda: kernels.ConstantSGD(bnn(), None, 2, 1e-3), warmup=1),
    "Gibbs": sampled(lambda: kernels.Gibbs(kernels.HMC(gamma(), num_steps=2), every=3), warmup=9),
    "Custom": sampled(lambda: kernels.Custom(bnn(), langevin, 4, 0.5), warmup=5),
    "ensemble": descended(lambda: pyrobnn.Ensemble(dropping(), 2), steps=120, batch_size=4),
    "ensemble, loader": descended(lambda: pyrobnn.Ensemble(dropping(), 2), loader),
    "bootstrap": descended(lambda: pyrobnn.Ensemble(normalised(), 2, bootstrap=True)),
    "SVGD": descended(lambda: pyrobnn.Ensemble(bnn(), 4, repulsion="svgd"), batch_size=5),
    "function space": descended(lambda: pyrobnn.Ensemble(bnn(), 4, repulsion="function_kde")),
    "SWAG": descended(lambda: few(dropping())),
    "SWAG, batch norm": descended(lambda: few(normalised()), loader),
    "Laplace": descended(lambda: pyrobnn.Laplace(bnn(), "full"), batch_size=4),
    "PACOH": pacoh,
    "learn_prior": learned_prior,
}


def result_of(name):
    pyro.clear_param_store()
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the runs are too short to be good ones
        return RUNS[name]()


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(result_of(name))}" for name in RUNS)
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
