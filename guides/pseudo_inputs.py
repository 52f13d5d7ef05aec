"""The arguments on which a guide runs its model: a few learned rows in place of the data."""

from collections.abc import Collection

import torch
from torch import Tensor

from pyrobnn.core import data
from pyrobnn.core.calls import Call
from pyrobnn.core.devices import widened
from pyrobnn.guides.factorised import Read
from pyrobnn.target.minibatch import Rows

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
        self._fixed: dict[str, Tensor] = {}
        if count is None:
            return
        rows, whole = Rows(call), _tensors(call)
        self._call = rows.take(torch.arange(count) * rows.count // count)
        for path, value in _tensors(self._call).items():
            if rows.lengths.get(path) != rows.count:
                continue
            if not value.is_floating_point():
                self.starts[f"pseudo_inputs.{path}"] = widened(value)
                continue
            low, high = _extent(whole[path])
            start = torch.where(value.isfinite(), value.detach(), low)
            if count > rows.count:  # rows that repeat would get equal gradients, and never part
                width = torch.where(high > low, high - low, 1)
                start = start + _JITTER * width * torch.randn_like(start)
                start = torch.where(high > low, start.clamp(low, high), start)
            self.starts[f"pseudo_inputs.{path}"] = start
            self.starts[f"input_range.{path}"] = torch.stack([low, high])
            self.learned.add(path)
            self._fixed[path] = torch.where(value.isfinite(), value.detach(), low)

    def keep_only(self, paths: Collection[str]) -> None:
        """The others keep their first values, which may be indices held as real numbers."""
        for path in self.learned - set(paths):
            del self.starts[f"input_range.{path}"]
            self.starts[f"pseudo_inputs.{path}"] = self._fixed[path]
        self.learned, self._fixed = set(paths), {}

    def widen(self, call: Call, read: Read) -> None:
        """Let the pseudo inputs go wherever these rows are. A mixture's have a leading axis."""
        for path, rows in _tensors(call).items():
            if path not in self.learned or not len(rows):
                continue
            if rows.shape[1:] == self.starts[f"pseudo_inputs.{path}"].shape[1:]:
                low, high = read(f"input_range.{path}").data.unbind(-rows.dim())
                least, most = _extent(rows)
                low.copy_(low.minimum(least))
                high.copy_(high.maximum(most))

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


def _extent(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Of each column's finite entries; 0 where there is none."""
    rows = rows.detach()
    low = rows.nan_to_num(torch.inf, torch.inf, torch.inf).amin(0)
    high = rows.nan_to_num(-torch.inf, -torch.inf, -torch.inf).amax(0)
    return low.nan_to_num(0, 0), high.nan_to_num(0, 0, 0)


def _tensors(call: Call) -> dict[str, Tensor]:
    return {path: t for name, value in call.items() for path, t in data.named_tensors(value, name)}
