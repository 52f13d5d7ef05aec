"""Prints the tables of docs/results/speed.md. Finished rows are kept in output/benchmarks."""

import sys
import tempfile
from dataclasses import replace
from functools import partial

from benchmarks.common import header, remembered, row
from benchmarks.speed.workers import Entry, Worker, compare
from benchmarks.speed.workloads import WORKLOADS, Workload, tenfold

OURS = Entry("pyrobnn")
# So small a step fills every tree at any size; otherwise some chains would idle, or diverge.
FULL_TREES = Entry("pyrobnn", {"step_size": 1e-5})
PYRO = {"Pyro": Entry("pyro"), "Pyro, no validation": Entry("pyro", {"validate": False})}
NUMPYRO = {
    "NumPyro": Entry("numpyro"),
    "NumPyro, vectorized": Entry("numpyro", {"vectorized": True}),
}
OTHERS = {
    "svi": {**PYRO, "NumPyro": Entry("numpyro"), "NumPyro, scan": Entry("numpyro", {"scan": True})},
    "fit": {"NumPyro, scan": Entry("numpyro")},
    "nuts": {"Pyro": Entry("pyro"), **NUMPYRO},
    "hierarchical": NUMPYRO,
    "mclmc": {
        "BlackJAX": Entry("blackjax"),
        "BlackJAX, vmap": Entry("blackjax", {"vectorized": True}),
    },
    "sgld": {"BlackJAX": Entry("blackjax"), "posteriors": Entry("posteriors")},
    "predict": {**PYRO, "NumPyro": Entry("numpyro")},
}
GUIDES = {
    "mean-field, local": ("AutoMeanField", {"estimator": "local"}),
    **{
        f"matrix normal, {form}, local": (
            "AutoMatrixNormal",
            {"covariance": form, "estimator": "local"},
        )
        for form in ("diagonal", "full")
    },
    "inducing points": ("AutoInducingPoint", {"num_inducing": 50}),
}
SCALED = {
    "SVI step, small": ("rows", "weights"),
    "NUTS leapfrog, 277 rows": ("rows", "weights"),
    "SGLD step, small": ("rows", "weights"),
    "100 predictive draws": ("rows", "weights", "draws"),
}


def speed() -> None:
    header("Work", "Library", "µs", "pyrobnn is faster by", "Peak MiB")
    for name, work in WORKLOADS.items():
        entries = {k: (entry, work) for k, entry in {"pyrobnn": OURS, **OTHERS[work.task]}.items()}
        results = remembered(f"speed-{name}", partial(compare, entries))
        for library, result in results.items():
            time, is_ours = result["microseconds"], library == "pyrobnn"
            ratio = "" if is_ours else f"{time / results['pyrobnn']['microseconds']:.2f}"
            row(name if is_ours else "", library, f"{time:,.0f}", ratio, f"{result['memory']:.0f}")


def guides() -> None:
    header("Guide, 784-400-400-10", "µs", "Against local mean-field")
    entries = {
        name: (Entry("pyrobnn", {"guide": guide, **options}), WORKLOADS["SVI step, large"])
        for name, (guide, options) in GUIDES.items()
    }
    results = remembered("speed-guides", partial(compare, entries))
    for name, result in results.items():
        ratio = result["microseconds"] / results["mean-field, local"]["microseconds"]
        row(name, f"{result['microseconds']:,.0f}", f"{ratio:.2f}")


def scaling() -> None:
    header("Work", "Ten times the", "Time grows by", "Peak MiB")
    for name, kinds in SCALED.items():
        base = WORKLOADS[name]
        ours = FULL_TREES if base.task == "nuts" else OURS
        entries = {"base": (ours, base), **{kind: (ours, tenfold(base, kind)) for kind in kinds}}
        results = remembered(f"scaling-{name}", partial(compare, entries, rounds=2))
        for kind in kinds:
            growth = results[kind]["microseconds"] / results["base"]["microseconds"]
            row(name, kind, f"{growth:.1f}", f"{results[kind]['memory']:.0f}")


def small_guides() -> None:
    header("Guide, 8-50-1, in `fit`", "µs", "As a recorded graph")
    work = replace(WORKLOADS["SVI fit, small"], units=4000)
    for name, (guide, options) in GUIDES.items():
        settings = {"guide": guide, **options} | (
            {"num_inducing": 8} if "Inducing" in guide else {}
        )
        entries = {
            "native": (Entry("pyrobnn", settings), work),
            "graph": (Entry("pyrobnn", {**settings, "compile": "graph"}), replace(work, units=300)),
        }
        results = remembered(f"small-guide-{name}", partial(compare, entries, rounds=2))
        row(name, *(f"{result['microseconds']:,.0f}" for result in results.values()))


def cores() -> None:
    header("Work", "One core", "Two cores", "Faster by")
    table = Workload("regressor", (8, 1), 1000, 1000, 1)
    for name, work, unit, divisor in [
        *(
            (name, WORKLOADS[name], "µs", 1)
            for name in ("NUTS leapfrog, 927 rows", "MCLMC step, 8-50-1")
        ),
        ('`BNNRegressor(method="mclmc").fit`, 1,000 rows', table, "s", 1e6),
    ]:
        entries = {str(count): (Entry("pyrobnn", cores=count), work) for count in (1, 2)}
        results = remembered(f"cores-{work.task}", partial(compare, entries, rounds=3))
        one, two = (result["microseconds"] / divisor for result in results.values())
        row(name, f"{one:.1f} {unit}", f"{two:.1f} {unit}", f"{one / two:.2f}")


def first_results(entry: Entry, steps: int, *rows: int) -> list[float]:
    """Seconds for some small SVI steps, in a process for each batch size, with one new cache."""
    seconds = []
    with tempfile.TemporaryDirectory() as cache:
        for size in rows:
            work = replace(WORKLOADS["SVI step, small"], units=steps, rows=size)
            worker = Worker(entry, work, PYROBNN_CACHE=cache, TMPDIR=cache)
            seconds.append(worker.run()[0])
            worker.close()
    return seconds


def start_up() -> None:
    lengths = (2, 110, 1000)
    header("Seconds from a new process", *(f"{steps:,} steps" for steps in lengths))
    for label, entry in {
        "`compile=False`": Entry("pyrobnn", {"compile": False}),
        '`compile="auto"`': Entry("pyrobnn", {"compile": "auto"}),
        "NumPyro": Entry("numpyro"),
    }.items():
        runs = [
            remembered(
                f"start-{label.strip('`')}-{n}".replace('"', ""),
                partial(first_results, entry, n, 128),
            )
            for n in lengths
        ]
        row(label, *(f"{seconds[0]:.1f}" for seconds in runs))
    found = remembered("start-native", partial(first_results, OURS, 2, 128, 128, 93))
    caches = ("empty cache", "cache of an earlier process", "that cache, and another row count")
    for cache, seconds in zip(caches, found, strict=True):
        row(f"`compile=True`, {cache}", f"{seconds:.1f}", "", "")


if __name__ == "__main__":
    tables = {
        table.__name__: table for table in (speed, guides, small_guides, scaling, cores, start_up)
    }
    for wanted in sys.argv[1:] or tables:
        tables[wanted]()
