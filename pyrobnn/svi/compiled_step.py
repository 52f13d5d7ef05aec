"""A whole SVI step (loss, gradient, checks and update) as one tensor function."""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from functools import reduce
from itertools import repeat
from operator import attrgetter, is_, is_not
from typing import Any

import pyro
import torch
from pyro import poutine
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.calls import Call, FlatCall, Model
from pyrobnn.engine.program import Program
from pyrobnn.engine.reachable import reachable_modules
from pyrobnn.engine.recorder import UntraceableError
from pyrobnn.engine.torch_private import gradient_hooks
from pyrobnn.primitives.ownership import has_loaded, is_owned
from pyrobnn.run.optimisers import fuse
from pyrobnn.svi import finite
from pyrobnn.svi.elbo import ELBO, total
from pyrobnn.svi.stock_losses import stock_loss
from pyrobnn.target.minibatch import ScaleData

_gradient = attrgetter("grad")


class CompiledStep:
    """Follows a step that ran in Python, which created the parameters and the optimiser's state.

    Without `optim` it only leaves the gradients.
    """

    def __init__(
        self,
        model: Model,
        guide: Model,
        optim: Any,
        loss: Any,
        call: Call,
        scale: ScaleData | None,
        parameters: Mapping[str, Tensor],
        trained: Mapping[str, Tensor],
    ) -> None:
        self._model, self._guide, self._optim, self._loss = model, guide, optim, loss
        self._call, self._scale = call, scale
        self._leaves = list(parameters.values())
        self._trained = dict(trained)
        self._parameters = list(self._trained.values())
        self._fused = fuse(optim, self._parameters)
        stored = dict(pyro.get_param_store().named_parameters())
        self._store_names = [name for name in stored if name in parameters or not is_owned(name)]
        self._stored = [stored[name] for name in self._store_names]
        self._store_size = len(stored)
        # Numbers that change from step to step enter the graph through this tensor.
        self._numbers = torch.zeros(0, device="cpu")
        self._numbers_view = self._numbers.numpy()
        self._device = self._parameters[0].device if self._parameters else torch.device("cpu")
        self._is_tempered = False
        self._particles = _particles(loss)

    def is_current(self) -> bool:
        """False once the param store or the optimiser has been reset, or the loss changed."""
        store = pyro.get_param_store().named_parameters().mapping
        if not all(map(is_, map(store.get, self._store_names), self._stored)):
            return False
        if len(store) != self._store_size and has_loaded():
            return False
        if _particles(self._loss) != self._particles:
            return False
        return self._fused is None or self._fused.is_current()

    def attempt(
        self, program: Program, flat: FlatCall, key: Any, step: int, upcoming: int
    ) -> float | None:
        """Take the step and return the loss, or change nothing and return `None`."""
        if any(map(any, map(gradient_hooks, self._parameters))):
            program.warn_while("a parameter has a gradient hook")
            return None
        if any(map(is_not, map(_gradient, self._parameters), repeat(None))):
            return None  # the caller has left a gradient of its own for this step to add to
        numbers = self._next_numbers()
        if len(numbers) != len(self._numbers_view):
            self._numbers = torch.zeros(len(numbers), dtype=torch.float64, device="cpu")
            self._numbers_view = self._numbers.numpy()
        self._numbers_view[:] = numbers
        self._is_tempered = numbers[1] != 1
        arguments = [self._numbers, *flat.tensors]
        loss = self._loss
        run = program.prepare(
            self._function,
            arguments,
            key=(key, self._is_tempered),
            extra_roots=flat.objects,
            upcoming=upcoming,
            is_current=self.is_current,
        )
        if run is None:
            return None
        # Whatever fails here, the same step in Python will say it in the model's own terms.
        try:
            value, _, *gradients = run(*arguments)
        except (RuntimeError, IndexError):
            return None
        if math.isnan(result := float(value)):
            return None
        if self._fused is not None:
            self._fused.commit()
        else:
            self._step_real_optimizer(gradients, step)
        if isinstance(loss, ELBO):
            loss.step += 1
        return result

    def _next_numbers(self) -> list[float]:
        controls = self._loss.controls() if isinstance(self._loss, ELBO) else (1.0, 1.0)
        return [*controls, *(self._fused.next_coefficients() if self._fused else ())]

    def _step_real_optimizer(self, gradients: list[Tensor], step: int) -> None:
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient.clone(memory_format=torch.contiguous_format)
        if self._optim is not None:
            finite.guarded_update(self._optim, self._trained, step)

    def _function(self, numbers: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        """The loss, NaN if anything is amiss; a digest of the gradients; and, unless the update
        is fused, the gradients. The digest lets the engine's comparisons see the backward pass.
        """
        numbers, call = numbers.to(self._device), self._call.with_tensors(tensors)
        buffers = finite.moving_buffers(reachable_modules((self._model, self._guide)).values())
        backup = finite.Backup(buffers)
        with (
            torch.enable_grad(),
            checks.collected() as conditions,
            poutine.trace(param_only=True) as capture,
            self._scale or nullcontext(),
        ):
            loss = self._objective(call, numbers)
            gradients = torch.autograd.grad(loss, self._parameters)
        if set(map(id, finite.leaves(capture.trace).values())) != set(map(id, self._leaves)):
            raise UntraceableError("it uses other parameters from one step to the next")
        if self._fused is None and any(hasattr(p, "_pyro_subsample") for p in self._parameters):
            raise UntraceableError("its optimiser may need to know which rows were subsampled")
        with torch.no_grad():
            updates = self._fused.updates(gradients, numbers[2:]) if self._fused else []
            sizes, sums = zip(*((g.abs().sum(), g.sum()) for g in gradients), strict=True)
            digest = torch.stack([reduce(torch.add, sizes), reduce(torch.add, sums)])
            # Testing the gradients instead of a bounded update saves a pass over the memory.
            may_overflow = self._fused is not None and not self._fused.is_bounded
            watched = [loss, digest, numbers, *(new for _, new in updates if may_overflow)]
            # x - x is 0 for a finite x and NaN otherwise, so one sum tests everything.
            alarm = reduce(torch.add, ((tensor - tensor).sum() for tensor in watched))
            is_good = torch.stack([alarm == 0, *conditions]).all()
            for old, new in updates:
                old.copy_(torch.where(is_good, new, old))
            backup.restore_unless(is_good)
            return (
                torch.where(is_good, loss, torch.nan),
                digest,
                *(() if self._fused else gradients),
            )

    def _objective(self, call: Call, numbers: Tensor) -> Tensor:
        if not isinstance(self._loss, ELBO):
            return stock_loss(self._loss, self._model, self._guide, call)
        kl_weight, temperature = numbers[:2].to(self._parameters[0].dtype)
        tempering = temperature if self._is_tempered else None
        return total(self._loss.terms(self._model, self._guide, call, kl_weight, tempering))


def _particles(loss: Any) -> tuple[int, bool]:
    return getattr(loss, "num_particles", 1), getattr(loss, "vectorize_particles", False)
