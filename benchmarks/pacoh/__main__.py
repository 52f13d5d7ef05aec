"""PACOH beside a plain BNN, MAML, BMAML and MLAP, and its overfitting to few tasks.

Name problems, or "overfitting", to measure only those.
"""

import sys
from functools import partial
from typing import Any

import torch

import pyrobnn
from benchmarks.common import RESULTS, header, mean_and_error, remembered, row, with_error
from benchmarks.pacoh import baselines
from benchmarks.pacoh.baselines import Predictor
from benchmarks.pacoh.problems import PROBLEMS, Problem, sinusoid, sinusoids
from pyrobnn import evaluation, meta, plots

ADAPTATION = {"num_steps": 200, "learning_rate": 0.01, "progress": False}


def plain(problem: Problem) -> Predictor:
    ensemble = pyrobnn.Ensemble(problem.model(), 15, repulsion="svgd")
    return lambda seen, x: ensemble.fit(*seen, **ADAPTATION).predict(x)


def pacoh(problem: Problem, steps: int = 1500, **settings: Any) -> Predictor:
    model = problem.model()
    prior = meta.PACOH(model, **settings).fit(problem.tasks, num_steps=steps, progress=False)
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
