"""Nested plain data and tensors in one safetensors file, without pickle."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from pyrobnn.posterior import storage
from pyrobnn.run.options import PathLike

Tree = Mapping[str, Any]

_TENSOR, _TUPLE, _PAIRS = "$tensor", "$tuple", "$pairs"


def write(path: PathLike, kind: str, version: int, tree: Tree) -> None:
    tensors: dict[str, Tensor] = {}
    storage.write_file(path, kind, version, tensors, _without_tensors(tree, tensors))


def read(path: PathLike, kind: str, version: int) -> Tree:
    tree: Tree = storage.read_file(path, kind, version, _with_tensors)
    return tree


def _without_tensors(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, Tensor):
        key = str(len(tensors))
        tensors[key] = value.detach().clone()
        return {_TENSOR: key}
    if isinstance(value, tuple):
        return {_TUPLE: _without_tensors(list(value), tensors)}
    if isinstance(value, Mapping):
        if not all(isinstance(name, str) for name in value):
            return {_PAIRS: _without_tensors(list(value.items()), tensors)}
        return {name: _without_tensors(item, tensors) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_tensors(item, tensors) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def _with_tensors(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(value, dict):
        if _TENSOR in value:
            return tensors[value[_TENSOR]]
        for mark, kind in ((_TUPLE, tuple), (_PAIRS, dict)):
            if mark in value:
                return kind(_with_tensors(value[mark], tensors))
        return {name: _with_tensors(item, tensors) for name, item in value.items()}
    return [_with_tensors(item, tensors) for item in value] if isinstance(value, list) else value
