"""What `Ensemble`, `SWAG` and `Laplace` share: copies of a model, trained together by Adam."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.calls import ABSENT, Call, Model
from pyrobnn.core.threads import exclusive
from pyrobnn.engine.backends import Tensors
from pyrobnn.engine.program import CompileMode, Program
from pyrobnn.ensembles.members import Members
from pyrobnn.kernels.starts import Init, described, learned_state
from pyrobnn.posterior import Posterior
from pyrobnn.posterior.sources import Draws
from pyrobnn.primitives import sites
from pyrobnn.run.descent import Descent, Gradient
from pyrobnn.run.driver import held_out_loss
from pyrobnn.run.fitter import Fit, Fitter
from pyrobnn.run.options import Callback, PathLike, separated
from pyrobnn.run.sharing import SharedRows
from pyrobnn.target.feed import Batch, Stream
from pyrobnn.target.frozen import ModelState, depends_on_mode
from pyrobnn.target.potential import Batching

_DEFAULT_STEPS = 2000


class Training(Descent):
    """The descent of a model's members."""

    def __init__(
        self,
        name: str,
        fit: Fit,
        members: Members,
        gradient: Gradient,
        batches: Stream,
        start: tuple[Tensor, Tensors],
        steps: int,
        rate: float,
    ) -> None:
        self.members, compile, potential = members, fit.options.compile, members.potential
        program = self._compiled = Program(name, potential.roots, compile, blocks_handlers=True)
        if fit.processes.split == "data":
            may_drop = any(layer.training and depends_on_mode(layer) for layer in members.layers)
            draws_noise = may_drop or potential.is_random
            shared = SharedRows(name, potential, fit.processes, compile, draws_noise)
            gradient, self._compiled = _shared(gradient, shared), shared.program
            program = Program(name, [], False)
        super().__init__(name, program, members.layout, gradient, batches, start, steps, rate)

    @property
    def model_program(self) -> Program:
        return self._compiled

    def values(self) -> Draws:
        return self.members.values(self.state.position, self.state.buffers)

    def posterior(self) -> Posterior:
        return self.members.posterior(self.values(), "ensemble")

    def held_out_loss(self, validation: Sequence[Any]) -> float:
        return held_out_loss(self.posterior, validation, len(self.state.position))


class MemberFitter(Fitter):
    """The base of `Ensemble`, `SWAG` and `Laplace`, which train copies of a model with Adam."""

    splits: tuple[str, ...] = ("data",)

    def __init__(self, model: Model, init: Init, compile: CompileMode, split: str | None) -> None:
        super().__init__(model, compile, split)
        self.init = init

    @exclusive
    def fit(
        self,
        *data: Any,
        epochs: int | None = None,
        num_steps: int | None = None,
        batch_size: int | None = None,
        learning_rate: float = 0.01,
        batch_args: Sequence[str | int] | None = None,
        data_plate: str = sites.DATA_PLATE,
        progress: bool = True,
        seed: int | None = None,
        validation: Sequence[Any] | None = ABSENT,
        patience: int | None = ABSENT,
        callbacks: Iterable[Callback] = ABSENT,
        checkpoint: PathLike | None = ABSENT,
        checkpoint_seconds: float = ABSENT,
        compile: CompileMode = ABSENT,
        **kwargs: Any,
    ) -> Posterior:
        """Train the model on the data, and return the posterior.

        Adam minimises the negative log posterior, while its learning rate falls to zero along a
        cosine. Every call starts afresh, unless it resumes from `checkpoint`. For `SWAG`, the
        length, learning rate, validation, patience and callbacks apply to Adam's search for a mode,
        and the steps of SGD follow.

        Args:
            *data: The model's arguments, such as `x, y`, or one `DataLoader` that yields them.
            epochs: The number of passes over the rows. Give this or `num_steps`, not both.
            num_steps: The number of steps. If neither is given, it is 2,000.
            batch_size: The number of rows in a minibatch. Leave it out with a `DataLoader`. By
                default `Ensemble` uses all rows, and `SWAG` a tenth of them, from 4 to 32.
            learning_rate: Adam's initial learning rate, by default 0.01.
            batch_args: The names or positions of the arguments that have one entry for each row. By
                default, these are all the arrays of the most common length.
            data_plate: The name of the model's plate over the rows, by default "data".
            progress: Whether to show a progress bar, which is the default.
            seed: Makes the fit repeatable, without changing torch's global random state. None, the
                default, uses that global state.
            validation: Held-out data, as a tuple of the model's arguments or a `DataLoader`. Their
                loss is added to `history` after each epoch. By default there are none.
            patience: Stop after this many epochs without a better loss, and return to the best
                parameters. It uses the validation loss if there is one, and otherwise the training
                loss. By default the fit runs to its end.
            callbacks: Functions that receive the `History` after each epoch. One that returns True
                stops the run. By default there are none.
            checkpoint: A folder in which to save the run. If it already holds this run, the fit
                resumes from there. By default nothing is saved.
            checkpoint_seconds: The time between saves, by default 30 seconds.
            compile: "auto", "graph", True or False, in place of the constructor's `compile`.
            **kwargs: Keyword arguments for the model. If the model has an argument that is named
                like one of the six options from `validation` on, the value goes to the model.

        Returns:
            The `Posterior`.

        Raises:
            ValueError: If the data or the options are invalid, or `checkpoint` holds another run.
            TypeError: If neither this method nor the model takes one of the keyword arguments.
            NonFiniteError: If a loss or a gradient becomes NaN or infinite.
        """
        options, kwargs = separated(
            self,
            self.model,
            kwargs,
            validation=validation,
            patience=patience,
            callbacks=callbacks,
            checkpoint=checkpoint,
            checkpoint_seconds=checkpoint_seconds,
            compile=compile,
        )
        if epochs is not None and num_steps is not None:
            raise ValueError("Give epochs or num_steps, not both.")
        batching = Batching(batch_size, batch_args, data_plate)
        batching.check(data)
        rate = checks.positive("learning_rate", learning_rate)
        settings = {"epochs": epochs, "num_steps": num_steps, "learning_rate": rate}
        options |= {"seed": seed, "progress": progress}
        with self._fitting(options, init=described(self.init), **settings) as fit:
            with fit.processes.together():
                members = self._members(data, kwargs, batching, fit.model_state)
            steps = _DEFAULT_STEPS if num_steps is None else num_steps
            if epochs is not None:
                feed, steps = members.potential.feed, checks.count("epochs", epochs, minimum=0)
                steps = feed.steps_in(steps) if feed else steps
            self._train(fit, members, checks.count("num_steps", steps, minimum=0), rate)
        return self.posterior()

    @property
    def losses(self) -> Tensor:
        """The training losses of the last fit, with the shape (steps, members).

        Each is a member's negative log posterior, up to a constant, as estimated from that step's
        batch. `SWAG` and `Laplace` have one member.
        """
        return self._training.losses[: self._training.steps_taken]

    @property
    def _training(self) -> Training:
        method = self._driver().method
        assert isinstance(method, Training)
        return method

    def _members(
        self,
        data: Sequence[Any],
        kwargs: Mapping[str, Any],
        batching: Batching,
        state: ModelState | None,
    ) -> Members:
        call, state = (
            Call.of(self.model, data, kwargs),
            state or learned_state(self.model, self.init),
        )
        return Members(self.model, call, self._name, self._batching(batching, data), state)

    def _start(self, fit: Fit, members: Members, size: int, shares: bool) -> tuple[Tensor, Tensors]:
        """Positions and buffers. A checkpoint's buffers come later, with the rest of its state."""
        buffers = list(members.first_buffers(size, {}))

        def choose() -> Tensor:
            positions, buffers[:] = members.start(self.init, size, shares, fit.options.compile)
            return positions

        return fit.start(members.potential, choose), buffers

    @abstractmethod
    def _batching(self, asked: Batching, data: Sequence[Any]) -> Batching: ...

    @abstractmethod
    def _train(self, fit: Fit, members: Members, steps: int, rate: float) -> None: ...


def plain_gradient(members: Members, shares_batch: bool = False) -> Gradient:
    def gradient(positions: Tensor, buffers: Tensors, batch: Batch) -> Tensors:
        with torch.enable_grad():
            positions = positions.detach().requires_grad_()
            found = members.evaluate(positions, buffers, batch, shares_batch)
            losses = found.losses
            (slope,) = torch.autograd.grad(losses.sum(), positions)
        return losses.detach(), slope, *found.buffers

    return gradient


def _shared(own: Gradient, shared: SharedRows) -> Gradient:
    def gradient(positions: Tensor, buffers: Tensors, batch: Batch) -> Tensors:
        def flat(at: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
            return tuple(own(at, rest[: len(buffers)], rest[len(buffers) :]))

        return shared.mean(flat, [positions, *buffers], batch)

    return gradient
