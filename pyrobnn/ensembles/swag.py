"""SWAG: a Gaussian fitted to the iterates of SGD at a constant rate (Maddox et al. 2019).

    θ ~ N(mean, diag(v) / 2 + D Dᵀ / (2 (K - 1))),   or N(mean, diag(v)) without D

v is the iterates' variance, and D holds the last K of them, each less the mean until then. The
spread follows the rate, so it is the posterior's only by luck or by tuning.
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
    """`fit` finds a mode with Adam, and SGD then gives `num_iterates`, `collect_every` steps apart.

    `rank` is K, and 0 gives the diagonal form. `sgd_rate` and `momentum` are those of torch's SGD
    on the mean loss of a row; without a rate, one is measured. A batch is by default a tenth of
    the rows, from 4 to 32.
    A network with batch normalisation gets `num_samples` stored draws, each with statistics of
    its own. `init`, `compile` and `split="data"` are as in `Ensemble`. The validation, patience
    and callbacks of `fit` apply to the search for the mode.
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
        """The posterior of iterates from a loop of your own, each a dict from site to value.

        They are read one at a time, so a generator may train between them.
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
        """What `fit` or `from_iterates` returned last."""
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
