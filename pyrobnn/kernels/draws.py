"""Which steps give a draw, and what is reported with it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from pyrobnn.schedules import Schedule
from pyrobnn.target.layout import Layout

DIVERGENCE = 1000.0  # an error in the energy


@dataclass(frozen=True)
class DrawPlan:
    warmup: int
    thinning: int
    schedule: Schedule = field(default_factory=Schedule)

    def draws(self, steps: int) -> int:
        """How many a chain has after `steps` transitions."""
        counted = self.schedule.collected(steps) - self.schedule.collected(self.warmup)
        return max(counted, 0) // self.thinning

    def steps(self, draws: int) -> int:
        """How many transitions give `draws` draws, which must be one or more."""
        skipped = self.schedule.collected(self.warmup)
        return self.schedule.steps_to_collect(skipped + draws * self.thinning)


class KeptDraws(NamedTuple):
    chains: slice
    first: int  # the number of the first draw here
    positions: Tensor  # (chains, draws, dimension)
    stats: Mapping[str, Tensor | float]  # each broadcasts to (chains, draws)


Keep = Callable[[KeptDraws], None]


def temperatures(kind: str, layout: Layout, terms: Tensor) -> dict[str, Tensor]:
    """The mean of `terms` over all coordinates, and over each site's."""
    parts = terms.split([shape.numel() for shape in layout.free_shapes.values()], -1)
    means = torch.stack([part.mean(-1) for part in (terms, *parts)]).unbind()
    names = [f"{kind}_temperature", *(f"{kind}_temperature.{name}" for name in layout.shapes)]
    return dict(zip(names, means, strict=True))
