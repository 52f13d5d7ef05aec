"""What every method's chains offer to the code that runs them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from pyrobnn.core.snapshot import Names, Resumable
from pyrobnn.engine.program import CompileMode, Program
from pyrobnn.engine.recorder import Function
from pyrobnn.errors import warn
from pyrobnn.schedules import Schedule
from pyrobnn.target.layout import Layout
from pyrobnn.target.potential import Potential

DIVERGENCE = 1000.0  # an error in the energy
_CALLS_IN_TUNING = 100
_COARSEST_TEST = 0.1

_Record = TypeVar("_Record", bound=tuple[Tensor, ...])


@dataclass(frozen=True)
class Timetable:
    """Which transitions give a draw."""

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


class Draws(NamedTuple):
    chains: slice
    first: int  # the number of the first draw here
    positions: Tensor  # (chains, draws, size)
    stats: Mapping[str, Any]  # each broadcasts to (chains, draws)


class Progress(NamedTuple):
    """What a sampler has done since its last report."""

    transitions: int  # summed over chains
    draws: Sequence[Draws]


class Sampler(Resumable, ABC):
    """Several chains of one method, which adapt during the timetable's warm-up."""

    saved: Names = ("program", "_helper")

    def __init__(
        self, kernel: Any, potential: Potential, timetable: Timetable, compile: CompileMode
    ) -> None:
        self.kernel, self.potential, self.timetable = kernel, potential, timetable
        self.name, self.compile = type(kernel).__name__, compile
        roots = [*potential.roots, *(getattr(kernel, n, None) for n in ("preconditioner", "step"))]
        self.program = Program(self.name, roots, compile, blocks_handlers=True)
        # Work beside the step is rarely worth native code.
        self._helper = Program(None, potential.roots, compile and "auto", blocks_handlers=True)

    @property
    @abstractmethod
    def position(self) -> Tensor:
        """(chains, size); after an error, the last good state."""

    @property
    @abstractmethod
    def steps_taken(self) -> Sequence[int]:
        """The number of each chain's transitions."""

    @property
    @abstractmethod
    def step_size(self) -> float:
        """The first chain's, for a progress bar."""

    @abstractmethod
    def advance(self, goal: int, end: int) -> Iterator[Progress]:
        """Run until each chain has taken `goal` transitions, of `end` that are planned.

        At each report the state is whole, and can be saved.
        """

    @abstractmethod
    def move_to(self, position: Tensor) -> None:
        """Go on from here; also call it when the potential has changed."""

    def aside(self, function: Function, *arguments: Tensor, key: Any = "") -> tuple[Tensor, ...]:
        """Call a function of the model that is not the step, from a graph once that pays."""
        arguments = tuple(argument.contiguous() for argument in arguments)
        upcoming = min(self.timetable.warmup, _CALLS_IN_TUNING)
        fast = self._helper.prepare(
            function, arguments, key=(function.__name__, key), upcoming=upcoming
        )
        try:
            return (fast or function)(*arguments)
        except torch.linalg.LinAlgError:
            with self.potential.tolerating_failures():
                return function(*arguments)

    def evaluate(self, position: Tensor, *batches: Tensor) -> tuple[Tensor, ...]:
        return self.aside(self.potential.value_and_gradient, position, *batches)

    def check_resolution(self, values: Tensor) -> None:
        """A Metropolis test is only as exact as the difference of two values of U / T."""
        rounding = (
            torch.finfo(values.dtype).eps * float(values.abs().min()) / self.kernel.temperature
        )
        if rounding > _COARSEST_TEST:
            warn(
                f"{self.name}'s Metropolis test cannot see differences below {rounding:.1g} in "
                f"U / T, so it is not exact in {values.dtype}. Use a float64 model."
            )


def choose(mask: Tensor, chosen: _Record, other: _Record) -> _Record:
    """For each chain, the fields of one named tuple or of the other."""
    column = mask[:, None]
    pairs = zip(chosen, other, strict=True)
    return type(chosen)(*(torch.where(mask if a.dim() == 1 else column, a, b) for a, b in pairs))


def temperatures(kind: str, layout: Layout, terms: Tensor) -> dict[str, Tensor]:
    """The mean of `terms` over all coordinates, and over each site's."""
    parts = terms.split([shape.numel() for shape in layout.free_shapes.values()], -1)
    means = torch.stack([part.mean(-1) for part in (terms, *parts)]).unbind()
    names = [f"{kind}_temperature", *(f"{kind}_temperature.{name}" for name in layout.shapes)]
    return dict(zip(names, means, strict=True))
