"""Finding a mode of a model's unconstrained density."""

import math

import torch
from torch import Tensor

from pyrobnn.engine.potential import Potential
from pyrobnn.engine.program import CompileMode, Program
from pyrobnn.errors import NonFiniteError


def find_mode(
    potential: Potential, start: Tensor, compile: CompileMode, steps: int = 1000, rate: float = 0.02
) -> Tensor:
    """Adam with a cosine decay, from each row of `start`."""
    position = start.clone()
    optimizer = torch.optim.Adam([position], lr=rate)
    program = Program("The search for a mode", potential.roots, compile and "auto")
    for step in range(steps):
        arguments = [position, *potential.draw_batches((len(position),))]
        fast = program.prepare(potential.value_and_gradient, arguments, upcoming=steps - step)
        value, position.grad = (fast or potential.value_and_gradient)(*arguments)
        if not (value.isfinite().all() and position.grad.isfinite().all()):
            site, what = potential.blame(*arguments)
            raise NonFiniteError(
                f"The search for a mode failed at step {step}: the {what} of {site!r} is "
                "non-finite. Start the chains another way.",
                step,
                site,
            )
        optimizer.param_groups[0]["lr"] = rate * (1 + math.cos(math.pi * step / steps)) / 2
        optimizer.step()
    position.grad = None
    return position
