"""SWAG: a Gaussian fitted to the iterates of SGD at a constant rate (Maddox et al. 2019).

    θ ~ N(mean, diag(v) / 2 + D Dᵀ / (2 (K - 1))),   or N(mean, diag(v)) without D

v is the iterates' variance, and D holds the last K of them, each less the mean until then. The
spread follows the rate, so it is the posterior's only by luck or by tuning.
"""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.calls import Model
from pyrobnn.core.data import as_tensor
from pyrobnn.core.randomness import seeded, spawn_generator
from pyrobnn.engine.program import CompileMode
from pyrobnn.ensembles import batch_norm
from pyrobnn.ensembles.batches import epochs_of
from pyrobnn.ensembles.descent import Descent, Fitter, plain_gradient
from pyrobnn.ensembles.members import Members
from pyrobnn.errors import NonFiniteError
from pyrobnn.kernels.stiffness import StiffnessProbe
from pyrobnn.posterior import Posterior
from pyrobnn.posterior.sources import GaussianDraws
from pyrobnn.preconditioners.metrics import Metric
from pyrobnn.primitives import sites
from pyrobnn.target.potential import Batching

_BATCH_SIZE, _SMALLEST_BATCH, _BATCHES_IN_DATA = 32, 4, 10
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_NOISE_BATCHES = 32
_ROWS_PER_DIRECTION = 10


class SWAG(Fitter):
    """`fit` finds a mode with Adam, and SGD then gives `num_iterates`, `collect_every` steps apart.

    `rank` is K, and 0 gives the diagonal form. `sgd_rate` and `momentum` are those of torch's SGD
    on the mean loss of a row; without a rate, one is measured. A batch is by default a tenth of
    the rows, from 4 to 32.
    A network with batch normalisation gets `num_samples` stored draws, each with statistics of
    its own. `init` and `compile` are as in `Ensemble`.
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
        init: Any = None,
        compile: CompileMode = "auto",
    ) -> None:
        super().__init__(model, init, compile)
        self.rank = checks.count("rank", rank, minimum=0)
        if rank == 1:
            raise ValueError("rank must be 0, for the diagonal form, or at least 2; got 1.")
        self.sgd_rate = None if sgd_rate is None else checks.positive("sgd_rate", sgd_rate)
        self.momentum = 0.0 if momentum == 0 else checks.fraction("momentum", momentum)
        self.num_iterates = checks.count("num_iterates", num_iterates, minimum=2)
        self.collect_every = checks.count("collect_every", collect_every)
        self.num_samples = checks.count("num_samples", num_samples)
        self.used_rate: float | None = None  # of the last fit's SGD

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
            members = self._members(data, kwargs, None, batch_args, data_plate)
            start, buffers = members.start("network", 1, True, False)
        moments = _Moments(self.rank)
        for iterate in iterates:
            given = _position_of(members, iterate, start)
            moments.add(torch.cat([given, start[0, members.site_count :]]))
        with seeded(seed):
            return self._posterior(members, moments, start, buffers)

    def _members(self, *arguments: Any) -> Members:
        members = super()._members(*arguments)
        members.potential.structure.require_continuous("SWAG")
        return members

    def _batching(self, asked: Batching, has_loader: bool) -> Batching:
        self._may_shrink_batch = asked.size is None and not has_loader
        return asked.always(_BATCH_SIZE)

    def _train(self, members: Members, steps: int, rate: float, progress: bool) -> Posterior:
        source, start = members.potential.batches, members.start(self.init, 1, True, self.compile)
        assert source is not None
        if self._may_shrink_batch:  # the spread comes from the batches' noise
            source.size = min(source.size, max(source.count // _BATCHES_IN_DATA, _SMALLEST_BATCH))
        descent = self._descent = Descent(self, members, start, plain_gradient(members), progress)
        descent.adam(epochs_of(source, 1), steps, rate)
        self.used_rate = self.sgd_rate or _measured_rate(descent, self.momentum)

        def sgd(position: Tensor, slope: Tensor, size: Tensor, velocity: Tensor) -> Any:
            velocity = self.momentum * velocity + slope
            return position - size * velocity, velocity

        # Within a shuffled epoch the batches' errors cancel, which would shrink the spread.
        batches = (source.draw((1,), None) for _ in itertools.count())
        sizes = torch.full((self.num_iterates * self.collect_every,), self.used_rate / source.count)
        moments = _Moments(self.rank)
        try:
            for done in descent.steps(sgd, 1, sizes, batches):
                if done % self.collect_every == 0:
                    moments.add(descent.positions[0])
        except NonFiniteError as error:
            error.args = (f"{error} SGD ran at sgd_rate={self.used_rate:.3g}.",)
            raise
        return self._posterior(members, moments, descent.positions, descent.buffers)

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


class _Moments:
    """By Welford's updates in float64: the mean square less the squared mean would cancel."""

    def __init__(self, rank: int) -> None:
        self._count = 0
        self._mean: Any = 0.0
        self._squares: Any = 0.0
        self._deviations: deque[Tensor] = deque(maxlen=rank)

    def add(self, iterate: Tensor) -> None:
        self._count += 1
        before = iterate.double() - self._mean
        self._mean = self._mean + before / self._count
        after = iterate.double() - self._mean
        self._squares = self._squares + before * after
        self._deviations.append(after.to(iterate))

    def gaussian(self) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, the diagonal's root, and the factor."""
        if self._count < 2 or not self._squares.any():
            raise ValueError(
                f"SWAG needs two or more different iterates, and got {self._count} with no spread. "
                "Copy the tensors of a list of iterates, which training changes in place."
            )
        variance, held = self._squares / self._count, len(self._deviations)
        if not held:
            return self._mean, variance.sqrt(), variance.new_zeros(len(variance), 0)
        factor = torch.stack(list(self._deviations), 1) / math.sqrt(2 * (held - 1))
        return self._mean, (variance / 2).sqrt(), factor


def _measured_rate(descent: Descent, momentum: float) -> float:
    """The rate of Mandt et al. (2017), kept within a quarter of that at which SGD diverges.

    Their rate heats every direction. With more directions than the rows can fix it would drown
    the fit, so at most one for ten rows is counted.
    """
    members, position = descent.members, descent.positions
    potential, rows = members.potential, members.potential.batches.count  # type: ignore[union-attr]

    def evaluate(at: Tensor, *batch: Tensor) -> tuple[Tensor, ...]:
        return descent.gradient(at, descent.buffers, batch)[:2]

    slopes = (evaluate(position, *potential.draw_batches((1,)))[1] for _ in range(_NOISE_BATCHES))
    noise = torch.cat(list(slopes)).double().var(0).sum()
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
