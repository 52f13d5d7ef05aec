"""The stages in order: from a recorded graph to C source, and a map of the memory that it uses."""

import math
import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from pyrobnn.native import build, emit
from pyrobnn.native.axes import Layout, Split, split
from pyrobnn.native.copies import copy
from pyrobnn.native.function import Function, Machine, Place
from pyrobnn.native.lower import lower
from pyrobnn.native.nodes import Node, UnsupportedError, ancestors
from pyrobnn.native.schedule import Stage, schedule

_EMITTERS = {
    "elementwise": emit.elementwise,
    "product": emit.product_block,
    "fold": emit.fold_block,
    "copy": copy,
}
_SIGNATURE = "(char *shared, char *local, const i64 *at, i64 first, i64 count)"
_TILES, _TILE_BYTES = (128, 64), 2**18  # a tile's values should stay in the core's cache
_LARGEST_TILE_BYTES = 2**22
_ALIGNMENT = 64
# Beyond these BLAS is as fast, and has more threads.
_WIDEST_PRODUCT, _MOST_UNTILED_WORK = 2**16, 2**25
_MOST_OPERATIONS = 20_000


@dataclass
class Translation:
    source: str
    graph: Split
    stages: list[Stage]
    calls: list[list[tuple[int, list[int]]]]  # for each stage, each loop's function and its table
    memory: "Memory"
    external: Collection[Node]
    carried: int
    machine: Machine
    work: int  # the operations of one chain, roughly


def translate(
    graph: fx.Graph, written: Collection[int], carried: int, trained: Collection[int]
) -> Translation:
    """Raises `UnsupportedError` for a graph that is better left to another back end."""
    examples = [node.meta["example"] for node in graph.nodes if "example" in node.meta]
    if any(example.device.type != "cpu" for example in examples):
        raise UnsupportedError("it does not run on the CPU")
    if os.name != "posix":
        raise UnsupportedError("that needs Linux or macOS")
    if len(examples) > _MOST_OPERATIONS:
        raise UnsupportedError(f"it has more than {_MOST_OPERATIONS:,} operations")
    one = split(lower(graph, written, carried), carried, trained)
    results = [output.node for output in one.outputs]
    nodes = ancestors(results)
    _refuse_large_products(nodes)
    stages, external = schedule(results), _external(one, nodes)
    real_bytes = _usual_real_bytes(nodes)
    processor = build.processor()
    lanes = max(processor.vector_bytes // real_bytes, 4)
    machine = Machine(lanes, processor.registers, _tile(stages))
    memory = Memory(nodes, stages, external, machine, real_bytes)
    texts: dict[str, int] = {}
    calls: list[list[tuple[int, list[int]]]] = []
    for number, stage in enumerate(stages):
        calls.append([])
        for loop in stage.loops:
            _EMITTERS[loop.kind](function := Function(machine, external), loop)
            table = [memory.locate(entry, number) for entry in function.table]
            calls[-1].append((texts.setdefault(function.text, len(texts)), table))
    nests = (n for s in stages for loop in s.loops for node in loop.members for n in node.nests)
    work = sum(math.prod(nest.domain) * (one.rows if nest.has_rows else 1) for nest in nests)
    source = _source(texts, lanes, real_bytes)
    return Translation(source, one, stages, calls, memory, external, carried, machine, work)


class Memory:
    """The workspace: the local part of a segment of the rows, and then the shared part."""

    def __init__(
        self,
        nodes: Sequence[Node],
        stages: Sequence[Stage],
        external: Collection[Node],
        machine: Machine,
        real_bytes: int,
    ) -> None:
        self._machine, self.real_bytes, self._external = machine, real_bytes, external
        self.offsets: dict[Node, int] = {}
        self._tiles: list[dict[Node, int]] = []
        self.sums: list[tuple[int, int, int]] = []  # of each stage: where, doubles and floats
        stored = [[n for loop in s.loops for n in loop.members if n in loop.stored] for s in stages]
        end = 0
        for own in stored:  # every pass over the rows uses the same memory
            self._tiles.append({})
            tiled = [node for node in own if node.has_rows and node not in external]
            end = max(end, self._place(tiled, 0, self._tiles[-1]))
        for own in stored:
            sums = [node for node in own if node.sums_rows]
            middle = self._place([n for n in sums if n.dtype == torch.float64], end, self.offsets)
            stop = self._place([n for n in sums if n.dtype == torch.float32], middle, self.offsets)
            self.sums.append((end, (middle - end) // 8, (stop - middle) // 4))
            end = stop
        self.local_bytes = end
        kept = {node for own in stored for node in own if not (node.has_rows or node.sums_rows)}
        shared = [node for node in nodes if node in kept or node in external or not node.nests]
        self.shared_end = self._place(shared, end, self.offsets)

    def itemsize(self, node: Node) -> int:
        return self.real_bytes if node.dtype == torch.bool else node.dtype.itemsize

    def locate(self, entry: Place | int, stage: int) -> int:
        if isinstance(entry, int):
            return entry
        start = self._tiles[stage].get(entry.node, self.offsets.get(entry.node))
        assert start is not None
        return start + entry.offset * self.itemsize(entry.node)

    def _place(self, nodes: Iterable[Node], start: int, offsets: dict[Node, int]) -> int:
        for node in nodes:
            padded = node.size + self._machine.lanes * bool(node.sizes)
            count = node.size * self._machine.tile if node.has_rows else padded
            size = 8 if node in self._external else count * self.itemsize(node)
            offsets[node], start = start, start + -(-size // _ALIGNMENT) * _ALIGNMENT
        return start


def _refuse_large_products(nodes: Sequence[Node]) -> None:
    products = [node for node in nodes if node.op == "sum" and len(node.nests[0].operands) == 2]
    parts = (part for node in products for part in (node, *(o.node for o in node.operands)))
    widest = max((part.size for part in parts), default=0)
    if widest > _WIDEST_PRODUCT:
        raise UnsupportedError(f"it multiplies a matrix of {widest:,} numbers, which suits BLAS")
    untiled = sum(math.prod(n.domain) for node in nodes for n in node.nests if not n.has_rows)
    if untiled > _MOST_UNTILED_WORK:
        raise UnsupportedError("it has large operations that cannot be cut into tiles of rows")


def _external(one: Split, nodes: Sequence[Node]) -> dict[Node, Layout]:
    """What stays in its tensor: whatever has rows, and tables that are only looked up in."""
    nests = [nest for node in nodes for nest in node.nests]
    copied = {o.node for nest in nests for o in nest.operands[bool(nest.bounds) :]}
    is_table = {node for node in one.inputs.values() if node not in copied}
    return {n: layout for n, layout in one.layouts.items() if n.has_rows or n in is_table}


def _usual_real_bytes(nodes: Sequence[Node]) -> int:
    """The lanes are counted in the type that does most of the work."""
    weight = {torch.float32: 1, torch.float64: -1}
    votes = sum(weight.get(node.dtype, 0) * node.size * (1 + 99 * node.has_rows) for node in nodes)
    return 4 if votes >= 0 else 8


def _tile(stages: Sequence[Stage]) -> int:
    row_bytes = [
        sum(n.size * n.dtype.itemsize for loop in stage.loops for n in loop.stored if n.has_rows)
        for stage in stages
    ]
    if _TILES[-1] * max(row_bytes, default=0) > _LARGEST_TILE_BYTES:
        raise UnsupportedError("each of its rows has too many activations to keep in the cache")
    return next((t for t in _TILES if t * max(row_bytes, default=0) <= _TILE_BYTES), _TILES[-1])


def _source(texts: Collection[str], lanes: int, real_bytes: int) -> str:
    def pairs(first: int) -> str:
        """In each group of four lanes, two of one vector and two of the other."""
        steps = (0, 2, lanes, lanes + 2)
        return ", ".join(str(first + group + s) for group in range(0, lanes, 4) for s in steps)

    parts = [_defined(LANES=lanes, REAL_BYTES=real_bytes, EVEN=pairs(0), ODD=pairs(1))]
    parts.append(build.fixed_source("vectors.c"))
    for real, bits, digits in (("f32", "vi32", 23), ("f64", "vi64", 52)):
        names = {"OF(name)": f"name##_v{real}", "SCALAR(name)": f"name##_{real}"}
        parts.append(_defined(T=real, V=f"v{real}", I=bits, DIGITS=digits, **names))
        parts.append(build.fixed_source("functions.c"))
    parts += [f"int loop{number}{_SIGNATURE} {{\n{text}\n}}\n" for number, text in enumerate(texts)]
    return "\n".join(parts)


def _defined(**macros: Any) -> str:
    return "".join(f"#define {name} {value}\n" for name, value in macros.items())
