"""Parameters that belong to one object, and are shown to Pyro under names unique to it."""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import pyro
import torch
from pyro.infer.autoguide import AutoGuide
from pyro.poutine.runtime import effectful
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
_offered = WeakIdKeyDictionary()  # for such a tensor, the prefixes of the owners that have seen it


def owned_param(owner: nn.Module, name: str, parameter: Tensor) -> Tensor:
    """Announce `parameter` with `pyro.param`, unless it is fixed, and return its value."""
    if not _is_trained(parameter):
        return parameter
    if not parameter.is_contiguous():  # the store would train a contiguous copy
        parameter.data = parameter.data.contiguous()
    store, full_name = pyro.get_param_store(), _prefix(owner) + name
    if full_name in store and store[full_name] is not parameter:
        del store[full_name]
    _announced[parameter] = full_name
    if pyro.settings.get("module_local_params"):
        # A module's own store takes `unconstrained` off its tensors before stock SVI reads it.
        view: Any = parameter.view_as(parameter)
        view.unconstrained = weakref.ref(parameter)
        announce = effectful(lambda *_, **__: view, type="param")
        return announce(full_name, parameter, name=full_name, event_dim=None)
    return pyro.param(full_name, parameter)


def take_loaded(owner: nn.Module, parameters: Callable[[], Mapping[str, Tensor]]) -> None:
    """Take the values that the param store has loaded for `owner`, as a `PyroModule` would.

    They may have been saved by an earlier object of its class, under another serial number.
    """
    store, prefix = pyro.get_param_store(), _prefix(owner)
    loaded: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in store.named_parameters():
        is_alike = name.partition(_MARK)[0] == type(owner).__name__ and is_owned(name)
        if is_alike and tensor not in _announced and prefix not in _offered.setdefault(tensor, []):
            loaded[name.partition(".")[0] + "."][local_name(name)] = tensor
            _offered[tensor].append(prefix)
    own = {n: value for n, value in parameters().items() if _is_trained(value)} if loaded else {}
    fitting = [
        saver
        for saver, values in loaded.items()
        if all(n in own and own[n].shape == value.shape for n, value in values.items())
    ]
    if not fitting:
        return
    saver, kind = prefix if prefix in fitting else fitting[-1], type(owner).__name__
    is_of_another = saver != prefix and saver in _prefixes.values()
    if is_of_another and any(value._version for value in own.values()):
        warn(
            f"The param store has loaded the parameters of another {kind}, which still exists. "
            "This one has been trained, so it keeps its own; to replace them, use load_state_dict."
        )
        return
    if saver != prefix and len(fitting) > 1:
        warn(
            f"The param store has loaded the parameters of {len(fitting)} objects like this "
            f"{kind}, which takes those of the last. To tell them apart, save each state_dict()."
        )
    for name, value in loaded[saver].items():
        with torch.no_grad():
            own[name].copy_(value)
        if not is_of_another:
            del store[saver + name]


def has_loaded() -> bool:
    """Whether the param store holds loaded values that no owner has looked at."""
    stored = pyro.get_param_store().named_parameters()
    return any(is_owned(n) and t not in _announced and t not in _offered for n, t in stored)


def owner_and_name(parameter: Tensor) -> tuple[Any, str]:
    """The object that announced it, or `None`, and its name there."""
    name = _announced.get(parameter, "")
    owners = (owner for owner, prefix in _prefixes.items() if name.startswith(prefix))
    return next(owners, None), local_name(name)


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
