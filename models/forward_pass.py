"""One pass through a user's network, with what would spoil a posterior put right on the way.

Some of torch's layers report a gradient that is not that of their output, or change their weights,
or compute again after the drawn weights are gone. None of that matters to an optimiser.
"""

import inspect
from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from pyrobnn.core.data import NARROW, flattened, map_arrays
from pyrobnn.core.devices import autocasting, without_autocast
from pyrobnn.models.ending import Ending

_REENTRANT = checkpoint.CheckpointFunction.forward.__code__
_DATA: Any = vars(torch._C.TensorBase)["data"]
_DTYPE, *_TRANSPOSES = (vars(torch._C.TensorBase)[name] for name in ("dtype", "T", "mT"))


class ForwardPass(TorchFunctionMode):
    """`weights` are in use in place of the parameters of `net`."""

    def __init__(self, net: nn.Module, weights: Mapping[str, Tensor], ending: Ending) -> None:
        super().__init__()
        self._net, self._own, self._ending = net, dict(net.named_parameters()), ending
        self._names = {id(v): name for name, v in weights.items() if v is not self._own[name]}
        self._needs_gradient, self._may_narrow = torch.is_grad_enabled(), bool(autocasting())
        self._undo, self._saving = ExitStack(), ExitStack()
        self._has_checkpoint = False
        self._padding_row: Tensor | None = None  # of the running layer, if its weight is computed
        self._lent: dict[int, tuple[Tensor, Tensor]] = {}  # a weight's `.data`, and the weight
        self._rewritten: dict[int, Tensor] = {}  # by the `id` of the weight
        self._has_narrow = any(weight.dtype in NARROW for weight in self._own.values())
        self.used: set[str] = set()
        self.may_stop_gradients = False

    def __enter__(self) -> "ForwardPass":
        for layer in self._net.modules():
            is_padded = isinstance(layer, nn.Embedding) and layer.padding_idx is not None
            if is_padded and "weight" not in vars(layer)["_parameters"]:
                table: Any = layer
                hold = partial(self._hold_padding, table.weight[table.padding_idx].detach())
                self._undo.enter_context(layer.register_forward_pre_hook(hold))
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._saving.close()
        self._undo.close()
        super().__exit__(*error)

    def _hold_padding(self, row: Tensor, *_: Any) -> None:
        self._padding_row = row

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if getattr(func, "__self__", None) is _DATA and id(args[0]) in self._names:
            return self._through_data(*args)
        if self._lent:
            args = self._as_rewritten(name, args)
        if self._has_narrow and not self._may_narrow:
            if getattr(func, "__self__", None) is _DTYPE and args[0].dtype in NARROW:
                return torch.float32
            if name != "__get__" or getattr(func, "__self__", None) in _TRANSPOSES:
                args, kwargs = map_arrays(_widened, (args, kwargs), "")
        if self._needs_gradient:
            self._follow_gradient(name, args, kwargs)
        with nullcontext() if self._may_narrow else without_autocast():
            is_lookup = func in (F.embedding, F.embedding_bag)
            result = self._lookup(func, *args, **kwargs) if is_lookup else func(*args, **kwargs)
        if isinstance(result, Tensor):
            if result.dtype in NARROW and not self._may_narrow:  # as the weights were widened
                result = result.float()
            self._ending.note(func, name, args, result)
        return result

    def _through_data(self, weight: Tensor, value: Tensor | None = None) -> Tensor | None:
        """`weight.data *= mask` would change the drawn value, and hide that from the gradient."""
        if value is not None:
            self._lent[id(value)], self._rewritten[id(weight)] = (value, weight), value
            return None
        lent = self._rewritten[id(weight)] if id(weight) in self._rewritten else weight.clone()
        self._lent[id(lent)] = lent, weight
        return lent

    def _as_rewritten(self, name: str, args: Any) -> Any:
        is_in_place = name.startswith(("__i", "__setitem")) or name[-2:].count("_") == 1
        if is_in_place and args and id(args[0]) in self._lent:
            self._rewritten[id(self._lent[id(args[0])][1])] = args[0]
        return tuple(self._rewritten.get(id(value), value) for value in args)

    def _follow_gradient(self, name: str, args: Any, kwargs: Any) -> None:
        """Note which weights are used, and keep a checkpoint from computing this again."""
        operands = flattened((*args, *kwargs.values()))
        drawn = {self._names[id(value)]: value for value in operands if id(value) in self._names}
        self.used.update(drawn if name != "__get__" else ())
        callers = _callers()
        self._has_checkpoint |= any(code.co_filename == checkpoint.__file__ for code in callers)
        if self._has_checkpoint:
            # These hooks cover a checkpoint's. They stay until the next operation, because an
            # `autograd.Function` saves its tensors after its last one.
            self._saving.close()
            self._saving.enter_context(saved_tensors_hooks(Tensor.detach, _same))
        if torch.is_grad_enabled():
            self.may_stop_gradients |= name == "detach"
            return
        lost = [name for name, value in drawn.items() if value.requires_grad]
        if lost and any(code is _REENTRANT for code in callers):
            raise ValueError(
                f"{lost[0]!r} is used inside torch.utils.checkpoint with use_reentrant=True, whose "
                "backward pass cannot reach sampled weights. Pass use_reentrant=False."
            )
        self.may_stop_gradients |= bool(drawn)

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
        fixed, self._padding_row = self._padding_row, None
        if padding is not None and id(weight) in self._names:
            fixed = self._own[self._names[id(weight)]][padding]
        if padding is not None and fixed is not None:
            found = torch.where((input == padding % len(weight))[..., None], fixed, found)
        return bounded(found)


def _callers() -> list[Any]:
    """The code that is running, inside the network. Torch has no other way to ask."""
    found, frame = [], inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "functional_call":
        found.append(frame.f_code)
        frame = frame.f_back
    return found


def _widened(value: Any, _: str) -> Any:
    return value.float() if value.dtype in NARROW else value


def _same(tensor: Tensor) -> Tensor:
    return tensor
