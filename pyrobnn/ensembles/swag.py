"""SWAG: a Gaussian fitted to the iterates of SGD at a constant learning rate (Maddox et al. 2019).

    θ ~ N(mean, diag(v) / 2 + D Dᵀ / (2 (K - 1))),   or N(mean, diag(v)) without D

θ holds the weights, and v is the variance of the iterates. D holds the last K iterates, each minus
the running mean at its time. The covariance grows with the learning rate, so it matches the
posterior's only if that rate is tuned.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.calls import Model
from pyrobnn.core.data import as_tensor
from pyrobnn.core.devices import precise
from pyrobnn.core.moments import RunningMoments
from pyrobnn.core.randomness import seeded, spawn_generator
from pyrobnn.core.snapshot import Names
from pyrobnn.engine.program import CompileMode
from pyrobnn.engine.states import States
from pyrobnn.ensembles import batch_norm
from pyrobnn.ensembles.fitter import MemberFitter, Training, plain_gradient
from pyrobnn.ensembles.members import Members
from pyrobnn.errors import NotFittedError
from pyrobnn.kernels.starts import Init
from pyrobnn.kernels.stiffness import StiffnessProbe
from pyrobnn.posterior import Posterior
from pyrobnn.posterior.sources import GaussianDraws
from pyrobnn.preconditioners.metrics import Metric
from pyrobnn.primitives import sites
from pyrobnn.run import optimisers
from pyrobnn.run.descent import DescentState
from pyrobnn.run.fitter import Fit
from pyrobnn.run.method import Block
from pyrobnn.target.feed import Stream
from pyrobnn.target.frozen import ModelState
from pyrobnn.target.loaders import holds_loader
from pyrobnn.target.potential import Batching

_BATCH_SIZE, _SMALLEST_BATCH, _BATCHES_IN_DATA = 32, 4, 10
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_NOISE_BATCHES = 32
_ROWS_PER_DIRECTION = 10


class SWAG(MemberFitter):
    """Approximate the posterior by a Gaussian that is fitted to the iterates of SGD.

    This is the method of Maddox et al. (2019). `fit` first finds a mode with Adam. SGD then takes
    `num_iterates * collect_every` steps at a constant learning rate, and the mean and covariance of
    its iterates give the Gaussian. The covariance grows with that rate, so tune `sgd_rate` on
    held-out data.

    Args:
        model: A `BNN`, or any other Pyro model whose latent sites are continuous.
        rank: How many of the last iterates form the low-rank part of the covariance, by default
            20. With 0 the covariance is diagonal. It cannot be 1.
        sgd_rate: The learning rate of SGD, in the sense of `lr` in `torch.optim.SGD` for a loss
            that is averaged over the rows. None, the default, chooses it from the gradient noise
            and the curvature at the mode (Mandt et al. 2017).
        momentum: The momentum of SGD, from 0 to below 1, by default 0.9.
        num_iterates: How many iterates to collect, by default 100 and at least 2.
        collect_every: The number of SGD steps between collected iterates, by default 25.
        num_samples: How many draws to store if the network has batch normalisation in training
            mode, by default 30. Each gets running statistics of its own from a pass over the data.
            Other networks keep the Gaussian itself, and do not use this number.
        init: Where training starts. None, the default, and "network" start at the network's own
            weights. "fresh" shuffles the entries of each weight tensor, and "prior" draws from the
            prior. "map" first takes 1,000 steps of Adam, and "optimised" or an `Optimised` takes
            such steps from a fresh start. A guide or a `Posterior` starts at one of its draws, and
            a dict from site name to tensor starts at those values.
        compile: How the training steps run. "auto", the default, records the step and compiles it
            once the run is long enough to repay that. True compiles at once, "graph" records the
            step but never compiles it, and False runs every step in Pyro.
        split: "data" gives each process of `torchrun` a part of every batch. None, the default,
            does not share the work.

    Attributes:
        used_rate: The learning rate that SGD used in the last `fit`, or None before the first.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.randn(40, 2), torch.randn(40)
        >>> model = pyrobnn.BNN(torch.nn.Linear(2, 1))
        >>> swag = pyrobnn.SWAG(model, rank=3, sgd_rate=0.001, num_iterates=5, collect_every=2)
        >>> swag.fit(x, y, num_steps=10, progress=False).predict(x[:5]).mean.shape
        torch.Size([5])
    """

    def __init__(
        self,
        model: Model,
        rank: int = 20,
        *,
        sgd_rate: float | None = None,
        momentum: float = 0.9,
        num_iterates: int = 100,
        collect_every: int = 25,
        num_samples: int = 30,
        init: Init = None,
        compile: CompileMode = "auto",
        split: str | None = None,
    ) -> None:
        super().__init__(model, init, compile, split)
        self.rank = checks.count("rank", rank, minimum=0)
        if rank == 1:
            raise ValueError("rank must be 0, for the diagonal form, or at least 2; got 1.")
        self.sgd_rate = None if sgd_rate is None else checks.positive("sgd_rate", sgd_rate)
        self.momentum = 0.0 if momentum == 0 else checks.fraction("momentum", momentum)
        self.num_iterates = checks.count("num_iterates", num_iterates, minimum=2)
        self.collect_every = checks.count("collect_every", collect_every)
        self.num_samples = checks.count("num_samples", num_samples)
        self.used_rate: float | None = None  # of the last fit's SGD
        self._result: Posterior | None = None

    def from_iterates(
        self,
        iterates: Iterable[Mapping[str, Any]],
        *data: Any,
        batch_args: Sequence[str | int] | None = None,
        data_plate: str = sites.DATA_PLATE,
        seed: int | None = None,
        **kwargs: Any,
    ) -> Posterior:
        """Fit the Gaussian to iterates that come from a training loop of your own.

        Args:
            iterates: Two or more dicts from the name of each latent site to its value, such as
                copies of the network's state dict. Running statistics in them are ignored. They are
                read one at a time, so a generator may train between them.
            *data: The training data, as the model's arguments or one `DataLoader`.
            batch_args: The names or positions of the arguments that have one entry for each row. By
                default, these are all the arrays of the most common length.
            data_plate: The name of the model's plate over the rows, by default "data".
            seed: Makes the result repeatable. None, the default, uses torch's global random state.
            **kwargs: Keyword arguments for the model.

        Returns:
            The `Posterior`.

        Raises:
            TypeError: If no data are given.
            ValueError: If an iterate does not hold exactly the model's latent sites, has a value
                that is NaN or outside its support, or if the iterates are all equal.
        """
        if not data and not kwargs:
            raise TypeError("from_iterates needs the training data too: from_iterates(it, x, y).")
        with seeded(seed):
            members = self._members(data, kwargs, Batching(None, batch_args, data_plate), None)
            start, buffers = members.start("network", 1, True, False)
        moments = _Moments(start[0], self.rank)
        for iterate in iterates:
            given = _position_of(members, iterate, start)
            moments.add(torch.cat([given, start[0, members.site_count :]]))
        with seeded(seed):
            self._result = self._posterior(members, moments, start, buffers)
        return self._result

    def posterior(self) -> Posterior:
        """Return the result of the last call of `fit` or `from_iterates`.

        Returns:
            The `Posterior`.

        Raises:
            RuntimeError: If there has been no such call, or the last fit did not reach its end.
        """
        if self._result is None:
            raise NotFittedError("This SWAG has not been fitted to its end; call fit first.")
        return self._result

    def _members(
        self,
        data: Sequence[Any],
        kwargs: Mapping[str, Any],
        batching: Batching,
        state: ModelState | None,
    ) -> Members:
        members = super()._members(data, kwargs, batching, state)
        members.potential.structure.require_continuous("SWAG")
        self._may_shrink_batch = batching.size is None and not holds_loader(data)
        return members

    def _batching(self, asked: Batching, data: Sequence[Any]) -> Batching:
        return asked.always(_BATCH_SIZE)

    def _train(self, fit: Fit, members: Members, steps: int, rate: float) -> None:
        feed, self._result = members.potential.feed, None
        assert feed is not None
        start = self._start(fit, members, 1, True)
        if self._may_shrink_batch:  # the spread comes from the batches' noise
            feed.size = min(feed.size, max(feed.count // _BATCHES_IN_DATA, _SMALLEST_BATCH))
        parts = members, plain_gradient(members), Stream(feed, 1), start
        training = _TwoStages(self._name, fit, *parts, steps, rate)
        training.moments, training.swag = _Moments(start[0][0], self.rank), self
        driver = fit.attach(training)
        if training.first_of_sgd is None:
            driver.run(steps)
            training.begin_sgd(self.sgd_rate or _measured_rate(training, self.momentum))
        self.used_rate = training.sgd_rate
        fit.unwatched().run(len(training.rates))
        position, buffers = training.state.position, training.state.buffers
        self._result = self._posterior(members, training.moments, position, buffers)

    def _posterior(
        self, members: Members, moments: "_Moments", like: Tensor, buffers: Sequence[Tensor]
    ) -> Posterior:
        count, layout = members.site_count, members.potential.layout
        mean, scale, factor = (part.to(like) for part in moments.gaussian())
        gaussian = GaussianDraws(layout, mean[:count], scale[:count], factor[:count])
        if not batch_norm.layers_of(members):
            return members.posterior(members.values(mean[None], buffers), "swag", gaussian)
        positions = mean.repeat(self.num_samples, 1)
        positions[:, :count] = gaussian.flat_draws(self.num_samples, spawn_generator(like.device))
        refreshed = batch_norm.refreshed(members, positions, buffers)
        return members.posterior(members.values(positions, refreshed), "swag")


class _TwoStages(Training):
    """Adam and then SGD, whose velocity takes the place of Adam's mean."""

    saved: Names = ("moments", "first_of_sgd", "sgd_rate")

    swag: SWAG
    moments: "_Moments"
    first_of_sgd: int | None = None
    sgd_rate = 0.0

    def begin_sgd(self, rate: float) -> None:
        self.first_of_sgd, self.sgd_rate = self.steps_taken, rate
        self.state.mean.zero_()
        self.restored()

    def restored(self) -> None:
        if self.first_of_sgd is None or self.batches.feed is None:
            return
        self.variant, self.advice = "SGD", f"{self.advice} SGD ran at sgd_rate={self.sgd_rate:.3g}."
        # Within a shuffled epoch the batches' errors cancel, which would shrink the spread.
        self.batches.independent = True
        steps = self.first_of_sgd + self.swag.num_iterates * self.swag.collect_every
        self.rates = self.rates.new_full((steps,), self.sgd_rate / self.batches.feed.count)

    def update(self, state: DescentState, direction: Tensor, rate: Tensor) -> DescentState:
        if self.first_of_sgd is None:
            return super().update(state, direction, rate)
        moved, velocity = optimisers.sgd(
            state.position, direction, state.mean, rate, self.swag.momentum
        )
        return state._replace(position=moved, mean=velocity)

    def observe(self, first: int, states: States[DescentState]) -> Block:
        if self.first_of_sgd is not None:
            for done, state in enumerate(states, first - self.first_of_sgd + 1):
                if done % self.swag.collect_every == 0:
                    self.moments.add(state.position[0])
        return super().observe(first, states)


class _Moments(RunningMoments):
    saved: Names = ("_deviations",)

    def __init__(self, like: Tensor, rank: int) -> None:
        super().__init__(precise(like))
        self._deviations = like.new_zeros(rank, len(like))  # the last ones, in a ring

    def add(self, value: Tensor) -> None:
        super().add(precise(value))
        if rank := len(self._deviations):
            self._deviations[(self.count - 1) % rank] = (precise(value) - self.mean).to(value.dtype)

    def gaussian(self) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, the diagonal's root, and the factor."""
        if self.count < 2 or not self.squares.any():
            raise ValueError(
                f"SWAG needs two or more different iterates, and got {self.count} with no spread. "
                "Copy the tensors of a list of iterates, which training changes in place."
            )
        variance, held = self.squares / self.count, min(len(self._deviations), self.count)
        if not held:
            return self.mean, variance.sqrt(), variance.new_zeros(len(variance), 0)
        oldest_first = self._deviations[:held].roll(-self.count, 0)
        return self.mean, (variance / 2).sqrt(), oldest_first.T / math.sqrt(2 * (held - 1))


def _measured_rate(descent: Training, momentum: float) -> float:
    """The rate of Mandt et al. (2017), kept within a quarter of that at which SGD diverges.

    Their rate heats every direction. With more directions than the rows can fix it would drown
    the fit, so at most one for ten rows is counted.
    """
    members, position = descent.members, descent.state.position
    potential, rows = members.potential, members.potential.feed.count  # type: ignore[union-attr]

    def evaluate(at: Tensor, *batch: Tensor) -> Sequence[Tensor]:
        return descent.gradient(at, descent.state.buffers, batch)[:2]

    slopes = (evaluate(position, *potential.draw_batches((1,)))[1] for _ in range(_NOISE_BATCHES))
    noise = precise(torch.cat(list(slopes))).var(0).sum()
    directions = min(members.layout.size, max(rows / _ROWS_PER_DIRECTION, 1))
    curvature = StiffnessProbe(potential, evaluate, position)(position, Metric(), None).curvature
    return rows * min(
        float(2 * (1 - momentum) * directions / noise), (1 + momentum) / 2 / float(curvature)
    )


def _position_of(members: Members, iterate: Mapping[str, Any], like: Tensor) -> Tensor:
    layout = members.potential.layout
    if not isinstance(iterate, Mapping):
        raise ValueError(f"An iterate must be a dict of the latent sites; got {type(iterate)}.")
    # A state dict's running statistics are measured anew for each draw.
    kept = (name for name in iterate if not name.endswith(_STATISTICS))
    values = {name: as_tensor(iterate[name], name).detach().to(like) for name in kept}
    shapes = {name: value.shape for name, value in values.items()}
    for name in {**layout.shapes, **shapes}:
        if shapes.get(name) != layout.shapes.get(name):
            given, wanted = (
                tuple(s[name]) if name in s else "absent" for s in (shapes, layout.shapes)
            )
            raise ValueError(
                f"An iterate must be a dict of exactly the latent sites; {name!r} is {given} there "
                f"and {wanted} among those. Fix any noise scale that you do not train, and wrap "
                "the trained network to keep parameters that are not random."
            )
    position = layout.flatten(layout.unconstrain(values))
    if bad := layout.first_non_finite(position):
        raise ValueError(f"An iterate has a value of {bad!r} that is NaN or outside its support.")
    return position
