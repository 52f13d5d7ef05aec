"""Seeds that leave torch's global random state alone."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from pyrobnn.core import checks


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


class RandomState:
    """A private state of torch's global generators, seeded from them, and of other `generators`."""

    def __init__(self, seed: int | None = None, generators: Sequence[torch.Generator] = ()) -> None:
        on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        self._generators = {
            "global": torch.default_generator,
            **{f"cuda {index}": generator for index, generator in enumerate(on_gpus)},
            **{f"given {index}": generator for index, generator in enumerate(generators)},
        }
        with seeded(int(torch.randint(2**62, ())) if seed is None else seed):
            self.states = self.present()

    def present(self) -> dict[str, Tensor]:
        return {name: generator.get_state() for name, generator in self._generators.items()}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Go on from `states` inside the block, and from where the generators were after it."""
        outside = self.present()
        self.switch_to(self.states)
        try:
            yield
        finally:
            self.states = self.present()
            self.switch_to(outside)

    def switch_to(self, states: Mapping[str, Tensor]) -> None:
        for name in states.keys() & self._generators.keys():
            self._generators[name].set_state(states[name])
