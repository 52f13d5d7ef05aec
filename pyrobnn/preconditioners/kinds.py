"""Preconditioners Q, which give each direction a step of its own. See docs/explanation/samplers.md.

Fitted ones are set a few times in warm-up and then frozen, so they add no bias. Their diagonal has
a geometric mean of one, so a given `step_size` stays the step of a typical coordinate.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyrobnn.core import checks, data
from pyrobnn.core.devices import precise
from pyrobnn.engine.batching import Mapper
from pyrobnn.preconditioners import metrics
from pyrobnn.target.potential import Potential
from pyrobnn.target.site_choice import last_layer, matching


class Preconditioner(ABC):
    @abstractmethod
    def metric(self, potential: Potential, start: Tensor) -> metrics.Metric: ...


@dataclass(frozen=True)
class Diagonal(Preconditioner):
    """One scale for each coordinate."""

    def metric(self, potential: Potential, start: Tensor) -> metrics.Metric:
        return metrics.DiagonalMetric(start)


@dataclass(frozen=True)
class LowRank(Preconditioner):
    """Diagonal, with shorter steps along the `rank` stiffest directions that remain."""

    rank: int = 10

    def __post_init__(self) -> None:
        checks.count("rank", self.rank)

    def metric(self, potential: Potential, start: Tensor) -> metrics.Metric:
        return metrics.LowRankMetric(start, self.rank)


@dataclass(frozen=True)
class Kronecker(Preconditioner):
    """Diagonal, with the correlations among each layer's inputs and among its outputs."""

    def metric(self, potential: Potential, start: Tensor) -> metrics.Metric:
        shapes = {n: s for n, s in potential.layout.free_shapes.items() if len(s) > 1}
        if not shapes:
            raise ValueError("The Kronecker preconditioner needs a site that is a matrix.")
        for name, shape in shapes.items():
            _check_size(f"A Kronecker factor of {name!r}", max(shape[0], shape[1:].numel()))
        return metrics.KroneckerMetric(start, potential.layout)


@dataclass(frozen=True)
class LastLayer(Preconditioner):
    """Dense among the last layer's weights, or the `sites` that match, and diagonal elsewhere."""

    sites: str | Sequence[str] | None = None

    def metric(self, potential: Potential, start: Tensor) -> metrics.Metric:
        layout = potential.layout
        names = (
            last_layer(potential) if self.sites is None else matching(self.sites, layout, "sites")
        )
        if not names:
            raise ValueError(
                "The kernel moves no last layer of a network; name the dense block with "
                f"LastLayer(sites=...), from {list(layout.shapes)}."
            )
        index = layout.positions(names, start.device)
        _check_size(f"The dense block of {names}", len(index))
        return metrics.BlockMetric(start, index)


@dataclass(frozen=True)
class Riemannian(Preconditioner):
    """A diagonal Q(θ), with the drift T ∇·Q that keeps the target (Ma et al. 2015).

    `function` maps a dict of the sites' unconstrained values to a dict of positive entries of Q;
    sites that it leaves out get one. By default Q shrinks where the gradient is unusually steep.
    """

    function: Callable[[dict[str, Tensor]], Mapping[str, Tensor]] | None = None

    def metric(self, potential: Potential, start: Tensor) -> metrics.Metric:
        function, layout, mapper = self.function, potential.layout, Mapper()
        if function is None:
            if potential.is_random:
                raise ValueError(
                    "The default Riemannian preconditioner must be a function of the position, but "
                    "this model's gradient is random. Give it a function, or use 'diagonal'."
                )
            return metrics.GradientMetric(start, potential)

        def diagonal(position: Tensor) -> Tensor:
            free = layout.split(position)
            given = function(dict(free))
            if not isinstance(given, Mapping) or given.keys() - free.keys():
                raise ValueError(
                    f"Riemannian's function must give a dict with keys of {list(free)}."
                )
            return layout.flatten(
                {n: given.get(n, 1.0) * torch.ones_like(v) for n, v in free.items()}
            )

        if not (mapper(diagonal, start) > 0).all():
            raise ValueError("Riemannian's function must give positive values.")
        return metrics.PositionMetric(start, lambda at: mapper(diagonal, at).sqrt(), adapts=False)


@dataclass(frozen=True, eq=False)
class Fixed(Preconditioner):
    """Your own Q, as a matrix or its diagonal, over the unconstrained sites flattened in order."""

    matrix: Any

    def __post_init__(self) -> None:
        object.__setattr__(self, "matrix", precise(data.as_tensor(self.matrix, "matrix").detach()))
        data.check_values(self.matrix, "matrix")

    def metric(self, potential: Potential, start: Tensor) -> metrics.Metric:
        matrix, size = self.matrix, potential.layout.size
        if matrix.shape not in ((size,), (size, size)):
            raise ValueError(
                f"Fixed needs shape ({size},) or ({size}, {size}), for the sites "
                f"{list(potential.layout.shapes)}; got {tuple(matrix.shape)}."
            )
        spread = (matrix if matrix.dim() == 1 else matrix.diagonal()).sqrt()
        is_valid, metric = (spread > 0).all(), metrics.DiagonalMetric(start, adapts=False)
        if is_valid and matrix.dim() == 2:
            correlation = matrix / spread / spread[:, None]
            values, vectors = torch.linalg.eigh(correlation)
            is_valid = values[0] > 0 and torch.allclose(correlation, correlation.T, atol=1e-4)
            metric = metrics.BlockMetric(start, torch.arange(size, device=start.device), False)
            metric.whitener.copy_(vectors * values.sqrt() @ vectors.T)
        if not is_valid:
            raise ValueError("Fixed needs a symmetric, positive definite matrix.")
        metric.scale.copy_(spread)
        return metric


def _check_size(subject: str, size: int) -> None:
    if size > metrics.LARGEST_FACTOR:
        raise ValueError(
            f"{subject} would be {size:,} x {size:,}; the limit is {metrics.LARGEST_FACTOR:,}. Use "
            "the 'low_rank' or 'diagonal' preconditioner."
        )


_BY_NAME: dict[str, Preconditioner] = {
    "diagonal": Diagonal(),
    "low_rank": LowRank(),
    "kronecker": Kronecker(),
    "last_layer": LastLayer(),
    "riemannian": Riemannian(),
}


def as_preconditioner(given: Any) -> Preconditioner | None:
    if given is None or isinstance(given, Preconditioner):
        return given
    if not isinstance(given, str) or given not in _BY_NAME:
        raise ValueError(
            f"preconditioner must be None, one of {list(_BY_NAME)}, or an object from "
            f"pyrobnn.preconditioners; got {given!r}."
        )
    return _BY_NAME[given]
