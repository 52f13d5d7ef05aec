"""A recording, tidied and made runnable: by an interpreter at once, or as native code."""

import copy
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn

from pyrobnn.engine import torch_private
from pyrobnn.engine.recorder import Example, Function, Recording
from pyrobnn.randomness import forked_random_state

aten = torch.ops.aten

_FILL_IN_PLACE = (
    aten.normal_.default,
    aten.uniform_.default,
    aten.bernoulli_.float,
    aten.exponential_.default,
    aten.cauchy_.default,
)
_DRAW_ALIKE = (aten.randn_like.default, aten.rand_like.default, aten.randint_like.default)
_requires_grad = attrgetter("requires_grad")


class Graph:
    """Does what the recorded function did, for new arguments of the same shapes.

    Captured tensors are inputs, so changes to their values are seen. Noise is an input too,
    drawn by the same calls in the same order, so a seed gives what it gives in Pyro.
    """

    def __init__(self, recording: Recording) -> None:
        graph = recording.graph
        self._draws = _lift_noise(graph, recording.examples)
        graph.eliminate_dead_code(_has_effect)
        self.module = fx.GraphModule(nn.Module(), graph)
        self.operations = sum(node.op == "call_function" for node in graph.nodes)
        self.elements = sum(
            example.shape.numel()
            for node, example in recording.examples.items()
            if torch.Tag.pointwise in getattr(node.target, "tags", ())
        )
        self._captured = recording.captured
        self._aliases = [tensor.detach() for tensor in self._captured]
        self._written = recording.written
        self._layout = self._present_layout()

    @property
    def identity(self) -> Hashable:
        """Equal for two graphs that can share native code, given arguments that are alike."""
        return self.module.code, *[(t.shape, t.stride(), t.dtype, t.device) for t in self._aliases]

    def is_intact(self) -> bool:
        """False once a captured tensor has been moved, cast, replaced or frozen."""
        return self._present_layout() == self._layout

    def _present_layout(self) -> tuple[list[int], list[bool]]:
        return list(map(Tensor.data_ptr, self._captured)), list(map(_requires_grad, self._captured))

    def inputs(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        return [*arguments, *self._aliases, *[draw() for draw in self._draws]]

    def bind(self, code: Callable[..., Any]) -> Function:
        """`code`, a form of this graph, as a function of the arguments alone."""
        return lambda *arguments: code(*self.inputs(arguments))

    def interpreted(self, arguments: Sequence[Tensor]) -> Callable[..., Any]:
        """The graph run by TorchScript's interpreter, which needs no compiler."""
        with self.rehearsal(arguments), warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            try:
                inputs = tuple(self.inputs(arguments))
                script = torch.jit.trace(self.module, inputs, check_trace=False)
            except (RuntimeError, AttributeError):
                return self.module.forward  # the same operations, called from Python

        def run(*inputs: Tensor) -> Any:
            with torch.jit.optimized_execution(False):
                return script(*inputs)

        return run

    def compiled(self, arguments: Sequence[Tensor]) -> Callable[..., Any]:
        with self.rehearsal(arguments):
            return torch_private.compile_graph(copy.deepcopy(self.module), self.inputs(arguments))

    @contextmanager
    def rehearsal(self, arguments: Sequence[Tensor]) -> Iterator[None]:
        """A run inside this context leaves no trace on the state or the random numbers."""
        inputs = [*arguments, *self._aliases]
        originals = [(inputs[index], inputs[index].clone()) for index in self._written]
        try:
            with forked_random_state():
                yield
        finally:
            for tensor, original in originals:
                tensor.copy_(original)


def _is_random(node: fx.Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    arguments = torch_private.named_arguments(node.target, node.args, node.kwargs)
    return arguments.get("dropout_p") != 0


def _has_effect(node: fx.Node) -> bool:
    if not hasattr(node.target, "tags"):
        return node.op != "call_function"
    writes = any(True for _ in torch_private.written_arguments(node.target, node.args, node.kwargs))
    return writes or _is_random(node)


def _lift_noise(graph: fx.Graph, examples: dict[fx.Node, Example]) -> list[Callable[[], Tensor]]:
    """Turn random operations into inputs, and return the calls that draw them."""
    nodes = [node for node in graph.nodes if _is_random(node)]
    fillers = (*_FILL_IN_PLACE, *_DRAW_ALIKE)
    if any(node.all_input_nodes and node.target not in fillers for node in nodes):
        return []  # some draw depends on computed values; taking the rest out would reorder them
    first_operation = next(node for node in graph.nodes if node.op != "placeholder")
    with graph.inserting_before(first_operation):
        inputs = [graph.placeholder(f"noise_{index}") for index in range(len(nodes))]
    draws: list[Callable[[], Tensor]] = []
    for node, noise in zip(nodes, inputs, strict=True):
        shape, stride, dtype, device = examples[node]
        args: list[Any] = list(node.args)
        if node.target in fillers:
            args[0] = torch.empty_strided(shape, stride, dtype=dtype, device=device)
        draws.append(partial(node.target, *args, **node.kwargs))
        if node.target in _FILL_IN_PLACE and not _is_scratch(node.args[0]):
            node.target, node.args, node.kwargs = aten.copy_.default, (node.args[0], noise), {}
        else:
            node.replace_all_uses_with(noise)
            graph.erase_node(node)
    return draws


def _is_scratch(node: Any) -> bool:
    """Whether a tensor was allocated only to be filled."""
    return len(node.users) == 1 and "empty" in str(node.target)
