"""Parameters that belong to one object, and are shown to Pyro under names unique to it."""

import itertools
import weakref

import pyro
import torch
from pyro.infer.autoguide import AutoGuide
from torch import Tensor, nn

_MARK = "#"
_serial_numbers = itertools.count()
# Kept outside the owner, so that a copy of it gets a prefix of its own.
_prefixes: "weakref.WeakKeyDictionary[nn.Module, str]" = weakref.WeakKeyDictionary()
_abandoned: list[str] = []


def owned_param(owner: nn.Module, name: str, parameter: Tensor) -> Tensor:
    """Announce `parameter` with `pyro.param`, unless it is fixed, and return its value."""
    if not (isinstance(parameter, nn.Parameter) and parameter.requires_grad):
        return parameter
    store, full_name = pyro.get_param_store(), _prefix(owner) + name
    if full_name in store and (stored := store[full_name]) is not parameter:
        # The store was loaded from a file: take its values, as a `PyroModule` would.
        if stored.shape == parameter.shape:
            with torch.no_grad():
                parameter.copy_(stored)
        del store[full_name]
    if not parameter.is_contiguous():  # the store would train a contiguous copy
        parameter.data = parameter.data.contiguous()
    return pyro.param(full_name, parameter)


def is_owned(store_name: str) -> bool:
    return _MARK in store_name.partition(".")[0]


def is_of_guide(store_name: str) -> bool:
    owners = (owner for owner, prefix in _prefixes.items() if store_name.startswith(prefix))
    return any(isinstance(owner, AutoGuide) for owner in owners)


def local_name(store_name: str) -> str:
    return store_name.partition(".")[2] if is_owned(store_name) else store_name


def _prefix(owner: nn.Module) -> str:
    if owner not in _prefixes:
        _release_abandoned()
        _prefixes[owner] = f"{type(owner).__name__}{_MARK}{next(_serial_numbers)}."
        # The collector may run while someone iterates over the store, so only take note.
        weakref.finalize(owner, _abandoned.append, _prefixes[owner])
    return _prefixes[owner]


def _release_abandoned() -> None:
    store = pyro.get_param_store()
    while _abandoned:
        prefix = _abandoned.pop()
        for name in [name for name in list(store) if name.startswith(prefix)]:
            del store[name]
