"""What a pass through a network shows of its output: its last layers, and a final squashing."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from pyrobnn.core.data import flattened

_CHANNELS_FIRST = {
    *(F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
    *(F.pixel_shuffle, F.pixel_unshuffle),
}
_CHANNELS_LAST = {F.linear, F.bilinear, F.embedding}
_MOVES_AXES = {"permute", "transpose", "movedim", "moveaxis", "swapaxes", "swapdims", "einsum"}
_KEEPS_ORDER = {
    "squeeze",
    "unsqueeze",
    "view",
    "reshape",
    "flatten",
    "ravel",
    "contiguous",
    "clone",
}
_KEEPS_PROBABILITIES = {
    *_KEEPS_ORDER,
    *(_MOVES_AXES - {"einsum"}),
    *("__getitem__", "select", "narrow", "cat", "concat", "stack", "hstack", "unflatten"),
    *("clamp", "clip", "clamp_min", "clamp_max", "to", "float", "double", "interpolate"),
}
_SQUASHES = {
    "softmax": "softmax",
    **dict.fromkeys(("sigmoid", "sigmoid_", "special_expit"), "sigmoid"),
}


class Layer(NamedTuple):
    shape: torch.Size  # of its output
    is_convolution: bool
    earlier_moves: int

    @property
    def width(self) -> int:
        return self.shape[1 if self.is_convolution else -1]


@dataclass
class Ending:
    wants_logits: bool = False  # asked of the pass: to undo a final softmax or sigmoid
    is_binary: bool = False  # each logit is then of one event, and not of a class among several
    squashing: str | None = None  # the name of that function, if there is one
    layers: list[Layer] = field(default_factory=list)  # the dense and convolutional ones
    moves: int = 0  # of axes
    _probabilities: Any = field(default_factory=WeakValueDictionary)  # by their `id`
    _squasher: str = ""  # the latest
    _exact: tuple[Tensor, Tensor] | None = None  # its input, and its output in the same order

    def note(self, func: Any, name: str, args: Any, result: Tensor) -> None:
        if func in _CHANNELS_FIRST or func in _CHANNELS_LAST:
            self.layers.append(Layer(result.shape, func in _CHANNELS_FIRST, self.moves))
        self.moves += name in _MOVES_AXES
        known = self._probabilities
        if name in _SQUASHES and args:
            known[id(result)], self._squasher = result, _SQUASHES[name]
            self._exact = None if result is args[0] else (args[0], result)
        elif not self._squasher or not args:
            return
        elif name in _KEEPS_PROBABILITIES and all(id(p) in known for p in flattened(args[:1])):
            known[id(result)] = result
            if name in _KEEPS_ORDER and self._exact and args[0] is self._exact[1]:
                self._exact = self._exact[0], result
        elif result is args[0]:  # changed in place
            known.pop(id(result), None)

    def finish(self, output: Any) -> Any:
        """The output, as logits if those are wanted."""
        exact, self._exact = self._exact, None
        self.squashing = self._squasher if id(output) in self._probabilities else None
        if not (self.squashing and self.wants_logits):
            return output
        if exact and output is exact[1]:
            return exact[0].reshape(output.shape)
        limits = torch.finfo(output.dtype)
        if self.is_binary or self.squashing == "sigmoid":
            return torch.logit(output, limits.eps)
        return output.clamp(min=limits.tiny).log()
