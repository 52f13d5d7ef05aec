"""The training loop behind `SVI.fit`."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor
from tqdm.auto import tqdm

from pyrobnn.core import checks
from pyrobnn.core.randomness import RandomState, seeded
from pyrobnn.engine.reachable import reachable_modules
from pyrobnn.posterior import Posterior
from pyrobnn.posterior.methods.from_guides import held_out_rows
from pyrobnn.svi import finite, state
from pyrobnn.svi.checkpoints import FitCheckpoint
from pyrobnn.svi.elbo import ELBO
from pyrobnn.svi.epochs import Epochs
from pyrobnn.target.loaders import NO_BATCHES

_DEFAULT_STEPS = 5000
_VALIDATION_DRAWS = 32


@dataclass
class History:
    """The course of one `SVI.fit`."""

    losses: list[float] = field(default_factory=list, repr=False)  # of every step
    epoch_losses: list[float] = field(default_factory=list, repr=False)  # their mean by epoch
    # Minus the log predictive density of a held-out row, after each epoch.
    validation_losses: list[float] = field(default_factory=list, repr=False)
    best_epoch: int | None = None  # with `patience`, the epoch whose parameters were kept
    stopped_early: bool = False


Callback = Callable[[History], bool | None]


class Fit:
    def __init__(
        self,
        svi: Any,
        source: Epochs,
        validation: Sequence[Any] | None,
        patience: int | None,
        callbacks: list[Callback],
        checkpoint: FitCheckpoint | None,
    ) -> None:
        if validation is not None and not isinstance(validation, tuple | list):
            raise TypeError("validation must be a tuple of the model's arguments, such as (x, y).")
        self._svi, self._source, self._validation = svi, source, validation
        self._callbacks, self._checkpoint = callbacks, checkpoint
        self._stopper = None if patience is None else _EarlyStopping(svi, patience)
        self.history = History()
        self._epoch_start = 0  # the number of the present epoch's first step
        self._random = RandomState(0, source.generators)  # as it was then

    def run(self, epochs: int | None, num_steps: int | None, progress: bool) -> History:
        steps = _total_steps(epochs, num_steps, self._source.length)
        if self._checkpoint and (saved := self._checkpoint.resume()):
            self._restore(saved)
        history, done = self.history, len(self.history.losses)
        with tqdm(total=steps, initial=done, disable=not progress, unit="step", desc="SVI") as bar:
            while not self._is_over(epochs, steps):
                self._train_epoch(steps, bar)
                self._end_epoch()
                bar.set_postfix_str(_status(history), refresh=False)
                self._save(if_due=True)
        self._save(if_due=False)
        if self._stopper:
            self._stopper.restore_best()
        return history

    def _is_over(self, epochs: int | None, steps: int | None) -> bool:
        if epochs is None:
            return self.history.stopped_early or self._epoch_start >= (steps or 0)
        return self.history.stopped_early or len(self.history.epoch_losses) >= epochs

    def _train_epoch(self, steps: int | None, bar: Any) -> None:
        losses, length, batches = self.history.losses, self._source.length, self._source.batches()
        if done := len(losses) - self._epoch_start:  # resumed: replay the epoch's shuffle
            with self._random.in_use():
                start = self._random.present()
                deque(itertools.islice(batches, done), 0)
            self._random.states = start
        elif self._checkpoint:
            self._random.states = self._random.present()
        for call, scale in itertools.islice(batches, steps and max(steps - len(losses), 0)):
            upcoming = steps - len(losses) if steps and not self._stopper else 0
            if len(losses) - self._epoch_start + 1 == length:  # it may have its own shape
                upcoming //= length
            losses.append(self._svi._step_on(call, scale, upcoming))
            bar.update()
            self._save(if_due=True)

    def _end_epoch(self) -> None:
        history, processes = self.history, self._svi._processes
        losses = history.losses[self._epoch_start :]
        if not losses:
            raise ValueError(NO_BATCHES)
        self._epoch_start = len(history.losses)
        history.epoch_losses.append(sum(losses) / len(losses))
        if self._validation is not None:
            found = processes.gathered(_validation_loss(self._svi, self._validation, self._source))
            history.validation_losses.append(sum(found) / len(found))
        is_asked = self._is_asked_to_stop()
        is_tired = bool(self._stopper and self._stopper.is_out_of_patience(history))
        history.stopped_early = any(processes.gathered(is_asked or is_tired))

    def _save(self, if_due: bool) -> None:
        if self._checkpoint and (not if_due or self._checkpoint.is_due()):
            self._checkpoint.write(
                {
                    "history": vars(self.history),
                    "epoch_start": self._epoch_start,
                    "epoch_random": self._svi._processes.of_first(self._random.states),
                    "generators": [generator.get_state() for generator in self._source.generators],
                    "best": self._stopper and self._stopper.state(),
                }
            )

    def _restore(self, saved: dict[str, Any]) -> None:
        self.history, self._epoch_start = History(**saved["history"]), saved["epoch_start"]
        self._random.states = saved["epoch_random"]
        for generator, random in zip(self._source.generators, saved["generators"], strict=False):
            generator.set_state(random)
        # A callback that stopped the run is asked again, and a longer patience is honoured.
        was_stopped, self.history.stopped_early = self.history.stopped_early, False
        if self._stopper:
            self._stopper.resume(saved["best"], self.history)
        if was_stopped and not self.history.stopped_early:
            self.history.stopped_early = any(
                self._svi._processes.gathered(self._is_asked_to_stop())
            )

    def _is_asked_to_stop(self) -> bool:
        return True in [_is_true(callback(self.history)) for callback in self._callbacks]


def _total_steps(epochs: int | None, num_steps: int | None, length: int | None) -> int | None:
    if epochs is None:
        return _DEFAULT_STEPS if num_steps is None else checks.count("num_steps", num_steps)
    if num_steps is not None:
        raise ValueError("Give epochs or num_steps, not both.")
    checks.count("epochs", epochs)
    return epochs * length if length else None


def _is_true(answer: Any) -> bool:
    """Only a truth value asks to stop; a lambda that logs may return anything."""
    is_scalar_array = getattr(answer, "shape", None) == ()
    return (answer.item() if is_scalar_array else answer) is True


def _status(history: History) -> str:
    held_out = [f", validation {loss:.4g}" for loss in history.validation_losses[-1:]]
    return f"loss {history.epoch_losses[-1]:.5g}{''.join(held_out)}"


def _validation_loss(svi: Any, validation: Sequence[Any], source: Epochs) -> float:
    outline, training = getattr(svi.guide, "outline", None), source.arrays
    make = partial(Posterior.from_guide, svi.model, svi.guide, num_samples=_VALIDATION_DRAWS)
    # The same noise every time, so that epochs differ by their parameters alone.
    with seeded(0):
        if training and outline and outline.shared_discrete:  # the training rows tell of these
            posterior = make(*training.args, **training.kwargs)
        else:
            with held_out_rows():
                posterior = make(*validation)
        by_site = posterior.log_likelihood(*validation, num_samples=_VALIDATION_DRAWS)
    densities = [terms.logsumexp(0).mean() - math.log(len(terms)) for terms in by_site.values()]
    return -float(sum(densities))


class _EarlyStopping:
    def __init__(self, svi: Any, patience: int) -> None:
        self._svi, self._patience = svi, checks.count("patience", patience)
        self._modules = list(reachable_modules((svi.model, svi.guide)).values())
        self._best, self._controls = math.inf, self._present_controls()
        self._tensors: list[Tensor] = []
        self._copies: list[Tensor] = []

    def _present_controls(self) -> Any:
        objective = self._svi.objective
        return objective.controls() if isinstance(objective, ELBO) else None

    def is_out_of_patience(self, history: History) -> bool:
        epoch = len(history.epoch_losses) - 1
        loss = (history.validation_losses or history.epoch_losses)[-1]
        # A fit in its warm-up targets another posterior, so it cannot be the best.
        controls, self._controls = self._controls, self._present_controls()
        is_warming_up = controls != self._controls
        if loss < self._best or is_warming_up or history.best_epoch is None:
            self._best, history.best_epoch = math.inf if is_warming_up else loss, epoch
            self._tensors = [*self._svi._parameters.values(), *finite.moving_buffers(self._modules)]
            self._copies = [tensor.detach().clone() for tensor in self._tensors]
        return epoch - history.best_epoch >= self._patience

    def state(self) -> dict[str, Any]:
        names = {id(tensor): name for name, tensor in state.tensors(self._svi).items()}
        copies = {names[id(t)]: copy for t, copy in zip(self._tensors, self._copies, strict=True)}
        return {"loss": self._best, "controls": self._controls, "tensors": copies}

    def resume(self, saved: dict[str, Any] | None, history: History) -> None:
        if saved is None or history.best_epoch is None:
            return
        live, self._best, self._controls = (
            state.tensors(self._svi),
            saved["loss"],
            saved["controls"],
        )
        self._tensors = [live[name] for name in saved["tensors"]]
        self._copies = list(saved["tensors"].values())
        history.stopped_early = len(history.epoch_losses) - history.best_epoch > self._patience

    def restore_best(self) -> None:
        finite.restore(self._tensors, self._copies)
