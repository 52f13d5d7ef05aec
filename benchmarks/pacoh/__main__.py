"""PACOH beside a plain BNN, MAML, BMAML and MLAP, and its overfitting to few tasks.

Name problems, or "overfitting", to measure only those.
"""

import sys
from dataclasses import replace
from functools import partial

import torch

import pyrobnn
from benchmarks.common import RESULTS, header, mean_and_error, remembered, row, with_error
from benchmarks.pacoh import baselines
from benchmarks.pacoh.baselines import Predictor
from benchmarks.pacoh.problems import PROBLEMS, Problem, many_sinusoids
from pyrobnn import evaluation, meta
from pyrobnn.plots import style

TASK_COUNTS, SCORED_TASKS = (2, 6, 20, 80), 8
ADAPTATION = {"num_steps": 200, "learning_rate": 0.01, "progress": False}


def plain(problem: Problem, scale: float = 3.0) -> Predictor:
    ensemble = pyrobnn.Ensemble(problem.model(pyrobnn.priors.Normal(scale)), 15, repulsion="svgd")
    return lambda seen, x: ensemble.fit(*seen, **ADAPTATION).predict(x)


def pacoh(problem: Problem) -> Predictor:
    if problem.unit:
        model = problem.model()
        prior = meta.PACOH(model).fit(problem.tasks, progress=False)
    else:  # classes are numbered at random, so tasks share only their features
        model = problem.model(only="8.*")
        learner = meta.PACOH(model, 1, num_samples=2000, relative_scale=1.0, scale_spread=0)
        prior = learner.fit(
            problem.tasks, num_steps=3000, tasks_per_step=8, learning_rate=0.03, progress=False
        )
    return lambda seen, x: prior.adapt(model, *seen, **ADAPTATION).predict(x)


METHODS = {
    "plain BNN": plain,
    "MAML": baselines.maml,
    "BMAML": partial(baselines.maml, particles=5),
    "MLAP": baselines.mlap,
    "PACOH": pacoh,
}


def scored(problem: Problem, predict: Predictor) -> dict[str, list[float]]:
    """For each new task."""
    found: dict[str, list[float]] = {"error": [], "calibration": []}
    for seen, (x, y) in problem.new_tasks:
        scores = evaluation.scores(predict(seen, x), y)
        found["error"].append(
            problem.unit * scores["rmse"] if problem.unit else 1 - scores["accuracy"]
        )
        found["calibration"].append(scores["calibration_error"])
    return found


def measure(name: str, method: str) -> dict[str, list[float]]:
    problem = PROBLEMS[name](False)
    torch.manual_seed(0)
    return scored(problem, METHODS[method](problem))


def gap(method: str, count: int) -> list[list[float]]:
    """Errors at unseen inputs, of tasks that the method has learned from and of new ones."""
    problem = many_sinusoids(max(TASK_COUNTS) + SCORED_TASKS)
    predict = METHODS[method](replace(problem, tasks=problem.tasks[:count]))
    groups = problem.new_tasks[: min(count, SCORED_TASKS)], problem.new_tasks[-SCORED_TASKS:]
    return [scored(replace(problem, new_tasks=group), predict)["error"] for group in groups]


def draw_overfitting() -> None:
    ax = style.axes(None)
    for index, method in enumerate(("PACOH", "MAML")):
        found = [remembered(f"pacoh/{method}-{n}", partial(gap, method, n)) for n in TASK_COUNTS]
        for group, (label, line) in enumerate({"its own tasks": "--", "new tasks": "-"}.items()):
            means, errors = zip(*(mean_and_error(pair[group]) for pair in found), strict=True)
            look = {"ls": line, "label": f"{method}, {label}", **style.line(index)}
            ax.errorbar(TASK_COUNTS, means, errors, elinewidth=0.7, **look)
    ax.set(xscale="log", xlabel="tasks learned from", ylabel="RMSE", ylim=(0, None))
    ax.set_xticks(TASK_COUNTS, map(str, TASK_COUNTS))
    ax.minorticks_off()
    style.legend(ax)
    ax.figure.savefig(RESULTS / "pacoh" / "meta_overfitting.png", dpi=110)


if __name__ == "__main__":
    torch.set_num_threads(1)
    wanted = sys.argv[1:] or [*PROBLEMS, "overfitting"]
    names = [name for name in PROBLEMS if name in wanted]
    header("Method", *(f"{name}: {score}" for name in names for score in ("error", "calibration")))
    for way in METHODS:
        results = (remembered(f"pacoh/{n}-{way}", partial(measure, n, way)) for n in names)
        row(way, *(with_error(values) for result in results for values in result.values()))
    if "overfitting" in wanted:
        draw_overfitting()
