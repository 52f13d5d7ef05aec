"""Parameters that belong to one object, and are shown to Pyro under names unique to it."""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping

import pyro
import torch
from pyro.infer.autoguide import AutoGuide
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from pyrobnn.errors import warn

_MARK = "#"
_serial_numbers = itertools.count()
# Kept outside the owner, so that a copy of it gets a prefix of its own.
_prefixes: "weakref.WeakKeyDictionary[nn.Module, str]" = weakref.WeakKeyDictionary()
_abandoned: list[str] = []
# Any other tensor under an owner's name was put in the store by `load` or `set_state`.
_announced = WeakIdKeyDictionary()


def owned_param(owner: nn.Module, name: str, parameter: Tensor) -> Tensor:
    """Announce `parameter` with `pyro.param`, unless it is fixed, and return its value."""
    if not _is_trained(parameter):
        return parameter
    if not parameter.is_contiguous():  # the store would train a contiguous copy
        parameter.data = parameter.data.contiguous()
    store, full_name = pyro.get_param_store(), _prefix(owner) + name
    if full_name in store and store[full_name] is not parameter:
        del store[full_name]
    _announced[parameter] = True
    return pyro.param(full_name, parameter)


def take_loaded(owner: nn.Module, parameters: Callable[[], Mapping[str, Tensor]]) -> None:
    """Take the values that the param store has loaded for `owner`, as a `PyroModule` would.

    They may have been saved by an earlier object of its class, under another serial number.
    """
    store, kind = pyro.get_param_store(), f"{type(owner).__name__}{_MARK}"
    loaded: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in store.named_parameters():
        if name.startswith(kind) and tensor not in _announced:
            loaded[name.partition(".")[0] + "."][local_name(name)] = tensor
    if not loaded:
        return
    own = {name: value for name, value in parameters().items() if _is_trained(value)}
    prefix, others = _prefix(owner), {p for o, p in _prefixes.items() if o is not owner}
    has_run = any(name.startswith(prefix) for name in store)
    fitting = [
        saver
        for saver, values in loaded.items()
        if all(n in own and own[n].shape == value.shape for n, value in values.items())
        if not (has_run and saver in others)  # those are the other object's to take
    ]
    if not fitting:
        return
    saver = prefix if prefix in fitting else fitting[-1]
    if saver != prefix and len(fitting) > 1:
        warn(
            f"The param store has loaded the parameters of {len(fitting)} objects like this "
            f"{type(owner).__name__}, which takes those of the last. To tell them apart, save "
            "each one's state_dict()."
        )
    for name, value in loaded[saver].items():
        with torch.no_grad():
            own[name].copy_(value)
        if saver not in others:
            del store[saver + name]
        with pyro.poutine.block():
            owned_param(owner, name, own[name])


def is_owned(store_name: str) -> bool:
    return _MARK in store_name.partition(".")[0]


def is_of_guide(store_name: str) -> bool:
    owners = (owner for owner, prefix in _prefixes.items() if store_name.startswith(prefix))
    return any(isinstance(owner, AutoGuide) for owner in owners)


def local_name(store_name: str) -> str:
    return store_name.partition(".")[2] if is_owned(store_name) else store_name


def _is_trained(parameter: Tensor) -> bool:
    return isinstance(parameter, nn.Parameter) and parameter.requires_grad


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
        for name, tensor in list(store.named_parameters()):
            if name.startswith(prefix) and tensor in _announced:
                del store[name]
