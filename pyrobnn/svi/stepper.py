"""`SVI`: Pyro's step, checked, and compiled when that pays."""

import math
import os
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NoReturn

import pyro
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoGuide
from pyro.infer.util import torch_item
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.calls import Call, Model, positional_parameters, unwrap
from pyrobnn.core.data import TensorFormat
from pyrobnn.core.processes import Processes
from pyrobnn.core.randomness import seeded
from pyrobnn.diagnostics.losses import LossCourse
from pyrobnn.engine.program import CHANGING_ARGUMENTS, CompileMode, Program, Route
from pyrobnn.engine.reachable import reachable_modules
from pyrobnn.errors import NonFiniteError, warn
from pyrobnn.models import BNN
from pyrobnn.posterior.methods.from_guides import note_fit
from pyrobnn.primitives import sites
from pyrobnn.primitives.observations import CheckObservations
from pyrobnn.svi import checkpoints, finite, state
from pyrobnn.svi.checkpoints import FitCheckpoint
from pyrobnn.svi.compiled_step import CompiledStep
from pyrobnn.svi.defaults import default_optimiser, set_rates
from pyrobnn.svi.elbo import ELBO
from pyrobnn.svi.epochs import make_epochs
from pyrobnn.svi.fit import Callback, Fit, History
from pyrobnn.svi.shared_steps import SharedSteps
from pyrobnn.svi.stock_losses import site_terms
from pyrobnn.svi.terms import run_particle
from pyrobnn.target.minibatch import ScaleData
from pyrobnn.target.structure import convert, data_format
from pyrobnn.target.trial_runs import check_data

_MOST_SIGNATURES = 64
_STEPS_BETWEEN_NOTICES = 11  # a prime, so that a loop over fixed batches shows them all


class SVI(pyro.infer.SVI):
    """Pyro's `SVI`, with defaults: `ELBO()` for `loss`, and Adam for `optim`.

    That Adam starts at the rate 0.02, halves it by step 2,500 and has nearly settled by step 5,000.
    The scales of a network's weights, and the means of a wide layer, get lower rates.

    `compile=True` builds native code at the second step, `False` always runs the Pyro program,
    and `"auto"` moves from one to the other as the run grows long enough to repay it. `"graph"`
    replays a recording from the second step, and never builds native code. A step that turns
    non-finite raises `NonFiniteError` and changes nothing.

    With the default loss, discrete latent sites that the guide leaves out are summed out.

    Under `torchrun`, `split="data"` gives each process a part of every batch.
    """

    def __init__(
        self,
        model: Model,
        guide: Model,
        optim: Any = None,
        loss: Any = None,
        loss_and_grads: Any = None,
        *,
        compile: CompileMode = "auto",
        split: str | None = None,
    ) -> None:
        loss = ELBO() if loss is None else checks.instance("loss", loss)
        optim = default_optimiser() if optim is None else optim
        super().__init__(model, guide, optim, loss, loss_and_grads)
        self.objective = loss
        self.steps_taken = 0
        self._parameters: dict[str, Tensor] = {}
        self._trained: dict[str, Tensor] = {}
        self._compiles = compile is not False
        self._program = Program("The SVI step", [model, guide], compile)
        self._compiled: dict[Hashable, CompiledStep] = {}
        self._built_for = (model, guide, optim, self.loss_and_grads)
        self._names = tuple(parameter.name for parameter in positional_parameters(model))
        self._modules = list(reachable_modules((model, guide)).values())
        self._listeners = [
            part
            for module in self._modules
            for part in module.modules()
            if isinstance(part, AutoGuide) and hasattr(part, "notice")
        ]
        self._first_weight = next(
            (p for m in reachable_modules(model).values() for p in m.parameters()), None
        )
        self._format: TensorFormat | None = None
        self._unscaled_rows: set[int] = set()
        self._masks_gaps = False  # whether the data have held NaN, and the model has masked it
        self._averages: dict[str, Tensor] = {}  # of a subclass's own update rule
        self._course = LossCourse()
        self._processes = Processes(split, ["data"])
        self._shared = SharedSteps(self._processes) if self._processes.split else None
        _warn_of_another_model(model, guide)

    @property
    def route(self) -> Route:
        """How the last step ran: "eager" in Pyro, as a recorded "graph", or as "native" code."""
        return self._program.route

    def step(self, *args: Any, **kwargs: Any) -> float:
        """Take one gradient step on these arguments of the model, and return the loss."""
        return self._step_on(self._converted(args, kwargs))

    def evaluate_loss(self, *args: Any, **kwargs: Any) -> float:
        call = self._converted(args, kwargs)
        check_data(self.model, call)
        # Held-out rows must not reach the running statistics.
        with finite.preserved(finite.moving_buffers(self._modules)):
            return float(super().evaluate_loss(*call.args, **call.kwargs))

    def fit(
        self,
        *data: Any,
        epochs: int | None = None,
        num_steps: int | None = None,
        batch_size: int | None = None,
        batch_args: Sequence[str | int] | None = None,
        data_plate: str = sites.DATA_PLATE,
        validation: Sequence[Any] | None = None,
        patience: int | None = None,
        callbacks: Iterable[Callback] = (),
        progress: bool = True,
        seed: int | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_seconds: float = 30.0,
        **kwargs: Any,
    ) -> History:
        """Train on the model's arguments, or on one `DataLoader` that yields them.

        The run lasts `epochs` or `num_steps`, by default 5,000 steps. Batches are shuffled, and
        scaled to the whole data set. `validation` is a tuple of held-out arguments, scored after
        each epoch. With `patience`, the run stops after that many epochs without a better
        validation loss (training loss, if there is none) and returns to the best parameters.
        Each callback gets the `History` after every epoch, and may return `True` to stop.

        The run is saved to the file `checkpoint` every `checkpoint_seconds` and at its end. If
        that file exists, the run goes on from there.
        """
        seconds = checks.positive("checkpoint_seconds", checkpoint_seconds, or_zero=True)
        with seeded(seed), self._program.audited():
            source = make_epochs(self, data, kwargs, batch_size, batch_args, data_plate)
            saver = None if checkpoint is None else FitCheckpoint(self, source, checkpoint, seconds)
            fit = Fit(self, source, validation, patience, list(callbacks), saver)
            return fit.run(epochs, num_steps, progress and self._processes.is_first)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the parameters, buffers, optimiser, step count and torch's random state."""
        checkpoints.write(self, path)

    def load(self, path: str | os.PathLike[str], /, *args: Any, **kwargs: Any) -> None:
        """Go on from what `save` wrote. Before the first step it needs a batch, as `step` does."""
        has_batch = args or kwargs or not (self._parameters or self._names)
        if not has_batch and not self._parameters:
            raise ValueError("This SVI has no parameters yet. Pass a batch: svi.load(path, x, y).")
        tree = checkpoints.read(self, path)
        if has_batch:
            state.create_parameters(self, self._converted(args, kwargs), None)
        checkpoints.restore(self, tree, path)

    def _converted(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        names = self._names[: len(args)]
        call = (
            Call(args, kwargs, names)
            if len(names) == len(args)
            else Call.of(self.model, args, kwargs)
        )
        if self._first_weight is not None and self._first_weight.is_floating_point():
            return convert(self.model, call, TensorFormat.of(self._first_weight))
        self._format = self._format or data_format(self.model, call)
        return convert(self.model, call, self._format)

    def _step_on(self, call: Call, scale: ScaleData | None = None, upcoming: int = 0) -> float:
        set_rates(self.optim, self.steps_taken)
        if self.steps_taken % _STEPS_BETWEEN_NOTICES == 0 and not self._shared:
            for guide in self._listeners:
                guide.notice(call)
        controls = [*self.objective.controls()] if isinstance(self.objective, ELBO) else []
        if self._shared:
            loss = self._shared.step(self, call, scale, upcoming)
        else:
            loss = self._own_step(call, scale, upcoming)
        if isinstance(loss, float):  # some of Pyro's losses give several numbers
            self._course.add(loss, controls)
            if self._course.steps == 1:
                self._publish_course()
        return loss

    def _publish_course(self) -> None:
        note_fit(self.guide, self._course, sum(p.numel() for p in self._parameters.values()))

    def _own_step(self, call: Call, scale: ScaleData | None, upcoming: int) -> float:
        """Where processes share the step, this leaves the gradients and updates nothing."""
        flat = call.flatten()
        key = flat.key, scale and (scale.plate, scale.scale)
        signature = key, flat.signature
        compiled = self._compiled.get(signature)
        loss = None
        if compiled is not None and self._is_current(compiled):
            loss = compiled.attempt(self._program, flat, key, self._step_number, upcoming)
        if loss is None:
            self._program.route = "eager"
            loss = self._eager_step(call, scale)
            if scale is None:
                self._note_batch_size(call)
            if self._compiles:
                self._prepare_next_step(signature, call, scale)
        self.steps_taken += 1
        return loss

    @property
    def _step_number(self) -> int:
        return self.objective.step if isinstance(self.objective, ELBO) else self.steps_taken

    @_step_number.setter
    def _step_number(self, step: int) -> None:
        """What schedules read; Pyro's losses have none."""
        if isinstance(self.objective, ELBO):
            self.objective.step = step

    def _is_current(self, compiled: CompiledStep) -> bool:
        parts = (self.model, self.guide, self.optim, self.loss_and_grads)
        if parts == self._built_for and compiled.is_current():
            return True
        if parts[3] != self._built_for[3]:
            self.objective = self.loss_and_grads
        self._built_for = parts
        self._forget_compiled()
        return False

    def _forget_compiled(self) -> None:
        self._compiled.clear()
        self._program.forget([self.model, self.guide])

    def _prepare_next_step(self, signature: Hashable, call: Call, scale: ScaleData | None) -> None:
        if signature not in self._compiled and len(self._compiled) >= _MOST_SIGNATURES:
            del self._compiled[next(iter(self._compiled))]
            self._program.warn_while(CHANGING_ARGUMENTS)
        self._compiled[signature] = CompiledStep(
            self.model,
            self.guide,
            None if self._shared else self.optim,
            self.objective,
            call,
            scale,
            self._parameters,
            self._trained,
        )

    def _eager_step(self, call: Call, scale: ScaleData | None) -> float:
        step, backup = self._step_number, finite.Backup(finite.moving_buffers(self._modules))
        try:
            with self._checked(call), scale or nullcontext():
                loss, parameters = self._loss_and_gradients(call, step)
            self._trained = {name: p for name, p in parameters.items() if p.grad is not None}
            if not self._shared:
                finite.guarded_update(self.optim, parameters, step)
        except Exception:
            backup.restore()
            self._step_number = step
            raise
        self._parameters = parameters
        return loss

    @contextmanager
    def _checked(self, call: Call) -> Iterator[None]:
        """Accepting NaN takes a run of the model, so later ones are looked at only on a failure."""
        is_trusted = self._masks_gaps
        self._masks_gaps = is_trusted or check_data(self.model, call)
        try:
            yield
        except (ValueError, RuntimeError, IndexError):
            if is_trusted:
                check_data(self.model, call)
            raise

    def _loss_and_gradients(self, call: Call, step: int) -> tuple[Any, dict[str, Tensor]]:
        with poutine.trace(param_only=True) as capture:
            if isinstance(self.objective, ELBO):
                loss = self.loss_and_grads(self.model, self.guide, *call.args, **call.kwargs)
                return loss, finite.leaves(capture.trace)
            random_state = torch.get_rng_state()
            try:
                with CheckObservations():
                    loss = self.loss_and_grads(self.model, self.guide, *call.args, **call.kwargs)
            except ValueError as error:  # Pyro's validation, which names neither step nor site
                self._blame(call, step, random_state, error)
        parameters = finite.leaves(capture.trace)
        values = [torch_item(v) for v in (loss if isinstance(loss, tuple) else [loss])]
        if not all(map(math.isfinite, values)):
            finite.clear_gradients(parameters)
            self._blame(call, step, random_state, finite.non_finite_loss(step, None, values[0]))
        finite.check_gradients(parameters, step)
        return tuple(values) if isinstance(loss, tuple) else values[0], parameters

    def _blame(self, call: Call, step: int, random_state: Tensor, error: Exception) -> NoReturn:
        """Run the failed particle again, to raise an error that names its site."""
        torch.set_rng_state(random_state)
        try:
            with torch.no_grad(), pyro.validation_enabled(False), checks.skipped():
                terms = site_terms(*run_particle(self.model, self.guide, call), uses_kl=False)
            if "parameter" in str(error) or isinstance(error, NonFiniteError):
                finite.check_terms(terms, step)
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
