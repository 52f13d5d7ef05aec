"""Seeds that leave torch's global random state alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from pyrobnn import checks


def forked_random_state() -> Any:
    """A context after which torch's generators are as they were before."""
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    return torch.random.fork_rng(devices=devices)


@contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Use `seed` inside the block only; with `None`, go on with the global random state."""
    if seed is None:
        yield
        return
    with forked_random_state():
        torch.default_generator.manual_seed(checks.count("seed", seed, minimum=0))
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(seed)
        yield


def spawn_generator(device: torch.device) -> torch.Generator:
    """A stream of its own, seeded from the global one."""
    return torch.Generator(device).manual_seed(int(torch.randint(2**62, ())))
