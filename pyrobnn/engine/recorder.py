"""Recording the tensor operations of one real run of a function, backward pass included."""

import operator
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyro
import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from pyrobnn.core import checks
from pyrobnn.core.devices import switched_off
from pyrobnn.core.randomness import forked_random_state
from pyrobnn.engine import torch_private

aten = torch.ops.aten
Function = Callable[..., tuple[Tensor, ...]]

_READ_VALUES = (Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.__array__)
_storage = torch_private.storage_key
_BUILD_FROM_PYTHON = (torch.tensor, torch.as_tensor, Tensor.new_tensor)


class UntraceableError(Exception):
    """A graph of this function would not always do what the function does."""


class Example(NamedTuple):
    """The result of a node, without its data."""

    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "Example":
        return cls(*layout_of(tensor))


def layout_of(tensor: Tensor) -> tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device]:
    stride = tensor.stride() if tensor.layout is torch.strided else ()
    return tensor.shape, stride, tensor.dtype, tensor.device


@dataclass
class Recording:
    graph: fx.Graph  # its inputs are the arguments, then `captured`; nodes have an `Example`
    captured: list[Tensor]  # tensors that the function found elsewhere, such as parameters
    written: list[int]  # positions of the inputs that it changes in place


def record(function: Function, arguments: Sequence[Tensor]) -> Recording:
    """Run `function` once and undo its effects on tensors and on the random state."""
    # Fresh aliases keep two arguments apart even when they are one tensor.
    arguments = [argument.detach() for argument in arguments]
    recorder = _Recorder(arguments)
    try:
        with (
            forked_random_state(),
            _no_python_randomness(),
            _recording_conditions(),
            _RefuseValueReads(),
            recorder,
        ):
            outputs = function(*arguments)
    finally:
        recorder.undo()
    return recorder.finish(outputs)


@contextmanager
def _no_python_randomness() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        yield
        now: Any = np.random.get_state()  # noqa: NPY002
        if random.getstate() != python_state or not all(map(np.array_equal, now, numpy_state)):
            raise UntraceableError("it draws random numbers with Python or NumPy")
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002


@contextmanager
def _recording_conditions() -> Iterator[None]:
    # oneDNN's LSTM keeps a workspace that a replayed graph does not have.
    with switched_off(torch.backends.mkldnn), pyro.validation_enabled(False):
        yield


class _RefuseValueReads(TorchFunctionMode):
    """Catches the ways of reading a tensor that the dispatcher never sees."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READ_VALUES:
            raise UntraceableError(f"it reads a tensor's value with .{func.__name__}()")
        if func in _BUILD_FROM_PYTHON and any(map(_nests_tensor, args)):
            raise UntraceableError("it builds a tensor from a list of tensors; use torch.stack")
        if func is torch_private.is_all_true:
            # A distribution that was built before the run, as a PyroSample's is, still validates.
            valid = func(args[0]) if torch_private.is_mapped(args[0]) else args[0]
            checks.require(lambda: valid, lambda _: "A distribution refused its arguments.")
            return True
        return func(*args, **(kwargs or {}))


def _nests_tensor(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(
        isinstance(item, Tensor) or _nests_tensor(item) for item in value
    )


class _Recorder(torch_private.DispatchMode):
    def __init__(self, arguments: list[Tensor]) -> None:
        super().__init__()
        self._graph = fx.Graph()
        self._inputs: list[Tensor] = []
        self._argument_count = len(arguments)
        self._last_placeholder: fx.Node | None = None
        # Holding every tensor keeps its `id` and its storage from being reused.
        self._nodes: dict[int, tuple[Tensor, fx.Node]] = {}
        self._computed_storages: set[int] = set()
        self._input_storages: set[int] = set()
        self._originals: dict[int, Tensor] = {}
        for argument in arguments:
            self._add_input(argument)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        if func is aten.lift_fresh.default:
            return self._literal(args[0])
        if func is aten.normal.Tensor_Tensor and _is_plain_draw(args, kwargs):
            return self._normal(*args)
        _refuse_data_dependence(func, args)
        node_args, node_kwargs = fx.node.map_aggregate((args, kwargs), self._node)
        for tensor in torch_private.written_arguments(func, args, kwargs):
            self._keep_originals(tensor)
        result = func(*args, **kwargs)
        if func is aten.detach.default:
            self._nodes[id(result)] = result, node_args[0]
        elif result is None:
            self._poison_where_failed(func, args[0])
        elif isinstance(result, Tensor | tuple | list):
            self._track(result, self._graph.call_function(func, node_args, dict(node_kwargs)))
        return result

    def _literal(self, tensor: Tensor) -> Tensor:
        """`torch.tensor(...)`: a single number becomes a constant that a compiler can fold."""
        if tensor.numel() == 1:
            options: Any = {"dtype": tensor.dtype, "device": tensor.device}
            fill = (list(tensor.shape), tensor.item())
            self._track(tensor, self._graph.call_function(aten.full.default, fill, options))
            return tensor
        return self.__torch_dispatch__(aten.clone.default, (), (tensor,))

    def _apply(self, func: Any, *args: Any) -> Any:
        return self.__torch_dispatch__(func, (), args)

    def _normal(self, mean: Tensor, deviation: Tensor) -> Any:
        """As torch draws it, but from standard noise, which can be drawn ahead."""
        shape = torch.broadcast_shapes(mean.shape, deviation.shape)
        options = {"dtype": mean.dtype, "device": mean.device}
        noise = self.__torch_dispatch__(aten.randn.default, (), (list(shape),), options)
        return self._apply(aten.add.Tensor, self._apply(aten.mul.Tensor, noise, deviation), mean)

    def _poison_where_failed(self, check: Any, info: Tensor) -> None:
        """A graph cannot raise, so a factorisation that fails gives NaN instead."""
        source = self._node(info)
        if not torch_private.checks_factorisation(check) or source.target is not operator.getitem:
            raise UntraceableError(f"it calls {check}, which has no result to record")

        apply = self._apply
        for tensor, node in list(self._nodes.values()):
            if node in source.args[0].users and tensor.is_floating_point():
                shape = [*info.shape, *[1] * (tensor.dim() - info.dim())]
                failed = apply(aten.reshape.default, apply(aten.ne.Scalar, info, 0), shape)
                poisoned = apply(aten.masked_fill.Scalar, tensor, failed, torch.nan)
                self._nodes[id(tensor)] = tensor, self._node(poisoned)

    def _node(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._nodes:
            if value.numel() and _storage(value) in self._computed_storages:
                raise UntraceableError("it makes a view of a tensor outside torch's operators")
            self._add_input(value)
        return self._nodes[id(value)][1]

    def _add_input(self, tensor: Tensor) -> None:
        last = self._last_placeholder
        with self._graph.inserting_after(last) if last else self._graph.inserting_before(None):
            self._last_placeholder = self._graph.placeholder(f"input_{len(self._inputs)}")
        self._nodes[id(tensor)] = tensor, self._last_placeholder
        self._last_placeholder.meta["example"] = Example.of(tensor)
        self._inputs.append(tensor)
        self._input_storages.add(_storage(tensor))

    def _track(self, result: Any, node: fx.Node) -> None:
        if isinstance(result, Tensor):
            self._nodes[id(result)] = result, node
            node.meta["example"] = Example.of(result)
            if _storage(result) not in self._input_storages:
                self._computed_storages.add(_storage(result))
        elif isinstance(result, tuple | list):
            for index, item in enumerate(result):
                self._track(item, self._graph.call_function(operator.getitem, (node, index)))

    def _keep_originals(self, target: Tensor) -> None:
        for index, tensor in enumerate(self._inputs):
            if index not in self._originals and _storage(tensor) == _storage(target):
                self._originals[index] = tensor.detach().clone()

    def undo(self) -> None:
        for index, original in self._originals.items():
            self._inputs[index].data.copy_(original)

    def finish(self, outputs: tuple[Tensor, ...]) -> Recording:
        self._graph.output(tuple(map(self._node, outputs)))
        captured = self._inputs[self._argument_count :]
        return Recording(self._graph, captured, sorted(self._originals))


def _is_plain_draw(args: Any, kwargs: Any) -> bool:
    return args[0].is_cpu and args[0].dtype == args[1].dtype and kwargs.get("generator") is None


def _refuse_data_dependence(func: Any, args: Any) -> None:
    if torch.Tag.data_dependent_output in func.tags:
        raise UntraceableError(
            "it branches on a tensor's value, or reads one (`if`, `float`, `.item()`, `one_hot`)"
        )
    if func is aten.index.Tensor:
        depends = any(index is not None and index.dtype == torch.bool for index in args[1])
    else:
        depends = torch.Tag.dynamic_output_shape in func.tags
    if depends:
        raise UntraceableError(f"the shape of the result of {func} depends on the data")
