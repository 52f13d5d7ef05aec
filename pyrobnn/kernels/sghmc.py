"""Stochastic gradient Hamiltonian Monte Carlo (Chen et al. 2014), as Wenzel et al. (2020) write it.

    m ← β m - h ∇Û(θ) + sqrt(2 (1 - β) T) ξ
    θ ← θ + h m

This is SGD with momentum β at the learning rate N h² on the mean loss, plus noise. As h shrinks it
targets exp(-U / T); on N(0, 1) its variance is 1 / (1 - h² / (2 (1 + β))).
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.calls import Model
from pyrobnn.engine.states import States
from pyrobnn.kernels.draws import temperatures
from pyrobnn.kernels.stepping import Point, StepInputs, StepSize, stacked
from pyrobnn.kernels.unadjusted import UnadjustedKernel


class MomentumState(NamedTuple):
    position: Tensor
    value: Tensor
    gradient: Tensor
    momentum: Tensor  # whitened


class MomentumKernel(UnadjustedKernel):
    rate_power = 0.5

    def __init__(
        self,
        model: Model,
        step_size: StepSize = None,
        batch_size: int | None = None,
        temperature: float = 1.0,
        *,
        momentum: float = 0.9,
        **options: Any,
    ) -> None:
        super().__init__(model, step_size, batch_size, temperature, **options)
        self.momentum = checks.positive("momentum", momentum, or_zero=True)
        if self.momentum >= 1:
            raise ValueError(f"momentum must be below 1, to leave some friction; got {momentum}.")

    def first_state(self, point: Point) -> MomentumState:
        return MomentumState(*point, self.temperature**0.5 * torch.randn_like(point.position))


class SGHMC(MomentumKernel):
    """Stochastic gradient Hamiltonian Monte Carlo, a minibatch method with momentum.

    Each step is a step of stochastic gradient descent with momentum, plus Gaussian noise (Chen et
    al. 2014, in the form of Wenzel et al. 2020). No step is rejected, so the draws are too widely
    spread, by an amount that shrinks with the step size. Pass the whole data set, or a
    `DataLoader`, to `MCMC.fit`.

    Args:
        model: The Pyro model, such as a `BNN`.
        step_size: The step size h. With N rows, it equals a learning rate of N h² on the mean loss.
            Give a number, a schedule from `pyrobnn.schedules`, or a function from the step's number
            to the step size. With `None`, the default, warm-up tunes it.
        batch_size: The number of rows that each step draws for each chain, with replacement. With
            `None`, the default, a step uses all rows, or one batch of a `DataLoader`.
        temperature: The temperature T. The chains sample the posterior density raised to the power
            1 / T. The default is 1.
        momentum: The share of the momentum that each step keeps, at least 0 and below 1. The
            default is 0.9.
        **options: Any of the following keyword arguments.

            - `preconditioner` gives each direction a step size of its own. It is `None`,
              `"diagonal"`, `"low_rank"`, `"kronecker"`, `"last_layer"`, `"riemannian"`, or an
              object from `pyrobnn.preconditioners`. The default, `"auto"`, is diagonal if the step
              size is tuned and warm-up has at least 100 steps, and otherwise `None`.
            - `bias` is the largest share by which a tuned step size may inflate the variance in any
              direction. The default, `None`, allows 5% on average over all directions, and 100% in
              the worst one.
            - `init` is where chains start, unless `MCMC` has an `init` of its own. It is
              `"network"`, `"fresh"`, `"prior"`, `"map"`, `"optimised"`, an `Optimised`, a guide, a
              `Posterior` or a dict of values. The default, `None`, means `"network"`, which is near
              the network's own weights.
            - `batch_args` holds the names or positions of the model's arguments that are cut into
              batches. The default, `None`, means all arrays of the commonest length.
            - `data_plate` is the name of the plate that holds the rows, by default `"data"`.
            - `thinning` is the number of transitions for each draw that is kept, by default 1. It
              multiplies the `thinning` of `pyrobnn.MCMC`.

    Raises:
        TypeError: If `model` is not a Pyro program.
        ValueError: If a setting is out of its range.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.randn(20, 2), torch.randn(20)
        >>> model = pyrobnn.BNN(torch.nn.Linear(2, 1))
        >>> kernel = pyrobnn.kernels.SGHMC(model, step_size=1e-3, batch_size=5)
        >>> mcmc = pyrobnn.MCMC(kernel, 10, 0, progress=False).run(x, y)
        >>> mcmc.sample_stats()["kinetic_temperature"].shape
        torch.Size([1, 10])
    """

    def step_size_for(self, langevin_step: Tensor) -> Tensor:
        return ((1 - self.momentum) * langevin_step).sqrt()

    def step(self, state: MomentumState, inputs: StepInputs) -> MomentumState:
        frame = self.metric.at(state.position)
        force = frame.force(state.gradient, self.correction(inputs))
        step_size = self.braked(inputs, force)
        spread = (2 * (1 - self.momentum) * inputs.temperature * inputs.noise_factor).sqrt()
        momentum = self.momentum * state.momentum - step_size * force + spread * inputs.noise
        position = state.position + frame.move(step_size * momentum)
        value, gradient = self.potential.value_and_gradient(position, *inputs.batch)
        return MomentumState(position, value, gradient, momentum)

    def statistics(self, states: States[MomentumState]) -> dict[str, Tensor]:
        # However small the step, this momentum has variance 2 T / (1 + β).
        terms = (1 + self.momentum) / 2 * stacked(states, "momentum").square()
        return temperatures("kinetic", self.potential.layout, terms)
