"""MAML (Finn et al. 2017), BMAML (Kim et al. 2018) and MLAP (Amit and Meir 2018).

Each takes a problem, and returns a function from a new task's rows and inputs to a prediction. A
network is one flat vector, which ends with the log of a regression's noise.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.func import functional_call, grad, vmap

from benchmarks.pacoh.problems import Problem, Task
from pyrobnn import Prediction, Repulsion

Predictor = Callable[[Task, Tensor], Prediction]
STEPS, TASKS_PER_STEP, RATE, CONFIDENCE = 1000, 4, 3e-3, 0.1
CLASSIFIER_STEPS = (3, 0.1)  # how many, and how long


class Flat:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.net = problem, problem.network()
        self.shapes = {name: value.shape for name, value in self.net.named_parameters()}
        self.x, self.y = (torch.stack(part) for part in zip(*problem.tasks, strict=True))

    def fresh(self) -> Tensor:
        weights = torch.nn.utils.parameters_to_vector(self.problem.network().parameters())
        return torch.cat([weights.detach(), torch.tensor([-1.0])])

    def outputs(self, flat: Tensor, x: Tensor) -> Tensor:
        parts = flat[:-1].split([shape.numel() for shape in self.shapes.values()])
        weights = {n: p.reshape(s) for (n, s), p in zip(self.shapes.items(), parts, strict=True)}
        return functional_call(self.net, weights, x)

    def targets(self, outputs: Tensor, log_noise: Tensor) -> Any:
        if self.problem.unit:
            return dist.Normal(outputs[..., 0], log_noise.exp(), validate_args=False)
        return dist.Categorical(logits=outputs, validate_args=False)

    def loss(self, flat: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return -self.targets(self.outputs(flat, x), flat[-1]).log_prob(y).mean()

    def plain_loss(self, flat: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """At unit noise, which keeps a fixed step stable."""
        return -self.targets(self.outputs(flat, x), flat.new_zeros(())).log_prob(y).mean()

    def predict(self, flats: Tensor, x: Tensor) -> Prediction:
        outputs = vmap(self.outputs, (0, None))(flats.detach(), x)
        return Prediction(self.targets(outputs, flats.detach()[:, -1:]))


def minimise(loss: Callable[[], Tensor], leaves: Sequence[Tensor], steps: int = STEPS) -> None:
    optim = torch.optim.Adam([leaf.requires_grad_() for leaf in leaves], RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optim, steps)
    for _ in range(steps):
        optim.zero_grad()
        loss().backward()
        optim.step()
        schedule.step()


def maml(problem: Problem, particles: int = 1) -> Predictor:
    """Steps of SVGD on 3 / 5 of a task's rows, judged on the rest. One particle is MAML."""
    count, step = (1, 0.05) if problem.unit else CLASSIFIER_STEPS
    flat, svgd = Flat(problem), Repulsion("svgd")
    starts = torch.stack([flat.fresh() for _ in range(particles)])

    def adapted(points: Tensor, x: Tensor, y: Tensor) -> Tensor:
        for _ in range(count):
            slopes = vmap(grad(flat.plain_loss), (0, None, None))(points, x, y)
            points = points - step * svgd.direction(points, slopes) * (particles + 1) / 2
        return points

    def of_task(x: Tensor, y: Tensor) -> Tensor:
        cut = len(x) * 3 // 5
        points = adapted(starts, x[:cut], y[:cut])
        return vmap(flat.loss, (0, None, None))(points, x[cut:], y[cut:]).mean()

    def loss() -> Tensor:
        tasks, rows = torch.randint(len(flat.x), (TASKS_PER_STEP,)), torch.randperm(flat.x.shape[1])
        if not problem.unit:  # a class that is common before the cut would be rare after it
            rows = rows.sort().values
        return vmap(of_task)(flat.x[tasks][:, rows], flat.y[tasks][:, rows]).mean()

    def predict(seen: Task, x: Tensor) -> Prediction:
        return flat.predict(adapted(starts.detach(), *seen), x)

    minimise(loss, [starts])
    return predict


def mlap(problem: Problem, jitter: float = 1e-3, hyperprior: float = 2e3) -> Predictor:
    """McAllester's bound, over a Gaussian prior and a mean-field posterior for up to 40 tasks."""
    problem = replace(problem, tasks=problem.tasks[:: math.ceil(len(problem.tasks) / 40)])
    flat, count = Flat(problem), len(problem.tasks)
    start = flat.fresh()
    prior = torch.stack([start, torch.full_like(start, -3.0)])  # means, and log scales
    posteriors = prior.repeat(count, 1, 1)

    def draws(own: Tensor, size: int) -> Tensor:
        return own[0] + own[1].exp() * torch.randn(size, len(start))

    def bound(own: Tensor, given: Tensor, extra: Any, x: Tensor, y: Tensor) -> Tensor:
        q, p = (dist.Normal(g[0], g[1].exp(), validate_args=False) for g in (own, given))
        divergence = torch.distributions.kl_divergence(q, p).sum() + extra
        slack = (divergence + math.log(2 * count * len(x) / CONFIDENCE)) / (2 * len(x) - 2)
        return vmap(flat.loss, (0, None, None))(draws(own, 3), x, y).mean() + slack.sqrt()

    def loss() -> Tensor:
        tasks, extra = (
            torch.randint(count, (TASKS_PER_STEP,)),
            prior.square().sum() / (2 * hyperprior**2),
        )
        given = prior + jitter * torch.randn_like(prior)
        each = vmap(bound, (0, None, None, 0, 0), randomness="different")
        slack = (extra + math.log(2 * count / CONFIDENCE)) / (2 * count - 2)
        return (
            each(posteriors[tasks], given, extra, flat.x[tasks], flat.y[tasks]).mean()
            + slack.sqrt()
        )

    def predict(seen: Task, x: Tensor) -> Prediction:
        own = prior.detach().clone()
        minimise(lambda: bound(own, prior.detach(), 0, *seen), [own], 200)
        return flat.predict(draws(own, 30), x)

    minimise(loss, [prior, posteriors])
    return predict
