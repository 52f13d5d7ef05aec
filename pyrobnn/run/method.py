"""The contract between an iterative method and the driver."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor

from pyrobnn.core.snapshot import Names, Resumable
from pyrobnn.engine.backends import Tensors
from pyrobnn.engine.graph import ALL_OUTPUTS
from pyrobnn.engine.program import Program
from pyrobnn.engine.states import States
from pyrobnn.errors import NonFiniteError
from pyrobnn.run.guard import all_finite

State = TypeVar("State", bound=tuple[Any, ...])

_BLOCK_ELEMENTS, _LONGEST_BLOCK = 2**18, 256


def block_length(elements: int) -> int:
    """How many steps to run at once, if each holds so many numbers until the block ends."""
    return min(max(_BLOCK_ELEMENTS // elements, 1), _LONGEST_BLOCK)


def with_first(inputs: Iterable[Tensors]) -> tuple[Iterable[Tensors], Tensors]:
    inputs, other = _twice(inputs)
    return inputs, other[0] if isinstance(other, States) else next(iter(other))


def _twice(inputs: Iterable[Tensors]) -> Sequence[Iterable[Tensors]]:
    """Inputs that are drawn as the steps go stay lazy, and stacked ones stay stacked."""
    return [inputs] * 2 if isinstance(inputs, States) else itertools.tee(inputs)


class Block(NamedTuple):
    """What a method tells the driver after some steps."""

    losses: Sequence[float] = ()
    ends_epoch: bool = False
    earlier_ends: Sequence[int] = ()  # of epochs, counted in these losses


class Method(Resumable, ABC):
    """What the driver runs. Most methods are a `PureMethod`."""

    name: str  # in messages and progress bars
    program: Program
    steps_taken: int
    chains = 1  # the progress bar counts the steps of each

    @abstractmethod
    def advance(self, goal: int, end: int) -> Iterator[Block]:
        """Go towards `goal` steps, of `end` that are planned. At each yield it can be saved."""

    def losses_in(self, epochs: int) -> int | None:
        """How many losses it reports in so many epochs; `None` if a `Block` ends each epoch."""
        return epochs

    def steps_for(self, losses: int) -> int:
        """The number of steps after which it has reported so many losses."""
        return losses

    def own_settings(self) -> dict[str, Any]:
        """What a checkpoint must share with it, besides the arguments that it keeps."""
        return {}

    def flush(self) -> None:
        """Before its state is saved, write whatever it keeps in files of its own."""

    @property
    def model_program(self) -> Program:
        """The one that runs the model, and whose route users see."""
        return self.program

    def held_out_loss(self, validation: Sequence[Any]) -> float:
        raise NotImplementedError(f"{self.name} has no use for validation data.")

    def learned(self) -> Mapping[str, Tensor]:
        """The tensors that early stopping copies at the best epoch, and overwrites in the end."""
        return {}

    def annealing(self) -> list[float]:
        """Numbers that change the objective. No epoch is the best while they are changing."""
        return []


class PureMethod(Method, Generic[State]):
    """A method whose step maps a named state and its inputs to the next state, and writes nothing.

    Its inputs are the controls, the noise and the batch of that step. The step may also read
    tensors that only `tune` changes. Python runs between blocks of steps, and never inside one.
    """

    saved: Names = ("state", "steps_taken", "_tuned_at")

    state: State
    steps_taken = 0
    pauses: Sequence[int] = ()  # the steps before which `tune` is called
    smooth_fields = ALL_OUTPUTS  # of the state; see `Program.prepare`
    variant: Hashable = ()  # tells apart steps that do different work
    _tuned_at = -1

    @abstractmethod
    def inputs(self, first: int, most: int) -> tuple[int, Iterable[Tensors]]:
        """The length of the block that begins at step `first`, and the inputs of each step."""

    @abstractmethod
    def apply(self, state: State, *inputs: Tensor) -> State:
        """The step."""

    def tune(self, step: int) -> None:
        """Change the state, or what the step reads."""

    @abstractmethod
    def observe(self, first: int, states: States[State]) -> Block:
        """Keep what is wanted of the states after each step from `first` on."""

    @abstractmethod
    def checked(self, state: State) -> Tensors:
        """What must be finite: a loss, and then tensors in which a NaN would stay for ever."""

    @abstractmethod
    def failure(self, state: State, inputs: Tensors) -> NonFiniteError:
        """The error for the step that has led from `self.state` to this non-finite one."""

    def flat(self, state: State) -> Tensors:
        return state

    def named(self, tensors: Tensors) -> State:
        return tuple.__new__(type(self.state), tensors)

    def scan(self, inputs: Iterable[Tensors], count: int, upcoming: int) -> States[Any]:
        """The flat state after each step of a block."""
        start = [tensor.contiguous() for tensor in self.flat(self.state)]
        inputs, first = with_first(inputs)

        def step(*tensors: Tensor) -> tuple[Tensor, ...]:
            state = self.apply(self.named(tensors[: len(start)]), *tensors[len(start) :])
            return tuple(tensor.contiguous() for tensor in self.flat(state))

        backend = self.program.backend(
            step,
            (*start, *first),
            key=self.variant,
            calls=count,
            upcoming=upcoming,
            smooth=self.smooth_fields,
            carried=len(start),
        )
        return backend.scan(start, inputs)

    def advance(self, goal: int, end: int) -> Iterator[Block]:
        while (first := self.steps_taken) < goal:
            if self._tuned_at < first and first in self.pauses:
                self.tune(first)
                self._tuned_at = first
            stop = min([goal, *(pause for pause in self.pauses if pause > first)])
            yield self._run_block(first, *self.inputs(first, stop - first), end - first)

    def _run_block(self, first: int, count: int, inputs: Iterable[Tensors], upcoming: int) -> Block:
        """If a step fails, the steps before it are kept."""
        inputs, used = _twice(inputs)
        states = replace(self.scan(inputs, count, upcoming), named=self.named)
        error = states.error  # perhaps only because an earlier step gave NaN
        good = self._count_finite(states)
        if good:
            self.state, self.steps_taken = states[good - 1], first + good
        block = self.observe(first, states[:good]) if good else Block()
        if good < len(states):
            error = self.failure(states[good], next(itertools.islice(used, good, None)))
        if error:
            raise error
        return block

    def _count_finite(self, states: States[State]) -> int:
        if not states:
            return 0
        losses = states.stacked(lambda state: self.checked(state)[0])
        if all_finite([losses, *self.checked(states[-1])[1:]]):
            return len(states)
        return next(i for i, state in enumerate(states) if not all_finite(self.checked(state)))
