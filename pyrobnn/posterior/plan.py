"""One checked run of a model at one draw, which tells how to run it at all the others."""

import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pyrobnn import checks, sites
from pyrobnn.calls import Call
from pyrobnn.engine.frozen import FrozenModel, is_state, only_sites
from pyrobnn.errors import warn
from pyrobnn.randomness import forked_random_state
from pyrobnn.sites import Site


class Conditioned(Messenger):
    """Gives latent sites their drawn values, and keeps every finished site."""

    def __init__(self, values: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._values = values
        self.sites: dict[str, Site] = {}

    def _pyro_sample(self, msg: Site) -> None:
        name = msg["name"]
        if site_is_subsample(msg):
            drawn = getattr(msg["fn"], "subsample_size", None)
            if msg["value"] is None and drawn is not None and drawn < msg["fn"].size:
                raise ValueError(
                    f"The plate {name!r} draws a random subsample, so predictions would not line "
                    "up with the rows. Make subsample_size an argument, and pass None here."
                )
        elif msg["value"] is None and name in self._values:
            value, shape = self._values[name], msg["fn"].shape()
            if [n for n in value.shape if n != 1] != [n for n in shape if n != 1]:
                raise ValueError(
                    f"The posterior has shape {tuple(value.shape)} at {name!r}, where the model "
                    f"has {tuple(shape)}. It belongs to another model, or the site has one value "
                    "for each training row and so says nothing about new rows."
                )
            msg["value"] = value.reshape(shape)

    def _pyro_post_sample(self, msg: Site) -> None:
        if not site_is_subsample(msg):
            self.sites[msg["name"]] = msg


def run_at(
    model: FrozenModel, call: Call, values: Mapping[str, Tensor], handler: Any = None
) -> tuple[dict[str, Site], dict[str, Tensor]]:
    """The model's sites and its networks' outputs, given the values of some sites.

    A draw may also bring tensors of the model's state, as a member of an ensemble does.
    """
    with (
        poutine.block(),
        checks.skipped(),
        pyro.validation_enabled(False),
        sites.recorded_outputs() as outputs,
        Conditioned(values) as conditioned,
        handler or nullcontext(),
    ):
        call(model.with_own({name: value for name, value in values.items() if is_state(name)}))
    return conditioned.sites, outputs


@dataclass(frozen=True)
class Plan:
    sites: dict[str, Site]
    outputs: dict[str, Tensor]
    targets: tuple[str, ...]  # the data sites, observed in this call or not
    observed: tuple[str, ...]  # those of them that this call observes
    per_row_latents: list[str]
    placeholders: dict[str, Tensor]  # a value for a final target, which need not be sampled
    largest_per_draw: int  # elements of the largest tensor that depends on the draw
    largest_shared: int  # and of the largest that a chunk of draws computes only once


def make_plan(
    model: FrozenModel,
    call: Call,
    draw: Mapping[str, Tensor],
    observed: tuple[str, ...] | None,
    handler: Any,
) -> Plan:
    with (
        forked_random_state(),
        torch.no_grad(),
        _warning_of_layers(model),
        _LargestTensors(draw.values()) as sizes,
    ):
        found, outputs = run_at(model, call, draw, handler)
    draw = only_sites(draw)
    if unknown := draw.keys() - found.keys():
        raise ValueError(
            f"The posterior belongs to another model: this one has no site {sorted(unknown)}."
        )
    given = [name for name, site in found.items() if sites.is_data(site)]
    for name in given:
        sites.check_observation(name, found[name])
    given = [name for name in given if observed is None or name in observed]
    undrawn = [name for name, site in found.items() if not site["is_observed"] and name not in draw]
    if observed is None:
        # With nothing else to go by, a single site without draws must be the target.
        observed = tuple(undrawn) if len(undrawn) == 1 and not given else ()
    if missing := [name for name in undrawn if name not in observed]:
        raise ValueError(
            f"The posterior has no draws of {missing}, which would come from the prior. If some "
            "of these are targets, pass the training data when you make the posterior."
        )
    last = next(reversed(found), None)
    placeholders = {last: found[last]["value"]} if last in undrawn and last is not None else {}
    targets = tuple(name for name in found if name in given or name in undrawn)
    per_row = [name for name in draw if sites.plate_frame(found[name], sites.DATA_PLATE)]
    return Plan(
        found, outputs, targets, tuple(given), per_row, placeholders, sizes.per_draw, sizes.shared
    )


class _LargestTensors(TorchFunctionMode):
    per_draw, shared = 1, 1

    def __init__(self, drawn: Iterable[Tensor]) -> None:
        super().__init__()
        self._drawn = weakref.WeakValueDictionary({id(tensor): tensor for tensor in drawn})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        operands = _flattened((*args, *(kwargs or {}).values()))
        is_drawn = "rand" in func.__name__ or any(id(item) in self._drawn for item in operands)
        for item in _flattened((result,)):
            if isinstance(item, Tensor) and is_drawn:
                self._drawn[id(item)], self.per_draw = item, max(self.per_draw, item.numel())
            elif isinstance(item, Tensor):
                self.shared = max(self.shared, item.numel())
        return result


def _flattened(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        yield from _flattened(value) if isinstance(value, tuple | list) else (value,)


@contextmanager
def _warning_of_layers(model: FrozenModel) -> Iterator[None]:
    """Warn of layers that the snapshot does not cover, or that mix rows."""
    known = {id(layer) for module in model.modules for layer in module.modules()}
    strangers: set[str] = set()
    coupling: set[str] = set()

    def note(layer: nn.Module, _: Any) -> None:
        has_state = [*layer.parameters(False), *layer.buffers(False)] or "Dropout" in str(
            type(layer)
        )
        if id(layer) not in known and has_state:
            strangers.add(type(layer).__name__)
        if "BatchNorm" in type(layer).__name__ and getattr(layer, "running_mean", 0) is None:
            coupling.add(type(layer).__name__)

    with nn.modules.module.register_module_forward_pre_hook(note):
        yield
    if coupling:
        warn(f"{coupling.pop()} keeps no running statistics, so a prediction depends on its batch.")
    if strangers:
        warn(
            f"The model runs layers ({', '.join(sorted(strangers))}) that it holds in no variable "
            "or attribute. The posterior neither saves them nor puts them in evaluation mode."
        )
