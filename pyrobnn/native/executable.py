"""A translated graph, built and ready to run on tensors: once, or for a block of steps."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate, chain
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

OUT_OF_RANGE = "An index is out of range."
_READ, _READ_ANEW, _POINTED_TO, _WRITTEN, _WRITTEN_IF_A_NUMBER = range(5)  # as in runtime.c
# In operations: what repays a thread, and what may pass before Python looks for Ctrl-C.
_THREAD_WORK, _SEGMENT_WORK, _UNINTERRUPTED_WORK = 2**22, 2**23, 2**31
_MOST_SEGMENTS, _MOST_THREADS = 16, 64
_address = Tensor.data_ptr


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
        self._row: Any = (ctypes.c_int64 * (len(self._read) + len(self._results)))()
        self._row_address = ctypes.addressof(self._row)
        self._memory, self._starts = np.zeros(0, np.uint8), list[int]()

    def __call__(self, inputs: list[Tensor]) -> Tensors:
        results = [torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in self._results]
        with self.lock:
            self._row[:], _held = self.addresses(inputs, results)
            threads, work = self.workspaces(1)
            if not self._scan(self.plan, work[0], self._row_address, 1, threads, 0):
                raise IndexError(OUT_OF_RANGE)
        for index in self._broadcast:
            wanted = self._wanted[index]
            results[index] = results[index].expand(wanted.shape)
            if is_contiguous(wanted):
                results[index] = results[index].contiguous()
        return results

    def scan(
        self,
        first: list[Tensor],
        changing: Sequence[int],
        steps: Sequence[Tensors],
        every: int,
        stops_at_nan: bool,
    ) -> tuple[list[Tensor], int]:
        """Each result after `every` so many steps, and the number of steps that went well.

        `first` are all inputs of the first step, and `steps` those at the positions `changing`.
        With `stops_at_nan`, a step whose first result is NaN writes nothing, and is the last.
        """
        count, kept = len(steps), -(-len(steps) // every)
        results = [torch.empty((kept, *s), dtype=t, device="cpu") for s, t in self._results]
        starts, _held = self.addresses(first, results)
        strides = [0] * len(self._read) + [result.nbytes // kept for result in results]
        table = np.array(starts) + np.arange(count)[:, None] // every * np.array(strides)
        columns: dict[int, Tensors] = dict(zip(changing, zip(*steps, strict=True), strict=True))
        for slot, position in enumerate(self._read):
            if position < self.translation.carried:
                table[1:, slot] = table[:-1, len(self._read) + position]
            elif position in columns:
                columns[position] = self._as_recorded(position, columns[position])
                table[:, slot] = list(map(_address, columns[position]))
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
        held = self._dense(inputs)
        return [*map(_address, map(held.__getitem__, self._read)), *map(_address, results)], held

    def _dense(self, inputs: list[Tensor]) -> list[Tensor]:
        if self._gappy:
            inputs = list(inputs)
            for position in self._gappy:
                inputs[position] = _packed(inputs[position], self._examples[position])
        return inputs

    def _as_recorded(self, position: int, tensors: Tensors) -> Tensors:
        """C reads them by their addresses alone, so each must be laid out as the first was."""
        example = self._examples[position]
        size = example.shape.numel() * example.dtype.itemsize
        if {tensor.nbytes for tensor in tensors} != {size}:
            raise ValueError("The steps of a block have inputs of different shapes or types.")
        if is_contiguous(example) and all(map(Tensor.is_contiguous, tensors)):
            return tensors
        packed = {id(tensor): tensor for tensor in tensors}
        packed = {key: _packed(tensor, example) for key, tensor in packed.items()}
        return [packed[id(tensor)] for tensor in tensors]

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
        most = min(self.work // _SEGMENT_WORK, one.rows // translation.tile, _MOST_SEGMENTS)
        segments = 2 ** (max(most, 1).bit_length() - 1)
        self._work_bytes = memory.shared_end + (segments - 1) * memory.local_bytes
        slots = self._slots()
        sizes = len(stages), len(slots), one.chains, one.rows, translation.tile, segments
        parts = memory.local_bytes, memory.shared_end, self._work_bytes
        return table([table(calls), table(stages), table(slots), *sizes, *parts])


@cache
def c_function(source: str, name: str, arguments: int) -> Callable[..., int]:
    """One that takes and returns 64-bit integers or addresses. It runs without Python's lock."""
    function = build.library(source)[name]
    function.argtypes, function.restype = [ctypes.c_int64] * arguments, ctypes.c_int64
    return function


def _packed(tensor: Tensor, example: Any) -> Tensor:
    order = memory_order(example)
    broadcast = [dim for dim in range(tensor.dim()) if dim not in order]
    return tensor.permute([*broadcast, *order])[(0,) * len(broadcast)].contiguous()
