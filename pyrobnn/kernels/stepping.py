"""Runs any method whose transition is a pure step: schedule, preconditioner, tuning and draws.

A step maps a state (a named tuple of tensors), a `control` vector and its random inputs to the
next state. Python runs between blocks of steps: to tune, to check the chains and to keep draws.
"""

from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.calls import Model
from pyrobnn.core.snapshot import Names
from pyrobnn.engine.program import CompileMode
from pyrobnn.engine.recorder import Function
from pyrobnn.errors import NonFiniteError
from pyrobnn.kernels.adaptation import FEWEST_STEPS_TO_FIT, GradientWindows
from pyrobnn.kernels.base import Kernel
from pyrobnn.kernels.random_inputs import RandomInputs
from pyrobnn.kernels.sampler import Draws, Progress, Sampler, Timetable, temperatures
from pyrobnn.kernels.stiffness import Stiffness, StiffnessProbe
from pyrobnn.preconditioners.kinds import Diagonal, Preconditioner, Riemannian, as_preconditioner
from pyrobnn.preconditioners.metrics import Metric
from pyrobnn.schedules import Constant, Schedule
from pyrobnn.target.potential import Potential

_LEAST_SPREAD = 0.1  # of a weight's gradient, as a share of its tensor's

StepSize = float | Schedule | Callable[[int], float] | None
PreconditionerLike = str | Preconditioner | None


class Point(NamedTuple):
    """The state of a chain without momentum; every other state begins with these fields."""

    position: Tensor
    value: Tensor
    gradient: Tensor


class SteppingKernel(Kernel):
    def __init__(
        self,
        model: Model,
        step_size: StepSize,
        temperature: float,
        preconditioner: PreconditionerLike,
        init: Any,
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

    @property
    def schedule(self) -> Schedule:
        if isinstance(self.step_size, Schedule):
            return self.step_size
        return Constant(1.0 if callable(self.step_size) else self.step_size)

    def refuse_riemannian(self) -> None:
        if isinstance(self.preconditioner, Riemannian):
            raise ValueError(
                f"{type(self).__name__} needs steps that preserve volume, which a "
                "position-dependent preconditioner breaks. SGLD, SGHMC, MALA and "
                "GGMC(metropolis=False) take one."
            )

    def metric(self, potential: Potential, start: Tensor, warmup: int) -> Metric:
        chosen, can_fit = self.preconditioner, warmup >= FEWEST_STEPS_TO_FIT
        if isinstance(chosen, str):
            chosen = Diagonal() if can_fit and self.schedule.step_size is None else None
        metric = chosen.metric(potential, start) if chosen else Metric()
        if metric.adapts and not can_fit:
            raise ValueError(
                f"The preconditioner {chosen} is fitted in warm-up, which needs at least "
                f"{FEWEST_STEPS_TO_FIT} steps; got warmup_steps={warmup}."
            )
        return metric


class SteppingSampler(Sampler):
    saved: Names = (
        "state",
        "size",
        "metric",
        "_steps",
        "_tuned_at",
        "_inputs",
        "_probe",
        "_windows",
    )

    rejects: ClassVar[bool] = False
    takes_batches: ClassVar[bool] = True
    smooth_fields: ClassVar[slice] = slice(None)  # of the state; see `Program.prepare`
    rate_power: ClassVar[float] = 1.0  # the step size goes as this power of the learning rate

    def __init__(
        self,
        kernel: SteppingKernel,
        potential: Potential,
        start: Tensor,
        timetable: Timetable,
        compile: CompileMode,
    ) -> None:
        super().__init__(kernel, potential, timetable, compile)
        # As a tensor, one piece of native code serves every temperature.
        self.temperature = start.new_tensor(kernel.temperature)
        self.metric = kernel.metric(potential, start, timetable.warmup)
        self.tunes = timetable.schedule.step_size is None
        self.size = start.new_full((len(start),), timetable.schedule.step_size or 0.0)
        self._inputs = RandomInputs(potential, start, self.rejects, self.takes_batches)
        self._probe = StiffnessProbe(potential, self.evaluate, start)
        self._windows = GradientWindows(timetable.warmup if self.metric.adapts else 0, start)
        self.refits = self._windows.ends
        self._pauses = sorted({0, timetable.warmup, *self.refits, *self.tuning_steps()})
        self._steps, self._tuned_at = 0, -1
        self.state: Any = self.first_state(self._point(start.clone(), potential.value_and_gradient))
        self._has_fixed_factor = type(timetable.schedule) is Constant and not callable(
            kernel.step_size
        )

    def first_state(self, point: Point) -> Any:
        return point

    @abstractmethod
    def step(self, state: Any, control: Tensor, noise: Tensor, *more: Tensor) -> Any:
        """`control` holds the step size's factor, the noise's (0 or 1), and `adaptation`."""

    def tuning_steps(self) -> Sequence[int]:
        """Where `tune` is called, besides at the start, after each refit and when warm-up ends."""
        return ()

    @abstractmethod
    def tune(self, step: int) -> None: ...

    def refit(self, gradients: Tensor) -> None:
        floor = 0.0 if self.rejects else _least_spread(self.potential, gradients)
        self.metric.fit(gradients, floor)

    def adaptation(self, step: int) -> float:
        """What a step that tunes itself is told in warm-up; afterwards it is told zero."""
        return 0.0

    def observe(self, first: int, states: Sequence[Any]) -> None:
        """Sees the states after each step of warm-up, from step `first` on."""

    def statistics(self, states: Any) -> dict[str, Tensor]:
        """Of kept states, stacked to (chains, draws, ...)."""
        return {}

    def gradient_at(self, state: Any) -> Tensor:
        """An unbiased gradient at the state's position."""
        gradient: Tensor = state.gradient
        return gradient

    def fresh_batches(self) -> tuple[Tensor, ...]:
        return self.potential.draw_batches(self.size.shape, self._probe.generator)

    def stiffness(self, reach: Tensor | None = None) -> Stiffness:
        return self._probe(self.position, self.metric.at(self.position), reach)

    def transition(self, inputs: Sequence[Tensor], calls: int, upcoming: int) -> Function:
        """From a state's tensors and a step's `inputs` to the next state's, for `calls` calls."""
        kind, width = type(self.state), len(self.state)

        def flat_step(*tensors: Tensor) -> tuple[Tensor, ...]:
            state = self.step(kind(*tensors[:width]), *tensors[width:])
            return tuple(tensor.contiguous() for tensor in state)

        arguments = (*self.state, *inputs)
        return (
            self.program.prepare(
                flat_step, arguments, calls=calls, upcoming=upcoming, smooth=self.smooth_fields
            )
            or flat_step
        )

    @property
    def position(self) -> Tensor:
        position: Tensor = self.state.position
        return position

    @property
    def steps_taken(self) -> Sequence[int]:
        return [self._steps] * len(self.size)

    @property
    def step_size(self) -> float:
        return float(self.size[0]) * self._factor(max(self._steps - 1, 0))

    def move_to(self, position: Tensor) -> None:
        self.state = self.state._replace(**self._point(position.clone(), self.evaluate)._asdict())

    def _point(self, position: Tensor, evaluate: Function) -> Point:
        batches = self.fresh_batches() if self.takes_batches else ()
        return Point(position, *(t.contiguous() for t in evaluate(position, *batches)))

    def advance(self, goal: int, end: int) -> Iterator[Progress]:
        while (first := self._steps) < goal:
            if self._tuned_at < first and first in self._pauses:
                if first in self.refits:
                    self.refit(self._windows.take())
                self.tune(first)
                self._tuned_at = first
            pauses = self._pauses[bisect_right(self._pauses, first) :]
            inputs = self._inputs.take(first, min([goal, *pauses[:1]]) - first)
            controls = self._controls(first, len(inputs))
            transition = self.transition((controls[0], *inputs[0]), len(inputs), end - first)
            states = [self.state]
            for control, random_inputs in zip(controls, inputs, strict=True):
                try:
                    states.append(transition(*states[-1], control, *random_inputs))
                except torch.linalg.LinAlgError:
                    with self.potential.tolerating_failures():
                        states.append(transition(*states[-1], control, *random_inputs))
            good, error = self._count_good_steps(states, inputs)
            yield self._finish_block(first, states[: good + 1], controls)
            if error:
                raise error

    def _factor(self, step: int) -> float:
        if callable(self.kernel.step_size):
            return checks.positive("step_size", self.kernel.step_size(step))
        factor = checks.positive("The schedule's factor", self.timetable.schedule.factor(step))
        return float(factor**self.rate_power)

    def _controls(self, first: int, count: int) -> Sequence[Tensor]:
        steps, schedule = range(first, first + count), self.timetable.schedule
        levels = [self.adaptation(s) for s in steps] if first < self.timetable.warmup else [0.0]
        if self._has_fixed_factor and not any(levels):
            return [self.size.new_tensor([1.0, 1.0, 0.0])] * count
        rows = [
            # A step that tunes itself would undo the schedule.
            [1.0 if level else self._factor(step), not schedule.explores(step), level]
            for step, level in zip(steps, levels if any(levels) else [0.0] * count, strict=True)
        ]
        return self.size.new_tensor(rows).unbind()

    def _finish_block(self, first: int, states: list[Any], controls: Sequence[Tensor]) -> Progress:
        kind, count, timetable = type(self.state), len(states) - 1, self.timetable
        self.state, self._steps = kind(*states[-1]), first + count
        if first < timetable.warmup:
            steps = self._windows.wanted(first, count)
            self._windows.add([self.gradient_at(kind(*states[s - first + 1])) for s in steps])
            self.observe(first, states[1:])
        numbers = range(timetable.draws(first), timetable.draws(self._steps))
        if not numbers:
            return Progress(count * len(self.size), ())
        places = [timetable.steps(number + 1) - first for number in numbers]
        chosen = [kind(*states[place]) for place in places]
        chosen = [state._replace(gradient=self.gradient_at(state)) for state in chosen]
        kept = kind(*(torch.stack(column, 1) for column in zip(*chosen, strict=True)))
        factors = torch.stack([controls[place - 1] for place in places])[:, 0]
        stats = {
            "step_size": self.size[:, None] * factors,
            **self.statistics(kept),
            **temperatures("configurational", self.potential.layout, kept.position * kept.gradient),
        }
        if not self.potential.is_noisy or not self.takes_batches:
            stats["lp"] = -kept.value / self.temperature
        draws = Draws(slice(None), numbers[0], kept.position, stats)
        return Progress(count * len(self.size), [draws])

    def _count_good_steps(
        self, states: list[Any], inputs: list[tuple[Tensor, ...]]
    ) -> tuple[int, NonFiniteError | None]:
        # A non-finite gradient spoils every later position, so only the last need be looked at.
        values = torch.stack([state[1] for state in states])
        if not sum(tensor.mul(0).sum() for tensor in (values, *states[-1][:3])):
            return len(inputs), None
        bad = next(i for i, s in enumerate(states) if not all(t.isfinite().all() for t in s[:3]))
        good = max(bad - 1, 0)
        batches = inputs[good][1 + self.rejects :]
        site, what = self.potential.blame(states[bad][0], *batches)
        step = self._steps + bad
        error = NonFiniteError(
            f"{self.name} diverged at step {step}: the {what} of site {site!r} is non-finite or "
            "overflows. Try a smaller step_size, or standardise the data. The draws before this "
            "step are kept.",
            step,
            site,
        )
        return good, error


def _least_spread(potential: Potential, gradients: Tensor) -> Tensor:
    """A unit that is off has no gradient, and its long step would be a leap when it comes on."""
    floor = gradients.new_zeros(gradients[:, 0].shape, dtype=torch.float64)
    for name in potential.layout.shapes:
        if name in potential.structure.weights:
            index = potential.layout.positions([name], floor.device)
            typical = gradients[..., index].double().square().mean((1, 2)).sqrt()
            floor[:, index] = _LEAST_SPREAD * typical[:, None]
    return floor
