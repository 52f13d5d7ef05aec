"""A private copy of a user's network, after a check that one can be made."""

import copy
from collections.abc import Collection
from typing import Any

import torch
from pyro.nn import PyroModule
from torch import Tensor, nn

from pyrobnn.core.data import NARROW
from pyrobnn.core.shared_weights import SHARED, aliases, shared_in
from pyrobnn.engine.reachable import reachable_slots

MADE_RANDOM = "_pyrobnn_random"  # on a copy: the parameters that were frozen only to be sampled


def has_adapters(net: nn.Module) -> bool:
    """Whether peft has put adapters into it."""
    return any(type(layer).__module__.startswith("peft.") for layer in net.modules())


def copy_of(net: nn.Module, shared: Collection[str] = ()) -> nn.Module:
    """The parameters that are named in `shared` keep the memory of the originals."""
    # `deepcopy` refuses compressed sparse tensors, and the weight that pruning has computed.
    refused = [value for *_, value in computed_weights(net)]
    held = (*net.buffers(), *(value for layer in net.modules() for value in vars(layer).values()))
    refused += [t for t in held if torch.is_tensor(t) and t.layout is not torch.strided]
    memo = {id(value): value.detach().clone() for value in refused}
    twin = copy.deepcopy(net, memo | aliases(map(net.get_parameter, shared)))
    vars(twin)[SHARED] = tuple(shared)
    widen(twin)
    originals = {id(p) for p in net.parameters()} | {id(m) for m in net.modules()}
    for slot in reachable_slots([twin]):
        if id(slot.value) in originals:
            raise ValueError(
                f"The network reaches its own layers through the variable `{slot.path}` of a "
                "function or lambda, which a copy cannot follow: the sampled weights would go "
                "unused. Make that function a method."
            )
    for layer in twin.modules():
        for name in vars(layer).pop(MADE_RANDOM, ()):
            layer.get_parameter(name).requires_grad_(True)
    return twin


def computed_weights(net: nn.Module) -> list[tuple[dict[str, Any], str, Tensor]]:
    """The plain tensors of layers with a hook that may compute them anew before each call."""
    tables = (vars(layer) for layer in net.modules() if vars(layer)["_forward_pre_hooks"])
    return [(t, key, value) for t in tables for key, value in t.items() if torch.is_tensor(value)]


def widen(net: nn.Module) -> None:
    """Shared weights stay narrow, and `ForwardPass` widens each while it is in use."""
    narrow = {id(t) for t in (*net.parameters(), *net.buffers()) if t.dtype in NARROW}
    if narrow := narrow - set(map(id, shared_in(net).values())):
        net._apply(lambda tensor: tensor.float() if id(tensor) in narrow else tensor)


def check_network(net: Any) -> None:
    if not isinstance(net, nn.Module):
        raise TypeError(f"net must be a torch.nn.Module; got {type(net).__name__}.")
    if any(isinstance(module, PyroModule) for module in net.modules()):
        raise TypeError(
            "net holds a PyroModule, which declares its own priors. Use it in a model as it is, "
            "or wrap a plain torch.nn.Module."
        )
    for name, value in net.named_parameters():
        if nn.parameter.is_lazy(value):
            raise ValueError(
                f"{name!r} has no shape yet. Call the network once before wrapping it."
            )
        if not value.isfinite().all():
            raise ValueError(f"The network's parameter {name!r} holds NaN or infinite values.")
