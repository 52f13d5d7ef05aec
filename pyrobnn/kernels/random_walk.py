"""Random-walk Metropolis (Metropolis et al. 1953).

    θ' = θ + s R ξ

is accepted with probability exp((U(θ) - U(θ')) / T), which targets exp(-U / T) exactly. It needs
of the order of D steps to cross D dimensions, so for a network it is a baseline.
"""

from typing import Any

import torch
from torch import Tensor

from pyrobnn.core.calls import Model
from pyrobnn.engine.states import States
from pyrobnn.kernels.mala import MetropolisState
from pyrobnn.kernels.metropolis import MetropolisKernel
from pyrobnn.kernels.stepping import Point, StepInputs, StepSize


class RandomWalk(MetropolisKernel):
    """Random-walk Metropolis, an exact method whose proposals use no gradient.

    Each transition proposes a Gaussian step, and accepts or rejects it by a Metropolis test on the
    whole data set (Metropolis et al. 1953). The number of transitions that it needs grows in
    proportion to the number of unknowns, so for a network it serves only as a baseline.

    Args:
        model: The Pyro model, such as a `BNN`.
        step_size: The standard deviation of a proposal. Give a number, a schedule from
            `pyrobnn.schedules`, or a function from the step's number to the step size. With `None`,
            the default, warm-up tunes it.
        **options: Any of the following keyword arguments.

            - `temperature` is T, by default 1. The chains sample the posterior density raised to
              the power 1 / T.
            - `preconditioner` gives each direction a step size of its own. It is `None`,
              `"diagonal"`, `"low_rank"`, `"kronecker"`, `"last_layer"`, or an object from
              `pyrobnn.preconditioners` other than `Riemannian`. The default, `"auto"`, is diagonal
              if the step size is tuned and warm-up has at least 100 steps, and otherwise `None`.
            - `target_accept_prob` is the acceptance rate that tuning aims at, by default 0.234.
            - `init` is where chains start, unless `MCMC` has an `init` of its own. It is
              `"network"`, `"fresh"`, `"prior"`, `"map"`, `"optimised"`, an `Optimised`, a guide, a
              `Posterior` or a dict of values. The default, `None`, means `"network"`, which is near
              the network's own weights.
            - `thinning` is the number of transitions for each draw that is kept, by default 1. It
              multiplies the `thinning` of `pyrobnn.MCMC`.

    Raises:
        TypeError: If `model` is not a Pyro program.
        ValueError: If a setting is out of its range, or the preconditioner is Riemannian.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.randn(20, 2), torch.randn(20)
        >>> model = pyrobnn.BNN(torch.nn.Linear(2, 1))
        >>> kernel = pyrobnn.kernels.RandomWalk(model, step_size=0.05)
        >>> mcmc = pyrobnn.MCMC(kernel, 10, 0, progress=False).run(x, y)
        >>> mcmc.get_samples()["weight"].shape
        torch.Size([10, 1, 2])
    """

    usual_acceptance = 0.234
    smooth_fields = slice(4, 5)  # the trial

    def __init__(self, model: Model, step_size: StepSize = None, **options: Any) -> None:
        super().__init__(model, step_size, **options)
        self.refuse_riemannian()

    def first_state(self, point: Point) -> MetropolisState:
        acceptance = torch.ones_like(point.value)
        return MetropolisState(*point, acceptance, point.value.clone(), self._step_sizes.clone())

    def guess(self, langevin_step: Tensor) -> Tensor:
        return (self.temperature * langevin_step / self.potential.layout.size).sqrt() * 4

    def gradients_at(self, states: States[MetropolisState]) -> Tensor:
        """A step computes no gradient, so the state's is that of the start."""
        return torch.stack([self.evaluate(state.position)[1] for state in states])

    def step(self, state: MetropolisState, inputs: StepInputs) -> MetropolisState:
        step_size = (state.step_size * inputs.step_factor)[:, None]
        position = state.position + self.metric.move(step_size * inputs.noise)
        value = self.potential.value(position).detach()
        proposal = state._replace(position=position, value=value)
        log_ratio = (state.value - value) / inputs.temperature
        chosen: MetropolisState = self.decide(state, proposal, log_ratio, inputs)
        return chosen._replace(trial=value)
