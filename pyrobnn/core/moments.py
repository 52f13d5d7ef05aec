"""A running mean and variance (Welford 1962), free of cancellation."""

import torch
from torch import Tensor

from pyrobnn.core.snapshot import Names, Resumable


class RunningMoments(Resumable):
    saved: Names = ("count", "mean", "squares")

    def __init__(self, like: Tensor) -> None:
        self.count = 0
        self.mean = torch.zeros_like(like)
        self.squares = torch.zeros_like(like)  # the sum of squared deviations

    def add(self, value: Tensor) -> None:
        self.count += 1
        before = value - self.mean
        self.mean.add_(before, alpha=1 / self.count)
        self.squares.addcmul_(before, value - self.mean)
