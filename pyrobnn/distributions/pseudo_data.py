"""A layer's matrix normal, conditioned on pseudo inputs and outputs (Louizos and Welling 2016)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pyrobnn.core.devices import widened
from pyrobnn.distributions.matrix_normal import LayerGaussian, Noise

# The pseudo outputs count as observed with this share of the outputs' covariance as noise.
JITTER = 1e-6


@dataclass(frozen=True)
class PseudoData:
    """Each entry is multiplied by 1 + deviation ξ on every pass."""

    inputs: Tensor  # (points, the layer's inputs and its bias)
    outputs: Tensor  # (points, the layer's outputs)
    input_deviation: Tensor
    output_deviation: Tensor

    def noisy(self, noise: Noise, draws: tuple[int, ...] = ()) -> tuple[Tensor, Tensor]:
        return (
            self.inputs * (1 + self.input_deviation * noise((*draws, *self.inputs.shape))),
            self.outputs * (1 + self.output_deviation * noise((*draws, *self.outputs.shape))),
        )


class Conditioned:
    """W given W Ãᵀ = B̃ᵀ. `cross` is Ã U, and the kernel is K = Ã U Ãᵀ.

    Pseudo inputs may grow nearly parallel, so whatever meets K⁻¹ is in double precision.
    """

    def __init__(self, layer: LayerGaussian, inputs: Tensor, outputs: Tensor) -> None:
        self._layer, self._inputs, self._outputs = layer, inputs, outputs
        self.cross = layer.inputs.times(inputs)
        kernel = widened(self.cross) @ widened(inputs).mT
        identity = torch.eye(kernel.shape[-1], dtype=kernel.dtype, device=kernel.device)
        root = torch.linalg.cholesky(kernel.detach() + JITTER * identity)
        half = torch.linalg.solve_triangular(root, identity, upper=False)
        inverse = half.mT @ half
        # The derivative of an inverse, at far less cost than that of the factorisation.
        self._inverse = inverse - inverse @ (kernel - kernel.detach()) @ inverse

    def solve(self, x: Tensor) -> Tensor:
        """x K⁻¹."""
        solved: Tensor = widened(x) @ self._inverse
        return solved

    def misfit(self) -> Tensor:
        """B̃ - Ã Mᵀ: how far the mean's outputs fall short of the pseudo outputs."""
        return self._outputs - self._layer.apply(self._inputs)

    def mean(self) -> Tensor:
        return self._layer.matrix + self._correction(self.misfit())

    def explained_variance(self) -> Tensor:
        """What conditioning takes from the diagonal of U."""
        return (self.solve(self.cross.mT) * self.cross.mT).sum(-1).to(self.cross)

    def move(self, matrix: Tensor, noise: Noise) -> Tensor:
        """Turn draws of the unconditioned matrix into conditioned ones (Matheron's rule)."""
        misfit, outputs = self._outputs - self._inputs @ matrix.mT, self._layer.outputs
        jitter = JITTER**0.5 * outputs.colour(noise((*misfit.shape[:-1], outputs.noise_size)))
        return matrix + self._correction(misfit + jitter)

    def _correction(self, misfit: Tensor) -> Tensor:
        return misfit.mT @ self.solve(self.cross.mT).mT.to(misfit)
