"""When to run a function in Python, as a recorded graph, or as native code.

Every choice depends on counts, never on the clock or on the cache, so a seed repeats exactly.
"""

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import cache
from operator import attrgetter
from typing import Any, Literal

import torch
from pyro.poutine.runtime import am_i_wrapped
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.devices import autocasting
from pyrobnn.core.snapshot import Names, Resumable
from pyrobnn.engine.backends import Backend, CBackend, c_backend, inductor_backend
from pyrobnn.engine.graph import ALL_OUTPUTS, Graph
from pyrobnn.engine.recorder import Function, UntraceableError, layout_of, record
from pyrobnn.engine.variant import CALLS_WORTH_RECORDING, Route, Variant
from pyrobnn.engine.watch import Watch
from pyrobnn.errors import warn
from pyrobnn.native.build import BuildError
from pyrobnn.native.nodes import UnsupportedError

CompileMode = bool | Literal["auto", "graph"]

_FIRST_AUDIT, _LONGEST_AUDIT_GAP = 100, 4000
_requires_grad = attrgetter("requires_grad")
_MOST_SIGNATURES = 32
_CHANGES_BEFORE_WARNING = 3
_USE_A_TENSOR = " (a number that changes often compiles if it is a tensor)"
_GRAPH_INSTEAD = "The recorded graph runs instead, more slowly and with the same results."
_INDUCTOR_NEEDS = "Inductor needs a C++ compiler, and a cache folder (TORCHINDUCTOR_CACHE_DIR)."
CHANGING_ARGUMENTS = f"its arguments keep changing in shape, or in a Python value{_USE_A_TENSOR}"


def check_mode(mode: Any) -> CompileMode:
    checked: CompileMode = checks.one_of("compile", mode, ("auto", "graph", True, False))
    return checked


class Program(Resumable):
    """Fast stand-ins for a tensor function that runs a Pyro program.

    `roots` are the Python objects that the function reads. `subject` names it in warnings, or is
    `None` where another program of the same model already warns. A function that
    `blocks_handlers` is the same inside any of Pyro's, such as the one around `pyro.infer.MCMC`.
    A call in which a factorisation fails is repeated inside the context `tolerating`. Unless it
    `may_wait` for a compiler, only `compile=True` builds native code.
    """

    saved: Names = ("history",)
    is_trusted = False  # whether the function is the library's own, and so needs no audits
    _obstacle: str | None = None  # what keeps it from a faster route
    _hindrance: str | None = None  # what last kept it in Python, and may have passed

    def __init__(
        self,
        subject: str | None,
        roots: Sequence[Any],
        mode: CompileMode,
        *,
        blocks_handlers: bool = False,
        may_wait: bool = True,
        tolerating: Callable[[], AbstractContextManager[None]] | None = None,
    ) -> None:
        self._blocks_handlers, self._tolerating = blocks_handlers, tolerating
        self.route: Route = "eager"
        self._subject = subject
        self._roots = list(roots)
        self._compiles_at_once = check_mode(mode) in (True, "graph")
        self._enabled = mode is not False
        self._has_compiler = mode != "graph" and (may_wait or mode is True)
        self._obstacle = None if self._enabled and self._has_compiler else f"of compile={mode!r}"
        self._has_warned_of_changes = False
        self._variants: dict[Hashable, Variant] = {}
        self._latest = Variant(compiles_at_once=False)
        self._resumed: dict[str, Any] = {}
        _live.add(self)

    def __getstate__(self) -> dict[str, Any]:
        """A copy records anew: a graph holds the tensors of the original."""
        return vars(self) | {"_variants": {}, "_latest": None, "_resumed": self.history}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _latest=Variant(compiles_at_once=False))
        _live.add(self)

    @property
    def history(self) -> dict[str, Any]:
        """Routes round differently, so a resumed run must change them where it would have."""
        counts = {
            repr(signature): [v.route, v.calls, v.earlier_use + v.calls - v.recorded_at]
            for signature, v in self._variants.items()
        }
        return {**self._resumed, **counts}

    @history.setter
    def history(self, counts: dict[str, Any]) -> None:
        self._resumed = counts
        self._variants.clear()

    def prepare(
        self,
        function: Function,
        arguments: Sequence[Tensor],
        *,
        key: Hashable = (),
        extra_roots: Sequence[Any] = (),
        calls: int = 1,
        upcoming: float = 0,
        smooth: slice = ALL_OUTPUTS,
        is_current: Callable[[], bool] | None = None,
        carried: int = 0,
        only_c: bool = False,
    ) -> Function | None:
        """A stand-in for `function`, good for the next `calls` calls; `None` means run it as is.

        `key` tells apart functions, and whatever else they depend on besides the arguments'
        shapes and types. `upcoming` is the number of calls still to come, where that is known.
        `smooth` selects the outputs on which native code is compared with the graph. Leave out
        accept-or-reject flags and energy differences, because rounding can change them a lot.
        `is_current` tells a later `audit` whether the function still belongs to this `key`.
        In a `scan`, the first `carried` results are the next call's first arguments.
        """
        self.route = "eager"
        if not self._enabled:
            return None
        if self._is_intercepted() or any(map(_requires_grad, arguments)):
            self._hindrance = "of a Pyro handler, autocasting, or data that need a gradient"
            return None
        signature = (key, *map(layout_of, arguments))
        variant = self._variants.get(signature) or self._add_variant(signature)
        try:
            if variant.graph is not None:
                self._drop_if_stale(variant, variant.graph)
            if variant.graph is None and variant.should_record(upcoming, only_c):
                self._record(variant, function, arguments, extra_roots, smooth)
            if variant.graph is not None:
                if variant.calls >= variant.audit_after and not self.is_trusted:
                    self._audit(variant, variant.graph, function, arguments)
                variant.last_call = function, arguments
                variant.is_current = is_current or variant.is_current
                if variant.route == "graph":
                    self._compile_if_it_pays(variant, arguments, upcoming, carried, only_c)
        except torch.linalg.LinAlgError:
            return None  # a fault of these values, not of the function; the caller meets it next
        except UntraceableError as reason:
            self._give_up(reason)
            return None
        variant.calls += calls
        self._latest = variant
        self.route = variant.route
        return variant.backend.call if variant.backend else None

    def backend(self, function: Function, arguments: Sequence[Tensor], **options: Any) -> Backend:
        """What `prepare` finds with these options, or else the function as it is."""
        is_fast = self.prepare(function, arguments, **options) is not None
        found = (is_fast and self._latest.backend) or Backend(function)
        if (tolerating := self._tolerating) is None:
            return found

        def retry(*tensors: Tensor) -> tuple[Tensor, ...]:
            with tolerating():
                return function(*tensors)

        return replace(found, retry=retry)

    def in_c(
        self, function: Function, arguments: Sequence[Tensor], **options: Any
    ) -> CBackend | None:
        """For a form of a step that suits only our own C. The caller must `count` its calls."""
        if not self._has_compiler:
            return None
        found = self.backend(function, arguments, calls=0, only_c=True, **options)
        return found if isinstance(found, CBackend) else None

    @contextmanager
    def audited(self) -> Iterator[None]:
        """Compare the graphs with Pyro before and after a stretch of steps."""
        self.audit(is_resuming=True)
        yield
        self.audit()

    def audit(self, *, is_resuming: bool = False) -> None:
        """Compare the latest graph with Pyro, if it has run since they agreed or is about to again.

        Graphs that differ without having run in the meantime are simply recorded anew.
        """
        variant = next(filter(Variant.can_repeat, (self._latest, *self._variants.values())), None)
        if variant is None or self.is_trusted or self._is_intercepted():
            return
        assert variant.graph is not None
        assert variant.last_call is not None
        has_run = variant.calls > variant.audited_at
        try:
            # Whatever else goes wrong, the next step will meet it and say so.
            with suppress(RuntimeError, IndexError, ValueError):
                if has_run or is_resuming:
                    self._compare(variant, variant.graph, *variant.last_call)
        except UntraceableError as reason:
            if has_run:
                self._give_up(reason)
            else:
                self.forget(self._roots)

    def _give_up(self, reason: UntraceableError) -> None:
        self._enabled, self._obstacle = False, str(reason)
        self._variants.clear()
        self._latest = Variant(compiles_at_once=False)
        self._warn(f"runs eagerly, at Pyro's speed, because {reason}.")

    @property
    def c_backend(self) -> CBackend | None:
        """That of the last `prepare`, if it was our own C."""
        backend = self._latest.backend
        return backend if self.route == "native" and isinstance(backend, CBackend) else None

    def explain(self) -> str:
        """Which route the last call took, and why."""
        is_hindered = self.route == "eager" and self._enabled
        return self._latest.explanation(
            self.route, self._hindrance if is_hindered else self._obstacle
        )

    def count(self, calls: int) -> None:
        """Add calls whose number was not known at the last `prepare`."""
        self._latest.calls += calls

    def forget(self, roots: Sequence[Any]) -> None:
        """Record anew: something that the function reads has been replaced."""
        self._roots, self.route = list(roots), "eager"
        for variant in self._variants.values():
            variant.graph, variant.backend, variant.route = None, None, "eager"

    def _is_intercepted(self) -> bool:
        """Handlers and autocasting around the call change what the function does."""
        is_handled = am_i_wrapped() and not self._blocks_handlers
        return is_handled or autocasting() is not None

    def _add_variant(self, signature: Hashable) -> Variant:
        if len(self._variants) >= _MOST_SIGNATURES:
            del self._variants[min(self._variants, key=lambda s: self._variants[s].calls)]
            self.warn_while(CHANGING_ARGUMENTS)
        # Only the first few shapes are compiled on sight: each one takes seconds.
        compiles_at_once = self._compiles_at_once and len(self._variants) < 4
        variant = Variant(
            compiles_at_once, record_after=0 if compiles_at_once else CALLS_WORTH_RECORDING
        )
        route, variant.calls, use = self._resumed.get(repr(signature), ("eager", 0, 0))
        if route != "eager":
            variant.record_after, variant.earlier_use = 0, use
            variant.compiles_at_once |= route == "native"
        self._variants[signature] = variant
        return variant

    def _drop_if_stale(self, variant: Variant, graph: Graph) -> None:
        changed = variant.watch.changed() or (None if graph.is_intact() else "a tensor's storage")
        if changed is None:
            return
        lasted = variant.calls - variant.recorded_at
        variant.graph, variant.backend, variant.route = None, None, "eager"
        variant.changes += 1
        is_brief = lasted < CALLS_WORTH_RECORDING and variant.changes > 1
        variant.record_after = variant.calls + (4**variant.changes if is_brief else 1)
        variant.compiles_at_once = variant.compiles_at_once and variant.changes == 1
        if is_brief and variant.changes >= _CHANGES_BEFORE_WARNING:
            self.warn_while(
                f"the Python value `{changed}` that it reads keeps changing{_USE_A_TENSOR}"
            )

    def warn_while(self, reason: str) -> None:
        """Say, once, that something which may pass keeps the function in Python."""
        self._hindrance = reason
        if not self._has_warned_of_changes:
            self._has_warned_of_changes = True
            self._warn(f"runs eagerly, at Pyro's speed, while {reason}.")

    def _warn(self, predicate: str) -> None:
        if self._subject is not None:
            warn(f"{self._subject} {predicate}")

    def _record(
        self,
        variant: Variant,
        function: Function,
        arguments: Sequence[Tensor],
        extra_roots: Sequence[Any],
        smooth: slice,
    ) -> None:
        variant.watch = Watch([*self._roots, *extra_roots])
        if stream := variant.watch.stream:
            raise UntraceableError(f"it reads `{stream}`, an iterator or a random generator")
        try:
            graph = Graph(record(function, arguments), smooth)
            if changed := variant.watch.changed():
                variant.watch.restore()
                raise UntraceableError(f"running it changes the Python value `{changed}`")
            agrees = graph.agree(function, graph.bind(graph.plain), arguments)
        except (UntraceableError, torch.linalg.LinAlgError):
            raise
        except Exception as error:
            raise UntraceableError(f"recording it failed ({_first_line(error)})") from error
        if not agrees:
            raise UntraceableError("a recording of it gives another result; it has hidden state")
        variant.graph, variant.backend, variant.route = (
            graph,
            Backend(graph.bind(graph.plain)),
            "graph",
        )
        variant.recorded_at = variant.audited_at = variant.calls
        variant.audit_after = variant.calls + _FIRST_AUDIT
        variant.unfit_for_c = None

    def _audit(
        self, variant: Variant, graph: Graph, function: Function, arguments: Sequence[Tensor]
    ) -> None:
        """The backstop for values that the watch cannot reach."""
        self._compare(variant, graph, function, arguments)
        age = variant.calls - variant.recorded_at
        variant.audit_after = variant.calls + min(age, _LONGEST_AUDIT_GAP)

    def _compare(
        self, variant: Variant, graph: Graph, function: Function, arguments: Sequence[Tensor]
    ) -> None:
        if not graph.agree(function, graph.bind(graph.plain), arguments):
            raise UntraceableError(
                "it reads a value that changed out of the engine's sight: up to the last "
                f"{variant.calls - variant.audited_at} steps used the old value"
            )
        variant.audited_at = variant.calls

    def _compile_if_it_pays(
        self,
        variant: Variant,
        arguments: Sequence[Tensor],
        upcoming: float,
        carried: int,
        only_c: bool,
    ) -> None:
        if (graph := variant.graph) is None or not (graph.is_dense and self._has_compiler):
            return
        try:
            if not variant.unfit_for_c and variant.should_compile(upcoming):
                try:
                    variant.backend, variant.route = c_backend(graph, arguments, carried), "native"
                except UnsupportedError as reason:
                    variant.unfit_for_c = str(reason)
            if variant.unfit_for_c and not only_c and variant.should_compile(upcoming):
                variant.backend, variant.route = inductor_backend(graph, arguments), "native"
        except torch.linalg.LinAlgError:
            raise
        except BuildError as error:
            self._has_compiler, self._obstacle = False, str(error)
            _warn_once(f"Native code cannot be built, because {error}. {_GRAPH_INSTEAD}")
        except Exception as error:
            needs = f" {_INDUCTOR_NEEDS}" if variant.unfit_for_c else ""
            self._has_compiler, self._obstacle = False, f"compiling failed ({_first_line(error)})"
            self._warn(f"is not native code, because {self._obstacle}.{needs} {_GRAPH_INSTEAD}")


_live: "weakref.WeakSet[Program]" = weakref.WeakSet()


def audit_programs_of(root: Any) -> None:
    """Before a result is handed out, audit whatever has been training `root`."""
    for program in [p for p in _live if any(root is own for own in p._roots)]:
        program.audit()


@cache
def _warn_once(message: str) -> None:
    warn(message)


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
