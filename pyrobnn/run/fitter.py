"""The base of the fitters that start afresh at each call of `fit`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.calls import Model, require_program
from pyrobnn.core.processes import Processes
from pyrobnn.core.randomness import RandomState, seeded
from pyrobnn.core.snapshot import capture, restore
from pyrobnn.engine.program import CompileMode, Route, check_mode
from pyrobnn.errors import NotFittedError
from pyrobnn.posterior import Posterior
from pyrobnn.run.checkpoint import Checkpoint, locked, settings_of
from pyrobnn.run.driver import Driver
from pyrobnn.run.method import Method
from pyrobnn.run.options import History, Options
from pyrobnn.target import identity
from pyrobnn.target.potential import Potential

_Value = TypeVar("_Value")


class Fit:
    """One call of `fit`, from its first random number to its last checkpoint.

    A fitter builds its potential at `model_state`, gets its `start`, builds its method, and
    `attach`es it to a driver. If the checkpoint holds a run, each of these goes on from there.
    """

    def __init__(
        self,
        settings: Mapping[str, Any],
        options: Options,
        processes: Processes,
        checkpoint: Checkpoint | None,
    ) -> None:
        self.options, self.processes, self._checkpoint = options, processes, checkpoint
        self._settings, self._random = {**settings, "seed": options.seed}, RandomState(0)
        with processes.together():
            self._stored = checkpoint.read(self._settings) if checkpoint else None
        self.model_state = self._stored.model_state if self._stored else None
        self._saver = self._save if checkpoint else None
        self.driver: Driver | None = None

    def start(self, potential: Potential, choose: Callable[[], Tensor]) -> Tensor:
        """The checkpoint's start, or else `choose()`. The same random numbers follow either."""
        checkpoint, stored, processes = self._checkpoint, self._stored, self.processes
        identity.agree(processes, potential)
        with processes.together():
            if (seed := processes.own_seed() if processes.split == "members" else None) is not None:
                self._random.switch_to(RandomState(seed).states)
            if checkpoint and stored:
                start = stored.start.to(potential.device)
                checkpoint.check(potential, start, stored.model_state)
                self._random.switch_to(checkpoint.origin.get("random", {}))
            else:
                start = choose()
                if checkpoint:
                    checkpoint.begin(self._settings, potential, start)
                    checkpoint.origin["random"] = self._random.present()
        start, random = self._of_first(start), self._of_first(self._random.present())
        self._random.switch_to(random)
        return start.to(potential.device)

    def attach(self, method: Method) -> Driver:
        """The driver of `method`, which is now as the checkpoint left it."""
        driver = Driver(method, self.options, self.processes, self._saver)
        saved = self._of_first(self._stored.run if self._stored else None)
        with self.processes.together():
            if saved:
                restore(method, saved["method"])
                self._random.switch_to(saved["random"])
                driver.resume(saved["driver"])
            self.driver = driver
            if self._checkpoint and not saved:
                self._save()
        return driver

    def unwatched(self) -> Driver:
        """For a later stage of the method, which validation and callbacks do not concern."""
        assert self.driver is not None
        options = replace(self.options, callbacks=(), validation=None, patience=None)
        return Driver(self.driver.method, options, self.processes, self._saver)

    def _save(self) -> None:
        assert self._checkpoint is not None
        assert self.driver is not None
        self.driver.method.flush()
        parts = {"method": self.driver.method, "driver": self.driver.state()}
        self._checkpoint.write(capture(parts | {"random": self._random.present()}))

    def _of_first(self, value: _Value) -> _Value:
        return self.processes.of_first(value) if self.processes.split == "data" else value


class Fitter(ABC):
    """The base of the inference methods that start afresh at each call of `fit`."""

    splits: tuple[str, ...] = ()

    def __init__(self, model: Model, compile: CompileMode, split: str | None = None) -> None:
        require_program(model, type(self).__name__)
        self.model, self.compile = model, check_mode(compile)
        self.split = checks.one_of("split", split, (None, *self.splits))
        self._name = type(self).__name__  # in messages and progress bars
        self._fit: Fit | None = None

    @abstractmethod
    def posterior(self) -> Posterior: ...

    @property
    def history(self) -> History:
        """The `History` of the last fit, which holds its training and validation losses."""
        return self._driver().history

    @property
    def route(self) -> Route:
        """How the last step ran, which decides its speed.

        It is "eager" if Pyro ran the model, "graph" if a recording of the model's tensor operations
        ran in its place, and "native" if that recording was compiled to machine code. The `compile`
        argument controls the choice.
        """
        return self._driver().method.model_program.route

    def explain_route(self) -> str:
        """Explain how the last step ran, and why no faster route was used.

        Returns:
            The explanation, as text to print.

        Raises:
            RuntimeError: If `fit` has not been called.
        """
        return self._driver().method.model_program.explain()

    @contextmanager
    def _fitting(self, given: Mapping[str, Any], **settings: Any) -> Iterator[Fit]:
        """`settings` are what a checkpoint must share with this fit, besides the constructor's."""
        options = Options(**{"compile": self.compile, **given})
        processes = Processes(self.split, self.splits)
        checkpoint = Checkpoint.of(options.checkpoint, processes)
        seed = options.seed
        if processes.split == "data":  # they must draw the same batches
            seed = processes.of_first(int(torch.randint(2**62, ())) if seed is None else seed)
        with locked(checkpoint, processes), seeded(seed):
            earlier, self._fit = (
                self._fit,
                Fit(settings_of(self) | settings, options, processes, checkpoint),
            )
            try:
                yield self._fit
            finally:
                if self._fit.driver is None:  # a fit that could not start leaves the last one whole
                    self._fit = earlier

    def _driver(self) -> Driver:
        if self._fit is None or self._fit.driver is None:
            raise NotFittedError(f"This {self._name} has not been fitted; call fit first.")
        return self._fit.driver
