"""From a recorded graph, which has views and writes in place, to nodes, which have neither."""

import operator
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import fx

from pyrobnn.native import arrays, simplify
from pyrobnn.native.formulas import POINTWISE, TESTS
from pyrobnn.native.nodes import Access, Index, Node, UnsupportedError, dense_strides
from pyrobnn.native.operators import OPERATORS
from pyrobnn.native.shapes import VIEWS, Result, as_strided
from pyrobnn.native.views import View, axes_of, made, nest, new_dims

aten = torch.ops.aten

_TAKE_EMPTY = (aten.cat.default, aten.native_batch_norm_backward.default)
_REFUSED = (aten.t_.default, aten.transpose_.default, aten.view.dtype)  # unlike their namesakes


class Output(NamedTuple):
    node: Node
    shape: Sequence[int]  # with ones where the result is broadcast
    written: int | None = None  # the input that it replaces


class Lowered(NamedTuple):
    inputs: dict[int, Node]  # by position, if they are read; their axes are in the order of memory
    outputs: list[Output]  # the results, and then the new values of inputs


def lower(graph: fx.Graph, written: Collection[int], carried: int) -> Lowered:
    """The first `carried` results are the next call's first arguments."""
    with simplify.new_graph():
        tensors = _Tensors(graph)
        for node in graph.nodes:
            if node.op == "call_function":
                tensors.run(node)
        results: Any = graph.output_node().args[0]
        outputs = [_output(tensors.read(n), i >= carried) for i, n in enumerate(results)]
        placeholders = dict(enumerate(tensors.placeholders))
        if not all(is_contiguous(placeholders[i].meta["example"]) for i in range(carried)):
            raise UnsupportedError("its state is not contiguous")
        # Noise is drawn anew for each call, so nothing sees a change to it.
        changed = {
            i: n
            for i, n in placeholders.items()
            if n in tensors.writes and "is_noise" not in n.meta
        }
        if set(written) != set(changed):
            raise UnsupportedError("it writes to a tensor that it also reads under another name")
        for position, node in changed.items():
            if not is_contiguous(node.meta["example"]):
                raise UnsupportedError("it writes to a tensor that is not contiguous")
            outputs.append(_output(tensors.read(node), False)._replace(written=position))
        return Lowered(tensors.inputs, outputs)


def memory_order(example: Any) -> list[int]:
    """The dimensions along which a tensor's numbers differ, from the outermost."""
    dims = [d for d, size in enumerate(example.shape) if size > 1 and example.stride[d]]
    return sorted(dims, key=lambda dim: -example.stride[dim])


def is_dense(example: Any) -> bool:
    order = memory_order(example)
    return [example.stride[d] for d in order] == dense_strides([example.shape[d] for d in order])


def is_contiguous(example: Any) -> bool:
    order = [dim for dim, size in enumerate(example.shape) if size > 1]
    return is_dense(example) and memory_order(example) == order


def _output(view: View, may_broadcast: bool) -> Output:
    used = view.access.variables
    dims = tuple(d if not may_broadcast or set(d) & set(used) else () for d in view.dims)
    view, axes = View(view.access, dims), axes_of(dims)
    if view.dtype == torch.bool:
        return Output(_copy(view, torch.uint8).node, view.shape)
    return Output(view.dense(axes).node, view.shape)


def _copy(view: View, dtype: torch.dtype) -> Access:
    axes = axes_of(view.dims)
    return made("copy", dtype, axes, nest(axes, [view.access], map(Index.of, axes)))


class _Tensors:
    """The present value of each recorded tensor. A view is taken anew after a write to its base."""

    def __init__(self, graph: fx.Graph) -> None:
        self.placeholders = graph.find_nodes(op="placeholder")
        self.inputs: dict[int, Node] = {}
        self.writes: dict[fx.Node, int] = {}
        self._values: dict[tuple[fx.Node, int], Any] = {}
        self._views: dict[fx.Node, tuple[fx.Node, Callable[[Any], Any]]] = {}

    def read(self, node: fx.Node) -> Any:
        key = node, self.writes.get(self._base(node), 0)
        if key not in self._values:
            if node in self._views:
                parent, take = self._views[node]
                self._values[key] = take(self.read(parent))
            else:
                self._values[key] = self._input(node)
        return self._values[key]

    def run(self, node: fx.Node) -> None:
        first: Any = node.args[0] if node.args else None
        if node.target is operator.getitem:
            take = partial(_item, node)
            if first in self._views:
                self._views[node] = first, take
            else:
                self._values[node, 0] = take(self.read(first))
            return
        schema = getattr(node.target, "_schema", None)
        name = schema.name.removeprefix("aten::") if schema else ""
        plain = name.removesuffix("_")
        is_known = any(plain in table for table in (VIEWS, OPERATORS, POINTWISE, TESTS))
        if name == "as_strided" and (first := self._base(first)).op != "placeholder":
            example = first.meta["example"]
            is_known = len(node.args) == 4 and is_dense(example) and 0 not in example.stride
        if not (schema and is_known) or "out" in node.kwargs or node.target in _REFUSED:
            raise UnsupportedError(f"it calls {node.target}, which the C back end lacks")
        given: list[Any] = [*node.args]
        given += [node.kwargs.get(a.name, a.default_value) for a in schema.arguments[len(given) :]]
        if name == "as_strided":
            self._views[node] = first, lambda x: as_strided(x, example.stride, *given[1:])
            return
        if plain in VIEWS:
            self._views[node] = first, lambda x: VIEWS[plain](_result(node), x, *given[1:])
            return
        value = _computed(plain, node, fx.node.map_arg(tuple(given), cast(Any, self._operand)))
        if name == "native_batch_norm":  # its schema does not say that it writes
            for buffer, new in zip(given[3:5], value[3:], strict=False):
                self._write(buffer, _fitted(new, _result(buffer)))
        if name == plain:
            self._values[node, 0] = value
        else:
            self._write(first, value)
            self._views[node] = first, lambda x: x

    def _operand(self, node: fx.Node) -> View | None:
        if 0 not in node.meta["example"].shape:
            view: View = self.read(node)
            return view
        if any(user.target not in _TAKE_EMPTY for user in node.users):
            raise UnsupportedError("it computes with an empty tensor")
        return None

    def _base(self, node: fx.Node) -> fx.Node:
        return self._base(self._views[node][0]) if node in self._views else node

    def _taken_of(self, node: fx.Node, base: View) -> Any:
        if node not in self._views:
            return base
        parent, take = self._views[node]
        return take(self._taken_of(parent, base))

    def _write(self, node: fx.Node, value: View) -> None:
        base = self._base(node)
        shape = base.meta["example"].shape
        whole = arrays.blank(shape)
        if (part := self._taken_of(node, whole)).access.node is not whole.access.node:
            # Its dimensions were merged, which only a flat tensor's can be without a copy.
            part = self._taken_of(node, arrays.blank([shape.numel()]).reshape(shape))
            value = arrays.overwritten(
                self.read(base).reshape([shape.numel()]), part, value
            ).reshape(shape)
        elif part is not whole:
            value = arrays.overwritten(self.read(base), part, value)
        self.writes[base] = self.writes.get(base, 0) + 1
        self._values[base, self.writes[base]] = value

    def _input(self, node: fx.Node) -> View:
        example, position = node.meta["example"], self.placeholders.index(node)
        if example.dtype not in simplify.NUMPY_TYPES or 0 in example.shape:
            raise UnsupportedError(f"it reads a tensor that is empty, or of type {example.dtype}")
        dims, is_mask = new_dims(example.shape), example.dtype == torch.bool
        axes = axes_of(dims[dim] for dim in memory_order(example))
        stored = torch.uint8 if is_mask else example.dtype
        self.inputs[position] = Node("input", stored, tuple(a.size for a in axes), value=position)
        access = Access(self.inputs[position], tuple(map(Index.of, axes)))
        return View(_copy(View(access, (tuple(axes),)), torch.bool) if is_mask else access, dims)


def _result(node: fx.Node) -> Any:
    if "example" not in node.meta:
        return None
    shape, _, dtype, _ = node.meta["example"]
    if dtype not in simplify.NUMPY_TYPES and node.target is not operator.getitem:
        raise UnsupportedError(f"it computes in {dtype}")
    return Result(shape, dtype if dtype in simplify.NUMPY_TYPES else torch.int64)  # an error code


def _fitted(view: View, out: Result) -> View:
    view = view.to(out.dtype)
    return view if view.shape == list(out.shape) else view.reshape(out.shape)


def _item(node: fx.Node, values: Any) -> Any:
    out = _result(node)
    return None if out is None or 0 in out.shape else _fitted(values[node.args[1]], out)


def _computed(name: str, node: fx.Node, given: Any) -> Any:
    out = _result(node)
    if out and 0 in out.shape:
        return None
    if name in OPERATORS:
        value = OPERATORS[name](out, *given)
        return _fitted(value, out) if out else value
    dtype = out.dtype
    if name in TESTS or node.target._schema.is_mutable:  # type: ignore[union-attr]
        dtype = _promoted(given[:2])
    if name.startswith("logical"):
        dtype = torch.bool
    typed = [value.to(dtype) if isinstance(value, View) else value for value in given]
    return (TESTS | POINTWISE)[name](*typed).to(out.dtype).expand(out.shape)


def _promoted(operands: Sequence[Any]) -> torch.dtype:
    alike = [
        torch.empty([1] * min(o.rank, 1), dtype=o.dtype, device="cpu") if isinstance(o, View) else o
        for o in operands
        if isinstance(o, View | int | float)
    ]
    return torch.result_type(alike[0], alike[-1])
