"""Seeds that leave torch's global random state alone."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from pyro.poutine.runtime import am_i_wrapped
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.threads import exclusive


class _OfAccelerator:
    """A device's default generator, which not every kind of device hands out."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, torch.get_device_module(device)

    def get_state(self) -> Any:
        return self._module.get_rng_state(self._device)

    def set_state(self, state: Tensor) -> None:
        self._module.set_rng_state(state, self._device)

    def manual_seed(self, seed: int) -> None:
        self.set_state(torch.Generator(self._device).manual_seed(seed).get_state())


def _global_generators() -> dict[str, Any]:
    found: dict[str, Any] = {"global": torch.default_generator}
    if kind := torch.accelerator.current_accelerator():
        module = torch.get_device_module(kind)
        # Asking for its state would start a GPU that nobody uses. MPS needs no start.
        if getattr(module, "is_initialized", module.is_available)():
            for index in range(module.device_count()):
                found[f"{kind.type} {index}"] = _OfAccelerator(torch.device(kind.type, index))
    return found


def global_states() -> dict[str, Tensor]:
    """Of the CPU's generator and the accelerator's, for `restore`."""
    return {name: generator.get_state() for name, generator in _global_generators().items()}


def restore(states: Mapping[str, Tensor], generators: Mapping[str, Any] | None = None) -> None:
    for name, generator in (generators or _global_generators()).items():
        if name in states:
            generator.set_state(states[name])


@contextmanager
def forked_random_state() -> Iterator[None]:
    """A context after which torch's generators are as they were before."""
    with exclusive:
        before = global_states()
        try:
            yield
        finally:
            restore(before)


@contextmanager
def giving_way() -> Iterator[None]:
    """Inside, other threads may run Pyro. The random numbers that they use are given back."""
    if am_i_wrapped():  # their models would meet this thread's handlers
        yield
        return
    before, loans = global_states(), exclusive.loans
    try:
        with exclusive.lent():
            yield
    finally:
        if exclusive.loans != loans:
            restore(before)


@contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Use `seed` inside the block only; with `None`, go on with the global random state."""
    if seed is None:
        with exclusive:
            yield
        return
    with forked_random_state():
        for generator in _global_generators().values():
            generator.manual_seed(checks.count("seed", seed, minimum=0))
        yield


def spawn_generator(device: torch.device, seeds: torch.Generator | None = None) -> torch.Generator:
    """A stream of its own, seeded from `seeds` or the global one."""
    return torch.Generator(device).manual_seed(random_integer(2**62, seeds))


def random_integer(bound: int, seeds: torch.Generator | None = None) -> int:
    return int(torch.randint(bound, (), generator=seeds, device=getattr(seeds, "device", None)))


class RandomState:
    """A private state of torch's global generators, seeded from them, and of other `generators`."""

    def __init__(self, seed: int | None = None, generators: Sequence[torch.Generator] = ()) -> None:
        given = {f"given {index}": generator for index, generator in enumerate(generators)}
        self._generators = _global_generators() | given
        with seeded(int(torch.randint(2**62, ())) if seed is None else seed):
            self.states = self.present()

    def present(self) -> dict[str, Tensor]:
        return {name: generator.get_state() for name, generator in self._generators.items()}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Go on from `states` inside the block, and from where the generators were after it."""
        with exclusive:
            outside = self.present()
            self.switch_to(self.states)
            try:
                yield
            finally:
                self.states = self.present()
                self.switch_to(outside)

    def switch_to(self, states: Mapping[str, Tensor]) -> None:
        restore(states, self._generators)
