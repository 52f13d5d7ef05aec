"""How far one signature of a function's arguments has come, and what the next route would cost."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from pyrobnn.engine.backends import Backend, CBackend
from pyrobnn.engine.graph import Graph
from pyrobnn.engine.recorder import Function
from pyrobnn.engine.watch import Watch

Route = Literal["eager", "graph", "native"]

# Recording costs about as much as 50 eager calls.
CALLS_WORTH_RECORDING, _FEWEST_CALLS_WORTH_C = 100, 300
# In seconds: what native code saves over the graph in one call, and what it costs to build.
_SAVING_PER_OPERATION, _SAVING_PER_ELEMENT = 2e-6, 1.5e-9
_C_SECONDS, _C_SECONDS_PER_OPERATION, _INDUCTOR_SECONDS = 0.2, 5e-4, 25.0


@dataclass
class Variant:
    """The state of one signature of the arguments."""

    compiles_at_once: bool  # compile on sight, whatever it costs
    calls: int = 0
    record_after: int = 0
    changes: int = 0
    graph: Graph | None = None
    watch: Watch = field(default_factory=lambda: Watch([]))
    backend: Backend | None = None
    route: Route = "eager"
    unfit_for_c: str | None = None  # why
    recorded_at: int = 0
    audit_after: int = 0
    earlier_use: int = 0  # calls of the graph before a run was resumed
    audited_at: int = 0
    last_call: tuple[Function, Sequence[Tensor]] | None = None
    is_current: Callable[[], bool] = lambda: True

    def can_repeat(self) -> bool:
        """Whether its last call would still do the same, as far as can be seen."""
        if self.graph is None or self.last_call is None or not self.is_current():
            return False
        return not self.watch.changed() and self.graph.is_intact()

    def should_record(self, upcoming: float, only_c: bool) -> bool:
        fewest = _FEWEST_CALLS_WORTH_C if only_c else CALLS_WORTH_RECORDING
        return self.calls >= self.record_after or (upcoming >= fewest and not self.changes)

    def should_compile(self, upcoming: float) -> bool:
        so_far = self.earlier_use + self.calls - self.recorded_at
        use = max(so_far, upcoming if not self.changes else 0)
        return self.compiles_at_once or use >= self._calls_that_repay()

    def _calls_that_repay(self) -> float:
        """Our own C, or else Inductor's code."""
        assert self.graph is not None
        operations, elements = max(self.graph.operations, 1), self.graph.elements
        cost = (
            _INDUCTOR_SECONDS
            if self.unfit_for_c
            else _C_SECONDS + operations * _C_SECONDS_PER_OPERATION
        )
        return cost / (operations * _SAVING_PER_OPERATION + elements * _SAVING_PER_ELEMENT)

    def explanation(self, route: Route, obstacle: str | None) -> str:
        """`obstacle` is what keeps the whole program from a faster route."""
        if route == "eager":
            short = (
                "a step is recorded only after the first of its shape and, with compile='auto', "
                f"only in a run of {CALLS_WORTH_RECORDING} or more"
            )
            return f"It ran eagerly, in Pyro, because {obstacle or short}."
        if isinstance(self.backend, CBackend):
            return f"It ran as pyrobnn's own C code, {self.backend.executable.description}."
        unfit = f" It is not pyrobnn's own C code, because {self.unfit_for_c}." * bool(
            self.unfit_for_c
        )
        if route == "native":
            return f"It ran as code built by torch's Inductor.{unfit}"
        if self.graph and not self.graph.is_dense:
            obstacle = "it reads a sparse tensor"
        short = f"compiling pays only from {self._calls_that_repay():,.0f} steps on"
        return f"It ran as a recorded graph, because {obstacle or short}.{unfit}"
