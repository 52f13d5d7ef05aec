"""Several SVI steps in one call of native code.

A block follows an ordinary step, which has checked that the compiled code is current, and repeats
it on other batches of the same shape. It draws the random numbers that ordinary steps would.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyrobnn.core.calls import Call
from pyrobnn.native.executable import Alike
from pyrobnn.run.method import block_length
from pyrobnn.svi.defaults import steps_until_new_rates
from pyrobnn.svi.stepper import Stepper
from pyrobnn.target.minibatch import ScaleData

_Controls = tuple[tuple[float, ...], list[float]]  # a step's, and those of them that anneal


def repeat_step(
    svi: Stepper,
    call: Call,
    scale: ScaleData | None,
    rows: Iterable[Tensor],
    take: Callable[[Tensor], Call] | None,
    most: int,
) -> list[float]:
    """The losses of up to `most` steps like the last, which was on `call`.

    `take` gives the call for some `rows`; without it, every step is on `call`.
    """
    compiled = svi.last_compiled
    if compiled is None or not compiled.applies_all or (backend := svi.program.c_backend) is None:
        return []
    graph, example = backend.graph, call.flatten().tensors
    elements = graph.noise_elements + sum(tensor.numel() for tensor in example if take)
    limits = block_length(elements + 1), backend.executable.steps_between_interrupts
    pauses = steps_until_new_rates(svi.optim, svi.steps_taken), svi.steps_until_notice()
    controls = _controls_ahead(svi, min(most, *limits, *pauses), compiled.phase)
    drawn = [(own, [*graph.noise(i)]) for i, own in enumerate(islice(rows, len(controls)))]
    if not drawn:
        return []
    indices, noise = zip(*drawn, strict=True)
    coefficients = [compiled.fused.coefficients_ahead(len(drawn))] if compiled.fused else []
    numbers = np.hstack(
        [np.array([own for own, _ in controls[: len(drawn)]], float), *coefficients]
    )
    batches = _batches(example, take(torch.cat(indices)) if take else call, len(drawn))
    columns: list[Any] = [
        torch.from_numpy(numbers),
        *batches,
        *map(Alike, zip(*noise, strict=True)),
    ]
    found = backend.run((), columns, stops_at_nan=True)
    losses: list[float] = found.columns[0].tolist()
    if compiled.fused:
        compiled.fused.commit(len(losses))
    svi.program.count(len(losses))
    svi.count_steps(losses, [annealing for _, annealing in controls])
    # From a step that failed on, Python takes over, and says what is wrong.
    return losses + [
        svi.step_on(take(own) if take else call, scale) for own in indices[len(losses) :]
    ]


def _batches(example: Sequence[Tensor], joined: Call, count: int) -> Iterator[Tensor]:
    for one, every in zip(example, joined.flatten().tensors, strict=True):
        yield (every.expand if every.shape == one.shape else every.reshape)(count, *one.shape)


def _controls_ahead(svi: Stepper, count: int, phase: object) -> list[_Controls]:
    """Of the coming steps, for as long as they do the same work."""
    if svi.has_fixed_controls():
        return [(svi.controls(), svi.annealing())] * count
    found, step, taken = list[_Controls](), svi.step_number, svi.steps_taken
    try:
        with suppress(Exception):  # the step at which a schedule fails will say so
            while len(found) < count and svi.phase(controls := svi.controls()) == phase:
                found.append((controls, svi.annealing()))
                svi.step_number, svi.steps_taken = step + len(found), taken + len(found)
    finally:
        svi.step_number, svi.steps_taken = step, taken
    return found
