"""Posteriors that are known exactly, and what Pyro itself makes of a program."""

import pyro
import torch
from pyro import poutine

import pyrobnn
from pyrobnn import MCMC, SVI, guides, kernels
from tests.problems import assert_mean


def regression(x, y, noise):
    """The posterior mean and variance of w in y = w x + noise, under N(0, 1)."""
    precision = 1 + x.square().sum() / noise**2
    return (x @ y) / noise**2 / precision, 1 / precision


def nuts(model, *args, draws=400, **options):
    sampler = MCMC(kernels.NUTS(model), draws, 150, num_chains=2, progress=False, **options)
    return sampler.run(*args)


def assert_posterior(draws, mean, variance):
    """For draws by chain."""
    assert_mean(draws, mean, chained=True)
    assert_mean((draws - mean).square(), variance, chained=True)


def fitted_guide(model, *args, guide=None, steps=1500, loss=None, **options):
    """With a learning rate that falls to nothing, so that it ends at the optimum."""
    guide = guide or guides.AutoMeanField(model, init_scale=0.1)
    optim = pyro.optim.ClippedAdam({"lr": 0.05, "lrd": 0.005 ** (1 / steps), "clip_norm": 1e9})
    svi = SVI(model, guide, optim, loss, compile="graph")
    svi.fit(*args, num_steps=steps, progress=False, **options)
    assert svi.route == "graph"
    return guide


def assert_near(posterior, site, mean, variance):
    """An optimiser's last steps leave about a tenth of a deviation, and as much of its size."""
    found, spread = posterior.mean[site].flatten(), posterior.stddev[site].flatten()
    mean, deviation = torch.as_tensor(mean).flatten(), torch.as_tensor(variance).flatten().sqrt()
    assert ((found - mean).abs() < 0.3 * deviation).all(), (found, mean, deviation)
    assert ((spread / deviation - 1).abs() < 0.15).all(), (spread, deviation)


def reloaded(posterior, folder, model=None):
    posterior.save(folder / "posterior")
    return pyrobnn.load(folder / "posterior", model or posterior.model)


def traced(model, values, *args):
    trace = poutine.trace(poutine.condition(model, values)).get_trace(*args)
    trace.compute_log_prob()
    return trace


def exported(posterior, *args, **options):
    return posterior.to_arviz(*args, **{"num_prior_samples": 3, **options})


def pointwise(inference_data):
    """The one variable that `az.loo` reads, as (draws, rows)."""
    (terms,) = inference_data["log_likelihood"].data_vars.values()
    return torch.tensor(terms.values).flatten(0, 1)
