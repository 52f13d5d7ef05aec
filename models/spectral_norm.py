"""A bound on the spectral norm of every weight of a network (Liu et al. 2020)."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from pyro.poutine.runtime import am_i_wrapped
from torch import Tensor, nn
from torch.func import functional_call

from pyrobnn.models.parameters import describe

_FIRST_ITERATIONS = 30
# A convolution's norm is measured on an input this many times as wide as its filter.
_GRID = {1: 10, 2: 4, 3: 4}
_CONVOLUTIONS: dict[int, Any] = {
    1: (F.conv1d, F.conv_transpose1d),
    2: (F.conv2d, F.conv_transpose2d),
    3: (F.conv3d, F.conv_transpose3d),
}


class _PowerIteration(nn.Module):
    """The largest singular value of a matrix, or of a convolution at stride one as an operator."""

    track_running_stats = True  # a failed step takes back its change of `direction`

    def __init__(self, weight: Tensor, groups: int | None) -> None:
        super().__init__()
        self._groups, axes = groups, weight.dim() - 2
        shape = [weight[0].numel()]
        if groups is not None:
            shape = [1, groups * weight.shape[1], *(_GRID[axes] * n for n in weight.shape[2:])]
        self._always_advances = True
        self.direction: Tensor
        self.register_buffer("direction", weight.new_empty(shape).normal_())
        for _ in range(_FIRST_ITERATIONS):
            self.advance(weight)

    def train(self, mode: bool = True) -> "_PowerIteration":
        """SVI may run after `eval()`, and the bound must still follow its weights."""
        self._always_advances = mode
        return self

    def _product(self, weight: Tensor, vector: Tensor, transposed: bool = False) -> Tensor:
        if self._groups is None:
            return (weight.flatten(1).mT if transposed else weight.flatten(1)) @ vector
        convolve = _CONVOLUTIONS[weight.dim() - 2][transposed]
        padding = [size - 1 for size in weight.shape[2:]]
        result: Tensor = convolve(vector, weight, padding=padding, groups=self._groups)
        return result

    @torch.no_grad()
    def advance(self, weight: Tensor) -> None:
        moved = self._product(weight, self._product(weight, self.direction), transposed=True)
        length = moved.square().sum().sqrt()
        self.direction.copy_(torch.where(length > 0, moved / length, self.direction))

    def forward(self, weight: Tensor) -> Tensor:
        is_being_fitted = am_i_wrapped() and torch.is_grad_enabled() and weight.requires_grad
        if self.training and (self._always_advances or is_being_fitted):
            self.advance(weight)
        return (self._product(weight, self.direction.clone()).square().sum() + 1e-24).sqrt()


class SpectralBound(nn.Module):
    """A copy of `net` whose weights act as W min(1, bound / ‖W‖), with one iteration a step."""

    has_training_mode = True

    def __init__(self, net: nn.Module, bound: float) -> None:
        super().__init__()
        self.net, self.bound = copy.deepcopy(net), bound
        self._names, norms = [], []
        for name, value in self.net.named_parameters():
            parameter = describe(self.net, name, name, value)
            if parameter.kind == "weight":
                layer: Any = self.net.get_submodule(name.rpartition(".")[0])
                self._names.append(name)
                norms.append(_PowerIteration(value, layer.groups if parameter.is_filter else None))
        self.norms = nn.ModuleList(norms)

    def weights(self) -> dict[str, Tensor]:
        """The bounded weights, by name."""
        raw = dict(self.net.named_parameters(remove_duplicate=False))
        return {
            name: raw[name] * (self.bound / norm(raw[name])).clamp(max=1.0)
            for name, norm in zip(self._names, self.norms, strict=True)
        }

    def forward(self, *inputs: Any, **keyword_inputs: Any) -> Any:
        return functional_call(self.net, self.weights(), inputs, keyword_inputs)
