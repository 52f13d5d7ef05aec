"""Stochastic gradient Langevin dynamics (Welling and Teh 2011).

    θ ← θ - h Q ∇Û(θ) + h T ∇·Q + sqrt(2 h T) R ξ,    Q = R Rᵀ

Û is the summed potential, with the likelihood of a batch scaled by N / B. As h shrinks the chain
targets exp(-U / T); at any finite h it is too wide, since no step is ever rejected. The paper's
step ε is 2h, and a learning rate on the mean loss is N h.
"""

from pyrobnn.kernels.stepping import Point, StepInputs
from pyrobnn.kernels.unadjusted import UnadjustedKernel


class SGLD(UnadjustedKernel):
    """SGLD with step h = `step_size`: a number, a schedule, a function of the step, or `None`.

    With `None`, warm-up fits a diagonal `preconditioner` and picks h. That h widens the variance
    by at most 5% on average over all directions, and at most doubles it in the stiffest. A given
    `bias` is instead the largest share by which it may widen any direction.

    `run` takes the whole data set, or a `DataLoader`. With `batch_size`, each step draws that many
    rows, with replacement, from the arguments named by `batch_args` (by default, the arrays with
    one row per observation), and sets the scale of the plate `data_plate` to N / B. `init` and
    `thinning` are as in `pyrobnn.MCMC`, and also work in `pyro.infer.MCMC`.
    """

    def step(self, state: Point, inputs: StepInputs) -> Point:
        frame = self.metric.at(state.position)
        force = frame.force(state.gradient, self.correction(inputs))
        step_size = self.braked(inputs, force)
        spread = (2 * inputs.temperature * inputs.noise_factor * step_size).sqrt()
        position = state.position + frame.move(spread * inputs.noise - step_size * force)
        return Point(position, *self.potential.value_and_gradient(position, *inputs.batch))
