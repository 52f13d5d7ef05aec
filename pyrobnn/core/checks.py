"""Checks of settings, and checks of tensor values that survive compilation.

A graph cannot branch on a value, so while one is recorded `require` hands its condition to the
graph as an output. When that output is false the step is run again in Python, which raises.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

_collected: ContextVar[list[Tensor] | None] = ContextVar("collected", default=None)
_skipped: ContextVar[bool] = ContextVar("skipped", default=False)


@contextmanager
def assigned(variable: ContextVar[Any], value: Any) -> Iterator[Any]:
    """Give a context variable a value for the length of a `with` block."""
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def collected() -> Any:
    """A context that gathers the conditions of `require` in a list instead of raising."""
    return assigned(_collected, [])


def skipped() -> Any:
    """A context without checks, for code that has checked its data once already."""
    return assigned(_skipped, True)


def are_immediate() -> bool:
    """Whether values may be read now, to raise or to warn."""
    return not _skipped.get() and _collected.get() is None


def require(
    valid: Callable[[], Tensor],
    message: Callable[[Tensor], str],
    error: type[ValueError] = ValueError,
) -> None:
    """Raise `error(message(invalid))` unless every entry of `valid()` is true."""
    if _skipped.get():
        return
    mask = valid()
    conditions = _collected.get()
    if conditions is not None:
        conditions.append(mask.all())
    elif not mask.all():
        raise error(message(~mask))


def first_index(mask: Tensor) -> tuple[int, ...]:
    return tuple(torch.nonzero(mask)[0].tolist())


def positive(name: str, value: Any, *, or_zero: bool = False) -> float:
    if type(value) is float and 0 < value < math.inf:  # some settings are checked at every step
        return value
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    is_number = isinstance(value, Real) and math.isfinite(value)
    if not is_number or value < 0 or (value == 0 and not or_zero):
        wanted = "zero or a positive number" if or_zero else "a positive number"
        raise ValueError(f"{name} must be {wanted}; got {value!r}.")
    return float(value)


def count(name: str, value: Any, *, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number, at least {minimum}; got {value!r}.")
    return int(value)


def fraction(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise ValueError(f"{name} must lie strictly between 0 and 1; got {value!r}.")
    return float(value)


def one_of(name: str, value: Any, options: Sequence[Any]) -> Any:
    if value not in options:
        raise ValueError(f"{name} must be one of {list(options)}; got {value!r}.")
    return value


def instance(name: str, value: Any) -> Any:
    if isinstance(value, type):
        raise TypeError(f"{name} is the class {value.__name__}; call it: {value.__name__}(...).")
    return value


def positive_support(name: str, distribution: Any) -> Any:
    support = getattr(distribution, "support", None)
    support = getattr(support, "base_constraint", support)
    if (torch.as_tensor(getattr(support, "lower_bound", -1.0)) < 0).any():
        raise ValueError(
            f"{name} needs a distribution over positive numbers; got {distribution!r}."
        )
    return distribution
