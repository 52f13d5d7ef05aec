"""Layer rules: how a guide replaces a layer's sampled weights by sampled activations."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_SPATIAL_DIMS: dict[Any, int] = {F.linear: 0, F.conv1d: 1, F.conv2d: 2, F.conv3d: 3}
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
    bias_rule: "LayerRule | None"

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.function(input, weight, bias, *self.options, **self.keyword_options)

    @property
    def channel_axis(self) -> int:
        return -1 - _SPATIAL_DIMS[self.function]

    @property
    def groups(self) -> int:
        return self.input.shape[self.channel_axis] // self.weight.shape[1]

    def per_channel_shape(self, activations: Tensor) -> list[int]:
        """The shape of one value per row and channel, shared by all positions."""
        shape = [1] * activations.dim()
        shape[0], shape[self.channel_axis] = len(activations), activations.shape[self.channel_axis]
        return shape


class LayerRule(ABC):
    """Put in a guide site's `infer` dict; `BayesianNet` applies it to the layer of that weight."""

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


class ApplyRules(TorchFunctionMode):
    """Reroutes the layers whose weights have a rule, and counts every use of those weights."""

    def __init__(
        self, weights: Mapping[str, Tensor], rules: Mapping[str, LayerRule], rows: int | None
    ) -> None:
        super().__init__()
        self._rules = rules
        self._rows = rows
        self._names = {id(weights[name]): name for name in rules}
        self._uses: Counter[str] = Counter()
        self.applied: set[str] = set()

    @property
    def reused(self) -> set[str]:
        """Weights that were rerouted once and used again: the two uses would not agree."""
        return {name for name in self.applied if self._uses[name] > 1}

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
        operands = {**dict(zip(_OPERANDS, args, strict=False)), **kwargs}
        input, weight, bias = operands["input"], operands["weight"], operands.get("bias")
        name, bias_name = self._names.get(id(weight)), self._names.get(id(bias))
        has_rows_first = input.dim() >= weight.dim() >= 2 and len(input) == self._rows
        if name is None or not has_rows_first:
            return None
        options = {key: value for key, value in kwargs.items() if key not in _OPERANDS}
        bias_rule = self._rules[bias_name] if bias_name else None
        layer = Layer(func, args[3:], options, input, weight, bias, bias_rule)
        if not self._rules[name].accepts(layer):
            return None
        self.applied.update(filter(None, (name, bias_name)))
        return self._rules[name](layer)
