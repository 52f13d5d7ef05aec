"""NUTS against three reference posteriors of posteriordb, in Monte Carlo standard errors."""

from functools import partial

import arviz as az
import numpy as np
import pyro
import pyro.distributions as dist
import torch
import xarray

import pyrobnn
from benchmarks.common import load, remembered

REFERENCE_DRAWS = 10_000


def eight_schools(y, sigma):
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("school", len(y)):
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(mu + tau * z, sigma), obs=y)


def linear_regression(X, y):
    beta = pyro.sample("beta", dist.Normal(0.0, 10.0).expand([X.shape[1]]).to_event(1))
    sigma = pyro.sample("sigma", dist.HalfNormal(10.0))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Normal(X @ beta, sigma), obs=y)


def kidiq(mom_iq, kid_score):
    beta = pyro.sample("beta", dist.ImproperUniform(dist.constraints.real, (), (2,)))
    sigma = pyro.sample("sigma", dist.HalfCauchy(2.5))
    with pyro.plate("data", len(kid_score)):
        pyro.sample("y", dist.Normal(beta[0] + beta[1] * mom_iq, sigma), obs=kid_score)


def column(draws, name):
    """The draws of a parameter that posteriordb names like `beta[1]`."""
    site, _, index = name.rstrip("]").partition("[")
    return draws[site][..., int(index) - 1] if index else draws[site]


def measure(model, arguments):
    reference = load(f"posteriordb/{model.__name__}.npz")
    kernel = pyrobnn.kernels.NUTS(model)
    mcmc = pyrobnn.MCMC(kernel, 2500, 1000, num_chains=4, seed=0, progress=False)
    draws = mcmc.run(*(reference[name].astype(float) for name in arguments)).get_samples(True)
    if "z" in draws:
        draws["theta"] = draws["mu"][..., None] + draws["tau"][..., None] * draws["z"]
    values = np.stack([column(draws, name).double().numpy() for name in reference["names"]], -1)
    dataset = xarray.Dataset({"x": (("chain", "draw", "name"), values)})
    mean_error = np.hypot(az.mcse(dataset)["x"].values, reference["mcse_mean"])
    # The reference gives no error for its sd; its draws are independent, with tails like ours.
    centred = (values - values.mean((0, 1))) ** 2
    theirs = centred.std((0, 1)) / (2 * reference["sd"] * np.sqrt(REFERENCE_DRAWS))
    sd_error = np.hypot(az.mcse(dataset, method="sd")["x"].values, theirs)
    return {
        "parameters": values.shape[-1],
        "worst mean error": np.abs((values.mean((0, 1)) - reference["mean"]) / mean_error).max(),
        "worst sd error": np.abs((values.std((0, 1)) - reference["sd"]) / sd_error).max(),
        "worst R-hat": float(az.rhat(dataset)["x"].max()),
        "divergences": int(mcmc.sample_stats()["diverging"].sum()),
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    for model, arguments in (
        (eight_schools, ("y", "sigma")),
        (linear_regression, ("X", "y")),
        (kidiq, ("mom_iq", "kid_score")),
    ):
        result = remembered(f"posteriordb-{model.__name__}", partial(measure, model, arguments))
        print(model.__name__, *(f"{key} {value:.4g};" for key, value in result.items()), flush=True)
