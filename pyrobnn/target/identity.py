"""Whether two runs, resumed or side by side, have the same data and the same density."""

import zlib
from typing import Any

import torch
from torch import Tensor

from pyrobnn.core.processes import Processes, checksum
from pyrobnn.core.randomness import forked_random_state, seeded
from pyrobnn.target.feed import LoaderFeed
from pyrobnn.target.loaders import row_sampler
from pyrobnn.target.potential import Potential


def description(potential: Potential, start: Tensor) -> dict[str, Any]:
    batches = potential.feed
    sums: Any
    if isinstance(batches, LoaderFeed):
        first, second = (_unordered_checksums(batches, seed) for seed in (0, 1))
        # What a loader augments differs from pass to pass, and cannot be compared.
        sums = [a if a == b else None for a, b in zip(first, second, strict=True)]
        if getattr(row_sampler(batches.loader), "num_replicas", 1) > 1:
            sums = None
    else:
        sums = checksum(*potential.call.flatten().tensors)
    return {
        "the latent sites": [
            [name, list(shape)] for name, shape in potential.layout.shapes.items()
        ],
        "the number format": [str(start.dtype), start.device.type],
        "the rows and the batch size": batches and [batches.count, batches.size],
        "the data's checksum": sums,
    }


def repeatable_value(potential: Potential, start: Tensor, batch: list[Tensor]) -> Tensor | None:
    """The potential at the first start, unless it is random beyond the reach of torch's seed."""
    results, free = [], potential.layout.split(start[0, : potential.layout.size])
    for _ in range(2):
        with seeded(0), torch.no_grad():
            results.append(potential.value_at(free, tuple(batch)).cpu())
    return results[0] if results[0].equal(results[1]) else None


def is_same_value(first: Tensor | None, second: Tensor | None) -> bool:
    return first is None or second is None or torch.allclose(first, second, rtol=1e-5, atol=1e-4)


def first_rows(potential: Potential) -> list[Tensor]:
    with seeded(0):
        return [part[:64] for part in next(potential.feed.one_pass())] if potential.feed else []


@forked_random_state()
def agree(processes: Processes, potential: Potential) -> None:
    """Give all processes the first one's network, and refuse other data or another density."""
    if not processes.split:
        return
    processes.adopt(potential.frozen.tensors)
    layout, device = potential.layout, potential.device
    own = layout.unconstrain(potential.structure.starts())
    start = layout.flatten(own)[None] if own else torch.zeros(1, 0)
    for what, value in description(potential, start).items():
        processes.require_same(what, value)
    start, *batch = (t.to(device) for t in processes.of_first([start, *first_rows(potential)]))
    first, *others = processes.gathered(repeatable_value(potential, start, batch))
    if not all(is_same_value(first, other) for other in others):
        raise ValueError("The processes have different models: their densities differ.")


def _unordered_checksums(batches: LoaderFeed, seed: int) -> list[int]:
    """For each tensor of a batch, over one pass."""

    def total(part: Tensor) -> int:
        rows = part.reshape(len(part), -1).contiguous().cpu().view(torch.uint8).numpy()
        return sum(map(zlib.crc32, rows))

    with seeded(seed):
        totals = [list(map(total, batch)) for batch in batches.one_pass()]
    return list(map(sum, zip(*totals, strict=True)))
