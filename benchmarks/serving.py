"""The time and the memory of a posterior in service.

    python -m benchmarks.serving [part ...]

Each part runs in a process of its own, so that its peak memory is its own.
"""

import gc
import resource
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import torch

import pyrobnn
from benchmarks.common import header, row
from pyrobnn import guides, kernels, likelihoods, models

QUIET = {"progress": False}


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def medians(*functions, repeats):
    """They take turns, so that a slow spell of the machine meets them all."""
    rounds = [[*map(seconds, functions)] for _ in range(repeats)]
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def table(rows=500, columns=8):
    x = torch.randn(rows, columns)
    return x, x[:, 0].sin() + 0.1 * torch.randn(rows)


def by_guide(model, x, y):
    svi = pyrobnn.SVI(model, guides.AutoMeanField(model))
    svi.fit(x, y, num_steps=50, batch_size=100, **QUIET)
    return svi.posterior()


def bare(draws, x):
    """The draws of a network of dense layers, and their mean."""
    layers = [name.removesuffix("weight") for name in draws if name.endswith("weight")]
    x = x.expand(len(draws[layers[0] + "weight"]), *x.shape)
    for layer in layers:
        x = torch.baddbmm(draws[layer + "bias"][:, None], x, draws[layer + "weight"].mT)
        x = x if layer == layers[-1] else x.relu()
    return x.mean(0)


def fitted_regressor():
    return pyrobnn.estimators.BNNRegressor(random_state=0).fit(*(t.numpy() for t in table()))


def latency():
    (x, y), model = table(), pyrobnn.BNN(models.MLP(8, 50, 1))
    guide, laplace = by_guide(model, x, y), pyrobnn.Laplace(model).fit(x, y, num_steps=50, **QUIET)
    stored, one, regressor = (
        pyrobnn.Posterior.from_samples(model, guide.sample(500)),
        x[:1],
        fitted_regressor(),
    )
    fixed, module = partial(bare, stored.sample(500), one), guide.as_module()
    layers = models.MLP(8, [32] * 3, 2).double().named_parameters()  # without its curves and scales
    own = {name: p.detach().expand(200, *p.shape).clone() for name, p in layers}
    cases = {
        "500 stored draws": (lambda: stored.predict(one).mean, fixed),
        "a guide, with a seed": (lambda: guide.predict(one, seed=0).mean, fixed),
        "a guide, with new draws": (
            lambda: guide.predict(one).mean,
            lambda: bare(guide.sample(500), one),
        ),
        "linearised Laplace, with a seed": (lambda: laplace.predict(one, seed=0).mean, fixed),
        "`as_module()`": (lambda: module(one), fixed),
        "`BNNRegressor.predict`": (
            lambda: regressor.predict(one.numpy()),
            partial(bare, own, one.double()),
        ),
    }
    header("One row", "Second call", "Third call", "Median", "Slowest", "Bare arithmetic", "Ratio")
    for name, (request, arithmetic) in cases.items():
        times = [seconds(request) for _ in range(3000)]
        ours, theirs = medians(request, arithmetic, repeats=300)
        shown = times[1], times[2], ours, max(times[2:]), theirs
        row(name, *(f"{1e3 * value:.2f} ms" for value in shown), f"{ours / theirs:.1f}")


def threads():
    (x, y), model = table(), pyrobnn.BNN(models.MLP(8, 50, 1))
    posterior = by_guide(model, x, y)
    wanted = [posterior.predict(x[n : n + 1], seed=0).mean for n in range(64)]

    def request(n):
        start, found = time.perf_counter(), posterior.predict(x[n : n + 1], seed=0).mean
        return torch.allclose(found, wanted[n]), time.perf_counter() - start

    with ThreadPoolExecutor(5) as pool:
        fit, answers = pool.submit(pyrobnn.Ensemble(model, 4).fit, x, y, **QUIET), []
        while not fit.done():
            answers += pool.map(request, range(64))
        fit.result()
    right, times = zip(*answers, strict=True)
    header("Requests from four threads during a fit", "Right", "Median", "Slowest")
    row(len(right), sum(right), *(f"{1e3 * f(times):.1f} ms" for f in (statistics.median, max)))


def intervals():
    (x, y), many, regressor = table(), torch.randn(4096, 8), fitted_regressor()
    classifier = pyrobnn.estimators.BNNClassifier(random_state=0).fit(x.numpy(), (y > 0).numpy())

    def of_guide(likelihood, y):
        guide = by_guide(pyrobnn.BNN(models.MLP(8, 50, 1), likelihood=likelihood), x, y)
        predict = partial(guide.predict, seed=0)
        return lambda rows: predict(rows).mean, lambda rows: predict(rows).interval()

    cases = {
        "a guide, Gaussian noise": of_guide(likelihoods.Gaussian(), y),
        "a guide, Poisson counts": of_guide(likelihoods.Poisson(), torch.poisson(y.exp())),
        "`BNNClassifier`": (classifier.predict_proba, classifier.predict_interval),
        "`BNNRegressor`, Student-t noise": (regressor.predict, regressor.predict_interval),
    }
    header("A prediction with its interval, over one without", "1 row", "100 rows", "4,096 rows")
    for name, pair in cases.items():
        times = (medians(*(partial(f, many[:n]) for f in pair), repeats=7) for n in (1, 100, 4096))
        row(name, *(f"{both / plain:.1f}" for plain, both in times))


def refits():
    def model():
        return pyrobnn.BNN(models.MLP(8, 16, 1))

    (x, y), process = table(100), psutil.Process()
    fits = {
        "MCLMC": lambda: pyrobnn.MCMC(kernels.MCLMC(model()), 20, 100, thinning=20, **QUIET).fit(
            x, y
        ),
        "Ensemble": lambda: pyrobnn.Ensemble(model(), 4).fit(x, y, **QUIET),
    }
    header("Memory after a refit", "10th", "50th", "100th")
    for name, fit in fits.items():
        sizes = []
        for number in range(1, 101):
            posterior = fit()
            for _ in range(3):
                posterior.predict(x[:1])
            if number in (10, 50, 100):
                gc.collect()
                sizes.append(f"{process.memory_info().rss / 2**20:.0f} MiB")
        row(name, *sizes)


def peak(name, work):
    taken = seconds(work)
    row(
        name,
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB",
        f"{taken:.0f} s",
    )


def diagnosis(rows, classes):
    x, y = torch.randn(rows, 20), torch.arange(rows) % classes
    model = pyrobnn.BNN(models.MLP(20, 32, classes), likelihood=likelihoods.Categorical())
    posterior = by_guide(model, x, y)
    peak(f"`diagnose`, {rows:,} rows of {classes:,} classes", lambda: posterior.diagnose(x, y))


def many_classes():
    x, y = torch.randn(4096, 8).numpy(), (torch.arange(4096) % 300).numpy()
    estimator = pyrobnn.estimators.BNNClassifier(method="laplace", effort=0.01).fit(
        x[:900], y[:900]
    )
    peak("`BNNClassifier.predict`, 4,096 rows of 300 classes", lambda: estimator.predict(x))


def update():
    x = torch.rand(110, 6, dtype=torch.float64)
    y = (3 * x).sin().sum(1)
    model = pyrobnn.botorch.BNNModel(x[:90], y[:90])
    first = seconds(model.fit)
    times = [seconds(partial(model.update, x[n : n + 2], y[n : n + 2])) for n in range(90, 110, 2)]
    header("`BNNModel`, 6 inputs", "Fit, 90 rows", "Update, 92 to 110 rows: median", "Slowest")
    row("", *(f"{value:.2f} s" for value in (first, statistics.median(times), max(times))))


PARTS = {
    **{part.__name__: part for part in (latency, threads, intervals, update, refits)},
    "rows": lambda: (header("Work", "Peak memory", "Time"), diagnosis(60_000, 10)),
    "classes": partial(diagnosis, 1000, 1000),
    "estimator": many_classes,
}

if __name__ == "__main__":
    torch.manual_seed(0)
    if len(sys.argv) == 2:
        PARTS[sys.argv[1]]()
    else:
        for part in sys.argv[1:] or PARTS:
            subprocess.run([sys.executable, "-m", "benchmarks.serving", part], check=True)
