"""Checkpoint folders: writing and locking them, and checking that they hold the same run."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout
from torch import Tensor

from pyrobnn.core.processes import Processes, checksum
from pyrobnn.posterior import storage
from pyrobnn.posterior.sources import StoredDraws
from pyrobnn.run import trees, version_1
from pyrobnn.run.method import Method
from pyrobnn.run.options import PathLike
from pyrobnn.target import identity
from pyrobnn.target.frozen import ModelState
from pyrobnn.target.potential import Potential

FORMAT = "pyrobnn.checkpoint"
FORMAT_VERSION = 2

_NOT_SETTINGS = ("model", "init", "options", "compile", "split")


@contextmanager
def locked(place: "Checkpoint | Path | None", processes: Processes) -> Iterator[None]:
    """Keep other runs out; if one process cannot, all raise. A killed process loses its lock."""
    with ExitStack() as held:
        with processes.together():
            try:
                if isinstance(place, Checkpoint):
                    lock, place = place.folder / ".lock", place.folder
                elif place:
                    lock = place.with_name(f".{place.name}.lock")
                if place:
                    held.enter_context(FileLock(lock).acquire(timeout=0))
            except Timeout:
                raise RuntimeError(
                    f"Another run is using {place}. Wait until it ends, or name another checkpoint."
                ) from None
        yield


def require_same_run(path: PathLike, stored: Mapping[str, Any], present: Mapping[str, Any]) -> None:
    """Settings that a later release has added are not in `stored`, and do not count."""
    for name, old in stored.items():
        new = present.get(name)
        if isinstance(old, Mapping) and isinstance(new, Mapping):
            require_same_run(path, old, new)
        elif old != new:
            raise another_run(path, f"{name} was {old!r} there and is {new!r} here")


def require_same_ranks(is_here: list[bool], processes: Processes) -> None:
    """`is_here` tells, for each rank that saves, whether this process can see its checkpoint."""
    seen = processes.gathered(is_here)
    for rank in range(len(is_here)):
        if not seen[rank][rank] and any(others[rank] for others in seen):
            raise ValueError(
                f"The checkpoint of process {rank} is on another machine's disk. Launch each "
                "machine with the --node-rank that it had, or use a folder that all of them share."
            )


def another_run(path: PathLike, difference: str) -> ValueError:
    return ValueError(
        f"{path} holds another run: {difference}. Repeat that run's arguments to resume it, or "
        "name another checkpoint."
    )


class Stored(NamedTuple):
    model_state: ModelState
    start: Tensor
    run: dict[str, Any]  # where it had got to


class Checkpoint:
    """The folder of a method that moves flat vectors: a sampler, an ensemble or PBP."""

    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder).expanduser()
        self.draws_path = self.folder / "draws.bin"
        self._start_path = self.folder / "start.safetensors"
        self._state_path = self.folder / "state.safetensors"
        self.origin: dict[str, Any] = {}

    @classmethod
    def of(cls, folder: PathLike | None, processes: Processes) -> "Checkpoint | None":
        """Each process has a folder for its own chains or members; the first saves shared ones."""
        whole = None if folder is None else cls(folder)
        count = 1 if processes.split == "data" else processes.count
        parts = [whole and cls(whole.folder / f"process-{r}-of-{count}") for r in range(count)]
        parts = parts if count > 1 else [whole]
        require_same_ranks([bool(part and part._state_path.exists()) for part in parts], processes)
        with processes.together():
            if not whole or processes.rank >= count:
                return None
            if whole.folder.is_file():
                raise ValueError(f"checkpoint must name a folder, but {folder} is a file.")
            found = whole.folder.glob("process-*-of-*[0-9]")
            earlier = {int(part.name.rpartition("-")[2]) for part in found}
            if others := (earlier | ({1} if whole._state_path.exists() else set())) - {count}:
                raise another_run(
                    whole.folder, f"it ran in {others.pop()} process(es), not {count}"
                )
            own = parts[processes.rank]
            assert own is not None
            own.folder.mkdir(parents=True, exist_ok=True)
            return own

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
        self.origin, run = tree["origin"], tree["run"]
        stored = self.origin["settings"]
        if not self.origin.get("has_tuned_defaults"):
            version_1.keep_earlier_defaults(settings.get("kernel"), stored["kernel"])
        require_same_run(self.folder, stored, _described(settings))
        contents = storage.read(self._start_path, None)
        assert isinstance(contents.source, StoredDraws)
        run = run if "method" in run else version_1.translated(run)
        return Stored(contents.state, contents.source.draws["start"][:, 0], run)

    def check(self, potential: Potential, start: Tensor, state: ModelState) -> None:
        """Refuse to go on under another model, or on other data."""
        origin, target = self.origin, dict(self.origin["target"])
        if not origin.get("has_tuned_defaults"):
            version_1.keep_earlier_count(potential.feed, target["the rows and the batch size"])
        saved = (t for module in state.modules for t in module.tensors.values())
        is_comparable = origin.get("is_corrected") or version_1.can_compare_with_uncorrected(
            potential.frozen.model, saved
        )
        if not is_comparable:
            del target["the data's checksum"]
        require_same_run(self.folder, target, identity.description(potential, start))
        batch = [part.to(start.device) for part in origin["batch"]]
        values = identity.repeatable_value(potential, start, batch) if is_comparable else None
        if not identity.is_same_value(values, origin["values"]):
            raise another_run(self.folder, "the model's density has changed, as with another prior")

    def begin(self, settings: Mapping[str, Any], potential: Potential, start: Tensor) -> None:
        source = StoredDraws({"start": start[:, None]})
        contents = storage.Contents(source, potential.frozen.state, None, "samples")
        storage.write(self._start_path, storage.describe(contents))
        batch = identity.first_rows(potential)
        self.origin = {
            "settings": _described(settings),
            "target": identity.description(potential, start),
            "is_corrected": True,
            "has_tuned_defaults": True,
            "batch": batch,
            "values": identity.repeatable_value(potential, start, batch),
        }

    def write(self, run: Mapping[str, Any]) -> None:
        trees.write(self._state_path, FORMAT, FORMAT_VERSION, {"origin": self.origin, "run": run})
        for leftover in self.folder.glob(".sta*.safetensors.*.tmp"):  # of a write that was killed
            leftover.unlink()


def settings_of(value: object) -> dict[str, Any]:
    """Its class, and those arguments of its constructor that it keeps as attributes."""
    constructors = (vars(kind).get("__init__") for kind in type(value).__mro__[:-1])
    names = (name for own in constructors if own for name in inspect.signature(own).parameters)
    kept = {n: getattr(value, n) for n in names if n not in _NOT_SETTINGS and hasattr(value, n)}
    return {"kind": type(value).__name__, **kept}


def _described(value: object) -> Any:
    """Settings as JSON. Of a function, nothing can be compared but that it is one."""
    if isinstance(value, Method):
        value = settings_of(value) | value.own_settings()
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
