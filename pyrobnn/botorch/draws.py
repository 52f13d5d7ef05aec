"""BoTorch's view of a posterior at some points: a fixed set of functions, and perhaps noise."""

import math
import traceback
from typing import Any

import torch
from botorch.posteriors import Posterior, PosteriorList
from botorch.sampling import IIDNormalSampler
from botorch.sampling.get_sampler import GetSampler
from torch import Size, Tensor


class FunctionDraws(Posterior):
    """`values` and `noise`, a variance, have the shape (draws, batch..., q, outputs).

    A sampler gets the draws in turn, the same ones for every candidate. BoTorch's sampler for
    ensembles would pick other draws for each, and rank equal candidates apart.
    """

    def __init__(self, values: Tensor, noise: Tensor | None = None) -> None:
        self.values, self.noise = values, noise

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @property
    def batch_shape(self) -> Size:
        return self.values.shape[1:-2]

    @property
    def batch_range(self) -> tuple[int, int]:
        return 0, -2

    @property
    def base_sample_shape(self) -> Size:
        return Size([*self.batch_shape, 1, 1]) if self.noise is None else self.values.shape[1:]

    def _extended_shape(self, sample_shape: Any = ()) -> Size:
        return Size([*sample_shape, *self.values.shape[1:]])

    @property
    def mean(self) -> Tensor:
        return self.values.mean(0)

    @property
    def variance(self) -> Tensor:
        spread = self.values.var(0, correction=0)
        return spread if self.noise is None else spread + self.noise.mean(0)

    def rsample(self, sample_shape: Size | None = None) -> Tensor:
        """Draws at random, which repeat only when all have been used."""
        shape, size = Size([1]) if sample_shape is None else Size(sample_shape), len(self.values)
        order = torch.randperm(size, device=self.device)
        index = order.repeat(math.ceil(shape.numel() / size))[: shape.numel()]
        return self._at(index, shape, self.values.new_empty(self._extended_shape(shape)).normal_())

    def rsample_from_base_samples(self, sample_shape: Size, base_samples: Tensor) -> Tensor:
        count, size = Size(sample_shape).numel(), len(self.values)
        # Where the draws cannot all count equally, the sampler's seed says which are favoured.
        level = torch.special.ndtr(base_samples.flatten()[0]) if count % size else 0.0
        index = (torch.arange(count, device=self.device) * size + int(level * size) % size) // count
        return self._at(index, sample_shape, base_samples)

    def _at(self, index: Tensor, shape: Size, standard: Tensor) -> Tensor:
        values = self.values[index].reshape(self._extended_shape(shape))
        if self.noise is None:
            return values
        return values + self.noise[index].sqrt().reshape_as(values) * standard


@GetSampler.register(FunctionDraws)
def _every_draw_once(posterior: FunctionDraws, sample_shape: Size, seed: int | None = None) -> Any:
    """More samples would only repeat the draws, unless they have noise."""
    is_repeated = posterior.noise is None and sample_shape.numel() > len(posterior.values)
    # The members of a `ModelList` must all give the number that was asked for.
    callers = (frame.f_locals.get("posterior") for frame, _ in traceback.walk_stack(None))
    is_repeated &= not any(isinstance(caller, PosteriorList) for caller in callers)
    return IIDNormalSampler(Size([len(posterior.values)]) if is_repeated else sample_shape, seed)
