"""Finding a mode of a model's unconstrained density."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from pyrobnn.engine.program import CompileMode, Program
from pyrobnn.errors import NonFiniteError
from pyrobnn.target.potential import Potential

_MEMORY, _SQUARE_MEMORY = 0.9, 0.999
# A dead unit's weights decay into subnormal numbers, which some processors multiply very slowly.
_NEGLIGIBLE = 1e-18


def adam(
    position: Tensor, gradient: Tensor, size: Tensor, mean: Tensor, square: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    mean, square = mean.lerp(gradient, 1 - _MEMORY), square.lerp(gradient**2, 1 - _SQUARE_MEMORY)
    moved = position - size * mean / (square.sqrt() + 1e-9)
    return F.hardshrink(moved, _NEGLIGIBLE), mean, square


def adam_sizes(steps: int, rate: float) -> Tensor:
    """A cosine decay from `rate`, with Adam's correction for its start at zero."""
    done = torch.arange(steps, dtype=torch.float64, device="cpu")
    sizes = rate * (1 + (math.pi * done / steps).cos()) / 2
    return sizes * ((1 - _SQUARE_MEMORY ** (done + 1)).sqrt() / (1 - _MEMORY ** (done + 1)))


def find_mode(
    potential: Potential, start: Tensor, compile: CompileMode, steps: int = 1000, rate: float = 0.02
) -> Tensor:
    """Adam with a cosine decay, from each row of `start`."""

    def update(
        position: Tensor, mean: Tensor, square: Tensor, size: Tensor, *batch: Tensor
    ) -> tuple[Tensor, ...]:
        value, gradient = potential.value_and_gradient(position, *batch)
        check = (0 * value).sum() + (0 * gradient).sum()
        return *adam(position, gradient, size, mean, square), check

    state = [start.contiguous(), start.new_zeros(start.shape), start.new_zeros(start.shape)]
    program = Program(
        "The search for a mode", potential.roots, compile and "auto", blocks_handlers=True
    )
    for step, size in enumerate(adam_sizes(steps, rate).to(start)):
        batch = potential.draw_batches((len(start),))
        position, arguments = state[0], [*state, size, *batch]
        fast = program.prepare(update, arguments, upcoming=steps - step)
        *state, check = (fast or update)(*arguments)
        if check:
            site, what = potential.blame(position, *batch)
            raise NonFiniteError(
                f"The search for a mode failed at step {step}: the {what} of {site!r} is "
                "non-finite. Start the chains another way.",
                step,
                site,
            )
    return state[0]
