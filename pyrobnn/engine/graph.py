"""A recording, tidied and made runnable: from Python at once, or as native code."""

import copy
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from operator import attrgetter, call
from typing import Any, cast

import pyro
import torch
from torch import Tensor, fx, nn

from pyrobnn.core.devices import precise
from pyrobnn.core.randomness import forked_random_state
from pyrobnn.engine import index_checks, torch_private
from pyrobnn.engine.recorder import Example, Function, Recording
from pyrobnn.engine.replay import replaying
from pyrobnn.engine.rewrites import PRODUCTS, may_write, relax_views, with_fast_products

aten = torch.ops.aten
Code = Callable[[list[Tensor]], Any]  # takes all the graph's inputs

ALL_OUTPUTS = slice(None)
_NEARBY, _ATTEMPTS = 0.01, 20

_FILL_IN_PLACE: dict[Any, Any] = {
    aten.normal_.default: Tensor.normal_,
    aten.uniform_.default: Tensor.uniform_,
    aten.bernoulli_.float: Tensor.bernoulli_,
    aten.exponential_.default: Tensor.exponential_,
    aten.cauchy_.default: Tensor.cauchy_,
}
_DRAW_ALIKE = (
    aten.randn_like.default,
    aten.rand_like.default,
    aten.randint_like.default,
    aten.bernoulli.p,
)
_requires_grad = attrgetter("requires_grad")


class Graph:
    """Does what the recorded function did, for new arguments of the same shapes.

    Captured tensors are inputs, so changes to their values are seen. Noise is an input too,
    drawn by the same calls in the same order, so a seed gives what it gives in Pyro.
    """

    def __init__(self, recording: Recording, smooth: slice = ALL_OUTPUTS) -> None:
        graph, self.smooth = recording.graph, smooth
        self._samplers = _lift_noise(graph)
        self._draws = [sampler() for sampler in self._samplers]
        self._draws_by_step, self.noise_count = [self._draws], len(self._draws)
        self.noise_elements = sum(
            n.meta["example"].shape.numel() for n in graph.nodes if "is_noise" in n.meta
        )
        self._spare_outputs = _keep_draws_alive(graph)
        self.is_random = bool(self.noise_count or self._spare_outputs)
        graph.eliminate_dead_code(has_effect)
        relax_views(graph)
        self.recorded = graph
        self.plain: Code = replaying(graph)  # the operations, called one by one from Python
        self.operations = sum(node.op == "call_function" for node in graph.nodes)
        self.elements = sum(map(_fusable_elements, graph.nodes))
        self._captured = recording.captured
        self.aliases = [tensor.detach() for tensor in self._captured]
        self._dense = [tensor for tensor in self._captured if tensor.layout is torch.strided]
        examples = (node.meta["example"] for node in graph.nodes if "example" in node.meta)
        # Inductor takes no sparse tensor, and only those lack strides.
        self.is_dense = all(len(example.stride) == len(example.shape) for example in examples)
        self.written = recording.written
        self._layout = self._present_layout()

    @cached_property
    def module(self) -> fx.GraphModule:
        return fx.GraphModule(nn.Module(), self.recorded)

    def identity(self, arguments: Sequence[Tensor]) -> Hashable:
        """Equal for two graphs that can share native code."""
        inputs = map(Example.of, (*arguments, *self.aliases))
        return *((n.target, repr((n.args, n.kwargs))) for n in self.recorded.nodes), *inputs

    def trained_inputs(self, arguments: Sequence[Tensor]) -> tuple[int, ...]:
        return tuple(i for i, t in enumerate(self._captured, len(arguments)) if t.requires_grad)

    def is_intact(self) -> bool:
        """False once a captured tensor has been moved, cast, replaced or frozen."""
        return self._present_layout() == self._layout

    def _present_layout(self) -> tuple[list[int], list[bool]]:
        return list(map(Tensor.data_ptr, self._dense)), list(map(_requires_grad, self._captured))

    def inputs(self, arguments: Sequence[Tensor], noise: Sequence[Tensor] = ()) -> list[Tensor]:
        return [*arguments, *self.aliases, *(noise or self.noise(0))]

    def noise(self, step: int) -> Iterator[Tensor]:
        """Fresh draws. Each step of a block has tensors of its own to draw them into."""
        if not self._draws:
            return iter(())
        if step == len(self._draws_by_step):
            self._draws_by_step.append([sampler() for sampler in self._samplers])
        return map(call, self._draws_by_step[step])

    def bind(self, code: Code) -> Function:
        """`code`, a form of this graph, as a function of the arguments alone."""
        aliases, draws = self.aliases, self._draws
        if spare := self._spare_outputs:
            return lambda *arguments: code(self.inputs(arguments))[:-spare]
        if not draws:
            return lambda *arguments: code([*arguments, *aliases])
        return lambda *arguments: code([*arguments, *aliases, *map(call, draws)])

    def compiled(self, arguments: Sequence[Tensor], native_wrapper: bool) -> list[Code]:
        with self.dry_run(arguments):
            module = self.module
            if index_checks.may_use_threads(module):
                module = copy.deepcopy(module)
                index_checks.check_indices(module.graph)
            module = with_fast_products(module)
            return torch_private.compile_graph(module, self.inputs(arguments), native_wrapper)

    def agree(
        self,
        first: Function,
        second: Function,
        arguments: Sequence[Tensor],
        tolerance: float = 1e-5,
        compared: slice = ALL_OUTPUTS,
    ) -> bool:
        """Whether two forms of the function give the same outputs from the same state and noise.

        Where all outputs are `compared`, so is what they write, except parameters: Adam magnifies
        the rounding of a gradient that is zero. Its moments show that gradient instead.
        """
        inputs = [*arguments, *self._captured]
        written = [inputs[index] for index in self.written if not inputs[index].requires_grad]

        def results(function: Function) -> tuple[list[Tensor], float]:
            with self.dry_run(arguments), pyro.validation_enabled(False):
                outputs = [*function(*arguments)][compared]
                outputs += written if compared == ALL_OUTPUTS else []
                state_of_generator = float(torch.rand(()))
                return [
                    precise(o.detach()).nan_to_num(0, 0, 0) for o in outputs
                ], state_of_generator

        for _ in range(_ATTEMPTS):  # another thread may draw random numbers in between
            (ours, own_state), (theirs, state) = results(first), results(second)
            if state == own_state:
                return len(ours) == len(theirs) and all(
                    a.shape == b.shape and (a - b).norm() <= tolerance * (a.norm() + 1)
                    for a, b in zip(ours, theirs, strict=True)
                )
        return False

    @contextmanager
    def nearby(self, arguments: Sequence[Tensor]) -> Iterator[Sequence[Tensor]]:
        """Moves the weights a little: the parameters, and a copy of the first argument."""
        own = [t.clone() for t in arguments[:1] if t.is_contiguous()]  # with the same layout
        trained = [self.aliases[index - len(arguments)] for index in self.trained_inputs(arguments)]
        with _restoring(trained):
            with forked_random_state():
                for tensor in filter(torch.is_floating_point, (*own, *trained)):
                    tensor.mul_(1 + _NEARBY * torch.randn_like(tensor))
            yield [*own, *arguments[len(own) :]]

    @contextmanager
    def dry_run(self, arguments: Sequence[Tensor]) -> Iterator[None]:
        """A run inside this context leaves no trace on the state or the random numbers."""
        inputs = [*arguments, *self.aliases]
        with _restoring([inputs[index] for index in self.written]), forked_random_state():
            yield


@contextmanager
def _restoring(tensors: Sequence[Tensor]) -> Iterator[None]:
    originals = [tensor.clone() for tensor in tensors]
    try:
        yield
    finally:
        for tensor, original in zip(tensors, originals, strict=True):
            tensor.copy_(original)


def _fusable_elements(node: fx.Node) -> int:
    """How many numbers pass through memory here that native code would keep in one loop."""
    if "example" not in node.meta:
        return 0
    if torch.Tag.pointwise in getattr(node.target, "tags", ()):
        return int(node.meta["example"].shape.numel())
    if node.target not in PRODUCTS:
        return 0
    shapes = [operand.meta["example"].shape for operand in (node, *node.all_input_nodes[-2:])]
    return max(shape.numel() for shape in shapes) if any(1 in s[-2:] for s in shapes) else 0


def _is_random(node: fx.Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    arguments = torch_private.named_arguments(node.target, node.args, node.kwargs)
    return arguments.get("dropout_p") != 0


def has_effect(node: fx.Node) -> bool:
    return node.op != "call_function" or may_write(node) or _is_random(node)


def _lift_noise(graph: fx.Graph) -> list[Callable[[], Callable[[], Tensor]]]:
    """Turn random operations into inputs. Returns, for each, what makes a call that draws it."""
    nodes = [node for node in graph.nodes if _is_random(node)]
    fillers = (*_FILL_IN_PLACE, *_DRAW_ALIKE)
    if any(node.all_input_nodes and node.target not in fillers for node in nodes):
        return []  # some draw depends on computed values; taking the rest out would reorder them
    first_operation = next(node for node in graph.nodes if node.op != "placeholder")
    with graph.inserting_before(first_operation):
        inputs = [graph.placeholder(f"noise_{index}") for index in range(len(nodes))]
    samplers: list[Callable[[], Callable[[], Tensor]]] = []
    for node, noise in zip(nodes, inputs, strict=True):
        noise.meta.update(example=(example := node.meta["example"]), is_noise=True)
        samplers.append(partial(_sampler, node.target, node.args, node.kwargs, example))
        if node.target in _FILL_IN_PLACE and not _is_scratch(node.args[0]):
            node.target, node.args, node.kwargs = aten.copy_.default, (node.args[0], noise), {}
        else:
            node.replace_all_uses_with(noise)
            graph.erase_node(node)
    return samplers


def _sampler(operator: Any, args: Any, kwargs: Any, example: Example) -> Callable[[], Tensor]:
    if operator in (*_FILL_IN_PLACE, *_DRAW_ALIKE):
        shape, stride, dtype, device = example
        args = torch.empty_strided(shape, stride, dtype=dtype, device=device), *args[1:]
    return partial(_FILL_IN_PLACE.get(operator, operator), *args, **kwargs)


def _keep_draws_alive(graph: fx.Graph) -> int:
    """Make outputs of the remaining draws: one that was optimised away would shift the rest."""
    output = graph.output_node()
    draws = [
        result
        for node in graph.nodes
        if _is_random(node)
        for result in ([node] if "example" in node.meta else list(node.users)[:1])
    ]
    output.args = ((*cast(tuple[fx.Node, ...], output.args[0]), *draws),)
    return len(draws)


def _is_scratch(node: Any) -> bool:
    """Whether a tensor was allocated only to be filled."""
    return len(node.users) == 1 and "empty" in str(node.target)
