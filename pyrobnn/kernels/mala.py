"""The Metropolis-adjusted Langevin algorithm (Roberts and Tweedie 1996).

    θ' = θ - h Q ∇U(θ) + sqrt(2 h T) R ξ,    Q = R Rᵀ

is SGLD's step on the whole data set, accepted with probability
exp((U(θ) - U(θ')) / T) q(θ | θ') / q(θ' | θ). It targets exp(-U / T) exactly at any h.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from pyrobnn.kernels.metropolis import MetropolisKernel
from pyrobnn.kernels.stepping import Point, StepInputs


class MetropolisState(NamedTuple):
    position: Tensor
    value: Tensor
    gradient: Tensor
    acceptance: Tensor
    trial: Tensor  # computed at the last proposal, accepted or not, to check native code by
    step_size: Tensor


class MALA(MetropolisKernel):
    """The Metropolis-adjusted Langevin algorithm, an exact method with one gradient a transition.

    Each transition proposes a gradient step on the whole data set plus Gaussian noise, and accepts
    or rejects it by a Metropolis test (Roberts and Tweedie 1996).

    Args:
        model: The Pyro model, such as a `BNN`.
        step_size: The factor on the gradient of the log posterior. Give a number, a schedule from
            `pyrobnn.schedules`, or a function from the step's number to the step size. With `None`,
            the default, warm-up tunes it.
        temperature: The temperature T. The chains sample the posterior density raised to the power
            1 / T. The default is 1.
        preconditioner: Gives each direction a step size of its own. It is `None`, `"diagonal"`,
            `"low_rank"`, `"kronecker"`, `"last_layer"`, `"riemannian"`, or an object from
            `pyrobnn.preconditioners`. The default, `"auto"`, is diagonal if the step size is tuned
            and warm-up has at least 100 steps, and otherwise `None`.
        target_accept_prob: The acceptance rate that tuning aims at, between 0 and 1. The default,
            `None`, means 0.574.
        init: Where chains start, unless `MCMC` has an `init` of its own. It is `"network"`,
            `"fresh"`, `"prior"`, `"map"`, `"optimised"`, an `Optimised`, a guide, a `Posterior` or
            a dict of values. The default, `None`, means `"network"`, which is near the network's
            own weights.
        thinning: The number of transitions for each draw that is kept, by default 1. It multiplies
            the `thinning` of `pyrobnn.MCMC`, and also works in `pyro.infer.MCMC`.

    Raises:
        TypeError: If `model` is not a Pyro program.
        ValueError: If a setting is out of its range.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.randn(20, 2), torch.randn(20)
        >>> model = pyrobnn.BNN(torch.nn.Linear(2, 1))
        >>> kernel = pyrobnn.kernels.MALA(model, step_size=1e-3)
        >>> mcmc = pyrobnn.MCMC(kernel, 10, 0, progress=False).run(x, y)
        >>> mcmc.sample_stats()["acceptance_rate"].shape
        torch.Size([1, 10])
    """

    usual_acceptance = 0.574
    smooth_fields = slice(4, 5)  # the trial

    def first_state(self, point: Point) -> MetropolisState:
        acceptance = torch.ones_like(point.value)
        return MetropolisState(*point, acceptance, point.gradient.clone(), self._step_sizes.clone())

    def guess(self, langevin_step: Tensor) -> Tensor:
        return langevin_step

    def step(self, state: MetropolisState, inputs: StepInputs) -> MetropolisState:
        step_size, noise = (state.step_size * inputs.step_factor)[:, None], inputs.noise
        spread, here = (2 * inputs.temperature * step_size).sqrt(), self.metric.at(state.position)
        step = spread * noise - step_size * here.force(state.gradient)
        position = state.position + here.move(step)
        value, gradient = self.potential.value_and_gradient(position)
        there = self.metric.at(position)
        # The noise that would lead back, and the change of volume if Q depends on the position.
        ratio = torch.ones_like(step) * here.stretch / there.stretch
        back = (step_size * there.force(gradient) - ratio * step) / spread
        proposals = ((noise - back) * (noise + back) / 2 + ratio.log()).sum(-1)
        log_ratio = (state.value - value) / inputs.temperature + proposals
        proposal = state._replace(position=position, value=value, gradient=gradient)
        chosen: MetropolisState = self.decide(state, proposal, log_ratio, inputs)
        return chosen._replace(trial=gradient)
