"""How a kernel's step changes along a run. See docs/explanation/samplers.md.

A schedule scales the learning rate: the step h of `SGLD`, and h² for a kernel with momentum. Steps
count from the start of warm-up. With `step_size=None`, warm-up finds the step that is scaled.
"""

import math
from dataclasses import dataclass

from pyrobnn.core import checks

__all__ = ["Constant", "Cyclical", "Polynomial", "Schedule"]


@dataclass(frozen=True)
class Schedule:
    """Subclasses define `factor`."""

    step_size: float | None = None

    def __post_init__(self) -> None:
        if self.step_size is not None:
            object.__setattr__(self, "step_size", checks.positive("step_size", self.step_size))

    def factor(self, step: int) -> float:
        """The learning rate at this step, as a share of its peak."""
        return 1.0

    def explores(self, step: int) -> bool:
        """Whether a kernel that never rejects leaves its noise out at this step."""
        return False

    def collected(self, steps: int) -> int:
        """How many of the first `steps` steps may give a draw."""
        return steps

    def steps_to_collect(self, count: int) -> int:
        """The fewest steps of which `count` may give a draw."""
        return count


@dataclass(frozen=True)
class Constant(Schedule):
    """The same step throughout, as a plain number gives."""


@dataclass(frozen=True)
class Polynomial(Schedule):
    """(1 + step / offset)^-power, which lets the bias fade (Welling and Teh 2011)."""

    power: float = 0.55
    offset: float = 1000.0

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.positive("offset", self.offset)
        if checks.positive("power", self.power) > 1:
            raise ValueError(
                f"power must be at most 1; got {self.power}. Steps that shrink faster have a "
                "finite sum, so the chain stops before it has explored."
            )

    def factor(self, step: int) -> float:
        return float((1 + step / self.offset) ** -self.power)


@dataclass(frozen=True)
class Cyclical(Schedule):
    """Half a cosine in each cycle, whose large steps reach other modes (Zhang et al. 2020).

    The first `explore` of a cycle runs without noise, and only its last `collect` gives draws.
    """

    cycle_length: int = 1000
    explore: float = 0.25
    collect: float = 0.25

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.count("cycle_length", self.cycle_length, minimum=2)
        shares = checks.positive("explore", self.explore, or_zero=True), self.collect
        if shares[0] + checks.positive("collect", shares[1]) > 1 + 1e-9:
            raise ValueError(
                f"explore and collect are shares of a cycle, and must not overlap; got {shares}."
            )

    @property
    def _collecting(self) -> int:
        return max(round(self.collect * self.cycle_length), 1)

    def factor(self, step: int) -> float:
        return math.cos(math.pi / 2 * (step % self.cycle_length) / self.cycle_length) ** 2

    def explores(self, step: int) -> bool:
        exploring = min(self.explore * self.cycle_length, self.cycle_length - self._collecting)
        return step % self.cycle_length < exploring

    def collected(self, steps: int) -> int:
        cycles, rest = divmod(steps, self.cycle_length)
        return cycles * self._collecting + max(rest - self.cycle_length + self._collecting, 0)

    def steps_to_collect(self, count: int) -> int:
        cycles, rest = divmod(count, self._collecting)
        return cycles * self.cycle_length + (rest and self.cycle_length - self._collecting + rest)
