"""The state of a running method as plain data, from which it goes on exactly as it would have."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

Names = tuple[str, ...]


class Resumable:
    """Each class lists, in `saved`, those of its own attributes that change as it runs.

    The names are part of the checkpoint format.
    """

    saved: Names = ()

    def restored(self) -> None:
        """Rebuild whatever follows from the saved attributes."""


def _saved_names(value: Resumable) -> list[str]:
    return [name for kind in type(value).__mro__[::-1] for name in vars(kind).get("saved", ())]


def capture(value: Any) -> Any:
    """Dicts and lists of numbers, strings and copied tensors."""
    if isinstance(value, Resumable):
        return {name: capture(getattr(value, name)) for name in _saved_names(value)}
    if isinstance(value, torch.Generator):
        return value.get_state()
    value = value._asdict() if hasattr(value, "_fields") else value
    if isinstance(value, Mapping):
        return {name: capture(item) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return [capture(item) for item in value]
    return (
        value.clone(memory_format=torch.contiguous_format) if isinstance(value, Tensor) else value
    )


def restore(present: Any, captured: Any) -> Any:
    """What `present` should now be. Objects and tensors change in place, so aliases follow."""
    if isinstance(present, Resumable):
        for name in _saved_names(present):
            setattr(present, name, restore(getattr(present, name), captured[name]))
        present.restored()
        return present
    if isinstance(present, torch.Generator):
        return present.set_state(captured)
    if isinstance(present, Tensor):
        return present.copy_(captured) if present.shape == captured.shape else captured.to(present)
    if isinstance(present, tuple | list):
        if isinstance(captured, Mapping):
            if list(captured) != list(fields := getattr(present, "_fields", ())):
                raise ValueError(
                    f"The checkpoint's state has {list(captured)}, not {list(fields)}."
                )
            captured = captured.values()
        items = [restore(*pair) for pair in zip(present, captured, strict=True)]
        return type(present)(*items) if hasattr(present, "_fields") else type(present)(items)
    return captured
