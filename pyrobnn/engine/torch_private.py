"""Every private name of torch that the engine uses.

The engine treats a failure of anything here as "cannot compile": it warns, and falls back to
running the Pyro program, which needs none of it.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx

try:
    from torch.utils._python_dispatch import TorchDispatchMode
except ImportError:  # recording then fails on entering the mode
    TorchDispatchMode = object  # type: ignore[assignment, misc]

SMALLEST_THREADED_LOOP = 2**14  # smaller ones are not worth waking a thread for

# These update their running statistics, though their schemas do not say so.
_BATCH_NORMS = ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm")


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # saves importing Dynamo, which takes seconds


def named_arguments(operator: Any, args: Sequence[Any], kwargs: Any) -> dict[str, Any]:
    arguments = operator._schema.arguments
    defaults = {argument.name: argument.default_value for argument in arguments}
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def written_arguments(operator: Any, args: Sequence[Any], kwargs: Any) -> Iterator[Any]:
    """The arguments that an ATen operator changes in place."""
    schema = operator._schema
    if schema.name.partition("::")[2] in _BATCH_NORMS:
        yield from (value for value in args[3:5] if args[5] and value is not None)
    elif schema.is_mutable:
        values = named_arguments(operator, args, kwargs)
        for argument in schema.arguments:
            if argument.alias_info is not None and argument.alias_info.is_write:
                value = values[argument.name]
                yield from value if isinstance(value, list | tuple) else [value]


def storage_key(tensor: Tensor) -> int:
    """Equal for tensors that share memory. One without plain memory shares with none."""
    try:
        return tensor.untyped_storage().data_ptr()
    except (RuntimeError, NotImplementedError):
        return id(tensor)


def is_mapped(tensor: Tensor) -> bool:
    return bool(torch._C._functorch.is_batchedtensor(tensor))


is_all_true: Any = getattr(torch, "_is_all_true", None)


traceable_assert: Any = getattr(torch, "_assert", None)


@contextmanager
def as_if_exporting() -> Iterator[None]:
    """Libraries such as `transformers` then leave out the shortcuts that read a tensor's value."""
    compiler: Any = torch.compiler
    before, compiler._is_compiling_flag = compiler._is_compiling_flag, True
    try:
        yield
    finally:
        compiler._is_compiling_flag = before


def gradient_hooks(tensor: Tensor) -> tuple[Any, ...]:
    """Its tables of hooks. Torch has no public way to ask, so unknown counts as not empty."""
    try:
        return tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    except AttributeError:
        return (True,)


def checks_factorisation(operator: Any) -> bool:
    return bool(operator is torch.ops.aten._linalg_check_errors.default)


def compile_graph(
    module: fx.GraphModule, inputs: Sequence[Tensor], native_wrapper: bool
) -> list[Callable[[list[Tensor]], Any]]:
    """Native code for the graph, from Inductor's cache on disk if any process has built it.

    The first entry, where there are two, skips the layers of Python around the code, which cost
    as much as a small model. They are not always idle, so the caller must check its results.
    """
    from torch._inductor import config, standalone_compile
    from torch._inductor.codecache import PyCodeCache

    options = {
        "fallback_random": True,  # torch's own generator, as in an eager run
        "size_asserts": False,  # the engine checks its inputs before it picks a graph
        "cpp_wrapper": native_wrapper,
        "cpp.min_chunk_size": SMALLEST_THREADED_LOOP,
    }
    known = set(map(id, PyCodeCache.modules))
    with warnings.catch_warnings(), config.patch(options), torch.no_grad():
        warnings.simplefilter("ignore")
        wrapped = standalone_compile(module, list(inputs), dynamic_shapes="from_example_inputs")
    bare = [m.call for m in PyCodeCache.modules if id(m) not in known and hasattr(m, "call")]
    is_safe = len(bare) == 1 and all(tensor.is_cpu for tensor in inputs)
    return [*(bare if is_safe else ()), lambda tensors: wrapped(*tensors)]
