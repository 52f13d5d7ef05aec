"""A kernel from a user's own transition."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyrobnn.core.calls import Model
from pyrobnn.core.processes import checksum
from pyrobnn.core.snapshot import Names
from pyrobnn.engine.backends import Tensors
from pyrobnn.engine.reachable import reachable_slots
from pyrobnn.engine.states import States
from pyrobnn.engine.watch import Watch
from pyrobnn.errors import NonFiniteError, warn
from pyrobnn.kernels.integrators import ValueAndGradient
from pyrobnn.kernels.starts import Init
from pyrobnn.kernels.stepping import Point
from pyrobnn.kernels.unadjusted import MinibatchKernel
from pyrobnn.primitives import sites


class State(NamedTuple):
    """The chains of a `Custom` kernel. `value` has shape (chains,), and the rest (chains, D)."""

    position: Tensor  # every latent site, unconstrained and flattened
    value: Tensor  # U / T there
    gradient: Tensor
    momentum: Tensor  # standard normal at first; the step may use it for anything


class Inputs(NamedTuple):
    """What one step of a `Transition` is given besides its state.

    Attributes:
        evaluate: From positions of shape (chains, D) to U / T and its gradient on this step's
            batch. U is minus the log density, and T is the temperature.
        noise: Standard normal numbers of shape (chains, D).
        number: The number of this step, from 0, as an integer tensor.
        is_warmup: Whether the step belongs to warm-up, as a boolean tensor for `torch.where`.
    """

    evaluate: ValueAndGradient
    noise: Tensor
    number: Tensor
    is_warmup: Tensor


class Transition(ABC):
    """A sampling method of your own, for `Custom`. It advances all chains at once.

    Everything that changes belongs in the state, which is then saved in checkpoints. The state is a
    `NamedTuple` of tensors, among them `position`, `value` and `gradient` as in `State`.

    Example:
        ```python
        class Langevin(kernels.Transition):
            def step(self, state, inputs):
                size = 1e-3 / (1 + inputs.number / 1000)
                position = state.position - size * state.gradient + (2 * size).sqrt() * inputs.noise
                value, gradient = inputs.evaluate(position)
                return state._replace(position=position, value=value, gradient=gradient)

        posterior = pyrobnn.MCMC(kernels.Custom(model, Langevin()), 500).fit(x, y)
        ```
    """

    def init(self, position: Tensor, value: Tensor, gradient: Tensor) -> Any:
        """The first state, from the chains' starts. By default it is a `State`."""
        return State(position, value, gradient, torch.randn_like(position))

    @abstractmethod
    def step(self, state: Any, inputs: Inputs) -> Any:
        """The next state, with the same shapes. It may draw more random numbers from torch."""

    def statistics(self, state: Any) -> Mapping[str, Tensor]:
        """What `sample_stats` reports at a draw: for each name, a number for each chain."""
        return {}


StepFunction = Callable[[State, ValueAndGradient, Tensor], State]


class _OfFunction(Transition):
    def __init__(self, function: StepFunction) -> None:
        self.function = function

    def step(self, state: State, inputs: Inputs) -> State:
        return self.function(state, inputs.evaluate, inputs.noise)


class Custom(MinibatchKernel):
    """Runs a transition of your own as the library's kernels are run: batched, compiled and saved.

    Args:
        model: The Pyro model.
        step: A `Transition`, or a function `step(state, evaluate, noise)` from one `State` to the
            next, whose last two arguments are those of `Inputs`.
        batch_size: As in `SGLD`, and so are `temperature`, `init`, `batch_args`, `data_plate` and
            `thinning`.
    """

    saved: Names = ("has_hidden_state",)

    def __init__(
        self,
        model: Model,
        step: Transition | StepFunction,
        batch_size: int | None = None,
        temperature: float = 1.0,
        *,
        init: Init = None,
        batch_args: Sequence[str | int] | None = None,
        data_plate: str = sites.DATA_PLATE,
        thinning: int = 1,
    ) -> None:
        if isinstance(step, type) or not (isinstance(step, Transition) or callable(step)):
            raise TypeError(
                "step must be an instance of kernels.Transition, or a function (state, evaluate, "
                f"noise); got {step!r}."
            )
        super().__init__(
            model,
            1.0,
            batch_size,
            temperature,
            preconditioner=None,
            init=init,
            batch_args=batch_args,
            data_plate=data_plate,
            thinning=thinning,
        )
        self.transition = step if isinstance(step, Transition) else _OfFunction(step)

    @property
    def roots(self) -> list[object]:
        own = self.transition
        return [own.function] if isinstance(own, _OfFunction) else [own, own.step]

    def own_settings(self) -> dict[str, Any]:
        own = vars(self.transition).items()
        numbers = {n: v for n, v in own if isinstance(v, int | float | str) and n[0] != "_"}
        return {"the transition": type(self.transition).__name__, "its attributes": numbers}

    def first_state(self, point: Point) -> Any:
        state = self.transition.init(*_scaled(point, 1 / self._temperature))
        is_named = {*Point._fields} <= {*getattr(state, "_fields", ())}
        if not is_named or not all(isinstance(part, Tensor) for part in state):
            raise ValueError(
                "init must return a NamedTuple of tensors, with the fields position, value and "
                f"gradient among them; got {state!r}."
            )
        self._watch, self._outside = Watch(self.roots), self._outside_tensors()
        own = (part.detach().clone(memory_format=torch.contiguous_format) for part in state)
        return _scaled(type(state)(*own), self._temperature)

    def inputs(self, first: int, most: int) -> tuple[int, States[Any]]:
        count, others = super().inputs(first, most)
        numbers = torch.arange(first, first + count, device=self.position.device)
        return count, States(columns=[numbers, *others.columns])

    def apply(self, state: Any, *inputs: Tensor) -> Any:
        number, _, noise, *batch = inputs

        def evaluate(position: Tensor) -> tuple[Tensor, Tensor]:
            value, gradient = self.potential.value_and_gradient(position, *batch)
            return value / self._temperature, gradient / self._temperature

        given = Inputs(evaluate, noise, number, number < self.plan.warmup)
        moved = self.transition.step(_scaled(state, 1 / self._temperature), given)
        if not isinstance(moved, type(state)) or _shapes(moved) != _shapes(state):
            kind = "kernels.State" if type(state) is State else type(state).__name__
            raise ValueError(f"The step must return a {kind} with the shapes {_shapes(state)}.")
        return _scaled(moved, self._temperature)

    def failure(self, state: Any, inputs: Tensors) -> NonFiniteError:
        return super().failure(state, inputs[1:])

    def statistics(self, states: States[Any]) -> dict[str, Tensor]:
        found = [self.transition.statistics(_scaled(s, 1 / self._temperature)) for s in states]
        chains = self._step_sizes.shape
        for name, value in found[0].items():
            if not isinstance(value, Tensor) or value.shape not in ((), chains):
                raise ValueError(f"The statistic {name!r} must be a tensor of shape {(*chains,)}.")
        return {
            name: torch.stack([own[name].expand(chains) for own in found], 1) for name in found[0]
        }

    @property
    def has_hidden_state(self) -> bool:
        """Whether anything that the step can read has changed outside its state."""
        return bool(self._watch.changed()) or self._outside_tensors() != self._outside

    @has_hidden_state.setter
    def has_hidden_state(self, had: bool) -> None:
        if had:
            warn(
                "The custom step changed values outside its state, which no checkpoint holds, so "
                "the run may not go on as it would have. Keep them in a Transition's own state."
            )

    def _outside_tensors(self) -> str:
        values = (slot.value for slot in reachable_slots(self.roots))
        return checksum(*(value for value in values if isinstance(value, Tensor)))


def _scaled(state: Any, factor: Tensor) -> Any:
    return state._replace(value=factor * state.value, gradient=factor * state.gradient)


def _shapes(state: Any) -> dict[str, tuple[int, ...] | None]:
    parts = state._asdict().items()
    return {name: (*part.shape,) if isinstance(part, Tensor) else None for name, part in parts}
