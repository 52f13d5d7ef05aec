"""Test log-likelihood and the effective sample size of predictions, against seconds.

Each run has a process of its own on one core, and compiling is timed too. MILE and MCLMC, which
are set against NumPyro, start from an empty cache; the others find the compiler's headers built.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from benchmarks.common import RESULTS, header, remembered, row
from benchmarks.samplers.child import PEERS, in_this_process

DATA_SETS = ("concrete", "yacht")
TICKS = (1, 2, 5, 10, 20, 50, 100, 200)  # seconds
MORE_SEEDS = {"MCLMC": (1,)}


def measure(method: str, name: str, seed: int = 0) -> list[dict[str, float]]:
    def fresh() -> list[dict[str, float]]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(partial(in_this_process, method, name, seed)).result()

    return remembered(f"samplers/{name}-{seed}-{method}", fresh)


def draw(methods: list[str]) -> None:
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(2, 2, figsize=(11, 7), sharex="col", layout="constrained")
    for name, (top, bottom) in zip(DATA_SETS, panels.T, strict=True):
        for index, method in enumerate(methods):
            points = measure(method, name)
            style = {"color": f"C{index % 10}", "marker": "os"[index // 10], "markersize": 4}
            for ax, score in ((top, "log_likelihood"), (bottom, "median_ess")):
                series = ([point[key] for point in points] for key in ("seconds", score))
                ax.plot(*series, label=method, **style)
        (reference,) = measure("NumPyro NUTS", name)
        top.axhline(reference["log_likelihood"], color="grey", linestyle=":")
        top.axvline(reference["seconds"] / 5, color="grey", linestyle=":")
        top.set(title=name, ylabel="test log-likelihood", xscale="log")
        bottom.set(xlabel="seconds", ylabel="median ESS of predictions", yscale="log")
        bottom.set_xticks(TICKS, map(str, TICKS))
        bottom.tick_params("x", which="minor", labelbottom=False)
    figure.legend(*top.get_legend_handles_labels(), loc="outside right center", fontsize="small")
    figure.savefig(RESULTS / "samplers.png", dpi=100)


def main() -> None:
    from benchmarks.samplers.with_pyrobnn import METHODS

    methods = [*PEERS, *METHODS]
    columns = ("Seconds", "Log-likelihood", "ESS, median and least")
    header(
        "Method",
        *(f"{name}: {columns[0]}" if c == columns[0] else c for name in DATA_SETS for c in columns),
    )
    for method in methods:
        for seed in (0, *MORE_SEEDS.get(method, ())):
            cells = []
            for name in DATA_SETS:
                seconds, score, median, least = measure(method, name, seed)[-1].values()
                cells += [f"{seconds:.0f}", f"{score:.3f}", f"{median:.0f}, {least:.0f}"]
            row(f"{method}, seed {seed}" if seed else method, *cells)
    draw(methods)


if __name__ == "__main__":
    main()
