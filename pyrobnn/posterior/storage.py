"""Posterior files, which are safetensors files with a JSON header."""

import json
import os
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from pyrobnn.core.calls import Model, declared_targets
from pyrobnn.core.data import TensorFormat
from pyrobnn.posterior.sources import SOURCES, Source, grouped, ungrouped
from pyrobnn.target.frozen import ModelState, ModuleState
from pyrobnn.target.structure import Outline

FORMAT = "pyrobnn.posterior"
FORMAT_VERSION = 1
_READERS = {
    FORMAT: "pyrobnn.load",
    "pyrobnn.estimator": "pyrobnn.estimators.load",
    "pyrobnn.prior": "pyrobnn.meta.load_prior",
    "pyrobnn.svi_checkpoint": "SVI.load",
}
_SPARSE_PARTS = ("$indices", "$values", "$shape")

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Contents:
    """All of a posterior but its model's code."""

    source: Source
    state: ModelState
    observed: tuple[str, ...] | None  # `None` where the fit did not tell
    method: str
    sample_stats: dict[str, Tensor] = field(default_factory=dict)  # each (chains, draws)
    settings: dict[str, Any] = field(default_factory=dict)  # of the sampler, or of the fit
    temperatures: dict[str, float] = field(default_factory=dict)  # of temperature scaling, by site
    row_checksums: Mapping[str, str] = field(default_factory=dict)  # as in `Outline`
    inputs: Any = None  # likewise

    @classmethod
    def of(
        cls, model: Model, outline: Outline | None, state: ModelState, source: Source, method: str
    ) -> "Contents":
        """`outline` is what a run of the model on its training data showed, if there was one."""
        observed = declared_targets(model) or (outline.observed if outline else ())
        checksums, inputs = (outline.row_checksums, outline.inputs) if outline else ({}, None)
        return cls(source, state, observed or None, method, row_checksums=checksums, inputs=inputs)


class Described(NamedTuple):
    tensors: Mapping[str, Tensor]
    header: Any


def write(path: str | os.PathLike[str], described: Described) -> None:
    write_file(path, FORMAT, FORMAT_VERSION, *described)


def describe(contents: Contents) -> Described:
    source_tensors, description = contents.source.state()
    source = {"kind": contents.source.kind, "description": description}
    if contents.temperatures:  # as a kind, so that an earlier release refuses the file
        source = {"kind": "tempered", "temperatures": contents.temperatures, "source": source}
    modules = [module.as_saved() for module in contents.state.modules]
    groups = {
        "source": source_tensors,
        "params": contents.state.params,
        "sample_stats": contents.sample_stats,
        **{f"module{i}": module.tensors for i, module in enumerate(modules)},
    }
    header = {
        "source": source,
        "modules": [
            {"path": m.path, "layers": m.layers, "checksums": m.checksums} for m in modules
        ],
        "observed": contents.observed,
        "method": contents.method,
        "settings": contents.settings,
        "row_checksums": dict(contents.row_checksums),
        "inputs": contents.inputs,
        "output_as_is": contents.state.takes_output_as_is,
    }
    return Described(grouped(groups), header)


def describe_mixture(parts: Sequence[Described], weights: list[float]) -> Described:
    # Copies, because components may share tensors and a file's entries may not.
    groups = {
        f"component{index}": {name: tensor.clone() for name, tensor in part.tensors.items()}
        for index, part in enumerate(parts)
    }
    source = {"kind": "mixture", "weights": weights, "components": [part.header for part in parts]}
    return Described(grouped(groups), {"source": source})


def components(described: Described) -> tuple[list[Described], list[float]] | None:
    """The parts and the weights of a mixture."""
    source = described.header["source"]
    if source["kind"] != "mixture":
        return None
    parts = [
        Described(ungrouped(described.tensors, f"component{index}"), header)
        for index, header in enumerate(source["components"])
    ]
    return parts, source["weights"]


def write_file(
    path: str | os.PathLike[str],
    kind: str,
    version: int,
    tensors: Mapping[str, Tensor],
    header: Any,
) -> None:
    """A reader sees the old file or the whole new one, whenever this process stops."""
    metadata = {"format": kind, "format_version": str(version), "header": json.dumps(header)}
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(
            f"Cannot save to {path}: the folder {target.parent} does not exist."
        )
    unfinished = target.with_name(f".{target.name}.{uuid.uuid4().hex}.tmp")
    try:
        # safetensors makes its files private; keep the old file's mode, or follow the umask.
        unfinished.touch()
        mode = (target if target.is_file() else unfinished).stat().st_mode
        save_file(_dense_entries(tensors), unfinished, metadata)
        with unfinished.open("rb+") as file:
            os.fsync(file.fileno())
        unfinished.chmod(mode)
        unfinished.replace(target)
    except OSError as error:
        raise type(error)(f"Cannot save to {path}: {error.strerror or error}.") from error
    except SafetensorError as error:
        raise OSError(f"Cannot save to {path}: {error}.") from error
    finally:
        unfinished.unlink(missing_ok=True)


def _dense_entries(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    entries = {}
    for name, tensor in tensors.items():
        if tensor.layout is torch.strided:
            entries[name] = tensor
        else:
            sparse = tensor.detach().to_sparse_coo().coalesce()
            parts = sparse.indices().clone(), sparse.values().clone(), torch.tensor(sparse.shape)
            entries |= {name + end: part for end, part in zip(_SPARSE_PARTS, parts, strict=True)}
    return {name: tensor.detach().cpu().contiguous() for name, tensor in entries.items()}


def _with_sparse(entries: dict[str, Tensor]) -> dict[str, Tensor]:
    for name in [n.removesuffix(_SPARSE_PARTS[0]) for n in entries if n.endswith(_SPARSE_PARTS[0])]:
        indices, values, shape = (entries.pop(name + end) for end in _SPARSE_PARTS)
        sparse = torch.sparse_coo_tensor(indices, values, shape.tolist(), check_invariants=True)
        entries[name] = sparse.coalesce()
    return entries


def read(path: str | os.PathLike[str], tensor_format: TensorFormat | None) -> Contents:
    return read_file(path, FORMAT, FORMAT_VERSION, partial(assemble, tensor_format=tensor_format))


def read_file(
    path: str | os.PathLike[str],
    kind: str,
    version: int,
    build: Callable[[Any, Mapping[str, Tensor]], _Result],
) -> _Result:
    """What `build` makes of the file's header and tensors."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file at {path}.")
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            # Copies, because the originals are mapped from a file that may be overwritten.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(
            f"{path} is cut short, damaged or not a safetensors file ({error})."
        ) from error
    if (actual := metadata.get("format", "")) != kind:
        hint = f" Open it with {_READERS[actual]}." if actual in _READERS else ""
        raise ValueError(f"{path} is a safetensors file, but not a {kind.replace('.', ' ')}.{hint}")
    if (found := metadata.get("format_version")) not in [*map(str, range(1, version + 1))]:
        raise ValueError(
            f"{path} has format version {found}, and this release reads up to version {version}. "
            "Upgrade pyrobnn."
        )
    try:
        return build(json.loads(metadata["header"]), _with_sparse(tensors))
    except (KeyError, TypeError, json.JSONDecodeError) as error:
        raise ValueError(
            f"{path} is damaged, or from a newer release: its header fails at {error}."
        ) from error


def assemble(
    header: Any, tensors: Mapping[str, Tensor], tensor_format: TensorFormat | None
) -> Contents:
    def group(name: str, convert: bool = True) -> dict[str, Tensor]:
        members = ungrouped(tensors, name)
        return tensor_format.convert(members, name) if tensor_format and convert else members

    modules = [
        ModuleState(
            module["path"],
            module["layers"],
            group(f"module{index}", convert=False),
            checksums=module.get("checksums"),
        )
        for index, module in enumerate(header["modules"])
    ]
    source, temperatures = header["source"], {}
    if source["kind"] == "tempered":
        source, temperatures = source["source"], source["temperatures"]
    return Contents(
        SOURCES[source["kind"]].from_state(group("source"), source["description"]),
        ModelState(modules, group("params"), header.get("output_as_is", True)),
        None if header["observed"] is None else tuple(header["observed"]),
        header["method"],
        group("sample_stats", convert=False),
        header["settings"],
        temperatures,
        header.get("row_checksums", {}),
        header.get("inputs"),
    )
