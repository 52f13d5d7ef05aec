"""The shapes and types of a model's inputs, which a posterior keeps in place of any data."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from pyrobnn.core.calls import Call, Model, declared_targets, positional_parameters
from pyrobnn.engine.torch_private import storage_key
from pyrobnn.primitives import sites
from pyrobnn.primitives.sites import Site

_DISTINCT_ROWS = 8


def described(model: Model, call: Call, observed: Iterable[Site]) -> Any:
    """The arguments of `call` but for its targets, as JSON, or `None` if JSON cannot hold them."""
    observed = list(observed)
    names = {sites.target_name(site["name"]) for site in observed}
    places = {_place(s["value"]) for s in observed if isinstance(s["value"], Tensor)}
    first = [parameter.name for parameter in positional_parameters(model)[:1]]

    def is_input(name: str, value: Any) -> bool:
        if declared_targets(model):
            return [name] == first
        # An input may share memory with the targets, as another column of their table does.
        is_observed = torch.is_tensor(value) and _place(value) in places
        return name not in names and not is_observed

    try:
        return {name: _of(value) for name, value in call.items() if is_input(name, value)}
    except TypeError:
        return None


def _place(tensor: Tensor) -> tuple[int, int, int]:
    offset = tensor.storage_offset() if tensor.layout is torch.strided else 0
    return storage_key(tensor), int(offset), tensor.numel()


def _of(value: Any) -> Any:
    if isinstance(value, Tensor) and value.layout is torch.strided and value.numel():
        dtype = str(value.dtype).removeprefix("torch.")
        # One is a valid mask, and a valid index wherever the data have one above zero.
        fill = None if value.is_floating_point() else int(bool(value.any()))
        return {"shape": list(value.shape), "dtype": dtype, "fill": fill}
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {"dict": {key: _of(item) for key, item in value.items()}}
    if type(value) in (tuple, list):
        return {type(value).__name__: list(map(_of, value))}
    if value is None or type(value) in (bool, int, float, str):
        return {"value": value}
    raise TypeError


def made_up(description: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments of these shapes, by name."""
    generator = torch.Generator().manual_seed(0)

    def build(tree: Any) -> Any:
        if "dict" in tree:
            return {key: build(item) for key, item in tree["dict"].items()}
        if "tuple" in tree or "list" in tree:
            items = [*map(build, tree.get("tuple") or tree.get("list") or ())]
            return tuple(items) if "tuple" in tree else items
        if "value" in tree:
            return tree["value"]
        shape, dtype = tree["shape"], getattr(torch, tree["dtype"])
        if tree["fill"] is not None:
            return torch.tensor(tree["fill"], dtype=dtype).expand(shape)
        if shape[:1] and shape[0] > _DISTINCT_ROWS:
            return build(tree | {"shape": [1, *shape[1:]]}).expand(shape)
        return 0.25 + torch.rand(shape, generator=generator, dtype=dtype, device="cpu") / 2

    return {name: build(tree) for name, tree in description.items()}


def as_call(model: Model, arguments: Mapping[str, Any]) -> Call:
    """With as many of the arguments by position as can be."""
    rest = dict(arguments)
    names = [p.name for p in positional_parameters(model)]
    names += [f"argument {index}" for index in range(len(names), len(rest))]
    args = []
    while names and names[0] in rest:
        args.append(rest.pop(names.pop(0)))
    return Call.padded(model, args, rest)


def resized(tensor: Tensor, sizes: Mapping[int, int]) -> Tensor:
    """With these lengths along these axes, and real values that differ from row to row."""
    for axis, size in sizes.items():
        index = torch.arange(size, device=tensor.device) % tensor.shape[axis]
        is_repeated, tensor = not tensor.stride(axis), tensor.index_select(axis, index)
        if is_repeated and tensor.is_floating_point():
            factors = 1 - torch.arange(size).to(tensor) / (2 * size)
            tensor = (tensor.movedim(axis, -1) * factors).movedim(-1, axis)
    return tensor.detach().clone(memory_format=torch.contiguous_format)
