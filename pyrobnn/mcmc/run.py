"""Chains under way: keeping their draws, saving their state, and joining those of processes."""

import time
from contextlib import nullcontext
from typing import Any

from torch import Tensor
from tqdm.auto import tqdm

from pyrobnn.core.processes import Processes
from pyrobnn.core.randomness import RandomState
from pyrobnn.core.snapshot import capture, restore
from pyrobnn.errors import warn
from pyrobnn.kernels.sampler import Draws, Sampler
from pyrobnn.mcmc.checkpoint import Checkpoint
from pyrobnn.mcmc.record import FileRecord, Record

_DRAWS_TO_CALL_STUCK = 20


class Run:
    def __init__(
        self,
        sampler: Sampler,
        random: RandomState,
        checkpoint: Checkpoint | None,
        processes: Processes,
    ) -> None:
        self.sampler, self._random, self.checkpoint = sampler, random, checkpoint
        like = sampler.position
        self.record = FileRecord(like, checkpoint.draws_path) if checkpoint else Record(like)
        self._is_whole, self.processes = True, processes
        self._joined: tuple[Record, Tensor] | None = None

    @property
    def kept(self) -> Record:
        """The draws of all processes' chains or, after an error, of this one's."""
        return self._joined[0] if self._joined else self.record

    @property
    def position(self) -> Tensor:
        return self._joined[1] if self._joined else self.sampler.position

    def advance(self, num_samples: int, progress: bool, checkpoint_seconds: float) -> None:
        processes, self._joined = self.processes, None
        is_spread = processes.split == "chains"
        with processes.together() if is_spread else nullcontext():
            self._advance(num_samples, progress and processes.is_first, checkpoint_seconds)
        if is_spread:
            position = processes.joined(self.sampler.position)
            record = Record(position)
            record.reserve(num_samples)
            stats = {
                name: processes.joined(part) for name, part in self.record.statistics().items()
            }
            record.keep(Draws(slice(None), 0, processes.joined(self.record.positions()), stats))
            self._joined = record, position

    def follow_first_process(self) -> None:
        """Processes that share the data take the same steps, and differ only in their rows."""
        processes, record = self.processes, self.record
        first = processes.of_first(
            capture({"sampler": self.sampler, "random": self._random.states})
        )
        count = processes.of_first(min(record.lengths))
        if processes.is_first and count:
            record.reserve(count)
        draws: Any = (
            [record.positions(), record.statistics()] if processes.is_first and count else None
        )
        draws = processes.of_first(draws)
        if not processes.is_first:
            self._random.states = first["random"]
            restore(self.sampler, first["sampler"])
            if draws:
                record.reserve(count)
                record.keep(Draws(slice(None), 0, *draws))

    def _advance(self, num_samples: int, progress: bool, checkpoint_seconds: float) -> None:
        if not self._is_whole:
            raise RuntimeError(
                "This run was interrupted, so it cannot be extended; its draws so far are kept. "
                "Call run to resume from a checkpoint, or start anew with init=mcmc.last_state."
            )
        sampler, warmup, saved_at = self.sampler, self.sampler.timetable.warmup, time.monotonic()
        goal, steps = sampler.timetable.steps(num_samples), sampler.steps_taken
        self.record.reserve(num_samples)
        counts = {"total": goal * len(steps), "initial": sum(min(step, goal) for step in steps)}
        bar = tqdm(disable=not progress, unit="step", desc="Warm-up", **counts)  # type: ignore[call-overload]
        self._is_whole = False
        with self._random.in_use(), bar, sampler.program.audited():
            for report in sampler.advance(goal, goal):
                for draws in report.draws:
                    self.record.keep(draws)
                if min(sampler.steps_taken) >= warmup:
                    bar.set_description("Sampling", refresh=False)
                bar.update(report.transitions)
                if self.checkpoint and time.monotonic() - saved_at >= checkpoint_seconds:
                    self.save(self._random.present())
                    saved_at = time.monotonic()
        self._is_whole = True
        self.save(self._random.states)
        kept = self.record.positions()
        if kept.shape[1] >= _DRAWS_TO_CALL_STUCK and (kept[:, 0] == kept[:, -1]).all(1).any():
            warn(
                f"A chain of {sampler.name} never moved. Try another step_size, or let it be tuned."
            )

    def save(self, random_states: dict[str, Tensor]) -> None:
        if self.checkpoint:
            self.record.flush()  # a state must never count draws that the disk lacks
            parts = {"sampler": self.sampler, "record": self.record, "random": random_states}
            self.checkpoint.write(capture(parts))

    def resume(self, captured: dict[str, Any]) -> None:
        self._random.states = captured["random"]
        restore(self.sampler, captured["sampler"])
        restore(self.record, captured["record"])

    def constrained(self, flat: Tensor) -> dict[str, Tensor]:
        layout = self.sampler.potential.layout
        return layout.constrain(layout.split(flat))
