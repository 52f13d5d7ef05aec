"""A recording that holds for any number of rows, found by comparing recordings of several sizes.

Tracing with symbolic sizes cannot do that: `len(x)` in a Pyro program must be a plain integer.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate

from pyrobnn.engine.graph import has_effect
from pyrobnn.engine.recorder import Recording, UntraceableError
from pyrobnn.engine.rewrites import skip_idle_operations

aten = torch.ops.aten
_HIGHEST_POWER = 3


class Formula(NamedTuple):
    """An integer argument, as `offset + factor * prod(size ** power)`."""

    offset: int
    factor: int
    powers: tuple[int, ...]


class ResizableGraph:
    """`first` is at `sizes`. Each of the `others` has one size replaced by its entry of `changed`.

    Raises `UntraceableError` if they differ in more than integers that follow from the sizes.
    """

    def __init__(
        self,
        first: Recording,
        others: Sequence[Recording],
        sizes: Sequence[int],
        changed: Sequence[int],
    ) -> None:
        self._sizes, self._changed = sizes, changed
        if any(recording.written for recording in (first, *others)):
            raise UntraceableError("it writes into its inputs or its weights")
        tables = [_tidied(recording) for recording in (first, *others)]
        if len({len(nodes) for nodes, _ in tables}) > 1:
            raise UntraceableError("its operations depend on the size, as in a loop over rows")
        self.nodes, self.captured = tables[0]
        results: Any = (nodes[-1].args[0] for nodes, _ in tables[:2])
        shapes = ([n.meta["example"].shape for n in own] for own in zip(*results, strict=True))
        # For each result, the axes that follow the first size.
        self.row_axes = [[a for a, n in enumerate(s[0]) if n != s[-1][a]] for s in shapes]
        self.arguments = first.graph.find_nodes(op="placeholder")[: -len(first.captured) or None]
        self._formulas: dict[fx.Node, list[Any]] = {}
        for nodes in zip(*(nodes for nodes, _ in tables), strict=True):
            if nodes[0] in self.captured:
                held = [own.get(node) for node, (_, own) in zip(nodes, tables, strict=True)]
                if not all(_is_same(tensor, self.captured[nodes[0]]) for tensor in held):
                    raise UntraceableError("it reads a tensor that depends on the size")
            elif nodes[0].op == "call_function":
                leaves = [_leaves(node) for node in nodes]
                if len({(n.target, len(own)) for n, own in zip(nodes, leaves, strict=True)}) > 1:
                    raise UntraceableError("its operations depend on the size")
                self._formulas[nodes[0]] = [*map(self._fitted, zip(*leaves, strict=True))]

    def _fitted(self, values: Sequence[Any]) -> Any:
        first, *others = values
        if isinstance(first, fx.Node) or all(repr(other) == repr(first) for other in others):
            return first
        if all(type(value) is int for value in values):
            trials = list(zip(others, self._sizes, self._changed, strict=True))
            powers = tuple(_power(first, *trial) for trial in trials)
            if min(powers) >= 0:
                factor, rest = divmod(first, math.prod(map(pow, self._sizes, powers)))
                if not rest:
                    return Formula(0, factor, powers)
            (other, size, changed), *more = (trial for trial in trials if trial[0] != first)
            slope, rest = divmod(other - first, changed - size)
            if not more and not rest:
                return Formula(first - slope * size, slope, tuple(int(o != first) for o in others))
        raise UntraceableError("it computes a number from the size in a way that cannot be told")

    def copy_into(
        self,
        graph: fx.Graph,
        inputs: Sequence[fx.Node],
        sizes: Sequence[fx.Node],
        constant: Callable[[Any], Any],
    ) -> list[fx.Node]:
        """Its results. `constant` replaces each captured tensor, and each other fixed argument."""
        new = dict(zip(self.arguments, inputs, strict=True))
        new |= {node: constant(tensor) for node, tensor in self.captured.items()}
        products: dict[Formula, Any] = {}

        def rebuilt(leaf: Any) -> Any:
            if isinstance(leaf, Formula):
                if leaf not in products:
                    products[leaf] = _computed(graph, leaf, sizes)
                return products[leaf]
            return new[leaf] if isinstance(leaf, fx.Node) else constant(leaf)

        for node, leaves in self._formulas.items():
            target: Any = node.target
            given = iter([*map(rebuilt, leaves)])
            args, kwargs = _filled(node, given)
            if target is aten.squeeze.default:  # it must not take a single row for a spare axis
                shape = node.all_input_nodes[0].meta["example"].shape
                target, args = (
                    aten.squeeze.dims,
                    (*args, [a for a, n in enumerate(shape) if n == 1]),
                )
            if target in (aten.reshape.default, aten.expand.default):  # `jit.trace` follows these
                new[node] = graph.call_method(target.__name__.partition(".")[0], args[:2])
            elif target is aten.arange.default:
                new[node] = graph.call_function(torch.arange, args, dict(kwargs))
            elif target is aten.index.Tensor:  # a pickled module is traced again, and this can be
                index = tuple(slice(None) if part is None else part for part in args[1])
                new[node] = graph.call_method("__getitem__", (args[0], index))
            else:
                new[node] = graph.call_function(target, args, dict(kwargs))
        results: Any = self.nodes[-1].args[0]
        return [new[node] for node in results]


def _tidied(recording: Recording) -> tuple[list[fx.Node], dict[fx.Node, Tensor]]:
    """The nodes that matter, and the captured tensors among them."""
    graph = recording.graph
    skip_idle_operations(graph)
    _spell_out_means(graph)
    graph.eliminate_dead_code(has_effect)
    inputs = graph.find_nodes(op="placeholder")
    held = dict(
        zip(inputs[len(inputs) - len(recording.captured) :], recording.captured, strict=True)
    )
    nodes = [node for node in graph.nodes if node not in held or node.users]
    return nodes, {node: tensor for node, tensor in held.items() if node.users}


def _spell_out_means(graph: fx.Graph) -> None:
    """An exporter names a value after its operator, and "mean" must stay free for an output."""
    for node in [n for n in graph.nodes if n.target in (aten.mean.dim, aten.mean.default)]:
        before, after = (n.meta["example"].shape.numel() for n in (node.all_input_nodes[0], node))
        total = aten.sum.dim_IntList if node.target is aten.mean.dim else aten.sum.default
        with graph.inserting_before(node):
            summed = graph.call_function(total, node.args, node.kwargs)
        node.target, node.args, node.kwargs = aten.div.Tensor, (summed, before // after), {}


def _is_same(tensor: Tensor | None, like: Tensor) -> bool:
    if tensor is None or tensor is like:
        return tensor is like
    return tensor.shape == like.shape and torch.allclose(tensor, like, 0, 0, equal_nan=True)


def _leaves(node: fx.Node) -> list[Any]:
    found: list[Any] = []
    map_aggregate((node.args, node.kwargs), found.append)
    return found


def _filled(node: fx.Node, leaves: Any) -> Any:
    return map_aggregate((node.args, node.kwargs), lambda _: next(leaves))


def _power(first: int, other: int, size: int, changed: int) -> int:
    """Of the size in the value, or -1 if the value is no multiple of a power."""
    fits = (p for p in range(_HIGHEST_POWER + 1) if first * changed**p == other * size**p)
    return next(fits, -1)


def _computed(graph: fx.Graph, formula: Formula, sizes: Sequence[fx.Node]) -> Any:
    factors: list[Any] = [s for s, p in zip(sizes, formula.powers, strict=True) for _ in range(p)]
    value = factors.pop()
    for factor in (*factors, *[formula.factor] * (formula.factor != 1)):
        value = graph.call_function(operator.mul, (value, factor))
    return graph.call_function(operator.add, (value, formula.offset)) if formula.offset else value
