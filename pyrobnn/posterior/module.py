"""A posterior with fixed draws, as a plain `nn.Module`."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import combinations
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from pyrobnn.core.calls import Call
from pyrobnn.core.data import join
from pyrobnn.core.memory import require_memory
from pyrobnn.core.randomness import seeded
from pyrobnn.distributions.family import FAILURES
from pyrobnn.engine import torch_private
from pyrobnn.engine.any_shape import ResizableGraph
from pyrobnn.engine.batching import Mapper, differentiable_kernels
from pyrobnn.engine.plain_module import Axes, plain_module
from pyrobnn.engine.recorder import Recording, UntraceableError, record
from pyrobnn.errors import warn
from pyrobnn.posterior.evaluator import Request, at_draws
from pyrobnn.posterior.prediction import Prediction
from pyrobnn.posterior.sources import Draws
from pyrobnn.target import inputs
from pyrobnn.target.structure import convert

if TYPE_CHECKING:
    from pyrobnn.posterior.posterior import Posterior

Reader = Callable[[Prediction], dict[str, Tensor]]
Predictor = Callable[[Call], Prediction]

# A length to record at, and another. The second pair is for a model in which the first is special.
_TRIAL_LENGTHS = ((3, 5), (11, 13))
_CHECKED_LENGTHS = (1, 17)
_TOLERANCE = 1e-3


class _UnrecordableError(UntraceableError):
    """At any size."""


def summaries(prediction: Prediction) -> dict[str, Tensor]:
    names = ["mean", "variance", "epistemic", "means", *["probs"] * prediction.is_classification]
    return {name: getattr(prediction, name) for name in names}


class FixedDraws:
    """Records `posterior` at the draws that `predict` takes with this `seed`.

    `before` turns the module's arguments into the model's, and `read` gives the results.
    """

    def __init__(
        self,
        posterior: "Posterior",
        request: Request,
        seed: int,
        read: Reader = summaries,
        before: Callable[[Call], Call] = lambda call: call,
    ) -> None:
        self._posterior, self._request, self._read, self._before = posterior, request, read, before
        self._leaves = posterior._seeded_leaves(seed)
        self._evaluators = [leaf._evaluator.without_plans() for leaf, _ in self._leaves]
        self._draws: dict[int, Draws] = {}
        self._results: list[str] = []
        self._format = self._leaves[0][0]._format

    def module_like(self, example: Any) -> nn.Module:
        """`example` is as in `Posterior.as_module`."""
        model = self._leaves[0][0].model

        def recorded(args: tuple[Any, ...], kwargs: dict[str, Any]) -> nn.Module:
            return self.module(convert(model, Call.padded(model, args, kwargs), self._format))

        if example is not None:
            return recorded(example if isinstance(example, tuple) else (example,), {})
        if (described := self._posterior._known_inputs()) is None:
            return Unrecorded(recorded)
        call = inputs.as_call(model, inputs.made_up(described))
        return recorded(call.args, call.kwargs)

    def module(self, call: Call) -> nn.Module:
        """It takes arguments like those of `call`."""
        with seeded(0), torch.inference_mode(False), torch.no_grad():
            rows, steps = _candidate_axes(call)
            errors: list[Exception] = []
            for free in _subsets(rows, steps):
                for lengths in _TRIAL_LENGTHS if free else _TRIAL_LENGTHS[:1]:
                    try:
                        module = self._recorded(call, free, *lengths)
                    except (UntraceableError, *FAILURES) as error:
                        errors.append(error)
                        continue
                    if rows and not free:
                        warn(f"The module takes only the example's number of rows: {errors[-1]}")
                    return module
                if not free or isinstance(errors[-1], _UnrecordableError):
                    break
        if isinstance(errors[-1], UntraceableError):
            raise ValueError(f"The model cannot become a module, because {errors[-1]}.")
        raise errors[-1]

    def _recorded(self, call: Call, free: Sequence[Axes], length: int, other: int) -> nn.Module:
        sizes, count = [length] * len(free), len(free)
        unit = self._subsample_size(_resized(call, free, sizes)) if free else 1
        trials = [sizes, *([*sizes[:n], other, *sizes[n + 1 :]] for n in range(count))]
        calls = [_resized(call, free, [*(n * unit for n in own[:1]), *own[1:]]) for own in trials]
        first, *others = map(self._recording, calls)
        graph = ResizableGraph(first, others, sizes, [other] * count)
        module = plain_module(graph, calls[0], free, self._results, self._format, unit)
        for size in _CHECKED_LENGTHS if free else ():
            self._check(module, _resized(call, free, [size, *[other + 2] * (len(free) - 1)]))
        return module

    def _subsample_size(self, call: Call) -> int:
        """A plate that draws its own subsample goes through the rows in blocks of this size."""
        own = self._before(call)
        plans = (
            evaluator.plan(leaf._call(own.args, own.kwargs), self._request.redraw)
            for (leaf, _), evaluator in zip(self._leaves, self._evaluators, strict=True)
        )
        return math.lcm(*(blocks.shape[1] for p in plans for blocks in p.plates.blocks.values()))

    def _recording(self, call: Call) -> Recording:
        function, tensors = self._function(call), call.flatten().tensors
        with differentiable_kernels(is_recurrent=True):
            with suppress(UntraceableError):
                return record(function, tensors)
            try:
                with torch_private.as_if_exporting():
                    return record(function, tensors)
            except UntraceableError as reason:
                raise _UnrecordableError(reason) from None

    def _function(self, call: Call) -> Callable[..., tuple[Tensor, ...]]:
        own = self._before(call)
        predictors = [self._predictor(index, own) for index in range(len(self._leaves))]
        weights = None
        if len(predictors) > 1:
            weights = self._posterior._draw_weights(size for _, size in predictors)
            weights = weights.to(self._format.device, self._format.dtype)

        def function(*tensors: Tensor) -> tuple[Tensor, ...]:
            given = self._before(call.with_tensors(tensors))
            first, *others = (predictor(given) for predictor, _ in predictors)
            blocks = [block for part in (first, *others) for block in part._blocks]
            found = self._read(first._like(blocks, weights))
            self._results = list(found)
            return tuple(
                value.clone(memory_format=torch.contiguous_format) for value in found.values()
            )

        return function

    def _predictor(self, index: int, example: Call) -> tuple[Predictor, int]:
        (leaf, seed), request = self._leaves[index], self._request
        prepared = leaf._call(example.args, example.kwargs)
        plan = self._evaluators[index].plan(prepared, request.redraw)
        (name, count), source = leaf._resolved(plan, request), leaf._source
        task = self._evaluators[index].task(prepared, [name], False, request.redraw)[0]
        if not task.is_stackable:
            raise UntraceableError(f"the distribution of {name!r} cannot be built from tensors")
        size = (plan.total_shared + count * plan.total_per_draw) * self._format.dtype.itemsize
        what, advice = f"A module of {count:,} draws", "Pass a smaller num_samples."
        require_memory(size, self._format.device, what, advice)
        if index not in self._draws:
            with seeded(seed):
                blocks = [source.varying(block) for block in source.random_blocks(count)]
            self._draws[index] = join(torch.cat, blocks)
        draws, mapper = self._draws[index], Mapper()

        def predictor(call: Call) -> Prediction:
            own = prepared.with_tensors(leaf._format.convert(call.flatten().tensors, "the input"))
            plan.plates.renew_blocks()  # so that a recording computes them
            values = at_draws(task, mapper, own, draws, count)
            return task.results(dict(zip(task.keys, values, strict=True))).predictions[name]

        return predictor, count

    def _check(self, module: nn.Module, call: Call) -> None:
        """Against Pyro, at a size that the module has not seen."""
        expected: Sequence[Tensor] = ()
        with suppress(*FAILURES):  # the model itself may not take a single row
            function = self._function(call)
            with seeded(0):
                expected = function(*call.flatten().tensors)
        if not expected:
            return
        with seeded(0):
            found = module(*(v for _, v in call.items() if Call((v,), {}, ()).flatten().tensors))
        scale = 1 + max(float(value.nan_to_num(0, 0, 0).abs().max()) for value in expected)
        for ours, theirs in zip(found.values(), expected, strict=True):
            if ours.numel() != theirs.numel() or not torch.allclose(
                ours.flatten(), theirs.flatten(), _TOLERANCE, _TOLERANCE * scale, equal_nan=True
            ):
                raise UntraceableError("a recording gives another result at another size")


def _candidate_axes(call: Call) -> tuple[list[Axes], list[Axes]]:
    """Those that may count rows, and those that may count the steps of a sequence."""
    rows: dict[int, list[tuple[int, int]]] = {}
    steps: dict[int, list[tuple[int, int]]] = {}
    for place, tensor in enumerate(call.flatten().tensors):
        if tensor.dim():
            rows.setdefault(len(tensor), []).append((place, 0))
        if tensor.dim() == 3 - (not tensor.is_floating_point()) and tensor.shape[1] > 1:
            steps.setdefault(tensor.shape[1], []).append((place, 1))
    return [rows[length] for length in sorted(rows, reverse=True)], [*steps.values()]


def _subsets(rows: list[Axes], steps: list[Axes]) -> Iterator[list[Axes]]:
    """The choices of axes to set free, from the most to none."""
    for count in range(len(rows), 0, -1):
        for chosen in combinations(rows, count):
            yield from ([[*chosen, *steps]] if steps else []) + [list(chosen)]
    yield []


def _resized(call: Call, free: Sequence[Axes], sizes: Sequence[int]) -> Call:
    def lengths(place: int) -> dict[int, int]:
        return {a: n for axes, n in zip(free, sizes, strict=True) for p, a in axes if p == place}

    tensors = call.flatten().tensors
    return call.with_tensors(inputs.resized(t, lengths(p)) for p, t in enumerate(tensors))


class Unrecorded(nn.Module):
    """For a posterior that has seen no inputs. Its first call turns it into the plain module."""

    def __init__(self, record: Callable[..., nn.Module]) -> None:
        super().__init__()
        self._record = record

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            raise ValueError(
                "This posterior does not know the shapes of its inputs. Call the module once "
                "before you export it, or pass them: as_module(example=x)."
            )
        module = self._record(args, kwargs)
        self.__class__, self.__dict__ = type(module), vars(module)  # type: ignore[assignment]
        return module(*args, **kwargs)
