"""Rank the methods by their distance from a long NUTS run, and by their seconds.

Name tasks or methods to run only those.
`--validate` scores one seed on rows that no reported figure uses.
"""

import sys
import time
from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np
import pyro
import torch

from benchmarks.common import header, remembered, row, with_error
from benchmarks.ranking.methods import METHODS, ONLY_FOR_REGRESSION
from benchmarks.ranking.tasks import TASKS, distance, reference, summary

SEEDS = 2
AGAIN = "long NUTS, another seed"
PLACES = ("near", "far")


def measure(name: str, method: str, seed: int, validate: bool) -> dict[str, Any]:
    task = TASKS[name](validate)
    pyro.clear_param_store()
    torch.manual_seed(seed)
    start = time.perf_counter()
    posterior = METHODS[method](task)
    return {"seconds": time.perf_counter() - start, **summary(posterior, task)}


def named(choices: Collection[str]) -> list[str]:
    return [choice for choice in choices if choice in sys.argv] or list(choices)


def scored(name: str, validate: bool) -> dict[str, dict[str, list[float]]]:
    """For each method and quantity, its value at each seed."""
    task, rows = TASKS[name](validate), "validation" if validate else "test"

    def nuts(seed: int) -> Any:
        return remembered(f"ranking/reference-{name}-{seed}", partial(reference, name, seed))

    truth, runs = nuts(0), {}
    print(f"\n{name}, reference:", {key: truth[key] for key in (*PLACES, "divergences")})
    print("Its log-likelihood:", truth[rows]["log-likelihood"])
    for method in named([AGAIN, *METHODS]):
        if method == AGAIN:
            runs[method] = [nuts(1)[rows] | {"seconds": np.nan}]
        elif task.outputs == 1 or method not in ONLY_FOR_REGRESSION:
            runs[method] = [
                remembered(
                    f"ranking/{rows}/{name}-{method}-{seed}",
                    partial(measure, name, method, seed, validate),
                )
                for seed in range(1 if validate else SEEDS)
            ]
    return {
        method: {
            **{p: [distance(task, run[p], truth[rows][p]) for run in found] for p in PLACES},
            "doubt": [run["far epistemic"] / truth[rows]["far epistemic"] for run in found],
            **{key: [run[key] for run in found] for key in ("log-likelihood", "seconds")},
        }
        for method, found in runs.items()
    }


def tabulate(name: str, table: dict[str, dict[str, list[float]]]) -> None:
    header(name, "Distance", "Distance, far", "Epistemic, far", "Log-likelihood", "Seconds")
    for method, found in sorted(table.items(), key=lambda item: np.mean(item[1]["near"])):
        distances = (found[place] for place in PLACES)
        row(
            method,
            *(with_error(v) if len(v) > 1 else f"{v[0]:.3f}" for v in distances),
            f"{np.mean(found['doubt']):.2f}",
            f"{np.mean(found['log-likelihood']):.3f}",
            f"{np.median(found['seconds']):.1f}".replace("nan", ""),
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    for task_name in named(TASKS):
        tabulate(task_name, scored(task_name, "--validate" in sys.argv))
