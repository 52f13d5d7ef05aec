"""The course of a variational fit's loss, in constant memory, and what it says about the fit."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pyrobnn.diagnostics.findings import Finding

_PARTS, _MOST_BLOCKS = 8, 128
_STANDARD_ERRORS = 4
_RISE = 0.05  # for each row
_LEAST_FALL, _SLIGHT_FALL, _STEEP_FALL = 0.003, 0.03, 1.0  # for each row and parameter
_STEADY_SHARE = 0.15  # of the whole fall, in the last quarter; a straight line gives 2/7
_FEWEST_STEPS, _SHORT_FIT = 200, 1000  # noise hides the trend of fewer


@dataclass
class LossCourse:
    """Sums over blocks of steps, which double in length whenever there are too many."""

    controls: list[float] = field(default_factory=list)  # the KL weight and the temperature
    steps: int = 0
    block: int = 1
    last: float = 0.0
    sums: list[float] = field(default_factory=list)
    squares: list[float] = field(default_factory=list)  # of the change from step to step

    def add(self, loss: float, controls: list[float]) -> None:
        if controls != self.controls:  # another objective, whose losses cannot be compared
            vars(self).update(vars(LossCourse(controls)))
        if self.steps == self.block * _MOST_BLOCKS:
            self.sums, self.squares = _in_pairs(self.sums), _in_pairs(self.squares)
            self.block *= 2
        if self.steps % self.block == 0:
            self.sums.append(0.0)
            self.squares.append(0.0)
        change = loss - self.last if self.steps else 0.0
        self.sums[-1] += loss
        self.squares[-1] += change * change
        self.steps, self.last = self.steps + 1, loss

    def summary(self) -> dict[str, float]:
        """Mean losses over eighths of the run: the first, the least, the sixth and the last."""
        whole = self.steps // self.block
        if whole < _PARTS:
            return {"steps": self.steps}
        steps = whole // _PARTS * self.block
        means, squares = (
            np.reshape(values[whole % _PARTS : whole], (_PARTS, -1)).sum(1) / steps
            for values in (self.sums, self.squares)
        )
        return {
            "steps": self.steps,
            "first_loss": float(means[0]),
            "least_loss": float(means.min()),
            "earlier_loss": float(means[-3]),
            "last_loss": float(means[-1]),
            "loss_error": math.sqrt(squares[-1] / steps),  # of a difference of two means
        }


def _in_pairs(values: list[float]) -> list[float]:
    return [first + second for first, second in zip(values[::2], values[1::2], strict=True)]


def loss_findings(settings: Mapping[str, Any], rows: int) -> Iterator[Finding]:
    if "steps" not in settings or "parameters" not in settings:
        return
    steps = settings["steps"]
    if steps < _FEWEST_STEPS:
        text = f"The fit has taken only {steps} step(s) at its present KL weight and temperature."
        yield Finding("Loss", "bad", None, text, "some thousands of steps.")
        return
    last, noise = settings["last_loss"], _STANDARD_ERRORS * settings["loss_error"]
    rise, fall = last - settings["least_loss"], settings["earlier_loss"] - last
    size = rows + settings["parameters"]
    is_steady = fall > _STEADY_SHARE * (settings["first_loss"] - last)
    if rise > max(noise, _RISE * rows):
        text = f"It has risen from {last - rise:.5g} to {last:.5g}, so the fit has become worse."
        advice = "a lower learning rate, or one that falls; a longer fit will not help."
        yield Finding("Loss", "bad", rise, text, advice)
    elif fall > max(noise, (_LEAST_FALL if is_steady else _SLIGHT_FALL) * size):
        is_far = is_steady or steps < _SHORT_FIT or fall > _STEEP_FALL * size
        text = f"It still fell from {last + fall:.5g} to {last:.5g} in the last quarter of the fit."
        advice = f"more than these {steps} steps; a higher learning rate; standardised data."
        yield Finding("Loss", "bad" if is_far else "note", -fall, text, advice)
    else:
        yield Finding("Loss", "ok", -fall, f"It has settled near {last:.5g}, after {steps} steps.")
