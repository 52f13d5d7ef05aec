"""Schedules, which change a kernel's step size during a run.

Pass a schedule as the `step_size` of a kernel. It multiplies the learning rate by a factor. The
learning rate is proportional to the step size for `SGLD`, and to its square for `SGHMC`, `GGMC` and
`HMC`. Steps are counted from the start of warm-up.
"""

import math
from dataclasses import dataclass

from pyrobnn.core import checks

__all__ = ["Constant", "Cyclical", "Polynomial", "Schedule"]


@dataclass(frozen=True)
class Schedule:
    """The base class of schedules. Subclass it and define `factor` to write your own.

    Args:
        step_size: The step size at which the factor is 1. With `None`, the default, warm-up tunes
            it.

    Raises:
        ValueError: If `step_size` is not positive.

    Examples:
        >>> import pyrobnn
        >>> class Halving(pyrobnn.schedules.Schedule):
        ...     def factor(self, step):
        ...         return 0.5 ** (step // 1000)
        >>> Halving(step_size=1e-3).factor(2500)
        0.25
    """

    step_size: float | None = None

    def __post_init__(self) -> None:
        if self.step_size is not None:
            object.__setattr__(self, "step_size", checks.positive("step_size", self.step_size))

    def factor(self, step: int) -> float:
        """Return the learning rate at one step, as a share of its peak.

        Args:
            step: The number of the step, counted from 0 at the start of warm-up.

        Returns:
            A positive number. The base class returns 1.
        """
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
    """A schedule that keeps the same step size throughout, as a plain number does.

    Args:
        step_size: The step size. With `None`, the default, warm-up tunes it.

    Raises:
        ValueError: If `step_size` is not positive.

    Examples:
        >>> import pyrobnn
        >>> schedule = pyrobnn.schedules.Constant(1e-3)
        >>> schedule.factor(0), schedule.factor(5000)
        (1.0, 1.0)
    """


@dataclass(frozen=True)
class Polynomial(Schedule):
    """A schedule whose learning rate decays, so that the bias of the step size fades.

    The factor at step k is (1 + k / offset)^-power (Welling and Teh 2011).

    Args:
        step_size: The step size at which the factor is 1. With `None`, the default, warm-up tunes
            it.
        power: The exponent of the decay, above 0 and at most 1. With a faster decay, the chain
            would stop before it had explored the posterior. The default is 0.55.
        offset: The number of steps after which the factor is 2^-power. The default is 1,000.

    Raises:
        ValueError: If a setting is out of its range.

    Examples:
        >>> import pyrobnn
        >>> schedule = pyrobnn.schedules.Polynomial(1e-3, power=1.0, offset=100)
        >>> schedule.factor(0), schedule.factor(300)
        (1.0, 0.25)
    """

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
    """A schedule that repeatedly returns to long steps, so that a chain can reach other modes.

    In each cycle the learning rate falls from its peak towards zero along half a cosine (Zhang et
    al. 2020). Draws are kept only near the end of a cycle, where the steps are short. The modes are
    visited according to the size of their basins of attraction, not their probability.

    Args:
        step_size: The step size at which the factor is 1. With `None`, the default, warm-up tunes
            it.
        cycle_length: The number of steps in a cycle, at least 2. The default is 1,000.
        explore: The share of each cycle, at its start, in which no noise is added. It applies to
            `SGLD`, `SGHMC` and `GGMC(metropolis=False)`. The default is 0.25.
        collect: The share of each cycle, at its end, that gives draws. Only these steps count
            towards `thinning`. The default is 0.25.

    Raises:
        ValueError: If a setting is out of its range, or `explore` and `collect` add up to more than
            1.

    Examples:
        >>> import pyrobnn
        >>> schedule = pyrobnn.schedules.Cyclical(1e-3, cycle_length=100)
        >>> [round(schedule.factor(step), 2) for step in (0, 50, 99, 100)]
        [1.0, 0.5, 0.0, 1.0]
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
