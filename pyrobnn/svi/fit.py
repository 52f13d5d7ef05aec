"""`SVI`: the step, with a training loop, a posterior and a file to go on from."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from pyro.infer.autoguide import AutoGuide

from pyrobnn.core import checks
from pyrobnn.core.calls import ABSENT
from pyrobnn.core.randomness import seeded
from pyrobnn.core.threads import exclusive
from pyrobnn.engine.program import CompileMode, Program
from pyrobnn.engine.reachable import reachable_modules
from pyrobnn.posterior import Posterior
from pyrobnn.primitives import sites
from pyrobnn.run.driver import Driver
from pyrobnn.run.options import Callback, History, Options, PathLike, separated
from pyrobnn.svi import checkpoints
from pyrobnn.svi.epochs import Epochs
from pyrobnn.svi.stepper import Stepper
from pyrobnn.target.potential import Batching

_DEFAULT_STEPS = 5000


class SVI(Stepper):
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

    _epochs: Epochs | None = None  # of the last fit

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_epochs": None, "_compiled": {}, "last_compiled": None}

    @exclusive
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
        checkpoint: PathLike | None = None,
        checkpoint_seconds: float = 30.0,
        compile: CompileMode = ABSENT,
        **kwargs: Any,
    ) -> History:
        """Train on the model's arguments, or on one `DataLoader` that yields them.

        Args:
            *data: The model's arguments, targets included, or one `DataLoader`.
            epochs: The number of passes over the rows. Give this or `num_steps`.
            num_steps: The number of steps, by default 5,000.
            batch_size: The rows in a step, by default all. Batches are shuffled, and scaled to the
                whole data set.
            batch_args: The names or positions of the arguments that are cut into batches. By
                default they are the arrays with one row for each observation.
            data_plate: The name of the plate that holds the rows.
            validation: A tuple of held-out arguments, or a `DataLoader`, to score after each epoch.
            patience: Stop after so many epochs without a better validation loss (or training loss,
                if there is none), and return to the best parameters.
            callbacks: Functions that get the `History` after every epoch, and may return `True` to
                stop.
            progress: Whether to show a progress bar.
            seed: Repeats the run, and leaves the global random state alone.
            checkpoint: A file to which the run is saved. If it exists, the run goes on from there.
            checkpoint_seconds: The time between two saves. The end of a run is always saved.
            compile: Replaces the constructor's from now on.
            **kwargs: The model's keyword arguments.
        """
        given, kwargs = separated(self, self.model, kwargs, compile=compile)
        watching = callbacks, validation, patience
        options = Options(seed, progress, *watching, checkpoint, checkpoint_seconds, **given)
        if given and options.compile != self.compile:
            self.compile, self.program = compile, Program("The SVI step", [], compile)
            self.forget_compiled()
        if epochs is not None and num_steps is not None:
            raise ValueError("Give epochs or num_steps, not both.")
        with seeded(seed):
            batching = Batching(batch_size, batch_args, data_plate)
            method = self._epochs = Epochs(self, data, kwargs, batching, options)
            steps: int | None = _DEFAULT_STEPS if num_steps is None else num_steps
            if epochs is None:
                steps = checks.count("num_steps", steps)
            else:
                steps = checks.count("epochs", epochs) * (method.length or 0) or None
            is_watched = options.callbacks or validation is not None or patience
            # An earlier run may have ended, and counted, a part of an epoch.
            method.joins_epochs = not is_watched and (epochs is None or checkpoint is None)
            if checkpoint is None:
                return Driver(method, options, self.processes).run(steps, epochs)
            with checkpoints.resumed(
                self, method, options, Path(checkpoint).expanduser()
            ) as driver:
                return driver.run(steps, epochs)

    @exclusive
    def posterior(self, *data: Any, **kwargs: Any) -> Posterior:
        """A snapshot of the guide and its model, whatever kind of guide it is.

        Some guides need the training data for that. By default they get those of the last `fit`.
        """
        guide, fitted = self.guide, self._epochs
        is_ours = isinstance(guide, AutoGuide) and hasattr(guide, "posterior")
        if fitted and not data and not kwargs.keys() - {"num_samples"}:
            parts = [part for root in reachable_modules(guide).values() for part in root.modules()]
            if is_ours and any(hasattr(part, "see_training_data") for part in parts):
                data, kwargs = fitted.data, fitted.kwargs | kwargs
            elif not is_ours or (guide.outline and guide.outline.shared_discrete and fitted.arrays):
                call = fitted.arrays or fitted.probe()[0]
                data, kwargs = call.args, call.kwargs | kwargs
        if is_ours and guide.model is self.model:
            posterior: Posterior = guide.posterior(*data, **kwargs)
            return posterior
        return Posterior.from_guide(self.model, guide, *data, **kwargs)

    @exclusive
    def save(self, path: PathLike) -> None:
        """Write the parameters, buffers, optimiser, step count and torch's random state."""
        checkpoints.write(self, path)

    @exclusive
    def load(self, path: PathLike, /, *args: Any, **kwargs: Any) -> None:
        """Go on from what `save` wrote. Before the first step it needs a batch, as `step` does."""
        has_batch = args or kwargs or not (self.parameters() or self._names)
        if not has_batch and not self.parameters():
            raise ValueError("This SVI has no parameters yet. Pass a batch: svi.load(path, x, y).")
        tree = checkpoints.read(self, path)
        if has_batch:
            self.create_parameters(self.converted(args, kwargs), None)
        checkpoints.restore(self, tree, path)
