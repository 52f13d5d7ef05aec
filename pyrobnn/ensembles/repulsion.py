"""Repulsion between the members of an ensemble (Liu and Wang 2016; D'Angelo and Fortuin 2021).

Let x_i be member i of n, p the posterior, k_ij = exp(-‖x_i - x_j‖² / h) the kernel with bandwidth
h, and R_i = Σ_j ∇_i k_ij. Member i moves along

    SVGD        (Σ_j k_ij ∇ log p(x_j) - R_i) / n
    repulsive   ∇ log p(x_i) - ŝ_i

where ŝ estimates the gradient of the log of the members' own density. Both reach the posterior only
as n grows.
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from pyrobnn.core import checks

_ESTIMATORS = ("kde", "sge", "ssge")
_NAMES = ("svgd", *_ESTIMATORS, *(f"function_{name}" for name in _ESTIMATORS))
_SMALLEST_BANDWIDTH = 1e-12  # for members that coincide


@dataclass(frozen=True)
class Repulsion:
    """The settings of the force that keeps the members of an `Ensemble` apart.

    Members a and b are compared by the kernel exp(-‖a - b‖² / h), where h is the bandwidth. The
    methods are SVGD (Liu and Wang 2016) and the repulsive ensembles of D'Angelo and Fortuin (2021).

    Args:
        method: "svgd" for Stein variational gradient descent, or the way in which a repulsive
            ensemble estimates the gradient of its members' log density. "kde", the default, is a
            kernel density estimate, "sge" is the Stein gradient estimator, and "ssge" is the
            spectral Stein gradient estimator.
        space: What the kernel compares. "weight", the default, compares the values of the latent
            sites. "function" compares the networks' outputs on the training batch, and needs a
            `BNN` or a `BayesianNet`.
        bandwidth: The kernel's h. None, the default, uses the median squared distance between two
            members, divided by log(number of members + 1).
        ridge: The number η that "sge" and "ssge" add to the diagonal of the kernel matrix before
            they invert it, by default 0.01.
        num_prior_draws: In function space, replace the prior of the weights by an estimate of the
            prior of the outputs, made from this many networks, as the paper does. The estimate has
            almost no effect once a batch has ten outputs or more. None, the default, keeps the
            prior of the weights.

    Raises:
        ValueError: If "svgd" is combined with function space, or `num_prior_draws` with weight
            space.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.randn(20, 2), torch.randn(20)
        >>> model = pyrobnn.BNN(pyrobnn.models.MLP(2, [4], 1))
        >>> ensemble = pyrobnn.Ensemble(model, 4, repulsion=pyrobnn.Repulsion("sge", ridge=0.1))
        >>> ensemble.fit(x, y, num_steps=5, progress=False).predict(x).num_samples
        4
    """

    method: Literal["svgd", "kde", "sge", "ssge"] = "kde"
    space: Literal["weight", "function"] = "weight"
    bandwidth: float | None = None
    ridge: float = 0.01
    num_prior_draws: int | None = None

    def __post_init__(self) -> None:
        checks.one_of("method", self.method, ("svgd", *_ESTIMATORS))
        checks.one_of("space", self.space, ("weight", "function"))
        if self.bandwidth is not None:
            checks.positive("bandwidth", self.bandwidth)
        checks.positive("ridge", self.ridge)
        if self.num_prior_draws is not None:
            checks.count("num_prior_draws", self.num_prior_draws, minimum=2)
            if self.space != "function":
                raise ValueError("num_prior_draws is for space='function'.")
        if (self.method, self.space) == ("svgd", "function"):
            raise ValueError(f"SVGD works in weight space; in function space use {_ESTIMATORS}.")

    def direction(self, points: Tensor, gradients: Tensor) -> Tensor:
        """What replaces the `gradients` of -log p at `points`, one row for each member."""
        if self.method != "svgd":
            return gradients + self.score(points)
        kernel = _Kernel(points, self.bandwidth)
        return (kernel.matrix @ gradients + kernel.slopes) / len(points)

    def score(self, points: Tensor) -> Tensor:
        """ŝ at each of the `points`."""
        kernel = _Kernel(points, self.bandwidth)
        if self.method == "kde":
            return kernel.slopes / kernel.matrix.sum(1, keepdim=True)
        inverse = kernel.inverse(self.ridge)
        # With every eigenpair kept, SSGE's sum over them is K (K + ηI)⁻² R.
        mixing = inverse if self.method == "sge" else kernel.matrix @ inverse @ inverse
        return mixing @ kernel.slopes

    def prior_score(self, draws: Tensor, points: Tensor) -> Tensor:
        """SSGE's estimate of the score of the density of `draws`, at other `points`."""
        kernel = _Kernel(draws, None)
        inverse = kernel.inverse(self.ridge)
        return kernel.at(points) @ inverse @ inverse @ kernel.slopes


def as_repulsion(given: str | Repulsion | None) -> Repulsion | None:
    checks.instance("repulsion", given)
    if isinstance(given, Repulsion | None):
        return given
    space, _, method = checks.one_of("repulsion", given, _NAMES).rpartition("_")
    return Repulsion(method, space or "weight")


class _Kernel:
    def __init__(self, points: Tensor, bandwidth: float | None) -> None:
        self._centre = points.mean(0)  # distances come from products, which cancel less about it
        self._points = points - self._centre
        count = len(points)
        self._identity = torch.eye(count, dtype=points.dtype, device=points.device)
        distances = self._distances(self._points) * (1 - self._identity)
        self._bandwidth: Tensor | float = bandwidth or 1.0
        if bandwidth is None and count > 1:
            # After the zeros of the diagonal each pair comes twice, which leaves the median as is.
            middle = (count**2 + count) // 2
            median = distances.flatten().sort().values[middle - 1 : middle + 1].mean()
            self._bandwidth = (median / math.log(count + 1)).clamp(min=_SMALLEST_BANDWIDTH)
        self.matrix = (-distances / self._bandwidth).exp()
        laplacian = self._identity * self.matrix.sum(1) - self.matrix
        self.slopes = (-2 / self._bandwidth * laplacian) @ self._points  # R

    def _distances(self, centred: Tensor) -> Tensor:
        lengths = centred.square().sum(1, keepdim=True) + self._points.square().sum(1)
        return (lengths - 2 * centred @ self._points.T).clamp(min=0)

    def at(self, others: Tensor) -> Tensor:
        return (-self._distances(others - self._centre) / self._bandwidth).exp()

    def inverse(self, ridge: float) -> Tensor:
        inverse: Tensor = torch.linalg.inv_ex(self.matrix + ridge * self._identity).inverse
        return inverse
