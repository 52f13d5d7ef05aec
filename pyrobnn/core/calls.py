"""The arguments of one call of a model, by name."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from pyro.nn import PyroModule
from pyro.poutine.messenger import Messenger
from pyro.poutine.reparam_messenger import ReparamHandler
from torch import Tensor, nn

from pyrobnn.core import data

Model = Callable[..., Any]


def unwrap(model: Model) -> Model:
    """The model inside handlers such as `poutine.block(model)`."""
    while isinstance(model, partial | ReparamHandler):
        if isinstance(model, ReparamHandler):
            model = model.fn
        elif isinstance(model.func, partial) and not model.args:
            model = model.func
        elif len(model.args) == 2 and isinstance(model.args[0], Messenger):
            model = model.args[1]
        else:
            break
    return model


def declared_targets(model: Model) -> tuple[str, ...]:
    """The sites that a model such as `BNN` knows to be its data, even when none are passed."""
    return tuple(getattr(unwrap(model), "observed_sites", ()))


def require_program(model: Any, method: str) -> None:
    is_network = type(model).__module__.startswith(("torch.nn.", "pyrobnn.models.architectures"))
    is_plain = is_network and not any(isinstance(layer, PyroModule) for layer in model.modules())
    if is_plain or not callable(model):
        raise TypeError(
            f"{method} needs a Pyro model, such as pyrobnn.BNN(net); got "
            f"{'the plain network ' * is_plain}{type(model).__name__}."
        )


def positional_parameters(model: Model) -> list[inspect.Parameter]:
    function = _function_of(model)
    if isinstance(function, MethodType):
        return _parameters_of_method(function.__func__)[1:]
    if isinstance(function, FunctionType):
        if function not in _of_functions:
            _of_functions[function] = _parameters(function)
        return _of_functions[function]
    return _parameters(function)


class _Absent:
    def __repr__(self) -> str:
        return "None"


ABSENT: Any = _Absent()  # the default of an option that `yielding` may hand to the model


def yielding(model: Model, kwargs: Mapping[str, Any], **options: Any) -> tuple[list[Any], Any]:
    """The values of `options`, and `kwargs` with those that the model itself has a name for."""
    given = {name: value for name, value in options.items() if value is not ABSENT}
    theirs = given.keys() & keyword_parameters(model)[0] if given else set()
    ours = [None if name in theirs else given.get(name) for name in options]
    return ours, {**kwargs, **{name: given[name] for name in theirs}}


def keyword_parameters(model: Model) -> tuple[list[str], bool]:
    """The names that the model takes as keywords, and whether it may take any other."""
    found = inspect.signature(_function_of(model)).parameters.values()
    names = [p.name for p in found if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    inner = unwrap(model)
    usual = (nn.Module.__call__, PyroModule.__call__)
    has_own_call = isinstance(inner, nn.Module) and type(inner).__call__ not in usual
    return names, has_own_call or any(p.kind is p.VAR_KEYWORD for p in found)


def _function_of(model: Model) -> Model:
    model = unwrap(model)
    return model.forward if isinstance(model, nn.Module) else model


def _parameters(function: Model) -> list[inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]


_parameters_of_method = lru_cache(maxsize=64)(_parameters)
_of_functions: "WeakKeyDictionary[Model, list[inspect.Parameter]]" = WeakKeyDictionary()


class FlatCall(NamedTuple):
    tensors: list[Tensor]
    key: Hashable  # equal for calls that differ in their tensors alone
    objects: list[Any]  # arguments that count by identity, and may change inside

    @property
    def signature(self) -> Hashable:
        return self.key, *[(t.shape, t.dtype) for t in self.tensors]


@dataclass(slots=True)
class Call:
    """Positional and keyword arguments, and the names that the model gives the former."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    names: tuple[str, ...]

    @classmethod
    def of(cls, model: Model, args: Iterable[Any], kwargs: Mapping[str, Any]) -> "Call":
        args = tuple(args)
        names = [parameter.name for parameter in positional_parameters(model)]
        names += [f"argument {index}" for index in range(len(names), len(args))]
        return cls(args, dict(kwargs), tuple(names[: len(args)]))

    @classmethod
    def of_batch(cls, model: Model, batch: Any, kwargs: Mapping[str, Any]) -> "Call":
        """From one item of a `DataLoader`: a tuple or dict of arguments, or a single one."""
        if isinstance(batch, Mapping):
            arguments_of = getattr(unwrap(model), "arguments_of", dict)
            return cls.of(model, (), {**arguments_of(batch), **kwargs})
        return cls.of(model, batch if isinstance(batch, list | tuple) else (batch,), kwargs)

    @classmethod
    def padded(cls, model: Model, args: Iterable[Any], kwargs: Mapping[str, Any]) -> "Call":
        """As `of`, with `None` for required arguments that are left out, such as the targets."""
        args = tuple(args)
        rest = positional_parameters(model)[len(args) :]
        missing = {p.name: None for p in rest if p.default is p.empty and p.name not in kwargs}
        return cls.of(model, args, {**kwargs, **missing})

    def __call__(self, model: Model) -> Any:
        return model(*self.args, **self.kwargs)

    def items(self) -> list[tuple[str, Any]]:
        return [*zip(self.names, self.args, strict=True), *self.kwargs.items()]

    def map(self, function: Callable[[Any, str], Any]) -> "Call":
        """The call with `function(argument, its name)` in place of each argument."""
        return Call(
            tuple(map(function, self.args, self.names)),
            {name: function(value, name) for name, value in self.kwargs.items()},
            self.names,
        )

    def flatten(self) -> "FlatCall":
        if not self.kwargs and all(type(argument) is Tensor for argument in self.args):
            return FlatCall(list(self.args), len(self.args), [])
        tensors: list[Tensor] = []
        objects: list[Any] = []

        def skeleton(value: Any) -> Any:
            if isinstance(value, Tensor):
                tensors.append(value)
                return Tensor
            if isinstance(value, tuple | list):
                return type(value), *map(skeleton, value)
            if isinstance(value, Mapping):
                return tuple(value), *map(skeleton, value.values())
            if value is None or isinstance(value, int | float | str | np.generic):
                return type(value), value
            objects.append(value)
            return id(value)

        return FlatCall(tensors, (skeleton(self.args), skeleton(self.kwargs)), objects)

    def with_tensors(self, tensors: Iterable[Tensor]) -> "Call":
        """The call with other tensors, in the order of `flatten`."""
        remaining = iter(tensors)
        return self.map(lambda v, name: data.map_arrays(lambda *_: next(remaining), v, name))

    def check_values(self) -> None:
        for name, value in self.items():
            data.check_values(value, name)
