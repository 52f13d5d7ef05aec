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
    """y ~ N(mean, noise covariance). Without `num_outputs` there are no loadings.

    A `BNN` of a `models.SNGP` sets `num_outputs` itself.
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
    """p = E softmax((mean + noise) / temperature), over `num_samples` draws (Collier et al. 2021).

    The draws are fresh in training, and a fixed quasi-random set in evaluation mode. An output of
    means alone has no noise. A `BNN` of a `models.SNGP` sets `num_outputs`, the classes, itself.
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
