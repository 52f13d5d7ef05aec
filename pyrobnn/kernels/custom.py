"""A kernel from a user's own transition."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyrobnn.core.calls import Model
from pyrobnn.kernels.stepping import Point, SteppingSampler
from pyrobnn.kernels.unadjusted import MinibatchKernel
from pyrobnn.primitives import sites


class State(NamedTuple):
    """The chains of a `Custom` kernel. `value` has shape (chains,), and the rest (chains, D)."""

    position: Tensor  # every latent site, unconstrained and flattened
    value: Tensor  # U / T there
    gradient: Tensor
    momentum: Tensor  # standard normal at first; the step may use it for anything


Evaluate = Callable[[Tensor], tuple[Tensor, Tensor]]
Step = Callable[[State, Evaluate, Tensor], State]


class _CustomSampler(SteppingSampler):
    def first_state(self, point: Point) -> State:
        return State(*point, torch.randn_like(point.position))

    def step(self, state: State, control: Tensor, noise: Tensor, *batch: Tensor) -> State:
        def evaluate(position: Tensor) -> tuple[Tensor, Tensor]:
            value, gradient = self.potential.value_and_gradient(position, *batch)
            return value / self.temperature, gradient / self.temperature

        moved = self.kernel.step(_scaled(state, 1 / self.temperature), evaluate, noise)
        shapes = [tuple(part.shape) for part in state]
        if not isinstance(moved, State) or [tuple(part.shape) for part in moved] != shapes:
            raise ValueError(f"The step must return a kernels.State with the shapes {shapes}.")
        return _scaled(moved, self.temperature)

    def tune(self, step: int) -> None:
        """The step holds its own settings."""


def _scaled(state: State, factor: Tensor) -> State:
    return state._replace(value=factor * state.value, gradient=factor * state.gradient)


class Custom(MinibatchKernel):
    """Runs `step(state, evaluate, noise) -> state` as the library's own kernels are run.

    `evaluate(position)` gives U / T and its gradient, where U is minus the log density, and
    `noise` is standard normal. The step may draw more from torch. The other arguments are `SGLD`'s.
    """

    sampler_class = _CustomSampler

    def __init__(
        self,
        model: Model,
        step: Step,
        batch_size: int | None = None,
        temperature: float = 1.0,
        *,
        init: Any = None,
        batch_args: Sequence[str | int] | None = None,
        data_plate: str = sites.DATA_PLATE,
        thinning: int = 1,
    ) -> None:
        if not callable(step):
            raise TypeError(f"step must be a function (state, evaluate, noise); got {step!r}.")
        options: Any = {"batch_args": batch_args, "data_plate": data_plate, "thinning": thinning}
        options |= {"preconditioner": None, "init": init}
        super().__init__(model, 1.0, batch_size, temperature, **options)
        self.step = step
