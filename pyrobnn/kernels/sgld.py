"""Stochastic gradient Langevin dynamics (Welling and Teh 2011).

    θ ← θ - h Q ∇Û(θ) + h T ∇·Q + sqrt(2 h T) R ξ,    Q = R Rᵀ

Û is the summed potential, with the likelihood of a batch scaled by N / B. As h shrinks the chain
targets exp(-U / T); at any finite h it is too wide, since no step is ever rejected. The paper's
step ε is 2h, and a learning rate on the mean loss is N h.
"""

from pyrobnn.kernels.stepping import Point, StepInputs
from pyrobnn.kernels.unadjusted import UnadjustedKernel


class SGLD(UnadjustedKernel):
    """Stochastic gradient Langevin dynamics, for data sets that need minibatches.

    Each step is a step of stochastic gradient descent plus Gaussian noise (Welling and Teh 2011).
    No step is rejected, so the draws are too widely spread, by an amount that shrinks with the step
    size. Pass the whole data set, or a `DataLoader`, to `MCMC.fit`.

    Args:
        model: The Pyro model, such as a `BNN`.
        step_size: The factor h on the gradient of the log posterior. With N rows, it equals a
            learning rate of N h on the mean loss. Give a number, a schedule from
            `pyrobnn.schedules`, or a function from the step's number to the step size. With `None`,
            the default, warm-up tunes it.
        batch_size: The number of rows that each step draws for each chain, with replacement. With
            `None`, the default, a step uses all rows, or one batch of a `DataLoader`.
        temperature: The temperature T. The chains sample the posterior density raised to the power
            1 / T. The default is 1.
        preconditioner: Gives each direction a step size of its own. It is `None`, `"diagonal"`,
            `"low_rank"`, `"kronecker"`, `"last_layer"`, `"riemannian"`, or an object from
            `pyrobnn.preconditioners`. The default, `"auto"`, is diagonal if the step size is tuned
            and warm-up has at least 100 steps, and otherwise `None`.
        bias: The largest share by which a tuned step size may inflate the variance in any
            direction. The default, `None`, allows 5% on average over all directions, and 100% in
            the worst one.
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
        TypeError: If `model` is not a Pyro program.
        ValueError: If a setting is out of its range.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.randn(20, 2), torch.randn(20)
        >>> model = pyrobnn.BNN(torch.nn.Linear(2, 1))
        >>> kernel = pyrobnn.kernels.SGLD(model, step_size=1e-4, batch_size=5)
        >>> mcmc = pyrobnn.MCMC(kernel, 5, 0, thinning=2, progress=False).run(x, y)
        >>> mcmc.get_samples()["weight"].shape
        torch.Size([5, 1, 2])
    """

    def step(self, state: Point, inputs: StepInputs) -> Point:
        frame = self.metric.at(state.position)
        force = frame.force(state.gradient, self.correction(inputs))
        step_size = self.braked(inputs, force)
        spread = (2 * inputs.temperature * inputs.noise_factor * step_size).sqrt()
        position = state.position + frame.move(spread * inputs.noise - step_size * force)
        return Point(position, *self.potential.value_and_gradient(position, *inputs.batch))
