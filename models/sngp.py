"""The network of SNGP (Liu et al. 2020), with the noise head of Collier et al. (2021)."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from pyrobnn.core import checks
from pyrobnn.models.parameters import Head
from pyrobnn.models.spectral_norm import SpectralBound

_FIRST_NOISE_GAIN = 0.1


class RandomFeatures(nn.Module):
    """φ = √(2 / R) cos(W h / lengthscale + b), so that φ(h) · φ(h') tends to the RBF kernel.

    W is frozen, with orthogonal blocks (Yu et al. 2016).
    """

    def __init__(self, inputs: int, count: int, lengthscale: float) -> None:
        super().__init__()
        blocks = [
            nn.init.orthogonal_(torch.empty(min(inputs, count - start), inputs))
            for start in range(0, count, inputs)
        ]
        lengths = torch.randn(count, inputs).norm(dim=1, keepdim=True)
        self.frequencies: Tensor
        self.phases: Tensor
        self.register_buffer("frequencies", torch.cat(blocks) * lengths / lengthscale)
        self.register_buffer("phases", 2 * math.pi * torch.rand(count))

    def forward(self, hidden: Tensor) -> Tensor:
        angles = hidden @ self.frequencies.mT + self.phases
        return math.sqrt(2 / len(self.phases)) * angles.cos()


class SNGP(nn.Module):
    """A network whose uncertainty grows with the distance from the training data.

    The spectral-normalised neural Gaussian process (Liu et al. 2020) bounds the spectral norm of
    a backbone's weights, and ends in a Gaussian-process output layer, the head. It can also
    predict input-dependent noise (Collier et al. 2021; Fortuin et al. 2022). Fit it with
    `guides.AutoHetSNGP`.

    In a `BNN`, by default only `head.weight` is random, and the other parameters are learned. With
    random features the head's default prior is standard normal, which gives a Gaussian process of
    unit amplitude. `priors.Normal(a)` gives the amplitude a.

    Without noise, the output has the shape (rows, K), where K is `num_outputs`. With noise, each
    row holds K means, K raw noise scales and the flattened (K, `noise_rank`) loadings. That is the
    layout which `HeteroscedasticGaussian` and `HeteroscedasticCategorical` read.

    Args:
        backbone: Any `torch.nn.Module` whose output has the shape (rows, `num_features`).
        num_features: The width of the backbone's output.
        num_outputs: The number of targets or classes.
        noise_rank: The rank of the loadings V(x). The noise on the outputs at the input x has the
            covariance V(x) V(x)ᵀ + diag(d(x)²), where d(x) holds the noise scales. The default,
            0, predicts no noise at all.
        norm_bound: The bound on the spectral norm ‖W‖ of each weight matrix and filter W, 6 by
            default. A copy of the backbone uses W min(1, `norm_bound` / ‖W‖) in place of W, and
            updates the norm by one power iteration at each step. Residual blocks roughly preserve
            distances if the bound is below 1. A filter's norm is that of its convolution at
            stride one, on a grid four times as wide as the filter (ten times in one dimension).
            On a large image the true norm can be about 5% higher. `None` sets no bound.
        num_random_features: The number of orthogonal random Fourier features that approximate the
            radial basis function (RBF) kernel, 1024 by default. With 0, the head is an ordinary
            dense layer.
        lengthscale: The length scale of that kernel. `None` means √(`num_features` / 2).
        shared_loadings: Whether V(x) = diag(v(x)) V₀, with one learned matrix V₀ and a factor v(x)
            for each output. This needs fewer parameters when there are many classes. By default
            the network predicts every entry of V(x).

    Raises:
        TypeError: If `backbone` is not a `torch.nn.Module`.
        ValueError: If a number is out of range or, in a call, if the backbone's output does not
            have `num_features` columns.

    Examples:
        >>> import torch
        >>> from pyrobnn import models
        >>> backbone = models.MLP(2, [8, 8], None, residual=True)
        >>> net = models.SNGP(backbone, 8, num_outputs=3, noise_rank=2, num_random_features=32)
        >>> net(torch.randn(5, 2)).shape  # 3 means, 3 noise scales and 3 x 2 loadings
        torch.Size([5, 12])
    """

    def __init__(
        self,
        backbone: nn.Module,
        num_features: int,
        num_outputs: int,
        noise_rank: int = 0,
        *,
        norm_bound: float | None = 6.0,
        num_random_features: int = 1024,
        lengthscale: float | None = None,
        shared_loadings: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(backbone, nn.Module):
            raise TypeError(f"backbone must be a torch.nn.Module; got {type(backbone).__name__}.")
        self.num_features = checks.count("num_features", num_features)
        self.num_outputs = checks.count("num_outputs", num_outputs)
        self.noise_rank = checks.count("noise_rank", noise_rank, minimum=0)
        self.backbone = backbone
        if norm_bound is not None:
            self.backbone = SpectralBound(backbone, checks.positive("norm_bound", norm_bound))
        self.features: nn.Module = nn.Identity()
        count = checks.count("num_random_features", num_random_features, minimum=0)
        if count:
            length = math.sqrt(num_features / 2) if lengthscale is None else lengthscale
            self.features = RandomFeatures(
                num_features, count, checks.positive("lengthscale", length)
            )
        self.head = Head(count or num_features, num_outputs, of_random_features=bool(count))
        self.noise = (
            _Noise(num_features, num_outputs, noise_rank, shared_loadings) if noise_rank else None
        )
        if (like := next(backbone.parameters(), None)) is not None:
            self.to(like.device, like.dtype)

    @property
    def output_width(self) -> int:
        return self.num_outputs * (2 + self.noise_rank if self.noise_rank else 1)

    def forward(self, *inputs: Any, **keyword_inputs: Any) -> Tensor:
        hidden = self.backbone(*inputs, **keyword_inputs)
        if not isinstance(hidden, Tensor) or hidden.shape[1:][-1:] != (self.num_features,):
            found = tuple(hidden.shape) if isinstance(hidden, Tensor) else type(hidden).__name__
            raise ValueError(
                f"SNGP has num_features={self.num_features}, but its backbone gave {found}; it "
                "must give (rows, num_features)."
            )
        means: Tensor = self.head(self.features(hidden))
        return means if self.noise is None else torch.cat([means, self.noise(hidden)], dim=-1)


class _Noise(nn.Module):
    def __init__(self, features: int, outputs: int, rank: int, shared: bool) -> None:
        super().__init__()
        self.scales = nn.Linear(features, outputs)
        self.loadings = nn.Linear(features, outputs if shared else outputs * rank)
        self.matrix = nn.Parameter(torch.randn(outputs, rank) / rank**0.5) if shared else None
        with torch.no_grad():
            for parameter in (*self.scales.parameters(), *self.loadings.parameters()):
                parameter.mul_(_FIRST_NOISE_GAIN)

    def forward(self, hidden: Tensor) -> Tensor:
        loadings = self.loadings(hidden)
        if self.matrix is not None:
            loadings = (loadings.unsqueeze(-1) * self.matrix).flatten(-2)
        return torch.cat([self.scales(hidden), loadings], dim=-1)
