"""Visiting every row of a plate that draws a subsample of its own.

Pyro holds such a plate to its `subsample_size`, so the rows are visited in blocks of that size.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyrobnn.core.data import flattened
from pyrobnn.primitives import sites
from pyrobnn.primitives.sites import Site

Indices = Mapping[str, Tensor]  # by the name of their plate
Axes = Mapping[str, int]  # likewise: where a tensor has each plate


class ChosenRows(Messenger):
    """Gives each plate that would draw a subsample the `chosen` rows, or else its first block."""

    def __init__(self, chosen: Indices | None = None) -> None:
        super().__init__()
        self._chosen = chosen or {}
        self.indices: dict[str, Tensor] = {}  # of every plate
        self.blocks: dict[str, Tensor] = {}  # (blocks, rows); the last one wraps around
        self.sizes: dict[str, int] = {}
        self.cut_by_hand: list[str] = []  # the plates that were given some of their rows

    def _pyro_sample(self, msg: Site) -> None:
        if not site_is_subsample(msg):
            return
        name, size, batch = msg["name"], msg["fn"].size, msg["fn"].subsample_size
        if msg["value"] is not None:
            self.cut_by_hand += [name] * (len(msg["value"]) != size)
        elif batch is not None and batch != size:
            self.blocks[name], self.sizes[name] = _blocks(size, batch, msg["fn"].device), size
            msg["value"] = self._chosen.get(name, self.blocks[name][0])

    def renew_blocks(self) -> None:
        for name, old in self.blocks.items():
            self.blocks[name] = _blocks(self.sizes[name], old.shape[1], old.device)

    def _pyro_post_sample(self, msg: Site) -> None:
        if site_is_subsample(msg):
            self.indices[msg["name"]] = msg["value"]

    def _pyro_post_subsample(self, msg: Site) -> None:
        """A plate does not cut data that have fewer rows than a block."""
        event_dim = msg["kwargs"].get("event_dim")
        for frame in msg["cond_indep_stack"] if event_dim is not None else ():
            axis, value = (frame.dim or 0) - event_dim, msg["value"]
            if frame.size > frame.full_size and value.shape[axis:][:1] == (frame.full_size,):
                msg["value"] = value.index_select(axis, self.indices[frame.name])

    def cut(self, value: Tensor, site: Site) -> Tensor:
        """The present rows of a `value` that covers the site's whole plates."""
        value = value.reshape(whole_shape(site))
        for frame in subsampled_frames(site):
            index = torch.as_tensor(self.indices[frame.name], device=value.device)
            value = value.index_select(frame.dim - site["fn"].event_dim, index)
        return value


def _blocks(size: int, batch: int, device: Any) -> Tensor:
    places = torch.arange(-(-size // batch) * batch, device=device)
    return (places % size if size % batch else places).reshape(-1, batch)


class IndexReaders(TorchFunctionMode):
    """Finds the plates whose rows the model looks at. Any other only scales a given batch."""

    def __init__(self, plates: ChosenRows) -> None:
        super().__init__()
        self._indices = plates.indices
        self.read: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ not in ("__len__", "__get__", "size", "dim"):
            operands = set(map(id, flattened((*args, *(kwargs or {}).values()))))
            self.read |= {name for name, rows in self._indices.items() if id(rows) in operands}
        return func(*args, **(kwargs or {}))


def subsampled_frames(site: Site) -> list[Any]:
    frames = site["cond_indep_stack"]
    return [f for f in frames if f.vectorized and f.full_size not in (None, f.size)]


def whole_shape(site: Site) -> torch.Size:
    """The shape that the site's value would have without subsampling."""
    shape = list(sites.plain_shape(site))
    for frame in subsampled_frames(site):
        shape[frame.dim - site["fn"].event_dim] = frame.full_size
    return torch.Size(shape)


def over_all_rows(
    function: Callable[[Indices], Mapping[Any, Tensor]],
    plates: ChosenRows,
    axes: Mapping[Any, Axes],
    mapper: Callable[[Any, Any], Any],
    chosen: Indices | None = None,
) -> Mapping[Hashable, Tensor]:
    """What `function` gives for all the blocks of `plates`, joined along each result's `axes`."""
    chosen = chosen or {}
    name = next((name for name in plates.blocks if name not in chosen), None)
    if name is None:
        return function(chosen)
    results = mapper(
        lambda rows: over_all_rows(function, plates, axes, mapper, {**chosen, name: rows}),
        plates.blocks[name],
    )

    def joined(blocks: Tensor, axis: int | None) -> Tensor:
        if axis is None:
            return blocks[0]
        axis %= blocks.dim() - 1
        return blocks.movedim(0, axis).flatten(axis, axis + 1).narrow(axis, 0, plates.sizes[name])

    return {key: joined(blocks, axes[key].get(name)) for key, blocks in results.items()}


def plate_axes(site: Site) -> dict[str, int]:
    """Where the site's value has each of its plates, counted from the left."""
    depth = sites.batch_depth(site)
    return {f.name: depth + f.dim for f in site["cond_indep_stack"] if f.vectorized}


def moving_axis(value: Tensor, shifted: Tensor, size: int, is_in_plate: bool) -> int | None:
    """The axis of `value` that follows a block of `size`, given its value one row further on."""
    if not is_in_plate and torch.allclose(value, shifted, equal_nan=True):
        return None
    fitting = [axis for axis, length in enumerate(value.shape) if length == size]
    moves = (
        axis
        for axis in fitting
        if torch.allclose(value.narrow(axis, 1, size - 1), shifted.narrow(axis, 0, size - 1), 1e-3)
    )
    return next(moves, fitting[0] if fitting else None)
