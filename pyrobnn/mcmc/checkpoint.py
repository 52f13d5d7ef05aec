"""A folder from which a run resumes. The format is in docs/saving.md."""

import dataclasses
import inspect
import os
from collections.abc import Iterator, Mapping, Sized
from contextlib import AbstractContextManager, ExitStack, contextmanager
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout
from torch import Tensor

from pyrobnn.core.processes import Processes, checksum
from pyrobnn.errors import warn
from pyrobnn.kernels.base import Kernel
from pyrobnn.kernels.unadjusted import MinibatchKernel
from pyrobnn.posterior import storage, trees
from pyrobnn.posterior.sources import StoredDraws
from pyrobnn.target import identity
from pyrobnn.target.feed import LoaderBatches
from pyrobnn.target.frozen import ModelState
from pyrobnn.target.potential import Potential

FORMAT = "pyrobnn.checkpoint"
FORMAT_VERSION = 1

_EARLIER_BIAS = 0.05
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

    @classmethod
    def of(cls, folder: str | os.PathLike[str] | None, processes: Processes) -> "Checkpoint | None":
        """Spread chains have a folder for each process; shared ones are the first's to save."""
        if folder is None or (processes.split == "data" and not processes.is_first):
            return None
        whole, count = cls(folder), processes.count if processes.split == "chains" else 1
        earlier = {int(p.name.rpartition("-")[2]) for p in whole.folder.glob("process-*-of-*[0-9]")}
        if others := (earlier | ({1} if whole._state_path.exists() else set())) - {count}:
            raise whole._mismatch(f"its chains ran in {others.pop()} process(es), not {count}")
        return cls(whole.folder / f"process-{processes.rank}-of-{count}") if count > 1 else whole

    def lock(self) -> AbstractContextManager[Any]:
        """Keep other runs out. The system releases the lock of a process that is killed."""
        if self.folder.is_file():
            raise ValueError(f"checkpoint must name a folder, but {self.folder} is a file.")
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            return FileLock(self.folder / ".lock").acquire(timeout=0)
        except Timeout:
            raise RuntimeError(
                f"Another run is using {self.folder}. Wait until it ends, or name another folder."
            ) from None

    def read(self, settings: Mapping[str, Any]) -> Stored | None:
        """The run that the folder holds, if any; it must have these settings."""
        if not self._state_path.exists():
            if self.draws_path.exists() and self.draws_path.stat().st_size:
                raise ValueError(
                    f"{self.folder} holds draws, but no {self._state_path.name} to resume from. "
                    "Restore that file, or name another folder."
                )
            return None
        tree = trees.read(self._state_path, FORMAT, FORMAT_VERSION)
        self._origin = tree["origin"]
        if not self._origin.get("has_tuned_defaults"):
            _keep_earlier_defaults(settings["kernel"], self._origin["settings"]["kernel"])
        if difference := _first_difference(self._origin["settings"], _described(settings)):
            raise self._mismatch(difference)
        contents = storage.read(self._start_path, None)
        source: Any = contents.source
        return Stored(contents.state, source.draws["start"][:, 0], tree["run"])

    def check(self, potential: Potential, start: Tensor, state: ModelState) -> None:
        """Refuse to go on under another model, or on other data."""
        stored = self._origin
        if not stored.get("has_tuned_defaults") and isinstance(potential.batches, LoaderBatches):
            _keep_earlier_count(potential.batches, stored["target"]["the rows and the batch size"])
        present = identity.description(potential, start)
        saved = (tensor for module in state.modules for tensor in module.tensors.values())
        is_comparable = stored.get("is_corrected") or identity.can_compare_with_uncorrected(
            potential.frozen.model, saved
        )
        if not is_comparable:
            present["the data's checksum"] = stored["target"]["the data's checksum"]
        if difference := _first_difference(stored["target"], present):
            raise self._mismatch(difference)
        if not is_comparable:
            return
        batch = [part.to(start.device) for part in stored["batch"]]
        values = identity.repeatable_value(potential, start, batch)
        if not identity.is_same_value(values, stored["values"]):
            raise self._mismatch("the model's density has changed, as with another prior")

    def begin(self, settings: Mapping[str, Any], potential: Potential, start: Tensor) -> None:
        source = StoredDraws({"start": start[:, None]})
        contents = storage.Contents(source, potential.frozen.state, None, "samples")
        storage.write(self._start_path, storage.describe(contents))
        batch = identity.first_rows(potential)
        self._origin = {
            "settings": _described(settings),
            "target": identity.description(potential, start),
            "is_corrected": True,
            "has_tuned_defaults": True,
            "batch": batch,
            "values": identity.repeatable_value(potential, start, batch),
        }

    def write(self, run: Mapping[str, Any]) -> None:
        tree = {"origin": self._origin, "run": run}
        trees.write(self._state_path, FORMAT, FORMAT_VERSION, tree)
        for leftover in self.folder.glob(".sta*.safetensors.*.tmp"):  # of a write that was killed
            leftover.unlink()

    def _mismatch(self, difference: str) -> ValueError:
        return ValueError(
            f"{self.folder} holds another run: {difference}. Repeat that run's arguments to resume "
            "it, or name another folder."
        )


@contextmanager
def locked(checkpoint: Checkpoint | None, processes: Processes) -> Iterator[None]:
    """If one process finds its folder in use, all of them raise."""
    with ExitStack() as held:
        with processes.together():
            if checkpoint:
                held.enter_context(checkpoint.lock())
        yield


def _keep_earlier_defaults(kernel: Any, stored: Mapping[str, Any]) -> None:
    """A stochastic-gradient run from before these defaults changed goes on as it began."""
    if hasattr(kernel, "kernel") and "kernel" in stored:
        _keep_earlier_defaults(kernel.kernel, stored["kernel"])
    elif isinstance(kernel, MinibatchKernel) and stored["kind"] == type(kernel).__name__:
        if kernel.preconditioner == "auto" and stored.get("preconditioner") is None:
            kernel.preconditioner = None
        if kernel.bias is None and stored.get("bias") == _EARLIER_BIAS:
            kernel.bias = _EARLIER_BIAS


def _keep_earlier_count(batches: LoaderBatches, stored: list[int] | None) -> None:
    """A run that took its data set's length for its rows must not mix two posteriors' draws."""
    dataset = batches.loader.dataset
    if stored and isinstance(dataset, Sized) and stored[0] == len(dataset) != batches.count:
        warn(
            f"The checkpoint's run scales its batches to {stored[0]} rows, but the DataLoader "
            f"gives {batches.count}. It goes on so, to a wrong posterior: start anew in another "
            "folder."
        )
        batches.count = stored[0]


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
        return checksum(value)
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
