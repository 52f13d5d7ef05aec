"""Pyro's SVI step, checked, and compiled when that pays.

A step *measures* the loss, its gradients and any other statistics on a batch. It then *applies*
them, unless something is non-finite. Processes that share the rows average between the two.
"""

import math
import sys
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, NoReturn

import pyro
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoGuide
from pyro.infer.util import torch_item
from pyro.optim import PyroOptim
from torch import Tensor

from pyrobnn.core import checks, randomness
from pyrobnn.core.calls import Call, Model, positional_parameters, unwrap
from pyrobnn.core.data import NARROW, TensorFormat
from pyrobnn.core.processes import Processes
from pyrobnn.core.randomness import forked_random_state
from pyrobnn.core.shared_weights import shared_in
from pyrobnn.core.threads import exclusive
from pyrobnn.diagnostics.losses import LossCourse
from pyrobnn.engine.program import CHANGING_ARGUMENTS, CompileMode, Program
from pyrobnn.engine.reachable import reachable_modules
from pyrobnn.engine.variant import Route
from pyrobnn.errors import NonFiniteError, warn
from pyrobnn.models import BNN
from pyrobnn.posterior.methods.from_guides import note_fit
from pyrobnn.primitives.observations import CheckObservations
from pyrobnn.run import guard
from pyrobnn.svi.compiled_step import CompiledStep
from pyrobnn.svi.defaults import default_optimiser, set_rates
from pyrobnn.svi.elbo import ELBO, total
from pyrobnn.svi.shared_steps import SharedSteps
from pyrobnn.svi.stock_losses import site_terms, stock_loss
from pyrobnn.svi.terms import run_particle
from pyrobnn.target.minibatch import ScaleData
from pyrobnn.target.structure import convert, data_format
from pyrobnn.target.trial_runs import check_data

_MOST_SIGNATURES = 64
_STEPS_BETWEEN_NOTICES = 11  # a prime, so that a loop over fixed batches shows them all

Statistics = dict[tuple[str, str], Tensor]  # by kind and name; each is linear in the batch's rows


class Update(NamedTuple):
    site: str
    old: Tensor  # a tensor of the method's state
    new: Tensor


class Stepper(pyro.infer.SVI):
    """A subclass with an update rule of its own overrides the methods up to `updates`."""

    last_compiled: CompiledStep | None = None  # what took the last step, unless Python did

    def __init__(
        self,
        model: Model,
        guide: Model,
        optim: PyroOptim | None = None,
        loss: Any = None,
        loss_and_grads: Any = None,
        *,
        compile: CompileMode = "auto",
        split: str | None = None,
    ) -> None:
        loss = ELBO() if loss is None else checks.instance("loss", loss)
        optim = default_optimiser() if optim is None else optim
        super().__init__(model, guide, optim, loss, loss_and_grads)
        self.objective, self.steps_taken = loss, 0
        self.optimised: dict[str, Tensor] = {}  # the parameters that `optim` was last given
        self.averages: dict[str, Tensor] = {}  # of a subclass's own update rule
        self.course = LossCourse()
        self.compile, self.program = compile, Program("The SVI step", [model, guide], compile)
        self.processes = Processes(split, ["data"])
        self._shared = SharedSteps(self) if self.processes.split else None
        self._compiled: dict[Hashable, CompiledStep] = {}
        self._built_for = (model, guide, optim, self.loss_and_grads)
        self._names = tuple(parameter.name for parameter in positional_parameters(model))
        self._modules = list(reachable_modules((model, guide)).values())
        parts = (part for module in self._modules for part in module.modules())
        self._listeners = [
            p for p in parts if isinstance(p, AutoGuide) and getattr(p, "listens", False)
        ]
        weights = (p for m in reachable_modules(model).values() for p in m.parameters())
        self._first_weight = min(weights, key=lambda p: p.dtype in NARROW, default=None)
        self._format: TensorFormat | None = None
        self._unscaled_rows: set[int] = set()
        self._masks_gaps = False  # whether the data have held NaN, and the model has masked it
        _warn_of_another_model(model, guide)

    def own_parameters(self) -> dict[str, Tensor]:
        """Those that `updates` changes, and `optim` does not."""
        return {}

    def controls(self) -> tuple[float, ...]:
        """The numbers of the coming step that may differ from those of the last."""
        return self.objective.controls() if isinstance(self.objective, ELBO) else (1.0, 1.0)

    def has_fixed_controls(self) -> bool:
        schedules = (getattr(self.objective, name, None) for name in ("kl_weight", "temperature"))
        is_plain = type(self).controls is Stepper.controls and type(self.objective) is ELBO
        return is_plain and not any(map(callable, schedules))

    def phase(self, controls: tuple[float, ...]) -> Hashable:
        """Tells apart steps that do different work."""
        return controls[1] != 1

    def measure(
        self, call: Call, controls: Tensor, phase: Hashable, trained: Mapping[str, Tensor]
    ) -> tuple[Tensor, Sequence[Tensor], Statistics]:
        """The loss, the gradients of `trained`, and any statistics, with no branch on a value."""
        if isinstance(self.objective, ELBO):
            kl_weight, temperature = controls
            tempering = temperature if phase else None
            loss = total(self.objective.terms(self.model, self.guide, call, kl_weight, tempering))
        else:
            loss = stock_loss(self.objective, self.model, self.guide, call)
        return loss, torch.autograd.grad(loss, list(trained.values())), {}

    def measure_in_python(self, call: Call, controls: tuple[float, ...]) -> tuple[Any, Statistics]:
        """As `measure`, but it raises where that gives NaN, and leaves gradients in `grad`."""
        step = self.step_number
        if isinstance(self.objective, ELBO):
            return self.loss_and_grads(self.model, self.guide, *call.args, **call.kwargs), {}
        random_state = randomness.global_states()
        try:
            with CheckObservations():
                loss = self.loss_and_grads(self.model, self.guide, *call.args, **call.kwargs)
        except ValueError as error:  # Pyro's validation, which names neither step nor site
            self._blame(call, random_state, error)
        values = [torch_item(v) for v in (loss if isinstance(loss, tuple) else [loss])]
        if not all(map(math.isfinite, values)):
            self._blame(call, random_state, guard.non_finite_loss(step, None, values[0]))
        return tuple(values) if isinstance(loss, tuple) else values[0], {}

    def updates(self, statistics: Statistics, controls: Tensor) -> list[Update]:
        return []

    @property
    def route(self) -> Route:
        """How the last step ran: `"eager"`, `"graph"` or `"native"`.

        `"eager"` is the Pyro program itself, `"graph"` a recording of its tensor operations, and
        `"native"` compiled code.
        """
        return self.program.route

    def explain_route(self) -> str:
        """Explain how the last step ran, and why it did not run in a faster way.

        Returns:
            The explanation, as text to print.
        """
        return self.program.explain() if self.steps_taken else "No step has been taken yet."

    @exclusive
    def step(self, *args: Any, **kwargs: Any) -> float:
        """Take one gradient step on a batch.

        For minibatches, the model must know the size of the whole data set, as with
        `BNN(..., num_data=len(x))`. Otherwise each batch counts as all the data.

        Args:
            *args: The model's arguments, targets included, such as `x, y`.
            **kwargs: The model's keyword arguments.

        Returns:
            The loss before the update, as a float. It is a sum over the data set and not a mean.

        Raises:
            NonFiniteError: If the loss, a gradient or an update is NaN or infinite. Parameters and
                running statistics are left as they were, so training can continue.
        """
        return self.step_on(self.converted(args, kwargs))

    @exclusive
    def evaluate_loss(self, *args: Any, **kwargs: Any) -> float:
        """Estimate the loss on a batch, without changing parameters or running statistics.

        Args:
            *args: The model's arguments, targets included, such as `x, y`.
            **kwargs: The model's keyword arguments.

        Returns:
            The loss as a float. It varies from call to call, because the guide is sampled.
        """
        call = self.converted(args, kwargs)
        check_data(self.model, call)
        # Held-out rows must not reach the running statistics.
        with guard.preserved(self.moving_buffers()):
            return float(super().evaluate_loss(*call.args, **call.kwargs))

    def converted(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        names = self._names[: len(args)]
        is_named = len(names) == len(args)
        call = Call(args, kwargs, names) if is_named else Call.of(self.model, args, kwargs)
        if self._first_weight is not None and self._first_weight.is_floating_point():
            return convert(self.model, call, TensorFormat.of(self._first_weight))
        self._format = self._format or data_format(self.model, call)
        return convert(self.model, call, self._format)

    def step_on(self, call: Call, scale: ScaleData | None = None, upcoming: int = 0) -> float:
        set_rates(self.optim, self.steps_taken)
        if not self.steps_until_notice() and not self._shared:
            for guide in self._listeners:
                guide.notice(call)
        step, annealing, controls = self.step_number, self.annealing(), self.controls()
        try:
            if self._shared:
                loss = self._shared.step(call, scale, controls, upcoming)
            else:
                loss, _ = self.own_step(call, scale, controls, upcoming)
        except Exception:
            self.step_number = step
            raise
        self.step_number = step
        self.count_steps([loss], [annealing])
        return loss

    def steps_until_notice(self) -> int:
        return -self.steps_taken % _STEPS_BETWEEN_NOTICES if self._listeners else sys.maxsize

    def count_steps(self, losses: Sequence[Any], annealing: Sequence[list[float]]) -> None:
        self.step_number += len(losses)
        self.steps_taken += len(losses)
        for loss, controls in zip(losses, annealing, strict=False):
            if isinstance(loss, float):  # some of Pyro's losses give several numbers
                self.course.add(loss, controls)
                if self.course.steps == 1:
                    self.publish_course()

    def own_step(
        self, call: Call, scale: ScaleData | None, controls: tuple[float, ...], upcoming: int
    ) -> tuple[float, Statistics]:
        """Where processes share the step, this only measures."""
        flat, phase = call.flatten(), self.phase(controls)
        key = flat.key, scale and (scale.plate, scale.scale), phase
        compiled, self.last_compiled = self._compiled.get(signature := (key, flat.signature)), None
        is_ready = compiled is not None and self._is_current(compiled)
        if is_ready and compiled and (result := compiled.attempt(flat, key, controls, upcoming)):
            self.last_compiled = compiled
            return result
        self.program.route = "eager"
        with guard.undone_on_error(self.moving_buffers()):
            loss, statistics = self._checked_measure(call, scale, controls)
            trained = {name: p for name, p in self.optimised.items() if p.grad is not None}
            if not self._shared:
                self.apply(statistics, controls)
        if scale is None:
            self._note_batch_size(call)
        if self.compile is not False:
            if compiled is None and len(self._compiled) >= _MOST_SIGNATURES:
                del self._compiled[next(iter(self._compiled))]
                self.program.warn_while(CHANGING_ARGUMENTS)
            self._compiled[signature] = CompiledStep(self, call, scale, phase, trained, statistics)
        return loss, statistics

    def apply(self, statistics: Statistics, controls: tuple[float, ...]) -> None:
        step = self.step_number
        try:
            with torch.no_grad():
                updates = self.updates(statistics, self.as_tensor(controls))
            for update in updates:
                guard.check_tensors({update.site: update.new}, "new value", step)
            guard.guarded_update(self.optim, self.optimised, step)
        except torch.linalg.LinAlgError as error:
            raise guard.non_finite_loss(step, None, math.nan) from error
        finally:
            guard.clear_gradients(self.optimised)
        guard.assign((update.old for update in updates), (update.new for update in updates))

    @property
    def step_number(self) -> int:
        """What schedules read; Pyro's losses have none."""
        return self.objective.step if isinstance(self.objective, ELBO) else self.steps_taken

    @step_number.setter
    def step_number(self, step: int) -> None:
        if isinstance(self.objective, ELBO):
            self.objective.step = step

    def annealing(self) -> list[float]:
        return [*self.objective.controls()] if isinstance(self.objective, ELBO) else []

    def parameters(self) -> dict[str, Tensor]:
        return self.own_parameters() | self.optimised

    def optimised_in(self, trace: poutine.Trace) -> dict[str, Tensor]:
        own = set(map(id, self.own_parameters().values()))
        return {name: leaf for name, leaf in guard.leaves(trace).items() if id(leaf) not in own}

    def as_tensor(self, numbers: Tensor | Sequence[float] | float) -> Tensor:
        """In the format of the parameters."""
        like = next(iter(self.parameters().values()), torch.zeros(()))
        return torch.as_tensor(numbers, dtype=like.dtype).to(like.device)

    def moving_buffers(self) -> list[Tensor]:
        return guard.moving_buffers(self._modules)

    def tensors(self, *, shared: bool = False) -> dict[str, Tensor]:
        """All that it holds, under names that are the same in every process.

        The weights that a model shares with the user's network come apart, with `shared`.
        """
        found: dict[int, tuple[str, Tensor]] = {}
        base: set[int] = set()
        for role in ("model", "guide"):
            for index, module in enumerate(reachable_modules(getattr(self, role)).values()):
                base |= set(map(id, shared_in(module).values()))
                for name, tensor in (*module.named_parameters(), *module.named_buffers()):
                    found.setdefault(id(tensor), (f"{role}{index}/{name}", tensor))
        for name, tensor in self.optimised.items():
            found.setdefault(id(tensor), (f"param/{name}", tensor))
        return dict(named for key, named in found.items() if (key in base) == shared)

    def create_parameters(self, call: Call, scale: ScaleData | None) -> None:
        """Guides make theirs when they first run."""
        with forked_random_state(), poutine.trace(param_only=True) as capture:
            self.trial_loss(call, scale)
        self.optimised = self.optimised_in(capture.trace)

    def trial_loss(self, call: Call, scale: ScaleData | None) -> float:
        """The loss, with every buffer left as it was."""
        buffers = [buffer for module in self._modules for buffer in module.buffers()]
        with guard.preserved(buffers), scale or nullcontext():
            return self.evaluate_loss(*call.args, **call.kwargs)

    def publish_course(self) -> None:
        note_fit(self.guide, self.course, sum(p.numel() for p in self.parameters().values()))

    def forget_compiled(self) -> None:
        self._compiled.clear()
        self._modules = list(reachable_modules((self.model, self.guide)).values())
        self.program.forget([self.model, self.guide])

    def _is_current(self, compiled: CompiledStep) -> bool:
        parts = (self.model, self.guide, self.optim, self.loss_and_grads)
        if parts == self._built_for and compiled.is_current():
            return True
        if parts[3] != self._built_for[3]:
            self.objective = self.loss_and_grads
        self._built_for = parts
        self.forget_compiled()
        return False

    def _checked_measure(
        self, call: Call, scale: ScaleData | None, controls: tuple[float, ...]
    ) -> tuple[Any, Statistics]:
        step = self.step_number
        with poutine.trace(param_only=True) as capture:
            try:
                with self._checked_data(call), scale or nullcontext():
                    result = self.measure_in_python(call, controls)
            except NonFiniteError:
                guard.clear_gradients(guard.leaves(capture.trace))
                raise
        self.step_number, optimised = step, self.optimised_in(capture.trace)  # ELBO counts itself
        guard.check_gradients(optimised, step)
        self.optimised = optimised
        return result

    @contextmanager
    def _checked_data(self, call: Call) -> Iterator[None]:
        """Accepting NaN takes a run of the model, so later ones are looked at only on a failure."""
        is_trusted = self._masks_gaps
        self._masks_gaps = is_trusted or check_data(self.model, call)
        try:
            yield
        except (ValueError, RuntimeError, IndexError):
            if is_trusted:
                check_data(self.model, call)
            raise

    def _blame(self, call: Call, random_state: Mapping[str, Tensor], error: Exception) -> NoReturn:
        """Run the failed particle again, to raise an error that names its site."""
        randomness.restore(random_state)
        try:
            with torch.no_grad(), pyro.validation_enabled(False), checks.skipped():
                terms = site_terms(*run_particle(self.model, self.guide, call), uses_kl=False)
            if "parameter" in str(error) or isinstance(error, NonFiniteError):
                guard.check_terms(terms, self.step_number)
        except NonFiniteError as named:
            raise named from error
        except (ValueError, RuntimeError, IndexError):
            pass  # the first error says more
        raise error

    def _note_batch_size(self, call: Call) -> None:
        model = unwrap(self.model)
        if isinstance(model, BNN) and model.num_data is None and len(self._unscaled_rows) < 2:
            self._unscaled_rows.add(len(call.flatten().tensors[0]))
            if len(self._unscaled_rows) == 2:
                warn(
                    f"Steps have had {sorted(self._unscaled_rows)} rows, and each is taken for the "
                    "whole data set. For minibatches, give BNN num_data=len(x)."
                )


def _warn_of_another_model(model: Model, guide: Any) -> None:
    """A deep copy of a guide has a copy of the model, which this fit would leave behind."""
    if isinstance(guide, AutoGuide) and hasattr(guide, "posterior"):
        trained, shown = (
            {
                id(p)
                for m in reachable_modules(root).values()
                for p in m.parameters()
                if p.requires_grad
            }
            for root in (model, guide.model)
        )
        if trained and shown and trained.isdisjoint(shown):
            warn(
                "The guide belongs to another copy of the model, whose learned parameters this SVI "
                "does not train but guide.posterior() would use. Pass guide.model as the model."
            )
