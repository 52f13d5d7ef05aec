"""Gradient-guided Monte Carlo (Garriga-Alonso and Fortuin 2021).

    m ← β m + sqrt((1 - β²) T) ξ
    m ← m - h ∇Û(θ) / 2,    θ ← θ + h m,    m ← m - h ∇Û(θ) / 2

The first line joins the paper's two refreshes at √β. Unlike SGHMC's, this step can be reversed, so
a Metropolis test on the whole data set after several steps makes it target exp(-U / T) exactly,
minibatches included. Without the test its variance on N(0, 1) is 1 / (1 - h² / 4).
"""

from typing import Any

import torch
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.calls import Model
from pyrobnn.engine.states import States
from pyrobnn.errors import warn
from pyrobnn.kernels.base import Kernel
from pyrobnn.kernels.draws import temperatures
from pyrobnn.kernels.hmc import HMC, HMCState
from pyrobnn.kernels.integrators import End
from pyrobnn.kernels.sghmc import MomentumKernel, MomentumState
from pyrobnn.kernels.stepping import StepInputs, StepSize, stacked


class GGMC(MomentumKernel):
    """Gradient-guided Monte Carlo, a minibatch method that a Metropolis test makes exact.

    A transition takes `num_steps` reversible steps with momentum on minibatches. It then accepts or
    rejects them together, by a test that reads the whole data set (Garriga-Alonso and Fortuin
    2021).

    Args:
        model: The Pyro model, such as a `BNN`.
        step_size: The step size h. With N rows, it equals a learning rate of N h² on the mean loss.
            Give a number, a schedule from `pyrobnn.schedules`, or a function from the step's number
            to the step size. With `None`, the default, warm-up tunes it.
        batch_size: The number of rows that each step draws for each chain, with replacement. With
            `None`, the default, a step uses all rows, or one batch of a `DataLoader`.
        temperature: The temperature T. The chains sample the posterior density raised to the power
            1 / T. The default is 1.
        metropolis: Whether to apply the test, by default `True`. Without it, a transition is one
            step, and the draws are too widely spread. A `DataLoader`, a Riemannian preconditioner
            and a model with random augmentation all need `False`.
        num_steps: The number of steps between two tests. The default is 10.
        target_accept_prob: The acceptance rate of the test that tuning aims at, between 0 and 1.
            The default is 0.8.
        **options: Any of the following keyword arguments.

            - `momentum` is the share of the momentum that each step keeps, at least 0 and below 1.
              The default is 0.9.
            - `preconditioner` gives each direction a step size of its own. It is `None`,
              `"diagonal"`, `"low_rank"`, `"kronecker"`, `"last_layer"`, `"riemannian"`, or an
              object from `pyrobnn.preconditioners`. The default, `"auto"`, is diagonal if the step
              size is tuned and warm-up has at least 100 steps, and otherwise `None`.
            - `bias` is the largest share by which a tuned step size may inflate the variance in any
              direction. The default, `None`, allows 5% on average over all directions, and 100% in
              the worst one. It applies only without the test.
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
        ValueError: If a setting is out of its range, or a Riemannian preconditioner is combined
            with the test.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.randn(20, 2), torch.randn(20)
        >>> model = pyrobnn.BNN(torch.nn.Linear(2, 1))
        >>> kernel = pyrobnn.kernels.GGMC(model, step_size=1e-3, batch_size=5, num_steps=2)
        >>> mcmc = pyrobnn.MCMC(kernel, 5, 0, progress=False).run(x, y)
        >>> mcmc.sample_stats()["acceptance_rate"].shape
        torch.Size([1, 5])
    """

    def __init__(
        self,
        model: Model,
        step_size: StepSize = None,
        batch_size: int | None = None,
        temperature: float = 1.0,
        *,
        metropolis: bool = True,
        num_steps: int = 10,
        target_accept_prob: float = 0.8,
        **options: Any,
    ) -> None:
        super().__init__(model, step_size, batch_size, temperature, **options)
        self.metropolis = checks.one_of("metropolis", metropolis, (True, False))
        self.num_steps = checks.count("num_steps", num_steps)
        self.target_accept_prob = checks.fraction("target_accept_prob", target_accept_prob)
        if metropolis:
            self.refuse_riemannian()
            if self.bias is not None:
                warn("GGMC's Metropolis test leaves no bias, so bias= needs metropolis=False.")

    def accepts_noisy_gradients(self) -> bool:
        return not self.metropolis

    def copy_to_run(self) -> Kernel:
        running = super().copy_to_run()
        if self.metropolis:
            running.__class__ = _TestedGGMC
        return running

    def step_size_for(self, langevin_step: Tensor) -> Tensor:
        return (2 * (1 - self.momentum) / (1 + self.momentum) * langevin_step).sqrt()

    def step(self, state: MomentumState, inputs: StepInputs) -> MomentumState:
        frame, correction = self.metric.at(state.position), self.correction(inputs)
        spread = ((1 - self.momentum**2) * inputs.temperature * inputs.noise_factor).sqrt()
        force = frame.force(state.gradient, correction)
        step_size = self.braked(inputs, force)
        momentum = self.momentum * state.momentum + spread * inputs.noise - step_size / 2 * force
        position = state.position + frame.move(step_size * momentum)
        value, gradient = self.potential.value_and_gradient(position, *inputs.batch)
        force = self.metric.at(position).force(gradient, correction)
        momentum = momentum - self.braked(inputs, force) / 2 * force
        return MomentumState(position, value, gradient, momentum)

    def statistics(self, states: States[MomentumState]) -> dict[str, Tensor]:
        return temperatures("kinetic", self.potential.layout, stacked(states, "momentum").square())


class _TestedGGMC(HMC):
    """With its test, GGMC is HMC that keeps some momentum and follows the gradients of batches.

    Batches are independent and h is fixed within a transition, so a path is as likely as its
    reverse. The state's potential is that of all the data.
    """

    has_plain_paths = False

    def gradients_at(self, states: States[HMCState]) -> Tensor:
        if not self.potential.feed:
            return super().gradients_at(states)
        # The last batch helped to decide the test, so it says nothing fair about the position.
        return torch.stack([self.evaluate(s.position, *self.fresh_batch())[1] for s in states])

    def propose(self, state: HMCState, step_size: Tensor) -> tuple[End, Tensor, Tensor]:
        potential, chains = self.potential, state.value.shape
        position, momentum, gradient = state.position, state.momentum, state.gradient
        if potential.feed:
            gradient = self.evaluate(position, *potential.draw_batches(chains))[1].contiguous()
        work = torch.zeros_like(state.value)
        for step in range(self.num_steps):
            if step:
                momentum = self.refreshed(momentum, torch.randn_like(momentum))
            position, momentum, gradient, work, value = self._leapfrog(
                position, momentum, gradient, work, step_size, *potential.draw_batches(chains)
            )
        if potential.feed:
            (value,) = self.call(self._exact_value, position)
        return End(position, momentum, gradient), work, value

    def _exact_value(self, position: Tensor) -> tuple[Tensor]:
        return (self.potential.value(position).detach(),)
