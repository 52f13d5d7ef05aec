"""A guide, NUTS and SGLD on scikit-learn's diabetes data: scores, diagnoses and plots."""

import time
import warnings
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split
from torch import nn

import pyrobnn
from pyrobnn import evaluation, guides, kernels

with warnings.catch_warnings(action="ignore", category=FutureWarning):
    import arviz as az

OUTPUT = Path("output/demo")


def fit_svi(model, x, y):
    guide = guides.AutoMixture(model)
    svi = pyrobnn.SVI(model, guide)
    svi.fit(x, y, batch_size=100)
    return guide.posterior(), svi.route


def fit_nuts(model, x, y):
    mcmc = pyrobnn.MCMC(kernels.NUTS(model), 500, 500, num_chains=4, compile=True).run(x, y)
    return mcmc.posterior(), mcmc.route


def fit_sgld(model, x, y):
    kernel = kernels.SGLD(model, batch_size=128)
    mcmc = pyrobnn.MCMC(kernel, 500, 20_000, num_chains=4, thinning=500, init="map", compile=True)
    mcmc.run(x, y)
    return mcmc.posterior(), mcmc.route


def save(name):
    plt.savefig(OUTPUT / f"{name}.png", dpi=110, bbox_inches="tight")
    plt.close("all")


def plot_in_arviz(method, exported):
    is_new_arviz = not az.__version__.startswith("0.")
    with plt.rc_context({"figure.constrained_layout.use": True}):
        az.plot_trace(
            exported,
            var_names=["likelihood.scale", "output"],
            coords={"row": [0, 1]},
            **({} if is_new_arviz else {"compact": False}),
        )
        save(f"{method}-trace")
        if is_new_arviz:
            az.plot_ppc_dist(exported)
        else:
            az.plot_ppc(exported, num_pp_samples=50, random_seed=0)
        save(f"{method}-predictive-check")


def plot_predictions(predictions, y_test):
    _, panels = plt.subplots(1, len(predictions), figsize=(13, 4.2), sharex=True, sharey=True)
    for panel, (method, prediction) in zip(panels, predictions.items(), strict=True):
        order = prediction.mean.argsort()
        lower, upper = (end[order] for end in prediction.interval(0.9))
        rank = np.arange(len(order))
        panel.fill_between(rank, lower, upper, alpha=0.3, label="90% interval")
        panel.plot(rank, prediction.mean[order], label="mean")
        panel.plot(rank, y_test[order.numpy()], "k.", markersize=4, label="held-out value")
        panel.set(title=method, xlabel="patients, by predicted mean")
    panels[0].set_ylabel("disease progression after one year")
    panels[0].legend()
    save("predictions")


def main():
    torch.manual_seed(0)
    OUTPUT.mkdir(parents=True, exist_ok=True)
    x, x_test, y, y_test = train_test_split(*load_diabetes(return_X_y=True), random_state=0)
    x, x_test = ((rows - x.mean(0)) / x.std(0) for rows in (x, x_test))
    loc, scale = y.mean(), y.std()
    y = (y - loc) / scale
    model = pyrobnn.BNN(nn.Sequential(nn.Linear(10, 8), nn.Tanh(), nn.Linear(8, 1)))
    print(model.summary())

    predictions = {}
    for method, fit in (("SVI", fit_svi), ("NUTS", fit_nuts), ("SGLD", fit_sgld)):
        start = time.perf_counter()
        posterior, route = fit(model, x, y)
        print(
            f"\n{method}: {time.perf_counter() - start:.0f} s as {route} code, compiling included"
        )
        predictions[method] = posterior.predict(x_test).rescale(loc, scale)
        scores = evaluation.scores(predictions[method], y_test)
        print("Held out:", ", ".join(f"{name} {value:.3f}" for name, value in scores.items()))
        print(posterior.diagnose(x, y), end="\n\n")
        plot_in_arviz(method, posterior.to_arviz(x, y))
    plot_predictions(predictions, y_test)
    print(f"The plots are in {OUTPUT}/.")


if __name__ == "__main__":
    main()
