"""Frozen weights that a model shares with the user's network, such as the base under adapters.

They are never copied or saved. A file holds their checksums, and `load` reads them from the model.
"""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from pyrobnn.core.processes import checksum

SHARED = "_pyrobnn_shared"  # on a model's copy of a network: the names of these parameters
_PROBED_ENTRIES = 64

_Module = TypeVar("_Module", bound=nn.Module)


def shared_in(module: nn.Module) -> dict[str, Tensor]:
    """By their names in `module`."""
    found = {
        id(layer.get_parameter(name))
        for layer in module.modules()
        for name in vars(layer).get(SHARED, ())
    }
    return {n: p for n, p in module.named_parameters() if id(p) in found and not p.requires_grad}


def aliases(weights: Iterable[Tensor]) -> dict[int, Any]:
    """A memo with which `deepcopy` gives new parameters on the memory of these."""
    return {id(weight): nn.Parameter(weight.detach(), requires_grad=False) for weight in weights}


def sharing_copy(module: _Module) -> _Module:
    return copy.deepcopy(module, aliases(shared_in(module).values()))


def checksums(weights: Mapping[str, Tensor]) -> dict[str, str]:
    """They stay the same when a network moves to another device or to a wider type."""
    return {name: checksum(weight.detach().float()) for name, weight in weights.items()}


def require_checksums(weights: Mapping[str, Tensor], expected: Mapping[str, str]) -> None:
    for name, known in expected.items():
        if name not in weights or checksums({name: weights[name]})[name] != known:
            raise ValueError(
                f"It was fitted on another base network: the frozen weight {name!r} differs. The "
                "file holds only checksums of the base, so build the model on the same weights."
            )


def probe(weights: Iterable[Tensor]) -> list[Tensor]:
    """A few entries of each, which show training or a merged adapter without a full pass."""
    return [w.reshape(-1)[:: w.numel() // _PROBED_ENTRIES | 1].clone() for w in weights]


def require_unchanged(weights: Mapping[str, Tensor], probed: Iterable[Tensor]) -> None:
    for name, now, before in zip(weights, probe(weights.values()), probed, strict=True):
        if not torch.equal(now, before):
            raise ValueError(
                f"The frozen weight {name.rpartition(':')[2]!r} has changed since the fit, as it "
                "does when adapters are merged. The posterior shares it with your network: load "
                "the posterior on a fresh base, or build the model with share_frozen=False."
            )
