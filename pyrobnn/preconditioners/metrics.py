"""The live state of a preconditioner Q = R Rᵀ, for each chain.

Kernels work in whitened coordinates: a step v moves the position by R v, and the force is Rᵀ∇U.
Momenta are then standard normal, and need no rescaling when R changes.

R is fitted to gradients from warm-up. Their second moment is T times the mean Hessian plus the
minibatch noise, which is just what limits a step, so Q is an estimate of its inverse.
"""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from pyrobnn.core.devices import precise
from pyrobnn.core.snapshot import Names, Resumable
from pyrobnn.target.layout import Layout
from pyrobnn.target.potential import Potential

_LARGEST_CHANGE = 10.0  # of a scale in one fit
_LEAST_SHRINKAGE = 1e-3
LARGEST_FACTOR = 4096


class Frame(Protocol):
    """A preconditioner at one position."""

    stretch: Tensor | float  # the part of R that depends on the position

    def move(self, step: Tensor) -> Tensor: ...

    def force(self, gradient: Tensor, correction: Tensor | None = None) -> Tensor:
        """Rᵀ gradient, less `correction` times the divergence of R."""


class Metric(Resumable):
    """The identity."""

    adapts = False
    stretch: Tensor | float = 1.0
    scale: Tensor | float = 1.0  # the diagonal part of R

    def at(self, position: Tensor) -> Frame:
        return self

    def move(self, step: Tensor) -> Tensor:
        return step

    def force(self, gradient: Tensor, correction: Tensor | None = None) -> Tensor:
        return gradient

    def fit(self, gradients: Tensor, floor: Tensor | float = 0.0) -> None:
        """From (chains, samples, size), taking no root mean square as less than `floor`.

        Tensors change in place, since a graph holds them.
        """


class DiagonalMetric(Metric):
    """R = diag(scale) W, where subclasses make W a symmetric matrix that undoes correlations."""

    saved: Names = ("scale",)
    scale: Tensor

    def __init__(self, like: Tensor, adapts: bool = True) -> None:
        self.scale, self.adapts = torch.ones_like(like), adapts

    def move(self, step: Tensor) -> Tensor:
        return self.scale * self._decorrelate(step)

    def force(self, gradient: Tensor, correction: Tensor | None = None) -> Tensor:
        return self._decorrelate(self.scale * gradient)

    def fit(self, gradients: Tensor, floor: Tensor | float = 0.0) -> None:
        gradients = precise(gradients).nan_to_num(0, 0, 0)
        own = gradients.square().mean(1).sqrt()
        spread = own.clamp(min=floor)
        # A short window can miss a coordinate's gradient by chance, and a flat one has none.
        scale = precise(self.scale)
        change = -(spread * scale).clamp(min=1e-300).log()
        change = (change - change.median(-1, keepdim=True).values).exp()
        log_scale = (scale * change.clamp(1 / _LARGEST_CHANGE, _LARGEST_CHANGE)).log()
        self.scale.copy_((log_scale - log_scale.mean(-1, keepdim=True)).exp())
        self._fit_correlations(gradients / own.clamp(min=1e-150)[:, None], spread)

    def _decorrelate(self, vectors: Tensor) -> Tensor:
        return vectors

    def _fit_correlations(self, standardised: Tensor, spread: Tensor) -> None:
        return


def _shrunk(eigenvalues: Tensor, samples: int, size: int) -> Tensor:
    """Of a correlation matrix, drawn towards one where samples are few for its size."""
    weight = max(size / (size + samples), _LEAST_SHRINKAGE)
    return (1 - weight) * eigenvalues + weight


def _whitener(samples: Tensor) -> Tensor:
    """The inverse root of the correlation along the last axis of (chains, samples, ..., size)."""
    count, size, rows = samples.shape[1], samples.shape[-1], samples.flatten(1, -2)
    values, vectors = torch.linalg.eigh(rows.mT @ rows / rows.shape[1])
    whitener: Tensor = vectors * _shrunk(values, count, size).rsqrt()[:, None] @ vectors.mT
    return whitener


def _identities(like: Tensor, size: int) -> Tensor:
    return torch.diag_embed(like.new_ones(len(like), size))


class LowRankMetric(DiagonalMetric):
    """Flattens the stiffest directions to the level of the next."""

    saved: Names = ("directions", "gains")

    def __init__(self, like: Tensor, rank: int) -> None:
        super().__init__(like)
        chains, size = like.shape
        self.directions = like.new_zeros(chains, max(min(rank, size - 1), 1), size)
        self.gains = like.new_zeros(self.directions.shape[:2])

    def _decorrelate(self, vectors: Tensor) -> Tensor:
        along = (self.directions * vectors[:, None]).sum(-1) * self.gains
        return vectors + (along[..., None] * self.directions).sum(1)

    def _fit_correlations(self, standardised: Tensor, spread: Tensor) -> None:
        _, count, size = standardised.shape
        _, singular, directions = torch.linalg.svd(standardised, full_matrices=False)
        values = _shrunk(singular.square() / count, count, size)
        rank = min(self.gains.shape[1], values.shape[1] - 1)
        self.gains.zero_()[:, :rank] = (values[:, rank, None] / values[:, :rank]).sqrt() - 1
        self.directions[:, :rank] = directions[:, :rank]


class BlockMetric(DiagonalMetric):
    """Dense among the coordinates at `index`."""

    saved: Names = ("whitener",)

    def __init__(self, like: Tensor, index: Tensor, adapts: bool = True) -> None:
        super().__init__(like, adapts)
        self._index, self.whitener = index, _identities(like, len(index))

    def _decorrelate(self, vectors: Tensor) -> Tensor:
        block = (self.whitener * vectors.index_select(1, self._index)[:, None]).sum(-1)
        return vectors.index_copy(1, self._index, block)

    def _fit_correlations(self, standardised: Tensor, spread: Tensor) -> None:
        self.whitener.copy_(_whitener(standardised[..., self._index.cpu()]))


class KroneckerMetric(DiagonalMetric):
    """For each matrix or filter bank, one factor among its outputs and one among its inputs."""

    saved: Names = ("factors",)

    def __init__(self, like: Tensor, layout: Layout) -> None:
        super().__init__(like)
        self._layout = layout
        self._names = [name for name, shape in layout.free_shapes.items() if len(shape) > 1]
        shapes = (layout.free_shapes[name] for name in self._names)
        self.factors = [
            [_identities(like, side) for side in (shape[0], shape[1:].numel())] for shape in shapes
        ]

    def _decorrelate(self, vectors: Tensor) -> Tensor:
        parts = self._layout.split(vectors)
        for name, (rows, columns) in zip(self._names, self.factors, strict=True):
            parts[name] = (rows @ parts[name].flatten(2) @ columns).reshape(parts[name].shape)
        return self._layout.flatten(parts)

    def _fit_correlations(self, standardised: Tensor, spread: Tensor) -> None:
        parts = self._layout.split(standardised)
        for name, (rows, columns) in zip(self._names, self.factors, strict=True):
            matrices = parts[name].flatten(3)
            rows.copy_(_whitener(matrices.mT))
            columns.copy_(_whitener(matrices))


class PositionMetric(DiagonalMetric):
    """R(θ) = diag(scale * stretch(θ))."""

    def __init__(self, like: Tensor, stretch: Callable[[Tensor], Tensor], adapts: bool) -> None:
        super().__init__(like, adapts)
        self._stretch_at = stretch

    def at(self, position: Tensor) -> Frame:
        return _LocalFrame(self.scale, self._stretch_at, position)


class GradientMetric(PositionMetric):
    """Q ∝ (v + g(θ)²)^(-1/2) / √v, for the mean square gradient v of warm-up.

    g is the gradient on one batch that never changes, which makes Q a function of θ alone.
    """

    saved: Names = ("_sensitivity", "_batches")

    def __init__(self, like: Tensor, potential: Potential) -> None:
        super().__init__(like, self._stretch, adapts=True)
        self._potential, self._batches = potential, potential.draw_batches((len(like),))
        self._sensitivity = torch.zeros_like(like)

    def _stretch(self, position: Tensor) -> Tensor:
        value = self._potential.value(position, *self._batches).sum()
        (gradient,) = torch.autograd.grad(value, position, create_graph=True)
        return (1 + (self._sensitivity * gradient).square()).rsqrt().sqrt()

    def _fit_correlations(self, standardised: Tensor, spread: Tensor) -> None:
        scale = precise(self.scale)
        typical = (spread * scale).median(-1, keepdim=True).values / scale
        self._sensitivity.copy_(spread.maximum(typical).reciprocal().nan_to_num(0, 0, 0))


class _LocalFrame:
    def __init__(self, scale: Tensor, stretch: Callable[[Tensor], Tensor], position: Tensor):
        self._scale, self._position = scale, position.detach().requires_grad_()
        with torch.enable_grad():
            self._tracked = stretch(self._position)
        self.stretch: Tensor | float = self._tracked.detach()

    def move(self, step: Tensor) -> Tensor:
        return self._scale * self.stretch * step

    def force(self, gradient: Tensor, correction: Tensor | None = None) -> Tensor:
        force = self.stretch * gradient
        if correction is not None and self._tracked.requires_grad:
            # Hutchinson's estimate of the Jacobian's diagonal; exact if the Jacobian is diagonal.
            signs = (torch.rand_like(gradient) < 0.5).to(gradient) * 2 - 1
            (product,) = torch.autograd.grad(
                self._tracked, self._position, signs, materialize_grads=True
            )
            force = force - correction * signs * product
        return self._scale * force
