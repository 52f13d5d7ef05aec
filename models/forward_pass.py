"""One pass through a user's network, with what would spoil a posterior put right on the way.

Some of torch's layers report a gradient that is not that of their output, or change their weights,
or compute again after the drawn weights are gone. None of that matters to an optimiser.
"""

import inspect
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

_CHANNELS_FIRST = {
    *(F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
    *(F.pixel_shuffle, F.pixel_unshuffle),
}
_CHANNELS_LAST = {F.linear, F.bilinear, F.embedding}
_MOVES_AXES = {"permute", "transpose", "movedim", "moveaxis", "swapaxes", "swapdims", "einsum"}
_KEEPS_ORDER = {"squeeze", "unsqueeze", "view", "reshape", "flatten", "contiguous", "clone"}
_SQUASHES = {"softmax", "sigmoid", "special_expit"}
_CHECKPOINT = torch.utils.checkpoint.__file__
_FUNCTION = torch.autograd.function.__file__


@dataclass
class Ending:
    """What a pass shows of the network's output."""

    wants_logits: bool = False  # asked of the pass: to undo a final softmax or sigmoid
    undone: str | None = None  # the name of that function
    shape: torch.Size | None = None  # of the last dense or convolutional layer's output
    is_convolution: bool = False
    has_moved_axes: bool = False  # since that layer


class ForwardPass(TorchFunctionMode):
    """`weights` are in use in place of the network's `own` parameters."""

    def __init__(
        self, weights: Mapping[str, Tensor], own: Mapping[str, Tensor], ending: Ending
    ) -> None:
        super().__init__()
        self._names = {id(value): name for name, value in weights.items() if value is not own[name]}
        self._own, self._ending = own, ending
        self._needs_gradient = torch.is_grad_enabled()
        self._squashed: tuple[str, Tensor, Tensor] | None = None  # the name, input and output
        self.used: set[str] = set()
        self.may_stop_gradients = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        is_recomputed = self._needs_gradient and self._follow_gradient(name, args, kwargs)
        # These hooks take the place of a checkpoint's, which then has nothing to compute again.
        with saved_tensors_hooks(Tensor.detach, _same) if is_recomputed else nullcontext():
            is_lookup = func in (F.embedding, F.embedding_bag)
            result = self._lookup(func, *args, **kwargs) if is_lookup else func(*args, **kwargs)
        if isinstance(result, Tensor):
            self._note_ending(func, name, args, result)
        return result

    def finish(self, output: Any) -> Any:
        if self._ending.wants_logits and self._squashed and output is self._squashed[2]:
            self._ending.undone, logits, _ = self._squashed
            return logits.reshape(output.shape)
        return output

    def _follow_gradient(self, name: str, args: Any, kwargs: Any) -> bool:
        """Note which weights are used; and tell whether a checkpoint would compute this again."""
        operands = [*args, *kwargs.values()]
        operands += [
            item for value in operands if isinstance(value, list | tuple) for item in value
        ]
        drawn = {self._names[id(value)]: value for value in operands if id(value) in self._names}
        self.used.update(drawn if name != "__get__" else ())
        callers = _callers()
        if torch.is_grad_enabled():
            self.may_stop_gradients |= name == "detach"
            return _CHECKPOINT in callers
        lost = [name for name, value in drawn.items() if value.requires_grad]
        if lost and callers >= {_CHECKPOINT, _FUNCTION}:
            raise ValueError(
                f"{lost[0]!r} is used inside torch.utils.checkpoint with use_reentrant=True, whose "
                "backward pass cannot reach sampled weights. Pass use_reentrant=False."
            )
        self.may_stop_gradients |= bool(drawn)
        return False

    def _lookup(self, func: Any, input: Tensor, weight: Tensor, **options: Any) -> Tensor:
        """With a true, dense gradient, a padding row that stays fixed, and no writing in place."""
        limit, padding = options.get("max_norm"), options.get("padding_idx")
        plain: Any = options | {"max_norm": None, "scale_grad_by_freq": False, "sparse": False}

        def bounded(rows: Tensor) -> Tensor:
            if limit is None:
                return rows
            norms = torch.linalg.vector_norm(rows, options["norm_type"], -1, keepdim=True)
            return rows * (limit / (norms + 1e-7)).clamp(max=1.0)

        if func is F.embedding_bag:
            return F.embedding_bag(input, bounded(weight), **plain)
        found = F.embedding(input, weight, **plain)
        if padding is not None and id(weight) in self._names:
            is_padding = (input == padding % len(weight))[..., None]
            found = torch.where(is_padding, self._own[self._names[id(weight)]][padding], found)
        return bounded(found)

    def _note_ending(self, func: Any, name: str, args: Any, result: Tensor) -> None:
        ending = self._ending
        if func in _CHANNELS_FIRST or func in _CHANNELS_LAST:
            ending.shape, ending.is_convolution = result.shape, func in _CHANNELS_FIRST
            ending.has_moved_axes = False
        elif name in _MOVES_AXES:
            ending.has_moved_axes = True
        elif name in _SQUASHES and args:
            self._squashed = name.replace("special_expit", "sigmoid"), args[0], result
        elif name in _KEEPS_ORDER and self._squashed and args and args[0] is self._squashed[2]:
            self._squashed = *self._squashed[:2], result


def _callers() -> set[str]:
    """The files of the code that is running, inside the network. Torch has no other way to ask."""
    files, frame = set(), inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "functional_call":
        files.add(frame.f_code.co_filename)
        frame = frame.f_back
    return files


def _same(tensor: Tensor) -> Tensor:
    return tensor
