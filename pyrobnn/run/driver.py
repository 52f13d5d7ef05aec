"""The one loop: it runs a method's blocks, and between them reports, validates, stops and saves."""

import math
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from tqdm.auto import tqdm

from pyrobnn.core.processes import Processes
from pyrobnn.core.randomness import forked_random_state, giving_way, seeded
from pyrobnn.core.threads import exclusive
from pyrobnn.posterior import Posterior
from pyrobnn.run import guard
from pyrobnn.run.method import Block, Method
from pyrobnn.run.options import History, Options

VALIDATION_DRAWS = 32


class Driver:
    """Runs `method`. If `save` is given, it is called every `checkpoint_seconds` and at the end."""

    def __init__(
        self,
        method: Method,
        options: Options,
        processes: Processes | None = None,
        save: Callable[[], None] | None = None,
    ) -> None:
        processes = processes or Processes()
        self.method, self.options, self._save = method, options, save
        self.history = History()
        self.epoch_start = 0  # the number of losses before the present epoch
        self._shows_progress = options.progress and processes.is_first
        # Processes that share each step must also stop, and save, after the same one.
        self._processes = processes if processes.split == "data" else Processes()
        watchers = options.callbacks or options.validation is not None or options.patience
        self.is_watched = any(self._processes.gathered(bool(watchers)))
        self._saves = any(self._processes.gathered(save is not None))
        self._best_loss, self._annealing = math.inf, method.annealing()
        self._best: Mapping[str, Tensor] = {}
        self._was_stopped = False

    @exclusive
    def run(self, steps: int | None, epochs: int | None = None) -> History:
        """Until the method has taken `steps` steps or `epochs` epochs, or is stopped."""
        method, history, saved_at = self.method, self.history, time.monotonic()
        goal, seconds = sys.maxsize if steps is None else steps, self.options.checkpoint_seconds
        if self._was_stopped and not history.stopped_early:
            with forked_random_state():
                history.stopped_early = any(self._processes.gathered(self._is_asked_to_stop()))
        self._was_stopped = False
        bar = tqdm(
            desc=method.name,
            total=steps and steps * method.chains,
            initial=min(method.steps_taken, goal) * method.chains,
            unit="step",
            disable=not self._shows_progress,
        )
        with bar, method.program.audited():
            while not history.stopped_early and method.steps_taken < goal:
                if epochs is not None and len(history.epoch_losses) >= epochs:
                    break
                for block in method.advance(self._next_stop(goal), goal):
                    self._note(block)
                    if self._shows_progress:
                        bar.set_description(method.name, refresh=False)
                        bar.set_postfix_str(_status(history), refresh=False)
                        bar.update(method.steps_taken * method.chains - bar.n)
                    is_due = time.monotonic() - saved_at >= seconds
                    if self._saves and self._processes.of_first(is_due) and self._save:
                        self._save()
                        saved_at = time.monotonic()
                    if exclusive.is_wanted:
                        with giving_way():
                            pass
            self._note(Block(ends_epoch=not history.stopped_early))
        if self._save:
            self._save()
        if self._best:
            learned = method.learned()
            guard.assign([learned[name] for name in self._best], self._best.values())
        return history

    def state(self) -> dict[str, Any]:
        best = {"loss": self._best_loss, "controls": self._annealing, "tensors": self._best}
        return {"history": vars(self.history), "epoch_start": self.epoch_start, "best": best}

    def resume(self, saved: Mapping[str, Any]) -> None:
        """A longer patience is honoured, and a callback that stopped the run is asked again."""
        history = self.history = History(**saved["history"])
        self._was_stopped, history.stopped_early = history.stopped_early, False
        self.epoch_start, best = saved["epoch_start"], saved["best"]
        if bool(history.validation_losses) != (self.options.validation is not None):
            history.best_epoch = None  # it was the best by another loss
        if self.options.patience and best and history.best_epoch is not None:
            self._best_loss, self._best = best["loss"], best["tensors"]
            self._annealing = list(best["controls"] or ())
            history.stopped_early = self._is_out_of_patience()

    def _next_stop(self, goal: int) -> int:
        """Only if someone is watching does a block have to end with its epoch."""
        method, end = self.method, self._epoch_end()
        if not (self.is_watched and end):
            return goal
        return min(max(method.steps_for(end), method.steps_taken + 1), goal)

    def _epoch_end(self) -> int | None:
        return self.method.losses_in(len(self.history.epoch_losses) + 1)

    def _note(self, block: Block) -> None:
        history, before = self.history, len(self.history.losses)
        history.losses += block.losses
        for count in block.earlier_ends:
            self._end_epoch(before + count)
        while block.losses and (end := self._epoch_end()) and end <= len(history.losses):
            self._end_epoch(end)
        if block.ends_epoch and self.epoch_start < len(history.losses):
            self._end_epoch(len(history.losses))

    def _end_epoch(self, end: int) -> None:
        history, validation = self.history, self.options.validation
        losses, self.epoch_start = history.losses[self.epoch_start : end], end
        history.epoch_losses.append(sum(losses) / len(losses))
        if not self.is_watched or end < len(history.losses):
            return
        if validation is not None:
            found = self._processes.gathered(self.method.held_out_loss(validation))
            history.validation_losses.append(sum(found) / len(found))
        is_asked = self._is_asked_to_stop()
        if self.options.patience:
            self._keep_if_best()
        history.stopped_early = any(
            self._processes.gathered(is_asked or self._is_out_of_patience())
        )

    def _is_asked_to_stop(self) -> bool:
        with giving_way():  # a callback may wait for another thread
            answers = [callback(self.history) for callback in self.options.callbacks]
        return any(map(_is_true, answers))

    def _keep_if_best(self) -> None:
        history, before, self._annealing = self.history, self._annealing, self.method.annealing()
        is_held_out = self.options.validation is not None
        loss = (history.validation_losses if is_held_out else history.epoch_losses)[-1]
        is_annealing = before != self._annealing
        if loss < self._best_loss or is_annealing or history.best_epoch is None:
            self._best_loss = math.inf if is_annealing else loss
            history.best_epoch = len(history.epoch_losses) - 1
            self._best = {name: t.detach().clone() for name, t in self.method.learned().items()}

    def _is_out_of_patience(self) -> bool:
        patience, best = self.options.patience, self.history.best_epoch
        return bool(patience and len(self.history.epoch_losses) - (best or 0) > patience)


def held_out_loss(
    posterior: Callable[[], Posterior], validation: Sequence[Any], draws: int = VALIDATION_DRAWS
) -> float:
    """Minus the mean log predictive density of a row, always from the same random numbers."""
    with seeded(0):
        by_site = posterior().log_likelihood(*validation, num_samples=draws)
    densities = [terms.logsumexp(0).mean() - math.log(len(terms)) for terms in by_site.values()]
    return -float(sum(densities))


def _is_true(answer: Any) -> bool:
    """Only a truth value asks to stop; a lambda that logs may return anything."""
    is_scalar_array = getattr(answer, "shape", None) == ()
    return (answer.item() if is_scalar_array else answer) is True


def _status(history: History) -> str:
    latest = {"loss": history.epoch_losses[-1:], "validation": history.validation_losses[-1:]}
    return ", ".join(f"{name} {loss:.5g}" for name, found in latest.items() for loss in found)
