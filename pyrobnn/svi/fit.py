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
    """Fits a guide to a model by stochastic variational inference.

    This is Pyro's `SVI` with a default loss and optimiser, a training loop, checkpoints and
    compiled steps. It takes any Pyro guide, loss and optimiser. Call `fit` to train, or `step` in a
    loop of your own, and then `posterior`.

    Args:
        model: The model to fit: a `BNN`, or any Pyro program.
        guide: The approximation of the posterior to train: one of `pyrobnn.guides`, one of Pyro's
            autoguides, or a function with the model's arguments.
        optim: A Pyro optimiser, such as `pyro.optim.Adam({"lr": 0.01})`. None means Adam with a
            schedule that is made for about 5,000 steps. Its learning rate starts at 0.02, is halved
            by step 2,500, and is 6% of its first value by step 5,000. The scales of a network's
            weights, and the means of a wide layer, get lower rates.
        loss: An instance of `pyrobnn.ELBO` or of one of Pyro's losses, or a function
            `loss(model, guide, *args, **kwargs)`. None means `pyrobnn.ELBO()`, which sums out any
            discrete latent sites that the guide leaves out. Only `pyrobnn.ELBO`, `Trace_ELBO` and
            `TraceMeanField_ELBO` can be compiled.
        loss_and_grads: Where `loss` is a function, another with the same arguments that also
            computes the gradients. With None, `backward` is called on the result of `loss`.
        compile: How the steps run. `False` always runs the Pyro program. `"graph"` records the
            tensor operations and replays them from the second step. `True` builds native code at
            the second step. `"auto"` (the default) moves on to a recording, and then to native
            code, when the run is long enough to repay the cost.
        split: With `"data"`, each process that `torchrun` started computes a part of every batch.
            With None (the default), the processes do not cooperate.

    Attributes:
        model: The model that was given.
        guide: The guide that was given.
        steps_taken: The number of steps taken so far, by `step` and `fit` together. `load` restores
            it.

    Raises:
        TypeError: If `loss` is a class and not an instance.
        ValueError: If `optim` is not a Pyro optimiser, or `compile` or `split` is none of its
            choices.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.randn(20, 3), torch.randn(20)
        >>> model = pyrobnn.BNN(pyrobnn.models.MLP(3, [4], 1))
        >>> svi = pyrobnn.SVI(model, pyrobnn.guides.AutoMeanField(model))
        >>> history = svi.fit(x, y, num_steps=5, progress=False)  # a real fit takes thousands
        >>> svi.posterior().predict(x[:2], num_samples=10).mean.shape
        torch.Size([2])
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
        """Train on a whole data set, in minibatches if you wish.

        A second call continues from the parameters that the first one left.

        Args:
            *data: The model's arguments, targets included, such as `x, y`. Or one `DataLoader` that
                yields them as tuples or dicts.
            epochs: The number of passes over the rows. Give this or `num_steps`, not both.
            num_steps: The number of gradient steps. If `epochs` is None too, it is 5,000.
            batch_size: The number of rows in a step. None means all of them. Batches are shuffled,
                and their likelihood is scaled to the whole data set. Leave it out with a
                `DataLoader`.
            batch_args: The names or positions of the arguments that are cut into batches. None
                means all arrays whose first axis has the commonest length.
            data_plate: The name of the model's plate over the rows, by default `"data"`.
            validation: A tuple of held-out arguments, or a `DataLoader`. After each epoch, minus
                the mean log predictive density of its rows is recorded. None means no validation.
            patience: Stop after this many epochs without a lower validation loss (or training loss,
                if there is no validation), and return to the best parameters. With None, the run
                does not stop early.
            callbacks: Functions that get the `History` after every epoch. One that returns `True`
                stops the run. By default there are none.
            progress: Whether to show a progress bar, as it does by default.
            seed: A seed that makes the run repeatable and leaves the global random state unchanged.
                None uses the global random state.
            checkpoint: A file to which the run is saved. If the file exists, the run resumes from
                it. With None, nothing is saved.
            checkpoint_seconds: The time between two saves, by default 30 seconds. The end of a run
                is always saved.
            compile: `"auto"`, `"graph"`, `True` or `False`. If given, it replaces the constructor's
                `compile` for this and all later steps. If the model has an argument of this name,
                the value goes to the model instead.
            **kwargs: The model's keyword arguments.

        Returns:
            The `History` of this fit, with the loss of every step and epoch.

        Raises:
            NonFiniteError: If a loss, a gradient or an update is NaN or infinite. The parameters
                are left as they were before that step.
            TypeError: If neither `fit` nor the model takes a keyword argument.
            ValueError: If both `epochs` and `num_steps` are given, if the data cannot be cut into
                batches, or if `checkpoint` holds a different run.

        Examples:
            >>> import torch, pyrobnn
            >>> x, y = torch.randn(20, 3), torch.randn(20)
            >>> model = pyrobnn.BNN(pyrobnn.models.MLP(3, [4], 1))
            >>> svi = pyrobnn.SVI(model, pyrobnn.guides.AutoMeanField(model))
            >>> history = svi.fit(x, y, batch_size=10, epochs=3, progress=False)
            >>> len(history.losses), len(history.epoch_losses)
            (6, 3)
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
        """Return the posterior that the guide describes at present.

        It works with any guide, Pyro's and your own included. The result is a snapshot, which
        further training does not change.

        Args:
            *data: The model's arguments on the training data, which some guides need. If there are
                none, such a guide gets the data of the last `fit`.
            **kwargs: The model's keyword arguments, and `num_samples`, the number of draws to keep
                where the posterior consists of stored draws. By default that is 1,000, though the
                guides of `pyrobnn.guides` keep fewer for a very large network.

        Returns:
            A `Posterior`, which predicts and can be saved.

        Raises:
            ValueError: If the guide has never run, or needs the training data and has none.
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
        """Write the state of training to a file, so that `load` can resume your own loop.

        The file holds the parameters, the buffers, the optimiser, the step count and the random
        state. To keep a result for prediction, save the `Posterior` instead.

        Args:
            path: The file to write, in the safetensors format.

        Raises:
            ValueError: If no step has been taken yet.
        """
        checkpoints.write(self, path)

    @exclusive
    def load(self, path: PathLike, /, *args: Any, **kwargs: Any) -> None:
        """Restore the state of training from a file that `save` wrote.

        This also restores the optimiser's settings, `steps_taken` and the global random state.

        Args:
            path: The file to read.
            *args: One batch of the model's arguments, such as `x, y`. It is needed only before the
                first step, because a guide creates its parameters when it first runs.
            **kwargs: The model's keyword arguments for that batch.

        Raises:
            ValueError: If a batch is needed and none is given, or if the file is from another
                method, another kind of optimiser or parameters of other shapes.
        """
        has_batch = args or kwargs or not (self.parameters() or self._names)
        if not has_batch and not self.parameters():
            raise ValueError("This SVI has no parameters yet. Pass a batch: svi.load(path, x, y).")
        tree = checkpoints.read(self, path)
        if has_batch:
            self.create_parameters(self.converted(args, kwargs), None)
        checkpoints.restore(self, tree, path)
