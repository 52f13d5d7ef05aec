"""Families of tasks, after Rothfuss et al. (2021). Targets are standardised over all tasks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import pyrobnn
from benchmarks.common import load
from pyrobnn import likelihoods, models

Task = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Problem:
    tasks: list[Task]
    new_tasks: list[tuple[Task, Task]]  # rows to adapt to, and rows to score
    network: Callable[[], nn.Module]
    unit: float | None  # of a regression's target

    def model(self, prior: Any = None, only: Any = None) -> pyrobnn.BNN:
        likelihood: Any = likelihoods.Gaussian() if self.unit else likelihoods.Categorical()
        return pyrobnn.BNN(self.network(), prior, likelihood, only=only)


def _regression(tasks: list[Task], new: list[tuple[Task, Task]]) -> Problem:
    (x_unit, x_mean), (unit, mean) = (
        torch.std_mean(torch.cat(p), 0) for p in zip(*tasks, strict=True)
    )

    def scaled(task: Task) -> Task:
        return (task[0] - x_mean) / x_unit, (task[1] - mean) / unit

    return Problem(
        [*map(scaled, tasks)],
        [(scaled(seen), scaled(held)) for seen, held in new],
        lambda: models.MLP(len(x_mean), [32] * 3, 1),
        float(unit),
    )


def _cut(task: Task, rows: int) -> tuple[Task, Task]:
    return (task[0][:rows], task[1][:rows]), (task[0][rows:], task[1][rows:])


def sinusoid(rows: int) -> Task:
    x, (slope, shift, level) = 10 * torch.rand(rows, 1) - 5, torch.randn(3)
    wave = (0.7 + 0.6 * torch.rand(())) * (1.5 * (x[:, 0] - 0.1 * shift)).sin()
    return x, (0.5 + 0.2 * slope) * x[:, 0] + wave + 5 + 0.1 * level + 0.1 * torch.randn(rows)


def sinusoids(validate: bool) -> Problem:
    torch.manual_seed(1 if validate else 0)
    new = [_cut(sinusoid(105), 5) for _ in range(6 if validate else 16)]
    return _regression([sinusoid(5) for _ in range(20)], new)


def many_sinusoids(count: int) -> Problem:
    """Its new tasks are its own, with further rows to score."""
    torch.manual_seed(2)
    both = [_cut(sinusoid(105), 5) for _ in range(count)]
    return _regression([seen for seen, _ in both], both)


def sensors(validate: bool) -> Problem:
    """A reading from the ten before it and the time of day. A new sensor gives one day."""
    torch.manual_seed(0)
    readings = torch.tensor(load("berkeley_sensors.npz")["temperature"])
    readings[4278, 6] = readings[[4277, 4279], 6].mean()
    windows = readings[1441:].T.unflatten(1, (4, 1441)).unfold(2, 11, 10)
    clock = torch.linspace(0, 1, windows.shape[2])[:, None].expand(*windows.shape[:3], 1)
    x, y = torch.cat([windows[..., :10], clock], -1).flatten(1, 2), windows[..., 10].flatten(1)
    day, order = windows.shape[2], torch.randperm(46)
    old, new = (order[:30], order[30:36]) if validate else (order[:36], order[36:])
    return _regression(
        [(x[i, : 2 * day : 3], y[i, : 2 * day : 3]) for i in old],
        [_cut((x[i], y[i]), day) for i in new],
    )


def omniglot(validate: bool) -> Problem:
    """Two characters of one alphabet, with five drawings of each; new tasks have new alphabets."""
    torch.manual_seed(0)
    found = load("omniglot.npz")
    drawings = F.avg_pool2d(torch.tensor(found["x"])[:, None] / 64, 2).unflatten(0, (-1, 20))
    alphabets = torch.tensor(found["alphabet"][::20])
    old, new = alphabets[:964].unique(), alphabets[964:].unique()
    old, new = (old[:20], old[20:]) if validate else (old, new)

    def task(alphabet: Tensor, count: int) -> Task:
        letters = drawings[alphabets == alphabet]
        pair = letters[torch.randperm(len(letters))[:2]][:, torch.randperm(20)[:count]]
        return pair.transpose(0, 1).flatten(0, 1), torch.arange(2).repeat(count)

    def network() -> nn.Module:
        layers = [[nn.Conv2d(n, 12, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()] for n in (1, 12)]
        return nn.Sequential(
            *layers[0], *layers[1], nn.Flatten(), nn.Linear(108, 16), nn.Linear(16, 2)
        )

    held = [_cut(task(alphabet, 20), 10) for alphabet in new for _ in range(2)]
    return Problem([task(alphabet, 5) for alphabet in old for _ in range(100)], held, network, None)


PROBLEMS = {"sinusoids": sinusoids, "sensors": sensors, "omniglot": omniglot}
