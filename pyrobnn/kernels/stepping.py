"""Kernels whose transition is a pure step: their schedule, preconditioner, inputs and draws."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

import torch
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.calls import Model
from pyrobnn.core.devices import precise
from pyrobnn.core.snapshot import Names
from pyrobnn.engine.backends import Tensors
from pyrobnn.engine.states import States
from pyrobnn.errors import NonFiniteError
from pyrobnn.kernels.adaptation import FEWEST_STEPS_TO_FIT, GradientWindows
from pyrobnn.kernels.base import Kernel
from pyrobnn.kernels.draws import KeptDraws, temperatures
from pyrobnn.kernels.starts import Init
from pyrobnn.kernels.stiffness import Stiffness, StiffnessProbe
from pyrobnn.preconditioners.kinds import Diagonal, Preconditioner, Riemannian, as_preconditioner
from pyrobnn.preconditioners.metrics import Metric
from pyrobnn.run.method import Block, PureMethod
from pyrobnn.run.noise import RandomInputs
from pyrobnn.schedules import Constant, Schedule
from pyrobnn.target.feed import Batch
from pyrobnn.target.potential import Potential

_LEAST_SPREAD = 0.1  # of a weight's gradient, as a share of its tensor's

StepSize = float | Schedule | Callable[[int], float] | None
PreconditionerLike = str | Preconditioner | None


class Point(NamedTuple):
    """The state of chains without momentum; every other state begins with these fields."""

    position: Tensor
    value: Tensor  # of the potential U
    gradient: Tensor


# Any named tuple of tensors with the fields of a `Point`, which no Python type can express.
ChainState: TypeAlias = Any


class StepInputs(NamedTuple):
    step_factor: Tensor  # from the schedule
    noise_factor: Tensor  # 0 while the schedule explores, and otherwise 1
    adaptation: Tensor  # see `SteppingKernel.adaptation`
    temperature: Tensor
    noise: Tensor  # standard normal
    uniform: Tensor | None  # one for each chain of a kernel that rejects
    batch: Batch


class SteppingKernel(Kernel, PureMethod[ChainState]):
    saved: Names = ("metric", "_step_sizes", "_inputs", "_probe", "_windows")

    rejects: ClassVar[bool] = False
    takes_batches: ClassVar[bool] = True
    rate_power: ClassVar[float] = 1.0  # the step size goes as this power of the learning rate

    metric: Metric
    tunes: bool  # whether warm-up chooses the step size
    refits: Sequence[int]  # the steps at which the preconditioner is fitted

    def __init__(
        self,
        model: Model,
        step_size: StepSize,
        temperature: float,
        preconditioner: PreconditionerLike,
        init: Init,
        thinning: int,
    ) -> None:
        super().__init__(model, temperature, thinning, init)
        checks.instance("step_size", step_size)
        is_number = not (
            step_size is None or callable(step_size) or isinstance(step_size, Schedule)
        )
        self.step_size = checks.positive("step_size", step_size) if is_number else step_size
        is_auto = isinstance(preconditioner, str) and preconditioner == "auto"
        self.preconditioner = "auto" if is_auto else as_preconditioner(preconditioner)

    def step(self, state: ChainState, inputs: StepInputs) -> ChainState:
        """The next state: a named tuple of tensors, each with a leading axis of chains."""
        raise NotImplementedError(f"{type(self).__name__} must define step().")

    def first_state(self, point: Point) -> ChainState:
        return point

    def tuning_steps(self) -> Sequence[int]:
        """Where `tune_step_size` is called, besides at each refit and at both ends of warm-up."""
        return ()

    def tune_step_size(self, step: int) -> None:
        """Between two blocks."""

    def adaptation(self, step: int) -> float:
        """The tuning value that `step` receives in warm-up; afterwards it receives zero.

        It is the adaptation rate of a Metropolis kernel, or the target energy variance of MCLMC.
        """
        return 0.0

    def statistics(self, states: States[ChainState]) -> dict[str, Tensor]:
        """Of the states that are kept as draws, each with the shape (chains, draws)."""
        return {}

    def gradients_at(self, states: States[ChainState]) -> Tensor:
        """An unbiased gradient at each state's position: (states, chains, dimension)."""
        return states.stacked(operator.attrgetter("gradient"))

    @property
    def schedule(self) -> Schedule:
        if isinstance(self.step_size, Schedule):
            return self.step_size
        return Constant(1.0 if callable(self.step_size) else self.step_size)

    @property
    def roots(self) -> list[object]:
        return [self.preconditioner]

    def refuse_riemannian(self) -> None:
        if isinstance(self.preconditioner, Riemannian):
            raise ValueError(
                f"{type(self).__name__} needs steps that preserve volume, which a "
                "position-dependent preconditioner breaks. SGLD, SGHMC, MALA and "
                "GGMC(metropolis=False) take one."
            )

    def first_metric(self, start: Tensor) -> Metric:
        chosen, can_fit = self.preconditioner, self.plan.warmup >= FEWEST_STEPS_TO_FIT
        if isinstance(chosen, str):
            chosen = Diagonal() if can_fit and self.tunes else None
        metric = chosen.metric(self.potential, start) if chosen else Metric()
        if metric.adapts and not can_fit:
            raise ValueError(
                f"The preconditioner {chosen} is fitted in warm-up, which needs at least "
                f"{FEWEST_STEPS_TO_FIT} steps; got warmup_steps={self.plan.warmup}."
            )
        return metric

    def begin(self, start: Tensor) -> None:
        potential, warmup, given = self.potential, self.plan.warmup, self.schedule.step_size
        self.tunes, self._step_sizes = given is None, start.new_full((len(start),), given or 0.0)
        # As a tensor, one piece of native code serves every temperature.
        self._temperature = start.new_tensor(self.temperature)
        self.metric = self.first_metric(start)
        self._inputs = RandomInputs(potential, start, self.rejects, self.takes_batches)
        self._probe = StiffnessProbe(potential, self.evaluate, start)
        self._windows = GradientWindows(warmup if self.metric.adapts else 0, start)
        self.refits = self._windows.ends
        self.pauses = sorted({0, warmup, *self.refits, *self.tuning_steps()})
        self.state = self.first_state(self._point(start, potential.value_and_gradient))

    def begin_again(self) -> None:
        """After the data have changed in place: warm up anew from here, with the same graphs."""
        self.steps_taken, self._tuned_at, start = 0, -1, self.position
        self._inputs = RandomInputs(self.potential, start, self.rejects, self.takes_batches)
        self._windows = GradientWindows(self.plan.warmup if self.metric.adapts else 0, start)
        self.move_to(start)

    @property
    def position(self) -> Tensor:
        position: Tensor = self.state.position
        return position

    @property
    def value(self) -> Tensor:
        value: Tensor = self.state.value
        return value

    @property
    def step_sizes(self) -> Tensor:
        """Each chain's, before the schedule's factor. `tune_step_size` changes them in place."""
        return self._step_sizes

    @property
    def present_step_size(self) -> float:
        return float(self.step_sizes[0]) * self._factor(max(self.steps_taken - 1, 0))

    def move_to(self, position: Tensor) -> None:
        self.state = self.state._replace(**self._point(position, self.evaluate)._asdict())

    def fresh_batch(self) -> Batch:
        return self.potential.draw_batches(self._step_sizes.shape, self._probe.generator)

    def stiffness(self, probe_length: Tensor | None = None) -> Stiffness:
        return self._probe(self.position, self.metric.at(self.position), probe_length)

    def refit(self, gradients: Tensor) -> None:
        floor = 0.0 if self.rejects else _least_spread(self.potential, gradients)
        self.metric.fit(gradients, floor)

    def tune(self, step: int) -> None:
        if step in self.refits:
            self.refit(self._windows.take())
        self.tune_step_size(step)

    def inputs(self, first: int, most: int) -> tuple[int, States[Any]]:
        random = self._inputs.take(first, most)
        controls = self._controls(range(first, first + len(random[0])))
        return len(controls), States(columns=[controls, *random])

    def apply(self, state: ChainState, *inputs: Tensor) -> ChainState:
        return self.step(state, self.step_inputs(*inputs))

    def step_inputs(self, controls: Tensor, noise: Tensor, *rest: Tensor) -> StepInputs:
        step_factor, noise_factor, adaptation = controls.unbind()
        random = noise, rest[0] if self.rejects else None, rest[self.rejects :]
        return StepInputs(step_factor, noise_factor, adaptation, self._temperature, *random)

    def observe(self, first: int, states: States[ChainState]) -> Block:
        plan, potential = self.plan, self.potential
        if wanted := self._windows.wanted(first, len(states)):
            self._windows.add(self.gradients_at(states[[step - first for step in wanted]]))
        if numbers := range(plan.draws(first), plan.draws(self.steps_taken)):
            steps = [plan.steps(number + 1) - 1 for number in numbers]
            kept = states[[step - first for step in steps]]
            positions, values = stacked(kept, "position"), stacked(kept, "value")
            gradients = self.gradients_at(kept).transpose(0, 1)
            factors = values.new_tensor([self._factor(step) for step in steps])
            stats = {
                "step_size": self.step_sizes[:, None] * factors,
                **self.statistics(kept),
                **temperatures("configurational", potential.layout, positions * gradients),
            }
            if not (self.takes_batches and potential.is_noisy):
                stats["lp"] = -values / self._temperature
            self.keep(KeptDraws(slice(None), numbers[0], positions, stats))
        return Block()

    def checked(self, state: ChainState) -> Tensors:
        return state.value, state.position, state.gradient

    def failure(self, state: ChainState, inputs: Tensors) -> NonFiniteError:
        batch = inputs[2 + self.rejects :]  # after the controls, the noise and any uniform number
        (site, what), step = self.potential.blame(state.position, *batch), self.steps_taken + 1
        return NonFiniteError(
            f"{self.name} diverged at step {step}: the {what} of site {site!r} is non-finite or "
            "overflows. Try a smaller step_size, or standardise the data. The draws before this "
            "step are kept.",
            step,
            site,
        )

    def _point(self, position: Tensor, evaluate: Callable[..., Tensors]) -> Point:
        position = position.clone(memory_format=torch.contiguous_format)
        batch = self.fresh_batch() if self.takes_batches else ()
        return Point(position, *(tensor.contiguous() for tensor in evaluate(position, *batch)))

    def _factor(self, step: int) -> float:
        if callable(self.step_size):
            return checks.positive("step_size", self.step_size(step))
        if not isinstance(self.step_size, Schedule):
            return 1.0
        factor = checks.positive("The schedule's factor", self.step_size.factor(step))
        return float(factor**self.rate_power)

    def _controls(self, steps: range) -> Tensor:
        """For each step, the first three fields of its `StepInputs`, as one vector."""
        schedule, is_warming = self.plan.schedule, steps[0] < self.plan.warmup
        levels = [self.adaptation(step) for step in steps] if is_warming else [0.0] * len(steps)
        if type(schedule) is Constant and not callable(self.step_size) and not any(levels):
            return self._temperature.new_tensor([1.0, 1.0, 0.0]).expand(len(steps), 3)
        rows = [
            # A step that tunes itself would undo the schedule.
            [1.0 if level else self._factor(step), not schedule.explores(step), level]
            for step, level in zip(steps, levels, strict=True)
        ]
        return self._temperature.new_tensor(rows)


def stacked(states: States[ChainState], field: str) -> Tensor:
    """One field of several states, as (chains, states, ...)."""
    return states.stacked(operator.attrgetter(field)).transpose(0, 1)


def _least_spread(potential: Potential, gradients: Tensor) -> Tensor:
    """A lower bound for the scale of each weight's gradient.

    An inactive ReLU has no gradient, so the preconditioner would give it a huge step, and the chain
    would diverge when the unit became active.
    """
    gradients = precise(gradients)
    floor = torch.zeros_like(gradients[:, 0])
    for name in potential.layout.shapes:
        if name in potential.structure.weights:
            index = potential.layout.positions([name], floor.device)
            typical = gradients[..., index].square().mean((1, 2)).sqrt()
            floor[:, index] = _LEAST_SPREAD * typical[:, None]
    return floor
