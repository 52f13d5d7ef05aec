"""Noticing, at every step, that a Python value behind a recorded graph has changed."""

import random
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from operator import attrgetter, getitem, is_
from typing import Any

import numpy as np
import torch

from pyrobnn.engine.reachable import CELL, TABLES, Slot, Walk

_LARGEST_COMPARED_ARRAY = 2**14  # entries
# Each read of these gives another value, and nothing shows it from outside.
_STREAMS = (Iterator, np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_cell_contents = attrgetter("cell_contents")


class Watch:
    """The present contents of every place that `roots` can read."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._roots = list(roots)  # held, since callers know some of them by `id`
        walk = Walk(self._roots)
        slots = walk.slots
        slots = list({(id(s.holder), s.key): s for s in slots}.values())
        self._items = [s for s in slots if s.key is not CELL and not isinstance(s.holder, tuple)]
        # torch never replaces a module's tables, so their contents are enough to watch.
        self._items = [s for s in self._items if s.key not in TABLES]
        self._cells = [s for s in slots if s.key is CELL]
        self._sized = [s for s in slots if isinstance(s.value, dict | list | deque)]
        self._sized += walk.namespaces
        self._sets = [(s, set(s.value)) for s in slots if isinstance(s.value, set)]
        self.stream = next((s.path for s in slots if isinstance(s.value, _STREAMS)), None)
        self._arrays = [s for s in slots if _is_small_array(s.value)]
        # Parallel lists let `map` compare everything without a Python-level loop.
        self._holders = [s.holder for s in self._items]
        self._keys = [s.key for s in self._items]
        self._values = [s.value for s in self._items]
        self._containers = [s.value for s in self._sized]
        self._lengths = list(map(len, self._containers))
        self._bytes = [_contents(s.value) for s in self._arrays]

    def changed(self) -> str | None:
        """The path to a value that is no longer what it was, if there is one."""
        if list(map(len, self._containers)) != self._lengths:
            pairs = zip(self._sized, self._lengths, strict=True)
            return next(slot.path for slot, length in pairs if len(slot.value) != length)
        try:
            same = all(map(is_, map(getitem, self._holders, self._keys), self._values))
        except LookupError:
            same = False
        for slot in self._cells if same else self._cells + self._items:
            if not _holds_equal_value(slot):
                return slot.path
        for slot, contents in zip(self._arrays, self._bytes, strict=True):
            if _contents(slot.value) != contents:
                return slot.path
        for slot, members in self._sets:
            if slot.value != members:
                return slot.path
        return None

    def restore(self) -> None:
        """Take back the assignments and appends of a run that was only a dry run."""
        for container, length in zip(self._containers, self._lengths, strict=True):
            if isinstance(container, list):
                del container[length:]
        for slot in self._cells:
            slot.holder.cell_contents = slot.value
        for slot in self._items:
            if hasattr(slot.holder, "__setitem__") and not _holds_equal_value(slot):
                with suppress(LookupError):
                    slot.holder[slot.key] = slot.value


def _is_small_array(value: Any) -> bool:
    """NumPy's, or a pandas table or column. Larger ones are left to the audits."""
    is_array = isinstance(value, np.ndarray) or type(value).__module__.startswith("pandas")
    return is_array and hasattr(value, "__array__") and value.size <= _LARGEST_COMPARED_ARRAY


def _contents(array: Any) -> Any:
    values = np.asarray(array)
    return repr(values.tolist()) if values.dtype == object else values.tobytes()


def _holds_equal_value(slot: Slot) -> bool:
    try:
        now = _cell_contents(slot.holder) if slot.key is CELL else slot.holder[slot.key]
    except (LookupError, ValueError):
        return False
    is_plain = type(now) is type(slot.value) and isinstance(now, int | float | str)
    return now is slot.value or (is_plain and now == slot.value)
