"""The training loop behind `SVI.fit`."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from tqdm.auto import tqdm

from pyrobnn import checks
from pyrobnn.engine.reach import reachable_modules
from pyrobnn.posterior import Posterior
from pyrobnn.posterior.from_guides import held_out_rows
from pyrobnn.randomness import seeded
from pyrobnn.svi import finite
from pyrobnn.svi.elbo import ELBO
from pyrobnn.svi.epochs import Epochs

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


def run_fit(
    svi: Any,
    source: Epochs,
    epochs: int | None,
    num_steps: int | None,
    validation: Sequence[Any] | None,
    patience: int | None,
    callbacks: list[Callback],
    progress: bool,
) -> History:
    steps = _total_steps(epochs, num_steps, source.length)
    if validation is not None and not isinstance(validation, tuple | list):
        raise TypeError("validation must be a tuple of the model's arguments, such as (x, y).")
    stopper = None if patience is None else _EarlyStopping(svi, checks.count("patience", patience))
    history = History()
    with tqdm(total=steps, disable=not progress, unit="step", desc="SVI") as bar:
        for _ in itertools.count() if epochs is None else range(epochs):
            start = len(history.losses)
            for call, scale in itertools.islice(source.batches(), steps and steps - start):
                upcoming = steps - len(history.losses) if steps and not stopper else 0
                if len(history.losses) - start + 1 == source.length:  # it may have its own shape
                    upcoming //= source.length
                history.losses.append(svi._step_on(call, scale, upcoming))
                bar.update()
            if len(history.losses) == start:
                raise ValueError("The DataLoader gave no batches: it is empty, or used up.")
            history.epoch_losses.append(sum(history.losses[start:]) / (len(history.losses) - start))
            if validation is not None:
                history.validation_losses.append(_validation_loss(svi, validation))
            bar.set_postfix_str(_status(history), refresh=False)
            requests = [_is_true(callback(history)) for callback in callbacks]
            history.stopped_early = bool(stopper and stopper.is_out_of_patience(history)) or any(
                requests
            )
            if history.stopped_early or len(history.losses) == steps:
                break
    if stopper:
        stopper.restore_best()
    return history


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


def _validation_loss(svi: Any, validation: Sequence[Any]) -> float:
    # The same noise every time, so that epochs differ by their parameters alone.
    with seeded(0), held_out_rows():
        posterior = Posterior.from_guide(
            svi.model, svi.guide, *validation, num_samples=_VALIDATION_DRAWS
        )
        by_site = posterior.log_likelihood(*validation, num_samples=_VALIDATION_DRAWS)
    densities = [terms.logsumexp(0).mean() - math.log(len(terms)) for terms in by_site.values()]
    return -float(sum(densities))


class _EarlyStopping:
    def __init__(self, svi: Any, patience: int) -> None:
        self._svi, self._patience = svi, patience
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

    def restore_best(self) -> None:
        finite.restore(self._tensors, self._copies)
