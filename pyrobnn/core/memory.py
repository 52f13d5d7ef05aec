"""Refusing, before the work, a result that the memory cannot hold."""

import psutil
import torch

FEWER = "Pass a smaller num_samples, or fewer rows at a time."
_WORTH_ASKING = 2**28  # bytes
_WORKING_COPIES = 3  # a result is joined, and then read through temporaries of its own size


def require_memory(size: int, device: torch.device, what: str, advice: str = FEWER) -> None:
    """`size` is that of the result in bytes."""
    if size < _WORTH_ASKING:
        return
    needed = _WORKING_COPIES * size
    try:
        torch.empty(needed, dtype=torch.uint8, device=device)  # meets a limit, and touches nothing
        fits = device.type != "cpu" or needed <= psutil.virtual_memory().available
    except RuntimeError:
        fits = False
    if not fits:
        raise MemoryError(
            f"{what} would need {needed / 2**30:,.1f} GiB, which is more than is free. {advice}"
        )
