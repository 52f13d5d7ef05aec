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
    """The state of all chains of a `Custom` kernel, as a named tuple.

    D is the number of unknowns. The potential U is minus the log density of their unconstrained
    values, and T is the temperature.

    Attributes:
        position: The unconstrained values of all latent sites, flattened, of shape (chains, D).
        value: U / T at `position`, of shape (chains,).
        gradient: The gradient of U / T at `position`, of shape (chains, D).
        momentum: A tensor of shape (chains, D) that the step may use for any purpose. It starts as
            standard normal noise.

    Examples:
        >>> import torch, pyrobnn
        >>> zeros = torch.zeros(4, 3)
        >>> state = pyrobnn.kernels.State(zeros, torch.zeros(4), zeros, torch.randn(4, 3))
        >>> state._replace(momentum=-state.momentum).position.shape
        torch.Size([4, 3])
    """

    position: Tensor  # every latent site, unconstrained and flattened
    value: Tensor  # U / T there
    gradient: Tensor
    momentum: Tensor  # standard normal at first; the step may use it for anything


class Inputs(NamedTuple):
    """What one step of a `Transition` receives besides its state.

    D is the number of unknowns. The potential U is minus the log density of their unconstrained
    values, and T is the temperature.

    Attributes:
        evaluate: A function from positions of shape (chains, D) to a pair: U / T, of shape
            (chains,), and its gradient, of shape (chains, D). It uses this step's minibatch, if
            there is one.
        noise: Standard normal numbers of shape (chains, D).
        number: The number of this step, counted from 0, as an integer tensor.
        is_warmup: Whether the step belongs to warm-up, as a boolean tensor for `torch.where`.
    """

    evaluate: ValueAndGradient
    noise: Tensor
    number: Tensor
    is_warmup: Tensor


class Transition(ABC):
    """The base class of a sampling method of your own, which `Custom` runs.

    Define `step`, which advances all chains at once. Define `init` too if the method needs more
    than a `State`, and `statistics` to report values with each draw. Keep everything that changes
    in the state, because that is what checkpoints save.

    Examples:
        >>> import torch, pyrobnn
        >>> class Langevin(pyrobnn.kernels.Transition):
        ...     def step(self, state, inputs):
        ...         position = state.position - 1e-3 * state.gradient + 2e-3**0.5 * inputs.noise
        ...         value, gradient = inputs.evaluate(position)
        ...         return state._replace(position=position, value=value, gradient=gradient)
        >>> kernel = pyrobnn.kernels.Custom(pyrobnn.BNN(torch.nn.Linear(2, 1)), Langevin())
        >>> mcmc = pyrobnn.MCMC(kernel, 5, progress=False).run(torch.randn(20, 2), torch.randn(20))
        >>> mcmc.get_samples()["weight"].shape
        torch.Size([5, 1, 2])
    """

    def init(self, position: Tensor, value: Tensor, gradient: Tensor) -> Any:
        """Build the first state from the chains' starting points.

        Args:
            position: The unconstrained values of the D unknowns, of shape (chains, D).
            value: Minus the log density there, divided by the temperature, of shape (chains,).
            gradient: The gradient of `value`, of shape (chains, D).

        Returns:
            A `NamedTuple` of tensors, whose fields include `position`, `value` and `gradient`. By
            default it is a `State`.
        """
        return State(position, value, gradient, torch.randn_like(position))

    @abstractmethod
    def step(self, state: Any, inputs: Inputs) -> Any:
        """Advance all chains by one transition.

        Choose between values with `torch.where`. A step that branches on a value with `if` cannot
        be compiled, and runs slowly with a warning. The step may draw further random numbers from
        torch.

        Args:
            state: What `init` or the previous step returned.
            inputs: The `Inputs` of this step, which hold the density and standard normal noise.

        Returns:
            The next state, of the same class and with the same shapes.
        """

    def statistics(self, state: Any) -> Mapping[str, Tensor]:
        """Choose the values that `MCMC.sample_stats` reports with each draw.

        Args:
            state: The state that is kept as a draw.

        Returns:
            A dict from names to tensors, each of shape (chains,) or (). By default it is empty.
        """
        return {}


StepFunction = Callable[[State, ValueAndGradient, Tensor], State]


class _OfFunction(Transition):
    def __init__(self, function: StepFunction) -> None:
        self.function = function

    def step(self, state: State, inputs: Inputs) -> State:
        return self.function(state, inputs.evaluate, inputs.noise)


class Custom(MinibatchKernel):
    """Turn a transition of your own into a kernel.

    The kernel adds parallel chains, starting points, minibatches, compilation and checkpoints. It
    tunes nothing, and it does not check that the transition samples the posterior.

    Args:
        model: The Pyro model, such as a `BNN`.
        step: An instance of a `Transition`, or a function `step(state, evaluate, noise)` that
            returns the next `State`. `evaluate` maps positions to their `value` and `gradient`, and
            `noise` is standard normal with the shape of the positions.
        batch_size: The number of rows that each step draws for each chain, with replacement. With
            `None`, the default, a step uses all rows, or one batch of a `DataLoader`. A Metropolis
            test needs all rows.
        temperature: The temperature T. The chains sample the posterior density raised to the power
            1 / T. The default is 1.
        init: Where chains start, unless `MCMC` has an `init` of its own. It is `"network"`,
            `"fresh"`, `"prior"`, `"map"`, `"optimised"`, an `Optimised`, a guide, a `Posterior` or
            a dict of values. The default, `None`, means `"network"`, which is near the network's
            own weights.
        batch_args: The names or positions of the model's arguments that are cut into batches. The
            default, `None`, means all arrays of the commonest length.
        data_plate: The name of the plate that holds the rows, by default `"data"`. Its
            log-likelihood is scaled up from a batch to the whole data set.
        thinning: The number of transitions for each draw that is kept, by default 1. It multiplies
            the `thinning` of `pyrobnn.MCMC`, and also works in `pyro.infer.MCMC`.

    Raises:
        TypeError: If `model` is not a Pyro program, or `step` is neither a function nor an instance
            of a `Transition`.
        ValueError: If a setting is out of its range. A run raises it if the transition returns a
            state of the wrong class or shape.

    Examples:
        >>> import torch, pyrobnn
        >>> def langevin(state, evaluate, noise):
        ...     position = state.position - 1e-3 * state.gradient + 2e-3**0.5 * noise
        ...     return pyrobnn.kernels.State(position, *evaluate(position), state.momentum)
        >>> kernel = pyrobnn.kernels.Custom(pyrobnn.BNN(torch.nn.Linear(2, 1)), langevin)
        >>> mcmc = pyrobnn.MCMC(kernel, 5, progress=False).run(torch.randn(20, 2), torch.randn(20))
        >>> mcmc.get_samples()["weight"].shape
        torch.Size([5, 1, 2])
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
