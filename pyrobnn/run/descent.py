"""Gradient descent on several flat vectors at once: an ensemble's members, or chains' starts."""

import itertools
import math
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pyrobnn.core.randomness import forked_random_state
from pyrobnn.core.snapshot import Names
from pyrobnn.engine.backends import Tensors
from pyrobnn.engine.program import CompileMode, Program
from pyrobnn.engine.states import States
from pyrobnn.errors import NonFiniteError
from pyrobnn.run import optimisers
from pyrobnn.run.driver import Driver
from pyrobnn.run.method import Block, PureMethod, block_length
from pyrobnn.run.options import Options
from pyrobnn.target.feed import Batch, Stream
from pyrobnn.target.layout import Layout
from pyrobnn.target.potential import Potential

_MEMORY, _SQUARE_MEMORY, _EPSILON = 0.9, 0.999, 1e-9
# A dead unit's weights decay into subnormal numbers, which some processors multiply very slowly.
_NEGLIGIBLE = 1e-18
_LONGEST_BLOCK = 32  # a step on many rows is slow, and the progress bar waits for the block

# From positions, buffers and a batch: the losses, the direction to move against, and new buffers.
Gradient = Callable[[Tensor, Tensors, Batch], Tensors]


class DescentState(NamedTuple):
    """Everything has a leading axis of members."""

    position: Tensor
    loss: Tensor  # before the last step, on its batch
    mean: Tensor  # of the gradient
    square: Tensor
    buffers: Tensors


class Descent(PureMethod[DescentState]):
    """Adam, whose rate falls from `rate` to zero along a cosine in `steps` steps."""

    saved: Names = ("losses", "batches")
    advice = "Lower the learning rate, or standardise the data."

    def __init__(
        self,
        name: str,
        program: Program,
        layout: Layout,
        gradient: Gradient,
        batches: Stream,
        start: tuple[Tensor, Tensors],
        steps: int,
        rate: float,
    ) -> None:
        self.name, self.program, self.layout = name, program, layout
        self.gradient, self.batches = gradient, batches
        position = start[0].clone(memory_format=torch.contiguous_format)
        zeros = [
            position.new_zeros(len(position)),
            torch.zeros_like(position),
            torch.zeros_like(position),
        ]
        self.state = self.named([position, *zeros, *start[1]])
        self.rates, self.losses = _adam_rates(steps, rate).to(position), position[:, :0].T

    def losses_in(self, epochs: int) -> int:
        feed = self.batches.feed
        return feed.steps_in(epochs) if feed else epochs

    def inputs(self, first: int, most: int) -> tuple[int, Iterable[Tensors]]:
        if batch := self.batches.ragged_batch():
            most = 1  # the steps of a block must have one shape
        batch = batch or next(self.batches)
        state, batches = self.state, itertools.chain([batch], self.batches)
        if not first:  # a fault of the model is an error, not a reason to run eagerly
            with forked_random_state():
                self.gradient(state.position, state.buffers, batch)
        count = min(most, _LONGEST_BLOCK, block_length(state.position.numel()))
        rates = self.rates[first : first + count]
        return count, ((rate, *batch) for rate, batch in zip(rates, batches, strict=False))

    def apply(self, state: DescentState, *inputs: Tensor) -> DescentState:
        rate, *batch = inputs
        loss, direction, *buffers = self.gradient(state.position, state.buffers, tuple(batch))
        return self.update(state._replace(loss=loss, buffers=buffers), direction, rate)

    def update(self, state: DescentState, direction: Tensor, rate: Tensor) -> DescentState:
        settings = rate, 1 - _MEMORY, 1 - _SQUARE_MEMORY, _EPSILON
        moved, mean, square = optimisers.adam(
            state.position, direction, state.mean, state.square, *settings
        )
        return state._replace(position=F.hardshrink(moved, _NEGLIGIBLE), mean=mean, square=square)

    def flat(self, state: DescentState) -> Tensors:
        return (*state[:-1], *state.buffers)

    def named(self, tensors: Tensors) -> DescentState:
        position, loss, mean, square, *buffers = tensors
        return DescentState(position, loss, mean, square, buffers)

    def checked(self, state: DescentState) -> Tensors:
        return state.loss, state.position, state.mean, state.square

    def observe(self, first: int, states: States[DescentState]) -> Block:
        if len(self.losses) < len(self.rates):
            self.losses = F.pad(self.losses, (0, 0, 0, len(self.rates) - len(self.losses)))
        losses = self.losses[first : self.steps_taken] = states.stacked(attrgetter("loss"))
        return Block(losses.mean(1).tolist())

    def learned(self) -> dict[str, Tensor]:
        buffers = {f"buffer {index}": buffer for index, buffer in enumerate(self.state.buffers)}
        return {"position": self.state.position, **buffers}

    def failure(self, state: DescentState, inputs: Tensors) -> NonFiniteError:
        is_finite = [t.reshape(len(t), -1).isfinite().all(1) for t in self.checked(state)]
        member = int(torch.stack(is_finite).all(0).int().argmin())
        direction = self.gradient(self.state.position, self.state.buffers, tuple(inputs[1:]))[1]
        site = self.layout.first_non_finite(direction[member].square())
        cause = f"the gradient of {site!r}" if site else "the loss"
        return NonFiniteError(
            f"{self.name} failed at step {self.steps_taken}: {cause} is non-finite in member "
            f"{member}. {self.advice}",
            self.steps_taken,
            site,
        )


def _adam_rates(steps: int, rate: float) -> Tensor:
    """A cosine decay from `rate`, with Adam's correction for its start at zero."""
    done = torch.arange(steps, dtype=torch.float64, device="cpu")
    rates = rate * (1 + (math.pi * done / steps).cos()) / 2
    return rates * ((1 - _SQUARE_MEMORY ** (done + 1)).sqrt() / (1 - _MEMORY ** (done + 1)))


def find_mode(
    potential: Potential, start: Tensor, compile: CompileMode, steps: int = 1000, rate: float = 0.02
) -> Tensor:
    """A mode of the unconstrained density, from each row of `start`."""

    def gradient(position: Tensor, buffers: Tensors, batch: Batch) -> Tensors:
        return potential.value_and_gradient(position, *batch)

    name, batches = "The search for a mode", Stream(potential.feed, len(start), independent=True)
    program = Program(name, potential.roots, compile and "auto", blocks_handlers=True)
    descent = Descent(name, program, potential.layout, gradient, batches, (start, ()), steps, rate)
    descent.advice = "Start the chains another way."
    Driver(descent, Options(progress=False)).run(steps)
    return descent.state.position
