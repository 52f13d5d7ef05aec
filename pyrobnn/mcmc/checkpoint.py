"""A folder from which a run resumes. The format is in docs/saving.md."""

import dataclasses
import hashlib
import inspect
import os
import zlib
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyrobnn.engine.batch_sources import LoaderBatches
from pyrobnn.engine.frozen import ModelState
from pyrobnn.engine.potential import Potential
from pyrobnn.kernels.base import Kernel
from pyrobnn.posterior import storage
from pyrobnn.posterior.sources import StoredDraws
from pyrobnn.randomness import seeded

FORMAT = "pyrobnn.checkpoint"
FORMAT_VERSION = 1

_TENSOR = "$tensor"
_NOT_SETTINGS = ("model", "init", "options")


class Stored(NamedTuple):
    model_state: ModelState
    start: Tensor
    run: dict[str, Any]  # where it had got to


class Checkpoint:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser()
        self.draws_path = self.folder / "draws.bin"
        self._start_path = self.folder / "start.safetensors"
        self._state_path = self.folder / "state.safetensors"
        self._origin: dict[str, Any] = {}

    def read(self, settings: Mapping[str, Any]) -> Stored | None:
        """The run that the folder holds, if any; it must have these settings."""
        if self.folder.is_file():
            raise ValueError(f"checkpoint must name a folder, but {self.folder} is a file.")
        if not self._state_path.exists():
            if self.draws_path.exists() and self.draws_path.stat().st_size:
                raise ValueError(
                    f"{self.folder} holds draws, but no {self._state_path.name} to resume from. "
                    "Restore that file, or name another folder."
                )
            return None
        tree = storage.read_file(self._state_path, FORMAT, FORMAT_VERSION, _with_tensors)
        self._origin, present = tree["origin"], _described(settings)
        if difference := _first_difference(self._origin["settings"], present):
            raise self._mismatch(difference)
        contents = storage.read(self._start_path, None)
        source: Any = contents.source
        return Stored(contents.state, source.draws["start"][:, 0], tree["run"])

    def check(self, potential: Potential, start: Tensor) -> None:
        """Refuse to go on under another model, or on other data."""
        stored, present = self._origin, _target(potential, start)
        if difference := _first_difference(stored["target"], present):
            raise self._mismatch(difference)
        batch = [part.to(start.device) for part in stored["batch"]]
        values = _repeatable_values(potential, start, batch)
        if not (
            values is None
            or stored["values"] is None
            or torch.allclose(values, stored["values"], rtol=1e-5, atol=1e-4)
        ):
            raise self._mismatch("the model's density has changed, as with another prior")

    def begin(self, settings: Mapping[str, Any], potential: Potential, start: Tensor) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        source = StoredDraws({"start": start[:, None]})
        contents = storage.Contents(source, potential.frozen.state, None, "samples")
        storage.write(self._start_path, storage.describe(contents))
        with seeded(0):
            first = next(potential.batches.one_pass()) if potential.batches else ()
        batch = [part[:64] for part in first]
        self._origin = {
            "settings": _described(settings),
            "target": _target(potential, start),
            "batch": batch,
            "values": _repeatable_values(potential, start, batch),
        }

    def write(self, run: Mapping[str, Any]) -> None:
        tensors: dict[str, Tensor] = {}
        header = _without_tensors({"origin": self._origin, "run": run}, tensors)
        storage.write_file(self._state_path, FORMAT, FORMAT_VERSION, tensors, header)
        for leftover in self.folder.glob(".sta*.safetensors.*.tmp"):  # of a write that was killed
            leftover.unlink()

    def _mismatch(self, difference: str) -> ValueError:
        return ValueError(
            f"{self.folder} holds another run: {difference}. Repeat that run's arguments to resume "
            "it, or name another folder."
        )


def _target(potential: Potential, start: Tensor) -> dict[str, Any]:
    batches = potential.batches
    if isinstance(batches, LoaderBatches):
        first, second = (_unordered_checksums(batches, seed) for seed in (0, 1))
        # What a loader augments differs from pass to pass, and cannot be compared.
        checksum: Any = [a if a == b else None for a, b in zip(first, second, strict=True)]
    else:
        checksum = _checksum(*potential.call.flatten().tensors)
    return {
        "the latent sites": [
            [name, list(shape)] for name, shape in potential.layout.shapes.items()
        ],
        "the number format": [str(start.dtype), start.device.type],
        "the rows and the batch size": batches and [batches.count, batches.size],
        "the data's checksum": checksum,
    }


def _repeatable_values(potential: Potential, start: Tensor, batch: list[Tensor]) -> Tensor | None:
    """The potential at the first start, unless it is random beyond the reach of torch's seed."""
    results = []
    for _ in range(2):
        with seeded(0), torch.no_grad():
            results.append(potential.value_at(potential.layout.split(start[0]), tuple(batch)).cpu())
    return results[0] if results[0].equal(results[1]) else None


def _checksum(*tensors: Tensor) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.flatten().contiguous().cpu().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def _unordered_checksums(batches: LoaderBatches, seed: int) -> list[int]:
    """For each tensor of a batch, over one pass."""

    def total(part: Tensor) -> int:
        rows = part.reshape(len(part), -1).contiguous().cpu().view(torch.uint8).numpy()
        return sum(map(zlib.crc32, rows))

    with seeded(seed):
        totals = [list(map(total, batch)) for batch in batches.one_pass()]
    return list(map(sum, zip(*totals, strict=True)))


def _described(value: Any) -> Any:
    """Settings as JSON. Of a function, nothing can be compared but that it is one."""
    if isinstance(value, Kernel):
        value = {"kind": type(value).__name__, **{n: getattr(value, n) for n in _arguments(value)}}
    elif dataclasses.is_dataclass(value):
        value = {"kind": type(value).__name__, **vars(value)}
    if isinstance(value, Mapping):
        return {name: _described(item) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return [_described(item) for item in value]
    if isinstance(value, Tensor):
        return _checksum(value)
    if isinstance(value, Real) and type(value) not in (bool, int):
        return float(value)
    return value if isinstance(value, str | int | None) else "a function"


def _arguments(kernel: Kernel) -> list[str]:
    kinds = (kind for kind in type(kernel).__mro__ if issubclass(kind, Kernel))
    names = (name for kind in kinds for name in inspect.signature(kind).parameters)
    return [name for name in names if name not in _NOT_SETTINGS and hasattr(kernel, name)]


def _first_difference(stored: Mapping[str, Any], present: Mapping[str, Any]) -> str | None:
    """Settings that a later release has added are not in `stored`, and do not count."""
    for name, old in stored.items():
        new = present.get(name)
        if isinstance(old, Mapping) and isinstance(new, Mapping):
            if difference := _first_difference(old, new):
                return difference
        elif old != new:
            return f"{name} was {old!r} there and is {new!r} here"
    return None


def _without_tensors(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, Tensor):
        key = str(len(tensors))
        tensors[key] = value.clone()
        return {_TENSOR: key}
    if isinstance(value, Mapping):
        return {name: _without_tensors(item, tensors) for name, item in value.items()}
    return [_without_tensors(item, tensors) for item in value] if isinstance(value, list) else value


def _with_tensors(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(value, dict):
        if _TENSOR in value:
            return tensors[value[_TENSOR]]
        return {name: _with_tensors(item, tensors) for name, item in value.items()}
    return [_with_tensors(item, tensors) for item in value] if isinstance(value, list) else value
