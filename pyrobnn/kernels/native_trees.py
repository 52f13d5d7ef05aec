"""Growing the trees of NUTS in C, a chain on each thread."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from pyrobnn.core import data
from pyrobnn.engine.backends import CBackend
from pyrobnn.kernels.draws import DIVERGENCE
from pyrobnn.kernels.trajectory import Controls, Tree
from pyrobnn.native.build import fixed_source
from pyrobnn.native.executable import OUT_OF_RANGE, c_function

Grow = Callable[[int], int]  # takes at most so many leapfrog steps, and says how many it took

_SHORTEST_SHARED_TREE = 2**21  # operations; threads with less would only wait for Python's lock


class NativeTrees:
    """`backend` computes the potential and its gradient at each chain's position."""

    def __init__(self, backend: CBackend, tree: Tree, controls: Controls, max_depth: int) -> None:
        self.backend, self._position = backend, tree.near.position
        real = "double" if self._position.dtype == torch.float64 else "float"
        source = f"typedef {real} real;\n{fixed_source('runtime.c')}{fixed_source('nuts.c')}"
        self._grow = c_function(source, "grow", 7)
        self._results = torch.zeros_like(tree.draw.potential), tree.near.gradient
        self._held = [t for _, t in data.named_tensors((tree, controls, self._results[0]), "")]
        settings = self._position.shape[1], max_depth, int(DIVERGENCE)
        chains = range(len(self._position))
        self._trees = np.array(
            [[*(t[c].data_ptr() for t in self._held), *settings] for c in chains]
        )

    @staticmethod
    def can_use(backend: CBackend, chains: int) -> bool:
        return backend.executable.chains == chains and backend.executable.gives_dense_results

    def run(self, of_chain: Callable[[int, Grow], None], steps_per_tree: float) -> None:
        """Calls `of_chain` for each chain, with the function that grows its tree."""
        executable = self.backend.executable
        slots, _held = executable.addresses(
            self.backend.graph.inputs([self._position]), self._results
        )
        table = np.array([slots, [at * (at != self._position.data_ptr()) for at in slots]])
        tensors, trees = table.ctypes.data, self._trees.ctypes.data

        def work_on(chain: int) -> None:
            def grow(most: int) -> int:
                tree = trees + chain * self._trees.strides[0]
                taken = self._grow(executable.plan, work, tensors, tree, chain, most, threads)
                if taken < 0:
                    raise IndexError(OUT_OF_RANGE)
                return taken

            work = free.pop()
            try:
                of_chain(chain, grow)
            finally:
                free.append(work)

        with executable.lock:
            threads, free = executable.workspaces(executable.steps_between_interrupts)
            if len(free) == 1 or steps_per_tree * executable.work < _SHORTEST_SHARED_TREE:
                list(map(work_on, range(executable.chains)))
            else:
                with ThreadPoolExecutor(len(free)) as pool:
                    list(pool.map(work_on, range(executable.chains)))
