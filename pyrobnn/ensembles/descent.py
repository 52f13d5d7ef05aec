"""Gradient descent on all members at once, as one compiled step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from pyrobnn.core import checks
from pyrobnn.core.calls import Call, Model, require_program
from pyrobnn.core.processes import Processes
from pyrobnn.core.randomness import forked_random_state, seeded
from pyrobnn.engine.program import CompileMode, Program, Route, check_mode
from pyrobnn.ensembles.members import Members
from pyrobnn.errors import NonFiniteError
from pyrobnn.kernels.starts import learned_state
from pyrobnn.posterior import Posterior
from pyrobnn.primitives import sites
from pyrobnn.run import descent as optimize
from pyrobnn.target.feed import Batch
from pyrobnn.target.loaders import holds_loader
from pyrobnn.target.potential import Batching

_DEFAULT_STEPS = 2000

# From positions, buffers and a batch: losses, the direction to move against, and new buffers.
Gradient = Callable[[Tensor, Sequence[Tensor], Batch], tuple[Tensor, Tensor, Sequence[Tensor]]]
# From positions, that direction, a step size and its own memories: new positions and memories.
Rule = Callable[..., tuple[Tensor, ...]]


class Descent:
    """Holds the members' last good positions and buffers."""

    def __init__(
        self, fitter: "Fitter", members: Members, start: Any, gradient: Gradient, progress: bool
    ) -> None:
        self.members, self.gradient, self._progress = members, gradient, progress
        self.positions, self.buffers = start
        self.losses: list[Tensor] = []
        self._name = fitter._name
        roots = members.potential.roots
        self.program = Program(self._name, roots, fitter.compile, blocks_handlers=True)

    def adam(self, batches: Iterator[Batch], steps: int, rate: float) -> None:
        for _ in self.steps(optimize.adam, 2, optimize.adam_sizes(steps, rate), batches):
            pass

    def steps(
        self, rule: Rule, memories: int, sizes: Tensor, batches: Iterator[Batch]
    ) -> Iterator[int]:
        """Take a step of each size, and yield how many are done."""
        end = memories + len(self.buffers)

        def update(positions: Tensor, size: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
            losses, direction, buffers = self.gradient(positions, rest[memories:end], rest[end:])
            moved, *remembered = rule(positions, direction, size, *rest[:memories])
            flaws = 0 * (losses + sum(part.sum(-1) for part in (moved, *remembered)))
            return flaws.sum(), flaws, losses, moved, *remembered, *buffers

        memory = [torch.zeros_like(self.positions) for _ in range(memories)]
        sizes_shown = tqdm(sizes.to(self.positions), self._name, disable=not self._progress)
        for step, (size, batch) in enumerate(zip(sizes_shown, batches, strict=False)):
            if not step:  # a fault of the model is an error, not a reason to run eagerly
                with forked_random_state():
                    self.gradient(self.positions, self.buffers, batch)
            arguments = [self.positions, size, *memory, *self.buffers, *batch]
            fast = self.program.prepare(update, arguments, key=rule, upcoming=len(sizes) - step)
            failed, flaws, losses, moved, *rest = (fast or update)(*arguments)
            if failed:
                raise self._failure(int(flaws.isnan().nonzero()[0]), batch)
            self.positions, memory, self.buffers = moved, rest[:memories], rest[memories:]
            self.losses.append(losses)
            yield step + 1
        self.program.audit()

    def join(self, processes: Processes) -> None:
        """Hold the members of all processes."""
        self.positions = processes.joined(self.positions)
        self.buffers = [processes.joined(buffer) for buffer in self.buffers]
        if self.losses:
            self.losses = list(processes.joined(torch.stack(self.losses), 1))

    def _failure(self, member: int, batch: Batch) -> NonFiniteError:
        direction = self.gradient(self.positions, self.buffers, batch)[1][member]
        site = self.members.layout.first_non_finite(direction.square())
        cause = f"the gradient of {site!r}" if site else "the loss"
        return NonFiniteError(
            f"{self._name} failed at step {len(self.losses)}: {cause} is non-finite in member "
            f"{member}. Lower the learning rate, or standardise the data.",
            len(self.losses),
            site,
        )


class Fitter(ABC):
    """What `Ensemble` and `SWAG` share."""

    def __init__(self, model: Model, init: Any, compile: CompileMode) -> None:
        require_program(model, type(self).__name__)
        self.model, self.init, self.compile = model, init, check_mode(compile)
        self._descent: Descent | None = None
        self._name = type(self).__name__  # in messages and progress bars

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
        **kwargs: Any,
    ) -> Posterior:
        """Train on the model's arguments, or on one `DataLoader`, from the start each time.

        Adam runs for `epochs` or `num_steps`, by default 2,000 steps, while its `learning_rate`
        falls to zero along a cosine. The other arguments are those of `SVI.fit`.
        """
        if epochs is not None and num_steps is not None:
            raise ValueError("Give epochs or num_steps, not both.")
        rate = checks.positive("learning_rate", learning_rate)
        with seeded(seed):
            members = self._members(data, kwargs, batch_size, batch_args, data_plate)
            steps = _DEFAULT_STEPS if num_steps is None else num_steps
            if epochs is not None:
                batches = members.potential.batches
                rows, size = (batches.count, batches.size) if batches else (1, 1)
                steps = -(-checks.count("epochs", epochs, minimum=0) * rows // size)
            return self._train(members, checks.count("num_steps", steps, minimum=0), rate, progress)

    @property
    def losses(self) -> Tensor:
        """Each member's negative log density, as each step's batch gave it: (steps, members)."""
        descent = self._started()
        return torch.stack(descent.losses) if descent.losses else descent.positions[:, :0].T

    @property
    def route(self) -> Route:
        """How the last step ran: "eager" in Pyro, as a recorded "graph", or as "native" code."""
        return self._started().program.route

    def _started(self) -> Descent:
        if self._descent is None:
            raise ValueError(f"This {type(self).__name__} has not been fitted; call fit first.")
        return self._descent

    def _members(
        self, data: Sequence[Any], kwargs: Any, batch_size: int | None, args: Any, plate: str
    ) -> Members:
        if batch_size is not None:
            checks.count("batch_size", batch_size)
            if holds_loader(data):
                raise ValueError("A DataLoader makes its own batches; leave batch_size out.")
        batching = self._batching(Batching(batch_size, args, plate), holds_loader(data))
        call, state = Call.of(self.model, data, kwargs), learned_state(self.model, self.init)
        return Members(self.model, call, self._name, batching, state)

    @abstractmethod
    def _batching(self, asked: Batching, has_loader: bool) -> Batching: ...

    @abstractmethod
    def _train(self, members: Members, steps: int, rate: float, progress: bool) -> Posterior: ...


def plain_gradient(members: Members, shares_batch: bool = False) -> Gradient:
    def gradient(positions: Tensor, buffers: Sequence[Tensor], batch: Batch) -> Any:
        with torch.enable_grad():
            positions = positions.detach().requires_grad_()
            found = members.evaluate(positions, buffers, batch, shares_batch)
            losses = found.losses
            (slope,) = torch.autograd.grad(losses.sum(), positions)
        return losses.detach(), slope, found.buffers

    return gradient
