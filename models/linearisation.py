"""A network to first order in its weights."""

import traceback
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pyrobnn.core import data
from pyrobnn.engine.batching import differentiable_kernels

Weights = dict[str, Tensor]


def linearised(
    net: nn.Module, run: Callable[[Weights], Any], centres: Weights, weights: Mapping[str, Tensor]
) -> Any:
    """f(centres) + J (weights - centres). The other weights are used as they are."""

    def output(moved: Weights) -> Any:
        found = run({**weights, **moved})
        return getattr(found, "logits", found)

    steps = {name: weights[name] - centre for name, centre in centres.items()}
    is_recurrent = any(isinstance(layer, nn.RNNBase) for layer in net.modules())
    with differentiable_kernels(is_recurrent), _PlainBags():
        try:
            parts = torch.func.jvp(output, (centres,), (steps,))
        except RuntimeError as error:
            try:
                parts = _by_two_backward_passes(output, centres, steps, torch.is_grad_enabled())
            except RuntimeError:
                raise NotImplementedError(
                    f"The network cannot be linearised, because of {_failing_layer(error)}; use "
                    f"linearised=False. {error}"
                ) from error
    return data.join(lambda pair: pair[0] + pair[1], list(parts))


@torch.enable_grad()
def _by_two_backward_passes(
    output: Callable[[Weights], Tensor], centres: Weights, steps: Weights, is_differentiable: bool
) -> tuple[Tensor, Tensor]:
    """For layers without a forward derivative: J s is the gradient of (Jᵀ u) · s in u."""
    leaves = {name: centre.detach().requires_grad_() for name, centre in centres.items()}
    value = output(leaves)
    probe = torch.arange(value.numel()).to(value).cos().reshape_as(value).requires_grad_()
    slopes = torch.autograd.grad(
        value, [*leaves.values()], probe, create_graph=True, materialize_grads=True
    )
    terms = torch.stack([(slope * steps[n]).sum() for n, slope in zip(leaves, slopes, strict=True)])
    (change,) = torch.autograd.grad(terms.sum(), probe, create_graph=is_differentiable)
    if ((probe * change).sum() - terms.sum()).abs() > 1e-3 * terms.abs().sum():
        raise RuntimeError("a backward pass cannot be differentiated")
    return value if is_differentiable else value.detach(), change


def _failing_layer(error: Exception) -> str:
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    layers = [type(o).__name__ for o in owners if isinstance(o, nn.Module)]
    return layers[-1] if layers else "one of its layers"


class _PlainBags(TorchFunctionMode):
    """`embedding_bag` has neither a forward derivative nor a second one."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_bag if func is F.embedding_bag else func)(*args, **(kwargs or {}))


def _bag(tokens: Tensor, weight: Tensor, **options: Any) -> Tensor:
    starts, factors = options["offsets"], options["per_sample_weights"]
    places = torch.arange(tokens.numel(), device=tokens.device)
    if tokens.dim() == 2:
        count, bags = len(tokens), places // tokens.shape[1]
    else:
        count = len(starts) - options["include_last_offset"]
        bags = torch.searchsorted(starts, places, right=True) - 1
    rows = F.embedding(tokens.flatten(), weight)
    rows = rows if factors is None else rows * factors.reshape(-1, 1)
    if options["padding_idx"] is not None:  # padding goes to a spare bag
        bags = bags.masked_fill(tokens.flatten() == options["padding_idx"] % len(weight), count)
    empty = rows.new_zeros(count + 1, rows.shape[1])
    how = {"max": "amax"}.get(options["mode"], options["mode"])
    return empty.scatter_reduce(0, bags[:, None].expand_as(rows), rows, how, include_self=False)[
        :count
    ]
