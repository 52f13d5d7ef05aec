"""Finding the axes of chains and of rows, whose lengths the compiled code takes at run time.

Two axes are of one *class* if some loop runs along both in step. A class is *mixed* if anything
reads across it, as a slice, a shift or an index does. Only the structure counts, never a length, so
a layer that is as wide as the batch is long misleads nothing. Any class that passes the tests gives
the right result; the choice among them affects only the speed.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import NamedTuple

import torch

from pyrobnn.native.lower import Lowered, Output
from pyrobnn.native.nodes import (
    FACTORISATIONS,
    Access,
    Index,
    Nest,
    Node,
    ancestors,
    dense_strides,
    identity,
)

_FEWEST_LANES, _MOST_WASTED = 16, 2**19  # a short axis leaves lanes idle
_MOST_REPEATED = 2.0  # each chain repeats the work that all of them share


class Layout(NamedTuple):
    """Where an input or a result lies in its tensor, in elements."""

    chain_stride: int
    row_stride: int
    strides: Sequence[int]
    outer: int  # the number of axes outside the rows, whose strides depend on the row count


class Split(NamedTuple):
    """The graph of one chain, with the rows as an axis apart."""

    chains: int
    rows: int
    inputs: dict[int, Node]
    outputs: list[Output]
    layouts: dict[Node, Layout]


def split(lowered: Lowered, carried: int, trained: Collection[int]) -> Split:
    """The chains are the first axis of the first argument. No `trained` input has rows."""
    nodes = ancestors(output.node for output in lowered.outputs)
    inputs = {position: node for position, node in lowered.inputs.items() if node in set(nodes)}
    state = [o.node for i, o in enumerate(lowered.outputs) if i < carried or o.written is not None]
    changing = {*range(carried), *(output.written for output in lowered.outputs)}
    state += [node for position, node in inputs.items() if position in changing]
    edges = [*inputs.values(), *(output.node for output in lowered.outputs)]
    first = inputs.get(0)
    classes = _Classes(nodes, [first, *state] if first and first.sizes and carried else [])
    chains = classes.of(first, 0) if first and first.sizes else None
    if not classes.are_chains(chains, edges, state):
        classes, chains = _Classes(nodes, []), None
    fixed = [*state, *(node for position, node in inputs.items() if position in trained)]
    rows = classes.best_rows({chains, *(c for node in fixed for c in classes.of_node(node))})
    return _Rewriter(classes, chains, rows).split(nodes, inputs, lowered.outputs)


class _Classes:
    def __init__(self, nodes: Sequence[Node], alike: Sequence[Node]) -> None:
        """The first axes of the nodes `alike` are put in one class if they are equally long."""
        self._nodes, self._parents = nodes, dict[Hashable, Hashable]()
        mixed = [place for node in nodes for place in self._join_within(node)]
        for node in alike:
            if node.sizes[:1] == alike[0].sizes[:1]:
                self._parents[self.of(node, 0)] = self.of(alike[0], 0)
        self._mixed = set(map(self._root, mixed))
        self.lengths: dict[Hashable, int] = {}
        self._work: dict[Hashable, int] = defaultdict(int)
        self._reduced: dict[Hashable, list[Node]] = defaultdict(list)
        self._total = 0
        for node in nodes:
            own = self.of_node(node)
            self.lengths.update(zip(own, node.sizes, strict=True))
            loops = [self.of_nest(node, index) for index in range(len(node.nests))]
            self._mixed.update(c for group in (own, *loops) for c in group if group.count(c) > 1)
            for nest, variables in zip(node.nests, loops, strict=True):
                self._total += (work := math.prod(nest.domain))
                for kind in variables:
                    self._work[kind] += work
                    if kind not in own:
                        self._reduced[kind].append(node)

    def of(self, node: Node, axis: int) -> Hashable:
        return self._root((node, axis))

    def of_node(self, node: Node) -> list[Hashable]:
        return [self.of(node, axis) for axis in range(len(node.sizes))]

    def of_nest(self, node: Node, index: int) -> list[Hashable]:
        return [self._root((node, index, v)) for v in range(len(node.nests[index].domain))]

    def are_chains(self, kind: Hashable, edges: Sequence[Node], state: Sequence[Node]) -> bool:
        if kind is None or kind in self._mixed or kind in self._reduced:
            return False
        if any(node.op == "arange" and self.of(node, 0) == kind for node in self._nodes):
            return False
        shared = self._total - self._work[kind]
        return (
            not any(kind in self.of_node(node)[1:] for node in edges)
            and all(kind in self.of_node(node) for node in state)
            and shared * self.lengths[kind] <= _MOST_REPEATED * self._total + _MOST_WASTED
        )

    def best_rows(self, excluded: set[Hashable]) -> Hashable:
        factorised = (node for node in self._nodes if node.op in FACTORISATIONS)
        excluded = excluded | self._mixed | {c for node in factorised for c in self.of_node(node)}
        candidates = [
            kind
            for kind, length in self.lengths.items()
            if kind not in excluded
            and all(map(_adds_floats, self._reduced[kind]))
            and self._work[kind] * (_FEWEST_LANES / length - 1) <= _MOST_WASTED
        ]
        return max(candidates, key=self._work.__getitem__, default=None)

    def _root(self, place: Hashable) -> Hashable:
        while (parent := self._parents.setdefault(place, place)) != place:
            self._parents[place] = place = self._parents[parent]
        return place

    def _join_within(self, node: Node) -> Iterator[Hashable]:
        """Joins what this node's loops run along in step, and yields what they mix."""
        if node.op in FACTORISATIONS:
            yield from ((node, len(node.sizes) - back) for back in (1, 2))
        for number, nest in enumerate(node.nests):
            for other, indices in (*nest.operands, (node, nest.target)):
                for axis, index in enumerate(indices):
                    variable, step = index.steps[0] if len(index.steps) == 1 else (0, 0)
                    length = nest.domain[variable : variable + 1]
                    if (index.offset, step, length) == (0, 1, (other.sizes[axis],)):
                        self._parents[self._root((node, number, variable))] = self.of(other, axis)
                    else:
                        yield other, axis
                        yield from ((node, number, own) for own, _ in index.steps)


def _adds_floats(node: Node) -> bool:
    return node.op in ("sum", "scatter") and node.dtype.is_floating_point


class _Rewriter:
    """Takes the chains and the rows out of every node's axes."""

    def __init__(self, classes: _Classes, chains: Hashable, rows: Hashable) -> None:
        self._classes, self._chains, self._rows = classes, chains, rows
        self._new: dict[Node, Node] = {}
        self._kept: dict[Node, list[int]] = {}
        self._layouts: dict[Node, Layout] = {}

    def split(self, nodes: Sequence[Node], inputs: dict[int, Node], outputs: list[Output]) -> Split:
        read = {}
        for old in nodes:
            new = self._new[old] = self._node(old)
            if old.op == "input":
                read[old.value], self._layouts[new] = new, self._layout(old)
                if new.has_rows:  # into a tile, where the rows are innermost
                    self._new[old] = _unary("copy", new, new.dtype)
            elif new.sums_rows and not new.sizes and new.dtype == torch.float32:
                new.dtype = torch.float64  # a log density must not lose digits as tiles add up
                self._new[old] = _unary("cast", new, torch.float32)
        results = []
        for output in outputs:
            new = self._new[output.node]
            if new.has_rows or new.op == "input":
                new = _unary("copy", new, new.dtype)
            self._layouts[new] = self._layout(output.node)
            results.append(output._replace(node=new))
        chains, rows = (self._classes.lengths.get(kind, 1) for kind in (self._chains, self._rows))
        return Split(chains, rows, {p: read[p] for p in inputs}, results, self._layouts)

    def _others(self, kinds: Sequence[Hashable]) -> list[int]:
        return [i for i, kind in enumerate(kinds) if kind not in (self._chains, self._rows)]

    def _layout(self, node: Node) -> Layout:
        kinds, strides = self._classes.of_node(node), dense_strides(node.sizes)
        by_kind, kept = dict(zip(kinds, strides, strict=True)), self._others(kinds)
        row_axis = kinds.index(self._rows) if self._rows in kinds else 0
        own, outer = [strides[axis] for axis in kept], sum(axis < row_axis for axis in kept)
        return Layout(by_kind.get(self._chains, 0), by_kind.get(self._rows, 0), own, outer)

    def _node(self, old: Node) -> Node:
        kinds = self._classes.of_node(old)
        kept = self._kept[old] = self._others(kinds)
        nests = tuple(self._nest(old, index) for index in range(len(old.nests)))
        sizes = tuple(old.sizes[axis] for axis in kept)
        return Node(old.op, old.dtype, sizes, nests, old.value, self._rows in kinds)

    def _nest(self, old: Node, index: int) -> Nest:
        nest, kinds = old.nests[index], self._classes.of_nest(old, index)
        kept = self._others(kinds)
        variables = [*kept, *range(len(kinds), len(kinds) + len(nest.bounds))]
        numbers = dict(zip(variables, identity(len(variables)), strict=True))

        def renumbered(node: Node, indices: Sequence[Index]) -> tuple[Index, ...]:
            return tuple(indices[axis].substituted(numbers) for axis in self._kept[node])

        return Nest(
            tuple(nest.domain[variable] for variable in kept),
            tuple(Access(self._new[node], renumbered(node, at)) for node, at in nest.operands),
            renumbered(old, nest.target),
            nest.bounds,
            self._rows in kinds,
        )


def _unary(op: str, node: Node, dtype: torch.dtype) -> Node:
    every = identity(len(node.sizes))
    nest = Nest(node.sizes, (Access(node, every),), every, (), node.has_rows)
    return Node(op, dtype, node.sizes, (nest,), has_rows=node.has_rows)
