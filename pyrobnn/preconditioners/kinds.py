"""The preconditioners that users choose from. Each stands for a positive definite matrix Q.

Fitted ones are set four times in warm-up and then frozen, so they add no bias. Their diagonal
factor has a geometric mean of one, so a given `step_size` stays the step of a typical coordinate.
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
    """A preconditioner that gives each unknown a step size of its own.

    Unknowns with large gradients get short steps. It is fitted to the gradients of warm-up, which
    must have at least 100 steps. The name `"diagonal"` stands for `Diagonal()`.

    Examples:
        >>> import torch, pyrobnn
        >>> from pyrobnn import kernels, preconditioners
        >>> model = pyrobnn.BNN(torch.nn.Linear(2, 1))
        >>> kernel = kernels.SGHMC(model, preconditioner=preconditioners.Diagonal())
        >>> pyrobnn.MCMC(kernel, 100, warmup_steps=1000).kernel.preconditioner
        Diagonal()
    """

    def metric(self, potential: Potential, start: Tensor) -> metrics.Metric:
        return metrics.DiagonalMetric(start)


@dataclass(frozen=True)
class LowRank(Preconditioner):
    """A diagonal preconditioner that also shortens the step along a few stiff directions.

    A direction is stiff if the posterior is much narrower along it than along the others. This
    helps where a few combinations of weights limit the step size of all. It is fitted to the
    gradients of warm-up, which must have at least 100 steps. The name `"low_rank"` stands for
    `LowRank()`.

    Args:
        rank: The number of directions, which are the stiffest that remain after the diagonal
            scaling. The default is 10.

    Raises:
        ValueError: If `rank` is not a positive whole number.

    Examples:
        >>> import torch, pyrobnn
        >>> from pyrobnn import kernels, preconditioners
        >>> model = pyrobnn.BNN(torch.nn.Linear(2, 1))
        >>> kernel = kernels.SGHMC(model, preconditioner=preconditioners.LowRank(rank=2))
        >>> pyrobnn.MCMC(kernel, 100, warmup_steps=1000).kernel.preconditioner
        LowRank(rank=2)
    """

    rank: int = 10

    def __post_init__(self) -> None:
        checks.count("rank", self.rank)

    def metric(self, potential: Potential, start: Tensor) -> metrics.Metric:
        return metrics.LowRankMetric(start, self.rank)


@dataclass(frozen=True)
class Kronecker(Preconditioner):
    """A diagonal preconditioner that also corrects for correlations within each layer.

    Each weight matrix or bank of filters gets one dense factor for its inputs and one for its
    outputs. A factor may have up to 4,096 rows. A run raises a `ValueError` if one would be larger,
    or if no site is a matrix. It is fitted to the gradients of warm-up, which must have at least
    100 steps. The name `"kronecker"` stands for `Kronecker()`.

    Examples:
        >>> import torch, pyrobnn
        >>> from pyrobnn import kernels, preconditioners
        >>> model = pyrobnn.BNN(torch.nn.Linear(2, 1))
        >>> kernel = kernels.SGHMC(model, preconditioner=preconditioners.Kronecker())
        >>> pyrobnn.MCMC(kernel, 100, warmup_steps=1000).kernel.preconditioner
        Kronecker()
    """

    def metric(self, potential: Potential, start: Tensor) -> metrics.Metric:
        shapes = {n: s for n, s in potential.layout.free_shapes.items() if len(s) > 1}
        if not shapes:
            raise ValueError("The Kronecker preconditioner needs a site that is a matrix.")
        for name, shape in shapes.items():
            _check_size(f"A Kronecker factor of {name!r}", max(shape[0], shape[1:].numel()))
        return metrics.KroneckerMetric(start, potential.layout)


@dataclass(frozen=True)
class LastLayer(Preconditioner):
    """A preconditioner that is dense for one group of sites, and diagonal for all others.

    It corrects for all correlations within the group, which may have up to 4,096 entries. A run
    raises a `ValueError` if the group is larger or empty. It is fitted to the gradients of warm-up,
    which must have at least 100 steps. The name `"last_layer"` stands for `LastLayer()`.

    Args:
        sites: A glob pattern of the names of the sites in the group, or a list of patterns. The
            default, `None`, means the layer that the network defines last.

    Examples:
        >>> import torch, pyrobnn
        >>> from pyrobnn import kernels, preconditioners
        >>> model = pyrobnn.BNN(torch.nn.Linear(2, 1))
        >>> kernel = kernels.SGHMC(model, preconditioner=preconditioners.LastLayer("weight"))
        >>> pyrobnn.MCMC(kernel, 100, warmup_steps=1000).kernel.preconditioner
        LastLayer(sites='weight')
    """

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
    """A diagonal preconditioner that changes with the position of the chain.

    It suits posteriors whose scale differs from one region to another. The kernel corrects for the
    change, so that its target stays the same (Ma et al. 2015). It works with `SGLD`, `SGHMC`,
    `MALA` and `GGMC(metropolis=False)`. The name `"riemannian"` stands for `Riemannian()`.

    Args:
        function: A function from a dict of the sites' unconstrained values to a dict of the
            positive diagonal entries for those sites. Sites that it leaves out get 1. With `None`,
            the default, a fitted diagonal shrinks wherever the gradient is unusually steep. That
            default needs at least 100 warm-up steps and a smooth model that is not random, and it
            adds a second derivative to each step.

    Examples:
        >>> import torch, pyrobnn
        >>> model = pyrobnn.BNN(torch.nn.Linear(2, 1))
        >>> local = pyrobnn.preconditioners.Riemannian(lambda z: {"bias": 1 / (1 + z["bias"] ** 2)})
        >>> mcmc = pyrobnn.MCMC(pyrobnn.kernels.MALA(model, 1e-3, preconditioner=local), 3)
        >>> mcmc.run(torch.randn(20, 2), torch.randn(20), progress=False).last_state["bias"].shape
        torch.Size([1, 1])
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
    """A preconditioner that you supply, such as an estimate of the posterior's covariance.

    It is used as it is, and needs no warm-up.

    Args:
        matrix: A symmetric, positive definite matrix of shape (D, D), or its diagonal, of shape
            (D,). Its D rows are the unconstrained values of the sites that the kernel moves,
            flattened and joined in the model's order.

    Raises:
        ValueError: If `matrix` is not finite. A run raises it if the shape is wrong, or if the
            matrix is not symmetric and positive definite.

    Examples:
        >>> import torch, pyrobnn
        >>> model = pyrobnn.BNN(torch.nn.Linear(2, 1))  # two weights, a bias and the noise's scale
        >>> scales = pyrobnn.preconditioners.Fixed([1.0, 1.0, 2.0, 0.5])
        >>> mcmc = pyrobnn.MCMC(pyrobnn.kernels.MALA(model, 1e-3, preconditioner=scales), 3)
        >>> mcmc.run(torch.randn(20, 2), torch.randn(20), progress=False).last_state["bias"].shape
        torch.Size([1, 1])
    """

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
