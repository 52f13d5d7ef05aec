"""Running a function of one draw, or one chain, on many."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pyro
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from pyrobnn.core import data
from pyrobnn.core.devices import switched_off


class Mapper:
    """Maps over the leading axis: with `vmap`, or in a loop where `vmap` cannot (an LSTM).

    Both give the same result. One mapper serves one function, and remembers which way works.
    """

    def __init__(self) -> None:
        self._vectorises = True

    def __call__(self, function: Callable[[Any], Any], batch: Any) -> Any:
        size = data.count_rows(batch, "the draws")
        if self._vectorises and size > 1:
            try:
                with _vmap_conditions():
                    return torch.func.vmap(function, randomness="different")(batch)
            except (RuntimeError, ValueError):
                pass  # a fault of the function itself is raised again by the loop
        results = in_turn(function, batch)
        self._vectorises &= size == 1
        return results


def in_turn(function: Callable[[Any], Any], batch: Any) -> Any:
    """A map over the leading axis, in a loop."""
    size = data.count_rows(batch, "the draws")
    return data.join(torch.stack, [function(select(batch, index)) for index in range(size)])


class PerMemberNoise(TorchFunctionMode):
    """Lets `Normal.rsample` run under `vmap`.

    It fills a `torch.empty` in place, which `vmap` allows only if each member has its own.
    `member` is any tensor that is being mapped over.
    """

    def __init__(self, member: torch.Tensor) -> None:
        super().__init__()
        self._member = member

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.empty and result.numel() and not result.requires_grad:
            return self._member.new_empty(result.shape, dtype=result.dtype, device=result.device)
        return result


def select(batch: Any, index: Any) -> Any:
    return data.map_arrays(lambda tensor, _: tensor[index], batch, "")


@contextmanager
def differentiable_kernels(is_recurrent: bool) -> Iterator[None]:
    """Fused attention and the recurrent layers of oneDNN and cuDNN have no forward derivative."""
    fused = (torch.backends.mkldnn, torch.backends.cudnn) if is_recurrent else ()
    with switched_off(*fused), _vmap_conditions(), sdpa_kernel(SDPBackend.MATH):
        yield


@contextmanager
def _vmap_conditions() -> Iterator[None]:
    # Attention's fused path has no gradient, and cannot see that a mapped weight needs one.
    fused_attention = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with pyro.validation_enabled(False), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fused_attention)
