"""The arguments on which a guide runs its model: a few learned rows in place of the data."""

from collections.abc import Collection

import torch
from torch import Tensor

from pyrobnn import data
from pyrobnn.calls import Call
from pyrobnn.engine.minibatch import Rows
from pyrobnn.guides.factorised import Read

_JITTER = 0.02  # of an input's range


class PseudoInputs:
    """The model's arguments, with `count` rows from all over its first call. Without `count`, all.

    Real numbers that reach a layer are learned. Whatever is fixed is a parameter too, though one
    without a gradient, so that every way of saving a guide keeps it.
    """

    def __init__(self, call: Call, count: int | None) -> None:
        self._call = call
        self.starts: dict[str, Tensor] = {}
        self.learned: set[str] = set()
        if count is None:
            return
        rows, whole = Rows(call), _tensors(call)
        self._call = rows.take(torch.arange(count) * rows.count // count)
        for path, value in _tensors(self._call).items():
            if rows.lengths.get(path) != rows.count:
                continue
            if not value.is_floating_point():
                self.starts[f"pseudo_inputs.{path}"] = value.double()
                continue
            low, high = whole[path].detach().aminmax(dim=0)
            # Rows that repeat would get equal gradients, and never part.
            jitter = _JITTER * (count > rows.count) * (high - low) * torch.randn_like(value)
            self.starts[f"pseudo_inputs.{path}"] = (value.detach() + jitter).clamp(low, high)
            self.starts[f"input_range.{path}"] = torch.stack([low, high])
            self.learned.add(path)

    def keep_only(self, paths: Collection[str]) -> None:
        for path in self.learned - set(paths):
            del self.starts[f"pseudo_inputs.{path}"], self.starts[f"input_range.{path}"]
        self.learned = set(paths)

    def call(self, read: Read) -> Call:
        def value(tensor: Tensor, path: str) -> Tensor:
            if f"pseudo_inputs.{path}" not in self.starts:
                return tensor
            stored = read(f"pseudo_inputs.{path}")
            if path not in self.learned:
                return stored.detach().to(tensor.dtype)
            # Beyond the range of the data, a model's log or root of an input may not exist.
            return stored.clamp(*read(f"input_range.{path}").detach())

        return self._call.map(lambda argument, name: data.map_arrays(value, argument, name))


def _tensors(call: Call) -> dict[str, Tensor]:
    return {path: t for name, value in call.items() for path, t in data.named_tensors(value, name)}
