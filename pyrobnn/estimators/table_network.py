"""The default network for a table. See docs/explanation/table-model.md.

Every parameter has a standard normal prior. The scales are factors beside the weights, so that the
sampler can move a scale without first moving all the weights that share it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

_MOST_BINS, _FEWEST_BINS, _BINS_OF_A_TABLE = 20, 4, 2500
_CURVES = 2  # of each number
_EMBEDDING = 4  # numbers, for each level of a large category
_MOST_COMPONENTS = 24
_LEAST_VARIANCE = 1e-4  # of a principal component, below which it is not stretched further
_ROUNDING = 1e-6  # a component with less spread than this is none
_ROWS_TO_LOOK_AT = 20_000
_LAYERS = 3
_REACH = 3.0  # standard deviations; a slope is not trusted further


class Layout(NamedTuple):
    """Of an encoded table, which begins with its numbers and ends with its codes."""

    numbers: int
    groups: Sequence[int]  # for each input; those from one column share a scale
    levels: Sequence[int]  # for each column of codes


class Basis(NamedTuple):
    """What the network takes from the training rows. It never sees their targets."""

    groups: Tensor
    levels: Tensor
    binned: Tensor  # the inputs that have more than two values
    ramps: Tensor  # (4, those, bins): each ramp's start, slope, mean and prior scale
    components: Tensor  # (components, numbers), each giving a variance of one
    ends: Tensor  # (2, numbers): the least and the largest
    component_ends: Tensor  # (2, components)

    @classmethod
    def of(cls, inputs: np.ndarray, layout: Layout) -> "Basis":
        numbers = inputs[:: math.ceil(len(inputs) / _ROWS_TO_LOOK_AT), : layout.numbers]
        binned = [place for place, own in enumerate(numbers.T) if len(np.unique(own)) > 2]
        bins = min(_MOST_BINS, _BINS_OF_A_TABLE // max(len(binned), 1))
        binned = binned if bins >= _FEWEST_BINS else []
        ramps = np.zeros((4, len(binned), bins))
        for number, place in enumerate(binned):
            own = _ramps(numbers[:, place], bins)
            ramps[:, number, : own.shape[1]] = own
        whole = (torch.tensor(own).long() for own in (layout.groups, layout.levels, binned))
        groups, levels, places = whole
        components, every = _whitening(numbers.clip(-_REACH, _REACH)), inputs[:, : layout.numbers]
        real = ramps, components, _ends(every), _ends(every.clip(-_REACH, _REACH) @ components.T)
        return cls(groups, levels, places, *(torch.tensor(own).float() for own in real))


def _ends(columns: np.ndarray) -> np.ndarray:
    return np.stack([columns.min(0), columns.max(0)])


def _ramps(values: np.ndarray, bins: int) -> np.ndarray:
    """Each rises from 0 to 1 between two quantiles (Gorishniy et al. 2022)."""
    knots, counts = np.unique(values.astype(np.float32), return_counts=True)
    if len(knots) > bins + 1:
        # A common value, such as zero, must not use up the bins of the others.
        ranks = np.minimum(counts, len(values) / bins).cumsum()
        knots = np.unique(knots[ranks.searchsorted(np.linspace(ranks[0], ranks[-1], bins + 1))])
    starts, slopes = knots[:-1], 1 / np.diff(knots).clip(1e-6)
    heights = ((values[:, None] - starts) * slopes).clip(0, 1)
    scale = np.full(len(starts), max(heights.var(0).sum(), 1e-2) ** -0.5)
    return np.stack([starts, slopes, heights.mean(0), scale])


def _whitening(numbers: np.ndarray) -> np.ndarray:
    """What differs between nearly equal columns, as in a spectrum, gets its own weights."""
    if numbers.shape[1] < 2:
        return numbers[:0]
    _, spreads, directions = np.linalg.svd(numbers / len(numbers) ** 0.5, full_matrices=False)
    whitening: np.ndarray = directions / np.sqrt(spreads**2 + _LEAST_VARIANCE)[:, None]
    return whitening[spreads > _ROUNDING][:_MOST_COMPONENTS]


def _weights(*shape: int, spread: float = 0.7) -> nn.Parameter:
    return nn.Parameter(spread * torch.randn(shape))


def _logs(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape))


class TableNetwork(nn.Module):
    groups: Tensor
    levels: Tensor
    binned: Tensor
    ramps: Tensor
    components: Tensor
    ends: Tensor
    component_ends: Tensor
    first_levels: Tensor

    def __init__(self, basis: Basis, width: int, outputs: int) -> None:
        super().__init__()
        for name, tensor in basis._asdict().items():
            self.register_buffer(name, tensor.clone())
        self.register_buffer("first_levels", basis.levels.cumsum(0) - basis.levels)
        self.width, self.plain = width, len(basis.groups) - len(basis.levels)
        columns, (_, binned, bins) = int(basis.groups.max()) + 1, basis.ramps.shape
        self.log_column_scale, self.log_output_scale = _logs(columns), _logs(outputs)
        self.bias = _weights(_LAYERS, width, spread=0.15)
        self.hidden_weight = _weights(_LAYERS - 1, width, width)
        self.output_weight = _weights(outputs, width, spread=0.15)
        self.output_bias = _weights(outputs, spread=0.15)
        # The last entry of each of the next three scales is a factor on the others.
        if self.plain:
            self.input_weight = _weights(width, self.plain)
            self.linear_weight = _weights(outputs, self.plain, spread=0.15)
            self.log_linear_scale = _logs(columns + 1)
        if binned:
            self.curve = _weights(binned, bins, _CURVES)
            self.curve_weight = _weights(width, binned * _CURVES)
            self.log_curve_scale = _logs(binned + 1)
        if len(basis.components):
            self.component_weight = _weights(width, len(basis.components))
            self.log_component_scale = _logs(len(basis.components) + 1)
        if basis.ends.numel():
            self.beyond_weight = _weights(outputs, basis.ends.shape[1])
        if len(basis.levels):
            self.embedding = _weights(int(basis.levels.sum()), _EMBEDDING)
            self.embedding_weight = _weights(width, len(basis.levels) * _EMBEDDING)

    @property
    def basis(self) -> Basis:
        return Basis(*(getattr(self, name) for name in Basis._fields))

    @property
    def cost(self) -> int:
        """About how many multiplications a row takes."""
        return sum(p.numel() for p in self.parameters()) + 9 * self.ramps[0].numel()

    def forward(self, input: Tensor) -> Tensor:
        columns = len(self.log_column_scale)
        gain, hidden_gain = (2 / columns) ** 0.5, (2 / self.width) ** 0.5
        scales = gain * self.log_column_scale.exp()[self.groups]
        plain, hidden = input[:, : self.plain].clamp(-_REACH, _REACH), self.bias[0]
        if self.plain:
            hidden = hidden + F.linear(plain, scales[: self.plain] * self.input_weight)
        if len(self.components):
            weight = gain / 2 * _pooled(self.log_component_scale) * self.component_weight
            hidden = hidden + F.linear(self._scores(plain), weight)
        if len(self.binned):
            hidden = hidden + F.linear(self._curves(input, scales), self.curve_weight)
        if len(self.levels):
            embedded = self.embedding[input[:, self.plain :].long() + self.first_levels]
            embedded = embedded * (scales[self.plain :, None] / _EMBEDDING**0.5)
            hidden = hidden + F.linear(embedded.flatten(1), self.embedding_weight)
        for layer in range(_LAYERS - 1):
            weight = hidden_gain * self.hidden_weight[layer]
            hidden = F.linear(F.silu(hidden), weight, self.bias[layer + 1])
        own = self.log_output_scale.exp()[:, None]
        output = F.linear(F.silu(hidden), hidden_gain * own * self.output_weight, self.output_bias)
        if count := self.ends.shape[1]:
            # No training row is beyond the ends, so these weights keep their prior and add doubt.
            beyond = input[:, :count] - input[:, :count].clamp(self.ends[0], self.ends[1])
            output = output + F.linear(beyond, own * scales[:count] * self.beyond_weight)
        if not self.plain:
            return output
        direct = _pooled(self.log_linear_scale)[self.groups[: self.plain]] / (2 * columns**0.5)
        return output + F.linear(plain, own * direct * self.linear_weight)

    def _scores(self, plain: Tensor) -> Tensor:
        """A row that breaks a tie between two columns would lie hundreds of deviations out."""
        scores = F.linear(plain[:, : self.components.shape[1]], self.components)
        return scores.clamp(self.component_ends[0], self.component_ends[1])

    def _curves(self, input: Tensor, scales: Tensor) -> Tensor:
        """Random walks over each number's bins, with a mean of zero on the training rows."""
        starts, slopes, means, spreads = self.ramps
        scale = scales[self.binned] * _pooled(self.log_curve_scale) / _CURVES**0.5
        steps = (scale[:, None] * spreads)[..., None] * self.curve
        heights = ((input[:, self.binned, None] - starts) * slopes).clamp(0, 1) - means
        return torch.einsum("ndk,dke->nde", heights, steps).flatten(1)


def _pooled(logs: Tensor) -> Tensor:
    return (logs[:-1] + logs[-1]).exp()
