"""A function of a model's arguments as a module that needs nothing but torch."""

import keyword
import operator
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx, nn

from pyrobnn.core.calls import Call
from pyrobnn.core.data import TensorFormat
from pyrobnn.engine import torch_private
from pyrobnn.engine.any_shape import ResizableGraph

Axes = Sequence[tuple[int, int]]  # of one length: a tensor's place in a call, and its axis
_RESERVED = ("self", "torch", "getattr")


def plain_module(
    recorded: ResizableGraph,
    call: Call,
    free: Sequence[Axes],
    results: Sequence[str],
    like: TensorFormat,
    unit: int = 1,
) -> fx.GraphModule:
    """Its `forward` takes those arguments of `call` that hold tensors, and returns a dict.

    The `free` axes may have any length. What the graph has captured becomes its buffers, and the
    types and devices in it follow them, so that `to` works. The graph takes the first free axes
    in blocks of `unit`, so the module fills up with repeats and cuts its results.
    """
    graph, root = fx.Graph(), nn.Module()

    def buffer(tensor: Tensor) -> fx.Node:
        name = f"tensor_{len(vars(root)['_buffers'])}"
        root.register_buffer(name, tensor.detach().clone())
        return graph.get_attr(name)

    used = {place for place, node in enumerate(recorded.arguments) if node.users}
    # An input may count by its length alone.
    used |= {axes[0][0] for axes in free if used.isdisjoint(place for place, _ in axes)}
    named = _placeholders(graph, call, used)
    anchor = buffer(torch.zeros(1, dtype=like.dtype, device=like.device))
    attribute = cache(lambda name: graph.call_function(getattr, (anchor, name)))

    def constant(value: Any) -> Any:
        if isinstance(value, Tensor):
            return buffer(value)
        if isinstance(value, torch.dtype | torch.device) and value in like:
            return attribute(type(value).__name__)
        return value

    inputs: list[Any] = []
    sizes: list[Any] = [None] * len(free)
    for place, tensor in enumerate(call.flatten().tensors):
        path, node = named[place]
        if node is not None:
            graph.call_method("dim", (node,))  # for a NumPy array, this error is the plainest
            wanted: list[Any] = list(tensor.shape)
            for number, axis in (
                (n, a) for n, own in enumerate(free) for p, a in own if p == place
            ):
                sizes[number] = sizes[number] or graph.call_method("size", (node, axis))
                wanted[axis] = sizes[number]
            node = _checked(graph, node, path, wanted)
            if tensor.is_floating_point():
                node = graph.call_method("to", (node, constant(tensor.dtype)))
        inputs.append(node)
    if unit == 1:
        found = recorded.copy_into(graph, inputs, sizes, constant)
    else:
        rows: Any = fx.Proxy(sizes[0])
        blocks = rows // unit + 2  # an exported program would refuse a single block

        def places(count: fx.Node) -> fx.Node:
            return graph.call_function(torch.arange, (count,), {"device": attribute("device")})

        padded = graph.call_method("clamp", (places((blocks * unit).node), 0, (rows - 1).node))
        for place, axis in (pair for pair in free[0] if inputs[pair[0]] is not None):
            inputs[place] = graph.call_method("index_select", (inputs[place], axis, padded))
        found = recorded.copy_into(graph, inputs, [blocks.node, *sizes[1:]], constant)
        for place, axis in ((p, a) for p, axes in enumerate(recorded.row_axes) for a in axes):
            found[place] = graph.call_method("index_select", (found[place], axis, places(sizes[0])))
    graph.output(dict(zip(results, found, strict=True)))
    return fx.GraphModule(root.eval(), graph, "PosteriorModule")


def _placeholders(graph: fx.Graph, call: Call, used: set[int]) -> list[tuple[str, fx.Node | None]]:
    """Each tensor's name and node. Arguments after the last one that is used may be left out."""
    paths = [(name, keys) for name, value in call.items() for keys in _paths(value)]
    names = list(dict.fromkeys(name for name, _ in paths))
    needed = max((names.index(paths[place][0]) for place in used), default=-1)
    arguments = {}
    for index, name in enumerate(names):
        # The name becomes source code, so anything else than a plain one is replaced.
        is_plain = name.isidentifier() and not keyword.iskeyword(name) and name not in _RESERVED
        optional: Any = {"default_value": None} if index > needed else {}
        arguments[name] = graph.placeholder(name if is_plain else f"argument_{index}", **optional)
    found: list[tuple[str, fx.Node | None]] = []
    for place, (name, keys) in enumerate(paths):
        node = arguments[name]
        for key in keys if place in used else ():
            node = graph.call_function(operator.getitem, (node, key))
        found.append((name + "".join(f"[{k!r}]" for k in keys), node if place in used else None))
    return found


def _paths(value: Any) -> Iterator[tuple[Any, ...]]:
    if isinstance(value, Tensor):
        yield ()
    elif isinstance(value, Mapping | tuple | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from ((key, *rest) for rest in _paths(item))


def _checked(graph: fx.Graph, node: fx.Node, name: str, wanted: list[Any]) -> fx.Node:
    """The graph would reshape an input of another shape without complaint."""
    shown = ", ".join(str(size) if isinstance(size, int) else "any" for size in wanted)
    message = f"{name} must have the shape ({shown}), and as many rows as the other inputs."

    def require(method: str, args: tuple[Any, ...], value: Any) -> None:
        is_equal = graph.call_function(operator.eq, (graph.call_method(method, args), value))
        graph.call_function(torch_private.traceable_assert, (is_equal, message))

    if wanted and all(type(size) is int and size == 1 for size in wanted[1:]):
        require("numel", (node,), wanted[0])  # a vector and a column are the same
        return graph.call_method("reshape", (node, wanted))
    require("dim", (node,), len(wanted))
    for axis, size in enumerate(wanted):
        require("size", (node, axis), size)
    return node
