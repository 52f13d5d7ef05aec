"""Chains under way: keeping their draws, saving their state, and joining those of processes."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext

from torch import Tensor

from pyrobnn.core.processes import Processes
from pyrobnn.core.randomness import RandomState
from pyrobnn.core.snapshot import Names
from pyrobnn.engine.program import Program
from pyrobnn.errors import warn
from pyrobnn.kernels.base import Kernel
from pyrobnn.kernels.draws import Keep, KeptDraws
from pyrobnn.kernels.stepping import SteppingKernel
from pyrobnn.mcmc.record import FileRecord, Record
from pyrobnn.mcmc.split_data import SplitPotential
from pyrobnn.run.checkpoint import Checkpoint
from pyrobnn.run.driver import Driver
from pyrobnn.run.method import Block, Method

_DRAWS_TO_CALL_STUCK = 20


class Sampling(Method):
    """A started kernel and the record of its draws. For callbacks, each draw is an epoch."""

    saved: Names = ("kernel", "record")

    driver: Driver

    def __init__(
        self,
        started: Callable[[Keep], Kernel],
        start: Tensor,
        random: RandomState,
        checkpoint: Checkpoint | None,
        processes: Processes,
    ) -> None:
        self.record = FileRecord(start, checkpoint.draws_path) if checkpoint else Record(start)
        self.kernel = started(self.record.keep)
        self.program, self._random, self.checkpoint = self.kernel.program, random, checkpoint
        self._is_whole, self.processes, self.chains = True, processes, len(start)
        self._joined: tuple[Record, Tensor] | None = None

    @property
    def model_program(self) -> Program:
        potential = self.kernel.potential
        return (potential.shared if isinstance(potential, SplitPotential) else self).program

    @property
    def name(self) -> str:  # type: ignore[override]
        return "Warm-up" if self.steps_taken < self.kernel.plan.warmup else "Sampling"

    @property
    def steps_taken(self) -> int:  # type: ignore[override]
        return self.kernel.steps_taken

    def steps_for(self, losses: int) -> int:
        return self.kernel.plan.steps(losses)

    def advance(self, goal: int, end: int) -> Iterator[Block]:
        for block in self.kernel.advance(goal, end):
            new = min(self.record.lengths) - len(self.driver.history.losses)
            if new and self.driver.is_watched:  # several, if a run without callbacks is resumed
                yield Block([*[math.nan] * (new - 1), float(self.kernel.value.mean())])
            else:
                yield block

    @property
    def kept(self) -> Record:
        """The draws of all processes' chains or, after an error, of this one's."""
        return self._joined[0] if self._joined else self.record

    @property
    def position(self) -> Tensor:
        return self._joined[1] if self._joined else self.kernel.position

    def sample(self, num_samples: int) -> None:
        """Until each chain has so many draws, or a callback stops it."""
        processes, self._joined = self.processes, None
        is_spread = processes.split == "chains"
        with processes.together() if is_spread else nullcontext():
            self._sample(num_samples)
        if is_spread:
            position, length = (
                processes.joined(self.position),
                min(processes.gathered(self.record.length)),
            )
            record, own = Record(position), self.record
            stats = {n: processes.joined(part[:, :length]) for n, part in own.statistics().items()}
            record.reserve(length)
            record.keep(
                KeptDraws(slice(None), 0, processes.joined(own.positions()[:, :length]), stats)
            )
            self._joined = record, position

    def _sample(self, num_samples: int) -> None:
        if not self._is_whole:
            raise RuntimeError(
                "This run was interrupted, so it cannot be extended; its draws so far are kept. "
                "Call run to resume from a checkpoint, or start anew with init=mcmc.last_state."
            )
        self.record.reserve(num_samples)
        self._is_whole = self.driver.history.stopped_early = False
        with self._random.in_use():
            self.driver.run(self.steps_for(num_samples))
        self._is_whole = True
        kept = self.record.positions()
        if kept.shape[1] >= _DRAWS_TO_CALL_STUCK and (kept[:, 0] == kept[:, -1]).all(1).any():
            name = self.kernel.name
            warn(f"A chain of {name} never moved. Try another step_size, or let it be tuned.")

    def begin_again(self) -> None:
        assert isinstance(self.kernel, SteppingKernel)
        self.record, self._random = Record(self.kernel.position), RandomState()
        self.kernel.keep, self._is_whole = self.record.keep, True
        self.program.is_trusted = True  # the first run has been audited
        with self._random.in_use():
            self.kernel.begin_again()

    def flush(self) -> None:
        self.record.flush()  # a state must never count draws that the disk lacks

    def share_resumed_draws(self) -> None:
        """Of processes that share the data, only the first has the file of draws."""
        if self.processes.split == "data" and (count := min(self.record.lengths)):
            self.record.reserve(count)
            positions = self.processes.of_first(self.record.positions())
            if not self.processes.is_first:
                self.record.keep(KeptDraws(slice(None), 0, positions, {}))

    def constrained(self, flat: Tensor) -> dict[str, Tensor]:
        layout = self.kernel.potential.layout
        return layout.constrain(layout.split(flat))
