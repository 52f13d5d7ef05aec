"""Stochastic gradient Langevin dynamics (Welling and Teh 2011).

    θ ← θ - h ∇Û(θ) + sqrt(2 h T) ξ

Û is the summed potential, with the likelihood of a batch scaled by N / B. As h shrinks the chain
targets exp(-U / T); at any finite h it is too wide, since no step is ever rejected. The paper's
step ε is 2h, and a learning rate on the mean loss is N h.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from pyrobnn import checks, sites
from pyrobnn.calls import Model
from pyrobnn.engine.potential import Batching, Potential
from pyrobnn.engine.program import CompileMode, Program
from pyrobnn.errors import NonFiniteError
from pyrobnn.kernels.base import Kernel, Progress, Sampler
from pyrobnn.kernels.langevin_step_size import StepSizeTuner
from pyrobnn.randomness import spawn_generator

_BLOCK_ELEMENTS, _LONGEST_BLOCK = 2**18, 256
_EVEN_TUNINGS = 10
_DESCENT_SHARE = 0.65  # of warm-up


class SGLD(Kernel):
    """SGLD with step h = `step_size`: a number, a function of the step, or `None` to tune it.

    `run` takes the whole data set. With `batch_size`, each step draws that many rows, with
    replacement, from the arguments named by `batch_args` (by default, the arrays with one row per
    observation), and sets the scale of the plate `data_plate` to N / B. `thinning` keeps every
    so-many-th draw, also in `pyro.infer.MCMC`.
    """

    def __init__(
        self,
        model: Model,
        step_size: float | Callable[[int], float] | None = None,
        batch_size: int | None = None,
        temperature: float = 1.0,
        *,
        batch_args: Sequence[str | int] | None = None,
        data_plate: str = sites.DATA_PLATE,
        thinning: int = 1,
    ) -> None:
        batching = None
        if batch_size is not None:
            batching = Batching(checks.count("batch_size", batch_size), batch_args, data_plate)
        super().__init__(model, temperature, thinning, batching)
        is_number = step_size is not None and not callable(step_size)
        self.step_size = checks.positive("step_size", step_size) if is_number else step_size

    def accepts_noisy_gradients(self) -> bool:
        return True

    def sampler(
        self, potential: Potential, start: Tensor, warmup_steps: int, compile: CompileMode
    ) -> Sampler:
        return _SGLDSampler(self, potential, start, warmup_steps, compile)


class _SGLDSampler(Sampler):
    """Draws its random numbers a block of steps ahead, and checks the chains once a block."""

    def __init__(
        self,
        kernel: SGLD,
        potential: Potential,
        start: Tensor,
        warmup_steps: int,
        compile: CompileMode,
    ) -> None:
        self.position = start.clone()
        self.program = Program("SGLD", potential.roots, compile)
        self._potential, self._temperature = potential, kernel.temperature
        self._schedule = kernel.step_size
        self._generator = spawn_generator(start.device)
        self._tuner = StepSizeTuner(potential, kernel.temperature, spawn_generator(start.device))
        self._tunings = _tuning_steps(warmup_steps) if kernel.step_size is None else []
        self._descent_steps = _DESCENT_SHARE * warmup_steps
        self._tuned: Tensor | None = None
        length = min(max(_BLOCK_ELEMENTS // start.numel(), 1), _LONGEST_BLOCK)
        self._noise = start.new_empty(length, *start.shape)
        self._batches = potential.draw_batches((length, len(start)), self._generator)
        self._random_inputs = list(zip(self._noise, *self._batches, strict=True))
        self._steps_taken = 0

    def move_to(self, position: Tensor) -> None:
        self.position = position.clone()

    def _step(
        self, position: Tensor, size: Tensor, noise: Tensor, *batch: Tensor
    ) -> tuple[Tensor, Tensor]:
        value, gradient = self._potential.value_and_gradient(position, *batch)
        size = size[:, None]
        return position - size * gradient + (2 * self._temperature * size).sqrt() * noise, value

    def run(self, draws: int, thinning: int, upcoming: int) -> Iterator[Progress]:
        total, done, chains = draws * thinning, 0, len(self.position)
        while done < total:
            sizes, inputs = self._next_block(total - done)
            arguments = (self.position, sizes[0], *inputs[0])
            to_come = total - done + upcoming
            fast = self.program.prepare(self._step, arguments, calls=len(sizes), upcoming=to_come)
            step, positions, values = fast or self._step, [self.position], []
            for size, random_inputs in zip(sizes, inputs, strict=True):
                position, value = step(positions[-1], size, *random_inputs)
                positions.append(position)
                values.append(value)
            good, error = self._count_good_steps(positions, values, inputs)
            kept = range(-(done + 1) % thinning, good, thinning)
            self.position, self._steps_taken = positions[good], self._steps_taken + good
            if kept:
                found = torch.stack([positions[index + 1] for index in kept], 1)
                stats = {"step_size": torch.stack([sizes[index] for index in kept], 1)}
                yield Progress(good * chains, slice(None), done // thinning, found, stats)
            elif good:
                yield Progress(
                    good * chains,
                    slice(None),
                    done // thinning,
                    self._noise[:0].transpose(0, 1),
                    {},
                )
            if error:
                raise error
            done += good

    def _next_block(self, most: int) -> tuple[Sequence[Tensor], list[tuple[Tensor, ...]]]:
        """Step sizes and random inputs for some steps, up to the next tuning."""
        first, chains = self._steps_taken, len(self.position)
        if self._tunings and self._tunings[0] == first:
            self._tuned = self._tuner(self.position, self._tuned, first < self._descent_steps)
            del self._tunings[0]
        offset = first % len(self._noise)
        if offset == 0:
            self._noise.normal_(generator=self._generator)
            fresh = self._potential.draw_batches(self._noise.shape[:2], self._generator)
            for batches, rows in zip(self._batches, fresh, strict=True):
                batches.copy_(rows)
        length = min(most, len(self._noise) - offset, *(step - first for step in self._tunings[:1]))
        inputs = self._random_inputs[offset : offset + length]
        if callable(self._schedule):
            rates = [checks.positive("step_size", self._schedule(first + i)) for i in range(length)]
            return self.position.new_tensor(rates)[:, None].repeat(1, chains).unbind(), inputs
        size = (
            self._tuned
            if self._schedule is None
            else self.position.new_full((chains,), self._schedule)
        )
        assert size is not None
        return [size] * length, inputs

    def _count_good_steps(
        self, positions: list[Tensor], values: list[Tensor], inputs: list[tuple[Tensor, ...]]
    ) -> tuple[int, NonFiniteError | None]:
        # A non-finite position stays so, which makes the last one enough to look at.
        if math.isfinite(torch.stack(values).mul(0).sum() + positions[-1].mul(0).sum()):
            return len(values), None
        bad = next(
            index
            for index, value in enumerate(values)
            if not (value.isfinite().all() and positions[index + 1].isfinite().all())
        )
        site, what = self._potential.blame(positions[bad], *inputs[bad][1:])
        step = self._steps_taken + bad
        error = NonFiniteError(
            f"SGLD diverged at step {step}: the {what} of site {site!r} is non-finite or "
            "overflows. Try a smaller step_size, or standardise the data. The draws before this "
            "step are kept.",
            step,
            site,
        )
        return bad if values[bad].isfinite().all() else max(bad - 1, 0), error


def _tuning_steps(warmup_steps: int) -> list[int]:
    """Often at first, when the curvature changes fastest, then evenly until warm-up ends."""
    gap = max(warmup_steps // _EVEN_TUNINGS, 20)
    early = (10 * 2**power for power in range(gap.bit_length()))
    return sorted(
        {0, *(s for s in early if s < min(gap, warmup_steps)), *range(warmup_steps, 0, -gap)}
    )
