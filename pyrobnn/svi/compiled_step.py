"""A whole SVI step (loss, gradient, checks and update) as one tensor function."""

import math
from collections.abc import Hashable
from contextlib import nullcontext
from functools import reduce
from itertools import repeat
from operator import attrgetter, is_, is_not
from typing import TYPE_CHECKING, Any

import pyro
import torch
from pyro import poutine
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.calls import Call, FlatCall
from pyrobnn.engine.recorder import UntraceableError
from pyrobnn.engine.torch_private import gradient_hooks
from pyrobnn.primitives.ownership import has_loaded, is_owned
from pyrobnn.run import guard
from pyrobnn.run.optimisers import fuse
from pyrobnn.target.minibatch import ScaleData

if TYPE_CHECKING:
    from pyrobnn.svi.stepper import Statistics, Stepper

_gradient = attrgetter("grad")


class CompiledStep:
    """Follows a step that ran in Python, which created the parameters and the optimiser's state.

    Where processes share the step, it updates nothing, and leaves the gradients and statistics.
    """

    def __init__(
        self,
        stepper: "Stepper",
        call: Call,
        scale: ScaleData | None,
        phase: Hashable,
        trained: dict[str, Tensor],
        statistics: "Statistics",
    ) -> None:
        self._stepper, self._call, self._scale, self.phase = stepper, call, scale, phase
        self._trained, self._parameters = trained, list(trained.values())
        self._leaves = set(map(id, stepper.optimised.values()))
        self._updates = not stepper.processes.split
        self.fused = fuse(stepper.optim, self._parameters) if self._updates else None
        self.applies_all = self._updates and (self.fused is not None or not trained)
        self._statistics = [] if self._updates else list(statistics)
        stored = dict(pyro.get_param_store().named_parameters())
        self._store_names = [n for n in stored if n in stepper.optimised or not is_owned(n)]
        self._stored = [stored[name] for name in self._store_names]
        self._store_size = len(stored)
        # Numbers that change from step to step enter the graph through this tensor.
        self._numbers = torch.zeros(0, device="cpu")
        self._numbers_view, self._controls = self._numbers.numpy(), 0
        self._particles = _particles(stepper.objective)

    def is_current(self) -> bool:
        """False once the param store or the optimiser has been reset, or the loss changed."""
        store = pyro.get_param_store().named_parameters().mapping
        if not all(map(is_, map(store.get, self._store_names), self._stored)):
            return False
        if len(store) != self._store_size and has_loaded():
            return False
        if _particles(self._stepper.objective) != self._particles:
            return False
        return self.fused is None or self.fused.is_current()

    def attempt(
        self, flat: FlatCall, key: Hashable, controls: tuple[float, ...], upcoming: int
    ) -> "tuple[float, Statistics] | None":
        """Take the step, or change nothing and return `None`, so that it runs in Python."""
        stepper, program = self._stepper, self._stepper.program
        if any(map(any, map(gradient_hooks, self._parameters))):
            program.warn_while("a parameter has a gradient hook, or torch hides whether it has")
            return None
        if any(map(is_not, map(_gradient, self._parameters), repeat(None))):
            return None  # the caller has left a gradient of its own for this step to add to
        numbers = [*controls, *(self.fused.next_coefficients() if self.fused else ())]
        if len(numbers) != len(self._numbers_view):
            self._numbers = torch.zeros(len(numbers), dtype=torch.float64, device="cpu")
            self._numbers_view, self._controls = self._numbers.numpy(), len(controls)
        self._numbers_view[:] = numbers
        arguments = [self._numbers, *flat.tensors]
        run = program.prepare(
            self._function,
            arguments,
            key=key,
            extra_roots=flat.objects,
            upcoming=upcoming,
            is_current=self.is_current,
        )
        if run is None:
            return None
        # Whatever fails here, the same step in Python will say it in the model's own terms.
        try:
            value, _, *rest = run(*arguments)
        except (RuntimeError, IndexError):
            return None
        if math.isnan(loss := float(value)):
            return None
        if self.fused is not None:
            self.fused.commit()
            return loss, {}
        for parameter, gradient in zip(self._parameters, rest, strict=False):
            parameter.grad = gradient.clone(memory_format=torch.contiguous_format)
        if self._updates and self._trained:
            guard.guarded_update(stepper.optim, self._trained, stepper.step_number)
        return loss, dict(zip(self._statistics, rest[len(self._parameters) :], strict=True))

    def _function(self, numbers: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        """The loss, NaN if anything is amiss; sums of the results; and whatever is left to apply.

        The sums let the engine's comparisons see the backward pass.
        """
        stepper, call = self._stepper, self._call.with_tensors(tensors)
        numbers = stepper.as_tensor(numbers)
        controls, backup = numbers[: self._controls], guard.Backup(stepper.moving_buffers())
        with (
            torch.enable_grad(),
            checks.collected() as conditions,
            poutine.trace(param_only=True) as capture,
            self._scale or nullcontext(),
        ):
            loss, gradients, statistics = stepper.measure(call, controls, self.phase, self._trained)
        if set(map(id, stepper.optimised_in(capture.trace).values())) != self._leaves:
            raise UntraceableError("it uses other parameters from one step to the next")
        if self.fused is None and any(hasattr(p, "_pyro_subsample") for p in self._parameters):
            raise UntraceableError("its optimiser may need to know which rows were subsampled")
        with torch.no_grad():
            own = stepper.updates(statistics, controls) if self._updates else []
            fused = self.fused.updates(gradients, numbers[len(controls) :]) if self.fused else []
            unapplied = {} if self._updates else statistics
            results = [*gradients, *(update.new for update in own), *unapplied.values()]
            zero = loss.new_zeros(())
            sums = torch.stack(
                [
                    reduce(torch.add, (result.abs().sum() for result in results), zero),
                    reduce(torch.add, (gradient.sum() for gradient in gradients), zero),
                ]
            )
            # Testing the gradients instead of a bounded update saves a pass over the memory.
            unbounded = [new for _, new in fused if self.fused and not self.fused.is_bounded]
            is_finite = guard.all_finite([loss, sums, numbers, *unbounded])
            is_good = torch.stack([is_finite, *conditions]).all()
            for old, new in [*fused, *((update.old, update.new) for update in own)]:
                old.copy_(torch.where(is_good, new, old))
            backup.restore_unless(is_good)
            left = () if self.fused else (*gradients, *unapplied.values())
            return torch.where(is_good, loss, torch.nan), sums, *left


def _particles(loss: Any) -> tuple[int, bool]:
    return getattr(loss, "num_particles", 1), getattr(loss, "vectorize_particles", False)
