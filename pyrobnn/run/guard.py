"""Noticing that a step has turned NaN or infinite, naming its site, and taking it back."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import reduce

import torch
from pyro.optim import PyroOptim
from pyro.poutine import Trace
from torch import Tensor, nn

from pyrobnn.errors import NonFiniteError
from pyrobnn.primitives import ownership

_ADVICE = "The parameters are as they were before this step. Try a smaller learning rate"


def all_finite(tensors: Iterable[Tensor]) -> Tensor:
    """x - x is 0 for a finite x and NaN otherwise, so one sum tests everything, in a graph too."""
    return reduce(torch.add, ((tensor - tensor).sum() for tensor in tensors)) == 0


def check_terms(terms: Mapping[str, Tensor], step: int) -> None:
    for name, term in terms.items():
        if not term.isfinite():
            raise non_finite_loss(step, name, float(term.detach()))


def non_finite_loss(step: int, site: str | None, value: float) -> NonFiniteError:
    place = f", at site {site!r}" if site else ""
    return NonFiniteError(
        f"The loss became non-finite ({value}) at step {step}{place}. {_ADVICE}, standardised "
        "data, or a look at the parameters of that site's distribution.",
        step,
        site,
    )


def check_tensors(tensors: Mapping[str, Tensor | None], what: str, step: int) -> None:
    for store_name, tensor in tensors.items():
        if tensor is not None and not all_finite([tensor.detach()]):
            name = ownership.local_name(store_name)
            # The library's guides name a parameter "{role}.{site}".
            site = name.partition(".")[2] if ownership.is_of_guide(store_name) else name
            raise NonFiniteError(
                f"The {what} of the parameter {name!r} (site {site!r}) became non-finite at step "
                f"{step}. {_ADVICE}, or look for a root or logarithm of zero in the model.",
                step,
                site,
            )


def check_gradients(parameters: Mapping[str, Tensor], step: int) -> None:
    try:
        check_tensors({name: p.grad for name, p in parameters.items()}, "gradient", step)
    except NonFiniteError:
        clear_gradients(parameters)
        raise


def clear_gradients(parameters: Mapping[str, Tensor]) -> None:
    for parameter in parameters.values():
        parameter.grad = None


def guarded_update(optim: PyroOptim, parameters: Mapping[str, Tensor], step: int) -> None:
    """The optimiser's step, taken back if it overflows."""
    backup = Backup(parameters.values())
    optim(list(parameters.values()))
    clear_gradients(parameters)
    try:
        check_tensors(parameters, "new value", step)
    except NonFiniteError:
        backup.restore()
        raise


def assign(tensors: Iterable[Tensor], originals: Iterable[Tensor]) -> None:
    with torch.no_grad():
        for tensor, original in zip(tensors, originals, strict=True):
            tensor.copy_(original)


class Backup:
    """The present values of some tensors, for a step that may have to be taken back."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = list(tensors)
        self._originals = [tensor.detach().clone() for tensor in self._tensors]

    def restore(self) -> None:
        assign(self._tensors, self._originals)

    def restore_unless(self, is_good: Tensor) -> None:
        """Without a branch, so that it can be recorded."""
        for tensor, original in zip(self._tensors, self._originals, strict=True):
            tensor.copy_(torch.where(is_good, tensor, original))


@contextmanager
def preserved(tensors: Iterable[Tensor]) -> Iterator[None]:
    backup = Backup(tensors)
    try:
        yield
    finally:
        backup.restore()


@contextmanager
def undone_on_error(tensors: Iterable[Tensor]) -> Iterator[None]:
    backup = Backup(tensors)
    try:
        yield
    except Exception:
        backup.restore()
        raise


def moving_buffers(modules: Iterable[nn.Module]) -> list[Tensor]:
    """Running statistics, which a step changes before its loss is known."""
    return [
        buffer
        for module in modules
        for layer in module.modules()
        if layer.training and getattr(layer, "track_running_stats", False)
        for buffer in layer.buffers(recurse=False)
    ]


def leaves(trace: Trace) -> dict[str, Tensor]:
    """The unconstrained tensors behind the param sites of a trace."""
    found: dict[int, tuple[str, Tensor]] = {}
    for name, site in trace.nodes.items():
        if site["type"] == "param":
            value = site["value"]
            leaf = value.unconstrained() if hasattr(value, "unconstrained") else value
            found.setdefault(id(leaf), (name, leaf))
    return dict(found.values())
