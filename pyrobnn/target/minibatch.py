"""Cutting a call's data into batches, and scaling the likelihood to the whole data set."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from pyrobnn.core import checks, data
from pyrobnn.core.calls import Call, Model
from pyrobnn.core.randomness import forked_random_state
from pyrobnn.engine.torch_private import is_mapped
from pyrobnn.errors import warn
from pyrobnn.primitives import sites
from pyrobnn.primitives.sites import Site, plate_frame
from pyrobnn.target.structure import Structure, inspect_model


class ScaleData(Messenger):
    """Sets the scale of a plate, whatever size the model gave it."""

    def __init__(self, plate: str, scale: float) -> None:
        super().__init__()
        self.plate, self.scale = plate, scale

    def _pyro_sample(self, msg: Site) -> None:
        if plate_frame(msg, self.plate):
            msg["scale"] = _own_scale(msg, self.plate) * self.scale


class Rows:
    """The arrays of a call that have one row per observation.

    They are the arguments named by `batch_args` (names or positions), or by default all arrays
    of the commonest length.
    """

    def __init__(self, call: Call, batch_args: Sequence[str | int] | str | None = None) -> None:
        self.call = call
        self._names = [name for name, _ in call.items()]
        if batch_args is not None:
            wanted = [batch_args] if isinstance(batch_args, str) else batch_args
            self._names = [self._resolve(argument) for argument in wanted]
        self.lengths = {
            path: len(tensor)
            for name, value in call.items()
            if name in self._names
            for path, tensor in data.named_tensors(value, name)
            if tensor.dim()
        }
        if not self.lengths:
            raise ValueError(
                "Minibatches need the data as arguments, with one row per observation, or as one "
                "DataLoader."
            )
        self.count = Counter(self.lengths.values()).most_common(1)[0][0]

    def _resolve(self, argument: str | int) -> str:
        if isinstance(argument, int) and argument < len(self._names):
            return self._names[argument]
        if argument not in self._names:
            raise ValueError(f"batch_args names {argument!r}; the arguments are {self._names}.")
        return str(argument)

    def take(self, index: Any) -> Call:
        # index_select is several times faster, but `vmap` would make a slow gather of it.
        is_list = isinstance(index, Tensor) and index.dim() == 1 and not is_mapped(index)

        def cut(tensor: Tensor, path: str) -> Tensor:
            if self.lengths.get(path) != self.count:
                return tensor
            is_plain = is_list and tensor.is_cpu and tensor.layout is torch.strided
            return (
                tensor.index_select(0, index)
                if is_plain and tensor.is_contiguous()
                else tensor[index]
            )

        return self.call.map(lambda value, name: data.map_arrays(cut, value, name))

    def inspect(self, model: Model, batch_size: int, plate: str) -> Structure:
        """The model's structure on a batch, after checking that batches are sound for it."""
        try:
            structure = inspect_model(model, self.take(slice(batch_size)))
            with forked_random_state(), checks.skipped():
                larger = inspect_model(model, self.take(torch.arange(batch_size + 1) % self.count))
        except (ValueError, RuntimeError, IndexError) as error:
            if isinstance(error, ValueError) and len(set(self.lengths.values())) == 1:
                raise
            raise ValueError(
                f"The model failed on a batch: {error}\nThe arguments have lengths {self.lengths}, "
                f"and those with {self.count} rows were cut; batch_args names others. Batches need "
                "independent rows, which the nodes of a graph are not."
            ) from error
        data_frame(structure, plate)
        for name, site in sites.sample_sites(structure.trace):
            if not sites.is_deterministic(site):
                _check_follows_batch(name, site, larger.trace.nodes[name], plate)
        return structure


def _check_follows_batch(name: str, site: Site, on_more_rows: Site, plate: str) -> None:
    follows = site["value"].shape != on_more_rows["value"].shape
    if plate_frame(site, plate) is None:
        if follows:
            raise ValueError(
                f"Site {name!r} follows the batch but is outside the plate {plate!r}, so it would "
                "not be scaled to the whole data set."
            )
    elif not follows:
        raise ValueError(
            f"Site {name!r} is inside the plate {plate!r} but does not follow the batch: pass all "
            "its data as arguments."
        )
    first, second = (torch.as_tensor(_own_scale(s, plate)) for s in (site, on_more_rows))
    if first.numel() == second.numel() == 1 and not torch.allclose(first, second, rtol=1e-6):
        raise ValueError(
            f"The model scales site {name!r} by the size of its batch, so it would be scaled "
            "twice. Remove that poutine.scale, or give the plate its full size and a subsample."
        )


def _own_scale(site: Site, plate: str) -> Any:
    """The site's scale without the plate's factor."""
    return site["scale"] / sites.plate_factor(site, plate)


def data_frame(structure: Structure, plate: str) -> Any:
    """The frame of the plate that batches are scaled in."""
    frame = structure.frame(plate)
    if frame is None:
        raise ValueError(
            f"Minibatches need the observations inside a plate named {plate!r} (or name yours "
            f"with data_plate=); the model's plates are {list(structure.subsamples)}."
        )
    if structure.draws_own_subsample(plate):
        raise ValueError(
            f"The plate {plate!r} draws its own subsample, so its rows cannot be chosen for it. "
            "Leave batch_size out, or for Laplace and the bootstrap, the plate's subsample_size."
        )
    return frame


def check_declared_rows(frame: Any, rows: int) -> None:
    if frame.full_size not in (frame.size, rows):
        warn(
            f"The model declares {frame.full_size} rows (num_data), but the data have {rows}. "
            f"The likelihood is scaled to {rows}."
        )
