"""A layer's matrix normal, conditioned on pseudo inputs and outputs (Louizos and Welling 2016)."""

from dataclasses import dataclass

import torch
from torch import Tensor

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
    """W given W Ãᵀ = B̃ᵀ. With K = Ã U Ãᵀ = L Lᵀ, the inputs' covariance is U - GᵀG, G = L⁻¹ Ã U."""

    def __init__(self, layer: LayerGaussian, inputs: Tensor, outputs: Tensor) -> None:
        self._layer, self._inputs, self._outputs = layer, inputs, outputs
        cross = layer.inputs.times(inputs)
        # Pseudo inputs may grow nearly parallel, which single precision cannot factorise.
        kernel = cross.double() @ inputs.double().mT
        identity = torch.eye(kernel.shape[-1], dtype=kernel.dtype, device=kernel.device)
        root = torch.linalg.cholesky(kernel + JITTER * identity)
        self._whitening = torch.linalg.solve_triangular(root, identity, upper=False).to(inputs)
        self.explained = self._whitening @ cross

    def whitened_misfit(self) -> Tensor:
        """L⁻¹ (B̃ - Ã Mᵀ): how far the mean's outputs fall short of the pseudo outputs."""
        return self._whitening @ (self._outputs - self._layer.apply(self._inputs))

    def mean(self) -> Tensor:
        return self._layer.matrix + self.whitened_misfit().mT @ self.explained

    def move(self, matrix: Tensor, noise: Noise) -> Tensor:
        """Turn draws of the unconditioned matrix into conditioned ones (Matheron's rule)."""
        misfit, outputs = self._outputs - self._inputs @ matrix.mT, self._layer.outputs
        jitter = JITTER**0.5 * outputs.colour(noise((*misfit.shape[:-1], outputs.noise_size)))
        return matrix + (self._whitening @ (misfit + jitter)).mT @ self.explained
