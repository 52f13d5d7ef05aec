"""Likelihoods whose noise depends on the input.

For K targets or classes the network gives K means, K raw scales, and perhaps (K, rank) loadings V,
flattened. The noise has the covariance V Vᵀ + diag(softplus(raw) + min_scale)².
"""

import math
from functools import lru_cache

import numpy as np
import pyro.distributions as dist
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import Distribution

from pyrobnn.core import checks
from pyrobnn.likelihoods.base import Likelihood


class Heteroscedastic(Likelihood):
    def __init__(self, min_scale: float, num_outputs: int | None) -> None:
        super().__init__()
        self.min_scale: Tensor
        floor = checks.positive("min_scale", min_scale, or_zero=True)
        self.register_buffer("min_scale", torch.tensor(floor, dtype=torch.float64))
        self.num_outputs = None if num_outputs is None else checks.count("num_outputs", num_outputs)

    def parts(self, output: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        width = output.shape[-1]
        if width % count or width < 2 * count:
            raise ValueError(
                f"{type(self).__name__} needs two outputs for each of {count} target(s), a mean "
                f"and a noise level, and then any loadings; the network has {width}. "
                "A models.SNGP gives them with noise_rank=1 or more."
            )
        mean, raw, loadings = output.split([count, count, width - 2 * count], dim=-1)
        scale = F.softplus(raw) + self.min_scale.to(raw)
        return mean, scale, loadings.unflatten(-1, (count, width // count - 2))


class HeteroscedasticGaussian(Heteroscedastic):
    """Real targets with Gaussian noise whose size depends on the input.

    For K targets, the network gives K means and then K raw scales. The noise has the standard
    deviations d = softplus(raw) + `min_scale`. For correlated noise, the network also gives a
    flattened (K, rank) matrix of loadings V, and the covariance is V Vᵀ + diag(d²).

    Args:
        min_scale: The lower limit of the noise's standard deviation, 0.001 by default.
        num_outputs: The number of targets, K, which is needed only if there are loadings. With
            `None`, K is half the number of outputs, unless the network is a `models.SNGP`, from
            which `BNN` takes K.

    Raises:
        ValueError: If an argument is out of range or, when the model runs, if the number of
            outputs does not fit this layout.

    Examples:
        >>> import torch, pyrobnn
        >>> noisy = pyrobnn.likelihoods.HeteroscedasticGaussian()
        >>> model = pyrobnn.BNN(torch.nn.Linear(4, 2), likelihood=noisy)  # a mean and a raw scale
        >>> model(torch.randn(5, 4)).shape
        torch.Size([5])
    """

    def __init__(self, min_scale: float = 1e-3, *, num_outputs: int | None = None) -> None:
        super().__init__(min_scale, num_outputs)

    def distribution(self, output: Tensor, **latents: Tensor) -> Distribution:
        count = self.num_outputs or math.ceil(output.shape[-1] / 2)
        mean, scale, loadings = self.parts(output, count)
        if loadings.shape[-1] and count > 1:
            return dist.LowRankMultivariateNormal(mean, loadings, scale.square())
        if loadings.shape[-1]:
            scale = (scale.square() + loadings.square().sum(-1)).sqrt()
        return dist.Normal(mean.squeeze(-1), scale.squeeze(-1))


class HeteroscedasticCategorical(Heteroscedastic):
    """Classification with label noise that depends on the input (Collier et al. 2021).

    The class probabilities are the average of softmax((mean + noise) / temperature) over draws of
    Gaussian noise, and the log-likelihood is the logarithm of that average. The draws are fresh in
    training mode, and a fixed quasi-random set in evaluation mode.

    For C classes, the network gives C mean logits, C raw scales and, optionally, a flattened
    (C, rank) matrix of loadings V. The noise has the covariance V Vᵀ + diag(d²), where
    d = softplus(raw) + `min_scale`. If the network gives only the C means, there is no noise.

    Args:
        temperature: The divisor of the logits, 1 by default. Tune it on held-out rows, because
            structured noise may help only at a low value.
        num_samples: The number of draws of the noise, 128 by default.
        min_scale: The lower limit of the noise's standard deviation, 0.001 by default.
        num_outputs: The number of classes, C. It may be `None` only if the network is a
            `models.SNGP`, from which `BNN` takes C.

    Raises:
        ValueError: If an argument is out of range or, when the model runs, if C is unknown or
            below two, or the number of outputs does not fit this layout.

    Examples:
        >>> import torch, pyrobnn
        >>> noisy = pyrobnn.likelihoods.HeteroscedasticCategorical(num_outputs=3)
        >>> model = pyrobnn.BNN(torch.nn.Linear(4, 6), likelihood=noisy)  # 3 means, 3 raw scales
        >>> model(torch.randn(5, 4)).shape
        torch.Size([5])
    """

    has_training_mode = True

    def __init__(
        self,
        temperature: float = 1.0,
        num_samples: int = 128,
        *,
        min_scale: float = 1e-3,
        num_outputs: int | None = None,
    ) -> None:
        super().__init__(min_scale, num_outputs)
        self.temperature: Tensor
        warmth = checks.positive("temperature", temperature)
        self.register_buffer("temperature", torch.tensor(warmth, dtype=torch.float64))
        self.num_samples = checks.count("num_samples", num_samples)

    def distribution(self, output: Tensor, **latents: Tensor) -> Distribution:
        classes, temperature = self.num_outputs, self.temperature.to(output)
        if classes is None or classes < 2:
            raise ValueError(
                "HeteroscedasticCategorical needs two or more classes: use it with a models.SNGP "
                f"that has an output for each, or pass num_outputs=; it has {classes}."
            )
        if output.shape[-1] == classes:
            return dist.Categorical(logits=output / temperature)
        mean, scale, loadings = self.parts(output, classes)
        # Rows share the draws: each row's estimate is as good, and there are far fewer to make.
        shape = (classes + loadings.shape[-1], self.num_samples)
        if self.training:
            noise = torch.randn(shape, dtype=output.dtype, device=output.device)
        else:
            noise = output.new_tensor(_fixed_noise(*shape))
        logits = mean[..., None] + scale[..., None] * noise[:classes] + loadings @ noise[classes:]
        return dist.Categorical(logits=(logits / temperature).log_softmax(-2).logsumexp(-1))


@lru_cache(maxsize=8)
def _fixed_noise(dimensions: int, count: int) -> np.ndarray:
    """In NumPy, so that the cache never holds a tensor that a torch transform has wrapped."""
    from scipy import special, stats

    points = stats.qmc.Sobol(dimensions, seed=0).random_base2(math.ceil(math.log2(count)))
    return np.ascontiguousarray(special.ndtri(points[:count].clip(1e-9)).T)
