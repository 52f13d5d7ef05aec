"""Constant-rate SGD as an approximate sampler (Mandt et al. 2017).

    θ ← θ - Q ∇Û(θ)

adds no noise but its batches'. If that has covariance V at the mode, Q = 2 T V⁻¹ makes the chain
N(mode, T H⁻¹) for a quadratic U and small steps. A diagonal Q = 2 T / diag V, or the scalar
2 T D / tr V, only comes closest in KL. With the per-example covariance C, V is N² C / B, and the
rate on the mean loss is N Q.
"""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.calls import Call, Model
from pyrobnn.curvature.gradient_noise import gradient_covariance
from pyrobnn.errors import warn
from pyrobnn.kernels.starts import Init
from pyrobnn.kernels.stepping import Point, StepInputs
from pyrobnn.kernels.unadjusted import MinibatchKernel
from pyrobnn.preconditioners import metrics
from pyrobnn.primitives import sites
from pyrobnn.run.descent import find_mode
from pyrobnn.target.feed import LoaderFeed
from pyrobnn.target.loaders import holds_loader
from pyrobnn.target.minibatch import Rows
from pyrobnn.target.potential import Batching
from pyrobnn.target.structure import prepare

_STABLE = 1.5  # the step times the curvature; at 2 a chain diverges
_PROBES = 4
_DAMPING_RANGE, _BISECTIONS = 1e8, 7


class ConstantSGD(MinibatchKernel):
    """Stochastic gradient descent at a constant learning rate, as an approximate sampler.

    The only noise is that of the minibatches. The kernel finds a mode, measures the covariance of
    the rows' gradients there, and picks the learning rate at which the iterates spread most nearly
    as the posterior does (Mandt et al. 2017). On most networks that rate would be unstable. The
    kernel then lowers it and warns, and the draws are too narrowly spread.

    Args:
        model: The Pyro model, such as a `BNN`.
        step_size: A step size h to use in place of the computed one. With N rows, it equals a
            learning rate of N h on the mean loss. It needs the default `temperature` and
            `covariance`. With `None`, the default, the kernel computes it.
        batch_size: The number of rows that each step draws, with replacement. It must be below the
            number of rows. The default, `None`, means a twentieth of the rows, at least 1 and at
            most 32. Leave it out with a `DataLoader`.
        temperature: The temperature T. The chains sample the posterior density raised to the power
            1 / T. The default is 1.
        covariance: How much of the gradients' covariance is used. `"scalar"`, the default, gives
            one learning rate, and `"diagonal"` one for each unknown. `"full"` gives a matrix, for
            up to 4,096 unknowns.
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
        ValueError: If a setting is out of its range, or `step_size` is combined with another
            `temperature` or `covariance`.

    Examples:
        >>> import torch, pyrobnn
        >>> model = pyrobnn.BNN(torch.nn.Linear(2, 1))
        >>> kernel = pyrobnn.kernels.ConstantSGD(model, batch_size=8, covariance="full")
        >>> mcmc = pyrobnn.MCMC(kernel, 200, thinning=10)  # then call mcmc.fit(x, y)
        >>> mcmc.kernel.covariance
        'full'
    """

    def __init__(
        self,
        model: Model,
        step_size: float | None = None,
        batch_size: int | None = None,
        temperature: float = 1.0,
        *,
        covariance: str = "scalar",
        init: Init = None,
        batch_args: Sequence[str | int] | None = None,
        data_plate: str = sites.DATA_PLATE,
        thinning: int = 1,
    ) -> None:
        super().__init__(
            model,
            step_size,
            batch_size,
            temperature,
            preconditioner=None,
            init=init,
            batch_args=batch_args,
            data_plate=data_plate,
            thinning=thinning,
        )
        self.covariance = checks.one_of("covariance", covariance, ("scalar", "diagonal", "full"))
        self._refuse_idle_settings()

    def at_temperature(self, temperature: float) -> Self:
        twin = super().at_temperature(temperature)
        twin._refuse_idle_settings()
        return twin

    def _refuse_idle_settings(self) -> None:
        if self.step_size is not None and (self.covariance, self.temperature) != ("scalar", 1):
            raise ValueError(
                "ConstantSGD's step sets its temperature and its shape, so a given step_size "
                "leaves nothing for temperature or covariance to do. Leave step_size out."
            )

    def batching(self, call: Call) -> Batching:
        if self.batch_size or holds_loader(call.args):
            return super().batching(call)
        rows = Rows(prepare(self.target, call), self.batch_args).count
        return Batching(min(max(rows // 20, 1), 32), self.batch_args, self.data_plate)

    def first_metric(self, start: Tensor) -> metrics.Metric:
        potential = self.potential
        if potential.feed is None or potential.feed.size >= potential.feed.count:
            raise ValueError(
                "ConstantSGD's only noise is that of its batches, so batch_size must be smaller "
                "than the number of rows."
            )
        if isinstance(potential.feed, LoaderFeed):
            warn(
                "The errors of a shuffled epoch's batches cancel, so with a DataLoader "
                "ConstantSGD's draws are too narrow. Arrays give independent batches."
            )
        if self.covariance != "full":
            is_scalar = self.covariance == "scalar"
            return metrics.Metric() if is_scalar else metrics.DiagonalMetric(start, adapts=False)
        if start.shape[1] > metrics.LARGEST_FACTOR:
            raise ValueError(
                f"covariance='full' takes up to {metrics.LARGEST_FACTOR:,} latent numbers; this "
                f"model has {start.shape[1]:,}. Use 'diagonal'."
            )
        return metrics.BlockMetric(start, torch.arange(start.shape[1], device=start.device), False)

    def step(self, state: Point, inputs: StepInputs) -> Point:
        force = (self.step_sizes * inputs.step_factor)[:, None] * self.metric.force(state.gradient)
        position = state.position - self.metric.move(force)
        return Point(position, *self.potential.value_and_gradient(position, *inputs.batch))

    def tuning_steps(self) -> Sequence[int]:
        return [self.plan.warmup // 2]

    def tune_step_size(self, step: int) -> None:
        """Twice, since the first search may stop short of a distant mode."""
        last = self.plan.warmup // 2
        if step > last:
            return
        self.move_to(find_mode(self.potential, self.position, self.compile))
        if not self.tunes:
            return
        noise = gradient_covariance(self.potential, self.position, self.covariance == "full")
        noise = noise / (2 * self.temperature)
        level = (noise.diagonal(0, 1, 2) if noise.dim() == 3 else noise).mean(-1)
        if not (level > 0).all():
            raise ValueError(
                "ConstantSGD needs gradient noise, but every row has the same gradient."
            )
        damping = self._least_stable_damping(noise, level)
        if step == last and damping.any():
            warn(
                "ConstantSGD's step would be unstable along the stiffest or least noisy "
                f"directions, so {float((damping / level).max()):.2g} times the mean gradient "
                "noise was added to its estimate. The draws are too narrow; SGLD has no such limit."
            )

    def _least_stable_damping(self, noise: Tensor, level: Tensor) -> Tensor:
        """Leaves the step set for that damping."""

        def is_stable(damping: Tensor) -> Tensor:
            self._solve(noise, level, damping)
            curvatures = torch.stack([self.stiffness().curvature for _ in range(_PROBES)])
            return self.step_sizes * curvatures.mean(0) <= _STABLE

        needs_none = is_stable(0 * level)
        if needs_none.all():
            return 0 * level
        unstable, stable = level / _DAMPING_RANGE, level * _DAMPING_RANGE
        for _ in range(_BISECTIONS):
            middle = (unstable * stable).sqrt()
            found = is_stable(middle)
            unstable, stable = unstable.where(found, middle), middle.where(found, stable)
        # A margin, since the curvature changes as the chain moves.
        damping = torch.where(needs_none, 0.0, 2 * stable)
        self._solve(noise, level, damping)
        return damping

    def _solve(self, noise: Tensor, level: Tensor, damping: Tensor) -> None:
        """`step_sizes` holds the scalar step, and the metric the rest of Q."""
        mean, floor = (level + damping)[:, None], (damping + 1e-12 * level)[:, None]
        self.step_sizes.copy_(1 / mean[:, 0])
        if isinstance(self.metric, metrics.BlockMetric):
            values, vectors = torch.linalg.eigh(noise)
            roots = (mean / (values.clamp(min=0) + floor)).sqrt()
            self.metric.whitener.copy_(vectors * roots[:, None] @ vectors.mT)
        elif isinstance(self.metric, metrics.DiagonalMetric):
            self.metric.scale.copy_((mean / (noise.clamp(min=0) + floor)).sqrt())
