"""Gradients of which each process computes a part."""

from collections.abc import Sequence

from torch import Tensor

from pyrobnn.core.processes import Processes
from pyrobnn.core.randomness import seeded
from pyrobnn.engine.program import CompileMode
from pyrobnn.engine.recorder import Function
from pyrobnn.target.feed import LoaderFeed
from pyrobnn.target.loaders import require_whole_set
from pyrobnn.target.potential import Potential


class SharedRows:
    """Each process estimates all of U from its rows, so the prior counts once in their mean.

    A message cannot be compiled, so the gradient is, and the step around it runs in Python.
    """

    def __init__(
        self,
        name: str,
        potential: Potential,
        processes: Processes,
        compile: CompileMode,
        draws_noise: bool,
    ) -> None:
        assert potential.feed is not None
        self._feed, self._processes, self._draws_noise = potential.feed, processes, draws_noise
        self.program = potential.program(name, compile)
        if isinstance(self._feed, LoaderFeed):
            require_whole_set(processes, self._feed.loader)

    def mean(
        self, function: Function, leading: Sequence[Tensor], batch: Sequence[Tensor]
    ) -> list[Tensor]:
        """Of `function(*leading, *batch)`, where each process takes its own rows of the batch."""
        processes, rows = self._processes, self._feed.size
        if not isinstance(self._feed, LoaderFeed):
            batch = [processes.rows(batch[0])]
            rows = batch[0].shape[-1]
        arguments = [tensor.contiguous() for tensor in (*leading, *batch)]
        # Other rows use up other random numbers, and the processes must stay in step.
        with seeded(processes.own_seed() if self._draws_noise else None):
            found = self.program.backend(function, arguments)(*arguments)
        return processes.averaged(found, rows)
