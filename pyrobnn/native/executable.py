"""A translated graph, built and ready to run on tensors: once, or for a block of steps."""

import ctypes
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import accumulate, chain
from operator import attrgetter, call
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from pyrobnn.native import build
from pyrobnn.native.compiler import Translation
from pyrobnn.native.lower import is_contiguous, is_dense, memory_order
from pyrobnn.native.nodes import Node
from pyrobnn.native.simplify import NUMPY_TYPES

Tensors = Sequence[Tensor]
Column = Tensor | Tensors  # one input of each step, stacked or not

OUT_OF_RANGE = "An index is out of range."
_READ, _READ_ANEW, _POINTED_TO, _WRITTEN, _WRITTEN_IF_A_NUMBER = range(5)  # as in runtime.c
# In operations: what repays a thread, and what may pass before Python looks for Ctrl-C.
_THREAD_WORK, _SEGMENT_WORK, _UNINTERRUPTED_WORK = 2**22, 2**23, 2**31
_MOST_SEGMENTS, _MOST_THREADS = 16, 64
_address, _nbytes, _CPU = Tensor.data_ptr, attrgetter("nbytes"), torch.device("cpu")


class Alike(tuple[Tensor, ...]):
    """A column whose tensors one operation has made, so that the first speaks for them all."""


class Executable:
    def __init__(self, translation: Translation, graph: fx.Graph) -> None:
        one = translation.graph
        self.translation, self.chains, self.work = translation, one.chains, translation.work
        self.lock = threading.Lock()  # around each use of the workspace
        self._library = build.library(translation.source)
        self._scan = c_function(build.fixed_source("runtime.c"), "scan", 6)
        examples = [node.meta["example"] for node in graph.find_nodes(op="placeholder")]
        self._examples = examples
        self._written = [o.written for o in one.outputs if o.written is not None]
        self._read = [*one.inputs, *self._written]  # the input behind each of the first slots
        self._gappy = [p for p in one.inputs if not is_dense(examples[p])]
        recorded: Any = graph.output_node().args[0]
        self._wanted = [node.meta["example"] for node in recorded]
        self._results = [
            (tuple(output.shape), wanted.dtype)
            for output, wanted in zip(one.outputs, self._wanted, strict=False)
        ]
        self._broadcast = [i for i, w in enumerate(self._wanted) if w.shape != self._results[i][0]]
        self.plan = self._plan()
        self._memory, self._starts = np.zeros(0, np.uint8), list[int]()

    def bind(self, fixed: Mapping[int, Tensor]) -> Callable[[list[Tensor]], Any]:
        """One call, as a function of the other inputs. The `fixed` ones must keep their memory."""
        free = [position for position in range(len(self._examples)) if position not in fixed]
        row: Any = (ctypes.c_int64 * (len(self._read) + len(self._results)))()
        row[: len(self._read)] = [_address(fixed[p]) if p in fixed else 0 for p in self._read]
        slots = [(slot, free.index(p)) for slot, p in enumerate(self._read) if p in free]
        gappy = [(slot, p) for slot, p in enumerate(self._read) if p in self._gappy]
        makers = [partial(torch.empty, shape, dtype=t, device=_CPU) for shape, t in self._results]
        first_result, tensors = len(self._read), ctypes.addressof(row)

        def run(inputs: list[Tensor]) -> Tensors:
            results, held = list(map(call, makers)), []
            with self.lock:
                for slot, index in slots:
                    row[slot] = inputs[index].data_ptr()
                for slot, p in gappy:
                    given = fixed[p] if p in fixed else inputs[free.index(p)]
                    held.append(_packed(given, self._examples[p]))
                    row[slot] = held[-1].data_ptr()
                row[first_result:] = list(map(_address, results))
                threads, work = self.workspaces(1)
                if not self._scan(self.plan, work[0], tensors, 1, threads, 0):
                    raise IndexError(OUT_OF_RANGE)
            for index in self._broadcast:
                results[index] = results[index].expand(self._wanted[index].shape)
                if is_contiguous(self._wanted[index]):
                    results[index] = results[index].contiguous()
            return results

        return run

    def scan(
        self,
        first: list[Tensor],
        changing: Mapping[int, Column],
        count: int,
        every: int = 1,
        stops_at_nan: bool = False,
    ) -> tuple[list[Tensor], int]:
        """Each result after `every` so many of `count` steps, and the number that went well.

        `first` are all inputs of the first step, and `changing` has those that differ later.
        With `stops_at_nan`, a step whose first result is NaN writes nothing, and is the last.
        """
        kept = -(-count // every)
        results = [torch.empty((kept, *s), dtype=t, device=_CPU) for s, t in self._results]
        starts, held = self.addresses(first, results)
        strides = [0] * len(self._read) + [result.nbytes // kept for result in results]
        table = np.array(starts) + np.arange(count)[:, None] // every * np.array(strides)
        for slot, position in enumerate(self._read):
            if position < self.translation.carried:
                table[1:, slot] = table[:-1, len(self._read) + position]
            elif position in changing:
                table[:, slot] = _addresses(changing[position], self._examples[position], held)
        done, length = 0, self.steps_between_interrupts
        while done < count:
            asked = min(length, count - done)
            with self.lock:
                threads, (work, *_) = self.workspaces(asked)
                rows = table.ctypes.data + done * table.strides[0]
                done += (taken := self._scan(self.plan, work, rows, asked, threads, stops_at_nan))
            if taken < asked:
                break
        return results, done

    @property
    def steps_between_interrupts(self) -> int:
        return max(_UNINTERRUPTED_WORK // (self.chains * (self.work + 1000)), 1)

    @property
    def description(self) -> str:
        rows, machine = self.translation.graph.rows, self.translation.machine
        chains = f", for {self.chains} chains, members or draws" * (self.chains > 1)
        tiles = f"on {rows:,} rows in tiles of {machine.tile}" if rows > 1 else "without tiles"
        return f"{tiles}, with {machine.lanes} vector lanes{chains}"

    @property
    def gives_dense_results(self) -> bool:
        return not self._broadcast

    def workspaces(self, steps: int) -> tuple[int, list[int]]:
        """The threads for so many steps, and a workspace for each of those that takes chains."""
        is_long = steps * self.chains * self.work >= _THREAD_WORK
        threads = min(torch.get_num_threads(), _MOST_THREADS) if is_long else 1
        if (workers := min(threads, self.chains)) > len(self._starts):
            self._memory = np.zeros(workers * self._work_bytes + 64, np.uint8)
            aligned = self._memory[-self._memory.ctypes.data % 64 :]
            parts = aligned[: workers * self._work_bytes].reshape(workers, -1)
            for own in parts:
                self._write_constants(own)
            self._starts = [own.ctypes.data for own in parts]
        return threads, self._starts[:workers]

    def addresses(self, inputs: list[Tensor], results: Tensors) -> tuple[list[int], list[Tensor]]:
        """Of each slot, and the tensors that must be held while those are in use."""
        held = list(inputs)
        for position in self._gappy:
            held[position] = _packed(held[position], self._examples[position])
        return [*map(_address, map(held.__getitem__, self._read)), *map(_address, results)], held

    def _write_constants(self, workspace: np.ndarray) -> None:
        memory = self.translation.memory
        for node, offset in memory.offsets.items():
            if node.op == "constant":
                is_mask = node.dtype == torch.bool
                kind = f"i{memory.real_bytes}" if is_mask else NUMPY_TYPES[node.dtype]
                workspace[offset : offset + 8].view(kind)[0] = (
                    -node.value if is_mask else node.value
                )

    def _slots(self) -> list[tuple[int, ...]]:
        """The inputs, the new values of inputs, and then the results."""
        translation, one = self.translation, self.translation.graph

        def slot(node: Node, role: int) -> tuple[int, ...]:
            size = node.dtype.itemsize
            return (
                _POINTED_TO if node in translation.external else role,
                translation.memory.offsets[node],
                node.size * size,
                one.layouts[node].chain_stride * size,
            )

        def is_number(node: Node) -> bool:
            return node is one.outputs[0].node and node.size == 1 and node.dtype.is_floating_point

        changing = {*self._written, *range(translation.carried)}
        outputs = sorted(one.outputs, key=lambda output: output.written is None)
        return [
            *(slot(n, _READ_ANEW if p in changing else _READ) for p, n in one.inputs.items()),
            *(
                slot(o.node, _WRITTEN_IF_A_NUMBER if is_number(o.node) else _WRITTEN)
                for o in outputs
            ),
        ]

    def _plan(self) -> int:
        """The address of a `Plan` of runtime.c."""
        translation, memory, one = self.translation, self.translation.memory, self.translation.graph
        self._tables: list[np.ndarray] = []

        def table(rows: Any) -> int:
            self._tables.append(np.array(rows, np.int64))
            return int(self._tables[-1].ctypes.data)

        calls = [
            (ctypes.cast(self._library[f"loop{number}"], ctypes.c_void_p).value, table(entries))
            for number, entries in chain(*translation.calls)
        ]
        ends = [0, *accumulate(map(len, translation.calls))]
        stages = [
            (*ends[number : number + 2], stage.has_rows, *memory.sums[number])
            for number, stage in enumerate(translation.stages)
        ]
        # Segments follow from the work alone, so that sums are the same on any number of threads.
        most = min(self.work // _SEGMENT_WORK, one.rows // translation.machine.tile, _MOST_SEGMENTS)
        segments = 2 ** (max(most, 1).bit_length() - 1)
        self._work_bytes = memory.shared_end + (segments - 1) * memory.local_bytes
        slots = self._slots()
        sizes = len(stages), len(slots), one.chains, one.rows, translation.machine.tile, segments
        parts = memory.local_bytes, memory.shared_end, self._work_bytes
        return table([table(calls), table(stages), table(slots), *sizes, *parts])


@cache
def c_function(source: str, name: str, arguments: int) -> Callable[..., int]:
    """One that takes and returns 64-bit integers or addresses. It runs without Python's lock."""
    function = build.library(source)[name]
    function.argtypes, function.restype = [ctypes.c_int64] * arguments, ctypes.c_int64
    return function


def _addresses(column: Column, example: Any, held: list[Tensor]) -> Any:
    """C reads an input by its address alone, so each step's must be laid out as the first was."""
    sample = [column[0]] if isinstance(column, Tensor | Alike) else column
    is_as_recorded = is_contiguous(example) and all(map(Tensor.is_contiguous, sample))
    if set(map(_nbytes, sample)) != {example.shape.numel() * example.dtype.itemsize}:
        raise ValueError("The steps of a block have inputs of different shapes or types.")
    if isinstance(column, Tensor):
        if not is_as_recorded:
            # One tensor that every step reads is packed once.
            own = column if column.stride(0) else column[:1]
            held.append(torch.stack([_packed(step, example) for step in own]))
            column = held[-1].expand(len(column), *held[-1].shape[1:])
        return column.data_ptr() + np.arange(len(column)) * column.stride(0) * column.itemsize
    if not is_as_recorded:
        held += (column := [_packed(step, example) for step in column])
    return list(map(_address, column))


def _packed(tensor: Tensor, example: Any) -> Tensor:
    order = memory_order(example)
    broadcast = [dim for dim in range(tensor.dim()) if dim not in order]
    return tensor.permute([*broadcast, *order])[(0,) * len(broadcast)].contiguous()
