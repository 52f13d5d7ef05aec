"""Everything that a Python callable can read: its closure, its globals, their attributes.

This finds a model's networks without running it, and the values that a recorded graph would
otherwise freeze.
"""

import argparse
import dataclasses
import sys
import sysconfig
import types
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from pyro.nn import PyroModule
from torch import Tensor, nn

_CORE_PACKAGES = ("torch", "pyro", "pyrobnn")
_STANDARD_PACKAGES = sys.stdlib_module_names - {"__main__"}
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_MODULE_TABLES = ("_modules", "_parameters", "_buffers", "_pyro_samples")
_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
TABLES = (*_MODULE_TABLES, *_HOOK_TABLES)
_ALWAYS_READ = (*_HOOK_TABLES, "training", "_guide")
# Pyro's guides rewrite or only consult these as they run.
_BOOKKEEPING = ("plates", "prototype_trace", "master", "trace", "upstream_values", "args_kwargs")
_OPERATORS = (
    "call getitem getattr contains iter len bool float int add radd sub rsub mul rmul truediv"
)
_CALLED_UNNAMED = ("forward", "distribution", "latents", *(f"__{o}__" for o in _OPERATORS.split()))
_LONGEST_CONTAINER = 1000


class Slot(NamedTuple):
    """A place that holds a value: `holder[key]`, or a closure cell if `key` is `CELL`."""

    path: str
    holder: Any
    key: Any
    value: Any


CELL = object()


def reachable_slots(roots: Iterable[Any]) -> list[Slot]:
    return Walk(list(roots)).slots


def reachable_modules(root: Any) -> dict[str, nn.Module]:
    """The outermost modules that `root` can reach, by the path to each."""
    found = {id(root): ("", root)} if isinstance(root, nn.Module) else {}
    for slot in reachable_slots([root]):
        if isinstance(slot.value, nn.Module):
            found.setdefault(id(slot.value), (slot.path, slot.value))
    inner = {id(m) for _, outer in found.values() for m in outer.modules() if m is not outer}
    modules: dict[str, nn.Module] = {}
    for key, (path, module) in found.items():
        if key not in inner:
            modules[path if path not in modules else f"{path}#{len(modules)}"] = module
    return modules


class Walk:
    def __init__(self, roots: list[Any]) -> None:
        self.slots: list[Slot] = []
        self.namespaces: list[Slot] = []  # of the user's objects, which may gain attributes
        self._own_packages = {_package(root) for root in roots} - {*_CORE_PACKAGES, "functools"}
        self._seen: dict[int, Any] = {}
        self._names = set(_CALLED_UNNAMED)
        # An attribute of a user's object counts only once some code is seen to name it.
        self._unnamed: list[Slot] = []
        queue = deque(("", root) for root in roots)
        while queue:
            path, value = queue.popleft()
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                self._add(self._children(path, value), queue)
            if not queue:
                named = [slot for slot in self._unnamed if slot.key in self._names]
                self._unnamed = [slot for slot in self._unnamed if slot.key not in self._names]
                self._add(named, queue)

    def _add(self, slots: Iterable[Slot], queue: deque[tuple[str, Any]]) -> None:
        for slot in slots:
            self.slots.append(slot)
            queue.append((slot.path, slot.value))

    def _children(self, path: str, value: Any) -> Iterator[Slot]:
        if isinstance(value, dict):
            if len(value) <= _LONGEST_CONTAINER:
                yield from (Slot(_join(path, k), value, k, v) for k, v in value.items())
        elif isinstance(value, list | tuple | deque):
            if len(value) <= _LONGEST_CONTAINER:
                yield from (Slot(_join(path, i), value, i, v) for i, v in enumerate(value))
        elif isinstance(value, UserDict | UserList | ChainMap):
            yield from _attributes(path, value)
        elif isinstance(value, types.MethodType):
            yield from _fixed(path, [value.__self__, value.__func__])
        elif isinstance(value, partial):
            yield from _fixed(path, [value.func, *value.args, value.keywords])
        elif isinstance(value, property):
            yield from _fixed(path, [value.fget])
        elif isinstance(value, staticmethod | classmethod):
            yield from _fixed(path, [value.__func__])
        elif isinstance(value, types.FunctionType):
            yield from self._function_slots(value)
        elif isinstance(value, types.ModuleType | type):
            if self._is_users(value):
                self._unnamed += _attributes(value.__name__, value)
        elif not isinstance(value, Tensor) and (
            hasattr(value, "__dict__") or hasattr(value, "__slots__")
        ):
            yield from self._instance_slots(path, value)

    def _function_slots(self, function: types.FunctionType) -> Iterator[Slot]:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if cell != types.CellType():  # an empty cell has no contents to read
                yield Slot(name, cell, CELL, cell.cell_contents)
        if self._is_users(function):
            names, scope = list(_names_in(code)), function.__globals__
            self._names.update(names)
            yield from (Slot(n, scope, n, scope[n]) for n in dict.fromkeys(names) if n in scope)
            yield from _fixed(code.co_name, [function.__defaults__, function.__kwdefaults__])
            self.namespaces += _fixed(code.co_name, [vars(function)])
            self._unnamed += _attributes(code.co_name, function)

    def _instance_slots(self, path: str, value: Any) -> Iterator[Slot]:
        classes = type(value).__mro__
        users = [cls for cls in classes if self._is_users(cls)]
        core = [cls for cls in classes if _package(cls) in _CORE_PACKAGES]
        is_record = dataclasses.is_dataclass(value) or isinstance(
            value, types.SimpleNamespace | argparse.Namespace
        )
        if not (users or core or is_record):
            return
        yield from _fixed(path, users)
        if (users or is_record) and hasattr(value, "__dict__"):
            self.namespaces += _fixed(path, [vars(value)])
        # Library code is not read, so it may use any public attribute.
        uses_all = any(c not in (nn.Module, PyroModule) for c in core) or (core and not users)
        for slot in _attributes(path, value):
            if slot.key in _MODULE_TABLES:
                yield slot._replace(path=path)
            elif slot.key in _ALWAYS_READ:
                yield slot
            elif uses_all and not slot.key.startswith("_"):
                if slot.key not in _BOOKKEEPING:
                    yield slot
            elif users or is_record:
                self._unnamed.append(slot)

    def _is_users(self, code: Any) -> bool:
        """Whether a function, class or Python module is the user's own, not a library's."""
        package = _package(code)
        if package in _CORE_PACKAGES or package in _STANDARD_PACKAGES:
            return False
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        return package in self._own_packages or not file.startswith(_INSTALLED)


def _package(value: Any) -> str:
    is_module = isinstance(value, types.ModuleType)
    name = value.__name__ if is_module else getattr(value, "__module__", None)
    return str(name or "").partition(".")[0]


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():  # for getattr
            yield constant


def _attributes(path: str, value: Any) -> list[Slot]:
    table, view = getattr(value, "__dict__", {}), _AttributeView(value)
    members = [
        key
        for cls in ([] if isinstance(value, type | types.ModuleType) else type(value).__mro__)
        if "__slots__" in vars(cls)
        for key, member in vars(cls).items()
        if isinstance(member, types.MemberDescriptorType) and hasattr(value, key)
    ]
    return [
        *(Slot(_join(path, key), table, key, item) for key, item in table.items()),
        *(Slot(_join(path, key), view, key, view[key]) for key in members),
    ]


class _AttributeView:
    """An object's `__slots__`, read as a dict."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __getitem__(self, key: str) -> Any:
        return getattr(self._owner, key, None)

    def __setitem__(self, key: str, value: Any) -> None:
        setattr(self._owner, key, value)


def _fixed(path: str, values: Iterable[Any]) -> list[Slot]:
    holder = tuple(values)
    return [Slot(path, holder, index, value) for index, value in enumerate(holder)]


def _join(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else str(key)
