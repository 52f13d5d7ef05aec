"""Warm-up in windows: for preconditioners, and for NUTS (Hoffman and Gelman 2014; Stan)."""

import math
from bisect import bisect_left
from collections.abc import Sequence

import torch
from torch import Tensor

from pyrobnn.core.moments import RunningMoments
from pyrobnn.core.snapshot import Names, Resumable

FEWEST_STEPS_TO_FIT = 100
_WINDOWS = ((0.05, 0.1), (0.12, 0.2), (0.25, 0.4), (0.45, 0.7))  # as shares of warm-up
_FEWEST_GRADIENTS, _MOST_GRADIENTS, _WINDOW_ELEMENTS = 16, 256, 2**24


class DualAveraging(Resumable):
    """Steers the step size towards a target acceptance rate."""

    saved: Names = ("_anchor", "_count", "_shortfall", "_mean_log_size")

    def __init__(self, step_size: float, target: float) -> None:
        self._target, self._anchor = target, math.log(10 * step_size)
        self._count, self._shortfall = 0, 0.0
        self._mean_log_size = math.log(step_size)

    def update(self, acceptance: float) -> float:
        """The step size to try next."""
        self._count += 1
        self._shortfall += (self._target - acceptance - self._shortfall) / (self._count + 10)
        log_size = self._anchor - math.sqrt(self._count) / 0.05 * self._shortfall
        log_size = min(max(log_size, -70.0), 70.0)
        self._mean_log_size += self._count**-0.75 * (log_size - self._mean_log_size)
        return math.exp(log_size)

    @property
    def settled(self) -> float:
        return math.exp(self._mean_log_size)


def mass_windows(warmup_steps: int) -> list[range]:
    """Doubling windows for the mass, between two stretches that tune the step size alone."""
    if warmup_steps < 20:
        return []
    start, size, tail = 75, 25, 50
    if warmup_steps < start + size + tail:
        start, tail = int(0.15 * warmup_steps), max(int(0.1 * warmup_steps), 10)
        size = warmup_steps - start - tail
    windows, last = [], warmup_steps - tail
    while start < last:
        stop = start + size if start + 3 * size <= last else last
        windows.append(range(start, stop))
        start, size = stop, 2 * size
    return windows


class WindowedAdaptation(Resumable):
    """One chain's step size, and its `scale`: the root of the inverse mass, updated in place."""

    saved: Names = ("step_size", "_averaging", "_variance", "_count")

    def __init__(
        self,
        step_size: float,
        scale: Tensor,
        warmup_steps: int,
        target_acceptance: float | None,
        adapts_mass: bool,
    ) -> None:
        self.step_size = step_size
        self._scale, self._warmup_steps, self._target = scale, warmup_steps, target_acceptance
        self._windows = mass_windows(warmup_steps) if adapts_mass else []
        self._averaging = DualAveraging(step_size, target_acceptance or 0.0)
        self._variance = RunningMoments(scale)
        self._count = 0

    def update(self, position: Tensor, acceptance: float) -> None:
        step, self._count = self._count, self._count + 1
        if step >= self._warmup_steps:
            return
        if self._target is not None:
            trial = self._averaging.update(acceptance)
            self.step_size = self._averaging.settled if self._count == self._warmup_steps else trial
        if window := next((window for window in self._windows if step in window), None):
            self._variance.add(position)
            if self._count == window.stop:
                self._finish_window()

    def _finish_window(self) -> None:
        # Five made-up draws at the last estimate, not at a constant, suit sites of any scale.
        count, guess = self._variance.count, 1e-3 * self._scale.square()
        scale = ((count * (self._variance.squares / (count - 1)) + 5 * guess) / (count + 5)).sqrt()
        if self._target is not None:
            self.step_size = self._averaging.settled * float((self._scale / scale).median())
            self._averaging = DualAveraging(self.step_size, self._target)
        self._scale.copy_(scale)
        self._variance = RunningMoments(scale)


class GradientWindows(Resumable):
    """Evenly spaced gradients from a few stretches of warm-up, each for one fit."""

    saved: Names = ("_gradients",)

    def __init__(self, warmup_steps: int, like: Tensor) -> None:
        count = min(max(_WINDOW_ELEMENTS // like.numel(), _FEWEST_GRADIENTS), _MOST_GRADIENTS)
        bounds = [[round(share * warmup_steps) for share in window] for window in _WINDOWS]
        self._steps = [
            step
            for start, stop in bounds
            for step in range(start, stop, max(math.ceil((stop - start) / count), 1))
        ]
        self.ends = [stop for _, stop in bounds] if warmup_steps else []
        self._gradients = like.new_empty(0, *like.shape)

    def wanted(self, first: int, count: int) -> Sequence[int]:
        return self._steps[
            bisect_left(self._steps, first) : bisect_left(self._steps, first + count)
        ]

    def add(self, gradients: Tensor) -> None:
        self._gradients = torch.cat([self._gradients, gradients])

    def take(self) -> Tensor:
        """(chains, samples, size)."""
        gradients, self._gradients = self._gradients, self._gradients[:0].clone()
        return gradients.transpose(0, 1)
