"""Data as people hold it, turned into the tensors that a model expects."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pyrobnn.core import checks

NARROW = (torch.float16, torch.bfloat16)


class NonFiniteDataError(ValueError):
    pass


class TensorFormat(NamedTuple):
    """The floating-point type and the device that a model computes in."""

    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorFormat":
        return cls(tensor.dtype, tensor.device)

    @classmethod
    def default(cls) -> "TensorFormat":
        return cls.of(torch.empty(0))

    @classmethod
    def of_modules(cls, modules: Iterable[nn.Module]) -> "TensorFormat | None":
        """The format of the first floating-point parameter, if there is one."""
        first = None
        for parameter in (p for m in modules for p in m.parameters() if p.is_floating_point()):
            first = first or cls.of(parameter)
            if parameter.dtype not in NARROW:  # a shared base may be narrower than its adapters
                return cls.of(parameter)
        return first

    def holds(self, value: Any) -> bool:
        """Whether `value` is a tensor that needs no conversion."""
        return (
            isinstance(value, Tensor)
            and (value.dtype is self.dtype or not value.dtype.is_floating_point)
            and value.device == self.device
        )

    def tensor(self, value: Any, name: str) -> Tensor:
        """One array as a tensor. Integers and booleans keep their kind: they may be indices."""
        tensor = as_tensor(value, name)
        return tensor.to(self.device, self.dtype if tensor.is_floating_point() else tensor.dtype)

    def convert(self, value: Any, name: str) -> Any:
        """Every array inside `value` as a tensor; other things stay as they are."""
        return map_arrays(self.tensor, value, name)


def as_tensor(value: Any, name: str) -> Tensor:
    if isinstance(value, Tensor):
        return value
    try:
        array = np.asarray(value)
        if array.dtype == object:  # pandas' nullable and mixed columns
            array = np.asarray(value.astype(float) if hasattr(value, "astype") else value, float)
        if array.dtype.kind not in "biuf":
            raise ValueError(f"its entries have type {array.dtype}")
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} must be a rectangular array of numbers ({error}). Encode text and "
            "categories as numbers, and fill or drop missing values."
        ) from error
    if np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries. Fill or drop missing values.")
    kinds: dict[str, Any] = {"b": bool, "i": np.int64, "u": np.int64}
    dtype = kinds.get(array.dtype.kind, np.float32 if array.itemsize <= 4 else np.float64)
    return torch.from_numpy(np.array(array, dtype=dtype, order="C"))


def is_array(value: Any) -> bool:
    return isinstance(value, Tensor) or (
        hasattr(value, "__array__") and not isinstance(value, np.generic)
    )


def is_nested_numbers(value: Any) -> bool:
    """Whether `value` is a list such as `[[1.0], [2.0]]`, as opposed to a list of inputs."""
    return isinstance(value, list) and all(
        isinstance(item, int | float | np.generic) or is_nested_numbers(item) for item in value
    )


def map_arrays(function: Callable[[Any, str], Any], value: Any, name: str) -> Any:
    """Apply `function(array, its name)` through tuples, lists and mappings."""
    if is_array(value):
        return function(value, name)
    if isinstance(value, Mapping):
        return {key: map_arrays(function, item, f"{name}[{key!r}]") for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [map_arrays(function, item, f"{name}[{i}]") for i, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def named_tensors(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    found: list[tuple[str, Tensor]] = []
    map_arrays(lambda tensor, path: found.append((path, tensor)), value, name)
    return iter(found)


def flattened(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        yield from flattened(value) if isinstance(value, tuple | list) else (value,)


def join(combine: Callable[[list[Tensor]], Tensor], parts: list[Any]) -> Any:
    """Combine the corresponding tensors of structures that are alike."""
    columns = zip(*([t for _, t in named_tensors(part, "")] for part in parts), strict=True)
    return map_arrays(lambda *_: combine(list(next(columns))), parts[0], "")


def copies(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


def check_values(value: Any, name: str) -> None:
    """Refuse arrays without rows, and NaN or infinite entries."""
    for path, tensor in named_tensors(value, name):
        if tensor.dim() and not len(tensor):
            raise ValueError(f"{path} has no rows: it is empty, with shape {tuple(tensor.shape)}.")
        if tensor.is_floating_point():
            _check_finite(stored_values(tensor), path)


def stored_values(tensor: Tensor) -> Tensor:
    """The tensor itself or, if it is sparse, the numbers that it stores."""
    return tensor if tensor.layout is torch.strided else tensor.to_sparse_coo().coalesce().values()


def _check_finite(tensor: Tensor, name: str) -> None:
    def message(invalid: Tensor) -> str:
        index = checks.first_index(invalid)
        kind = "NaN" if tensor[index].isnan() else f"infinite (or too large for {tensor.dtype})"
        return (
            f"{name} has {int(invalid.sum())} non-finite value(s); the first, at index "
            f"{list(index)}, is {kind}. Fill or drop them; give masks as booleans."
        )

    checks.require(lambda: tensor.abs() < torch.inf, message, NonFiniteDataError)


def count_rows(value: Any, name: str) -> int:
    """The length of the first array in `value`."""
    for _, tensor in named_tensors(value, name):
        if tensor.dim():
            return len(tensor)
    raise ValueError(
        f"{name} must hold an array with one row per observation; got {type(value).__name__}."
    )


def split_targets(given: Sequence[Any], caller: str) -> tuple[Sequence[Any], Any]:
    """A model's inputs, and the targets that follow them."""
    if len(given) < 2:
        raise TypeError(f"{caller} needs the inputs and then the targets, as in (..., x, y).")
    return given[:-1], given[-1]


def match_shape(target: Tensor, shape: tuple[int, ...], name: str) -> Tensor:
    """`target` with `shape`, from which it may differ only by trailing axes of length one."""
    if target.shape == shape:
        return target
    if _without_trailing_ones(target.shape) != _without_trailing_ones(shape):
        raise ValueError(
            f"{name} has shape {tuple(target.shape)}, but the model predicts shape "
            f"{tuple(shape)}. Their rows and their outputs must match."
        )
    return target.reshape(shape)


def differ_by_a_channel(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """Whether one is the other with an axis of size one after the rows."""
    shorter, longer = sorted((tuple(first), tuple(second)), key=len)
    return (*shorter[:1], 1, *shorter[1:]) == longer


def _without_trailing_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    while shape and shape[-1] == 1:
        shape = shape[:-1]
    return tuple(shape)
