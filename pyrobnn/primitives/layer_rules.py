"""Layer rules: how a guide replaces a layer's sampled weights by sampled activations."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyrobnn.errors import warn

_SPATIAL_DIMS: dict[Any, int] = {F.linear: 0, F.conv1d: 1, F.conv2d: 2, F.conv3d: 3}
LAYER_FUNCTIONS = frozenset(_SPATIAL_DIMS)
_OPERANDS = ("input", "weight", "bias")


@dataclass(frozen=True)
class Layer:
    """One call of a dense or convolutional layer, which can be repeated with other operands."""

    function: Callable[..., Tensor]
    options: tuple[Any, ...]
    keyword_options: dict[str, Any]
    input: Tensor
    weight: Tensor
    bias: Tensor | None
    bias_rule: "LayerRule | None" = None

    @classmethod
    def of(cls, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Layer":
        """From a call of one of the `LAYER_FUNCTIONS`."""
        operands = {**dict(zip(_OPERANDS, args, strict=False)), **kwargs}
        options = {key: value for key, value in kwargs.items() if key not in _OPERANDS}
        return cls(
            function, args[3:], options, operands["input"], operands["weight"], operands.get("bias")
        )

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.function(input, weight, bias, *self.options, **self.keyword_options)

    @property
    def channel_axis(self) -> int:
        return -1 - _SPATIAL_DIMS[self.function]

    @property
    def groups(self) -> int:
        return self.input.shape[self.channel_axis] // self.weight.shape[1]

    def patches(self) -> Tensor:
        """What each output's flattened weights multiply, along the last axis; for one group."""
        if self.function is F.linear:
            return self.input
        kernel = self.weight.shape[2:]
        picks = torch.eye(kernel.numel(), dtype=self.input.dtype, device=self.input.device)
        channels = self.input.reshape(-1, 1, *self.input.shape[-len(kernel) :])
        picked = self(channels, picks.reshape(-1, 1, *kernel))
        return picked.reshape(-1, self.weight[0].numel(), *picked.shape[2:]).movedim(1, -1)

    def per_channel_shape(self, activations: Tensor) -> list[int]:
        """The shape of one value per row and channel, shared by all positions."""
        shape = [1] * activations.dim()
        shape[0], shape[self.channel_axis] = len(activations), activations.shape[self.channel_axis]
        return shape


class LayerRule(ABC):
    """Put in a guide site's `infer` dict; it is applied to the layer of that weight."""

    is_quiet = False  # whether its owner reports the layers that it cannot reach

    def accepts(self, layer: Layer) -> bool:
        return True

    @abstractmethod
    def __call__(self, layer: Layer) -> Tensor:
        """Sample the layer's output."""


class Companion(LayerRule):
    """The rule of a bias that its weight's rule samples too."""

    def accepts(self, layer: Layer) -> bool:
        return False

    def __call__(self, layer: Layer) -> Tensor:
        raise TypeError("A bias has no layer of its own.")


class Unchanged(LayerRule):
    is_quiet = True

    def __call__(self, layer: Layer) -> Tensor:
        return layer(layer.input, layer.weight, layer.bias)


class RuleCoverage:
    """What has been learned of the weights that rules cannot reach, and what has been said."""

    def __init__(self) -> None:
        self.excluded: set[str] = set()
        self._rows_first: set[str] = set()
        self._reported: set[str] = set()

    def accepts(self, mode: "ApplyRules", rows_first: Callable[[], set[str]] | None = None) -> bool:
        """Whether the run under `mode` stands, or must be repeated with fewer rules.

        `rows_first` names the weights whose inputs have the rows first at another batch size.
        """
        unsound = mode.reused
        if rows_first and (doubtful := mode.ambiguous - self._rows_first):
            self._rows_first |= rows_first()
            unsound |= doubtful - self._rows_first
        self.excluded |= unsound
        return not unsound

    def report(self, matrices: Iterable[str]) -> None:
        if fresh := [name for name in matrices if name not in self._reported]:
            self._reported.update(fresh)
            warn(
                f"Noise or curvature for each row cannot reach {', '.join(fresh)}: it needs a "
                "weight that one dense or convolutional layer uses once, with rows first. These "
                "weights are sampled directly, which gives the same objective with more noise."
            )


class ApplyRules(TorchFunctionMode):
    """Reroutes the layers whose weights have a rule, and counts every use of those weights.

    A layer's input has the rows first if its length is one of `rows`.
    """

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        rules: Mapping[str, LayerRule],
        rows: set[int],
        coverage: RuleCoverage,
    ) -> None:
        super().__init__()
        self.rows, self._coverage = rows, coverage
        self._rules: dict[str, LayerRule] = {}
        self._names: dict[int, str] = {}
        self._matrices: list[str] = []
        self._uses: Counter[str] = Counter()
        self.applied: set[str] = set()
        self.ambiguous: set[str] = set()  # a sequence as long as the batch may have come first
        for name, rule in rules.items():
            self.add(name, weights[name], rule)

    def add(self, name: str, weight: Tensor, rule: LayerRule) -> None:
        if name not in self._coverage.excluded:
            self._rules[name], self._names[id(weight)] = rule, name
        if weight.dim() >= 2 and not rule.is_quiet:
            self._matrices.append(name)

    @property
    def reused(self) -> set[str]:
        """Weights that were rerouted once and used again: the two uses would not agree."""
        return {name for name in self.applied if self._uses[name] > 1}

    def unreached(self) -> list[str]:
        return [name for name in self._matrices if name not in self.applied]

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = self._reroute(func, args, kwargs) if func in _SPATIAL_DIMS else None
        if result is None:
            result = func(*args, **kwargs)
        first = result[0] if isinstance(result, tuple | list) and result else result
        if isinstance(first, Tensor):  # reading a shape or a dtype is not a use
            for value in (*args, *kwargs.values()):
                for item in value if isinstance(value, tuple | list) else (value,):
                    if id(item) in self._names:
                        self._uses[self._names[id(item)]] += 1
        return result

    def _reroute(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        layer = Layer.of(func, args, kwargs)
        input, weight = layer.input, layer.weight
        name, bias_name = self._names.get(id(weight)), self._names.get(id(layer.bias))
        has_rows_first = input.dim() >= weight.dim() >= 2 and len(input) in self.rows
        if name is None or not has_rows_first:
            return None
        layer = replace(layer, bias_rule=self._rules[bias_name] if bias_name else None)
        if not self._rules[name].accepts(layer):
            return None
        if func is F.linear and len(input) in input.shape[1:-1]:
            self.ambiguous.add(name)
        self.applied.update(filter(None, (name, bias_name)))
        return self._rules[name](layer)
