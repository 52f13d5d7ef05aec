"""Which sites' values each site's density reads, found by following them through one run."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor, fx

from pyrobnn.core import checks
from pyrobnn.core.randomness import forked_random_state
from pyrobnn.engine import torch_private
from pyrobnn.primitives import sites
from pyrobnn.primitives.sites import Site


def parents(run: Callable[[], Any], values: Mapping[str, Tensor]) -> dict[str, set[str]]:
    """For each site with a density, the sites of `values` that it reads.

    Gradients would not do: they miss an index, a comparison and a discrete value.
    """
    flow = _Flow()
    with (
        forked_random_state(),
        torch.no_grad(),
        checks.skipped(),
        pyro.validation_enabled(False),
        poutine.block(),
        _Follow(values, flow) as follow,
        flow,
    ):
        run()
    return follow.parents


class _Flow(torch_private.DispatchMode):
    """Marks memory rather than tensors, so that views and writes in place are followed too."""

    def __init__(self) -> None:
        super().__init__()
        # Holding a tensor keeps its memory from being reused.
        self._marks: dict[int, tuple[Tensor, set[str]]] = {}
        self.read_by_python: set[str] = set()

    def sources(self, value: Any) -> set[str]:
        keys = map(torch_private.storage_key, _tensors(value))
        return {name for key in keys if key in self._marks for name in self._marks[key][1]}

    def mark(self, value: Any, names: set[str]) -> None:
        for tensor in _tensors(value) if names else ():
            self._marks[torch_private.storage_key(tensor)] = tensor, names

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, names = func(*args, **(kwargs or {})), self.sources((args, kwargs))
        self.mark(result, names)
        if torch.Tag.data_dependent_output in func.tags:
            self.read_by_python |= names
        return result


class _Follow(Messenger):
    def __init__(self, values: Mapping[str, Tensor], flow: _Flow) -> None:
        super().__init__()
        self._values, self._flow = values, flow
        self.parents: dict[str, set[str]] = {}

    def _pyro_sample(self, msg: Site) -> None:
        if msg["name"] in self._values:
            msg["value"] = self._values[msg["name"]].detach().clone()

    def _pyro_post_sample(self, msg: Site) -> None:
        if site_is_subsample(msg) or sites.is_deterministic(msg):
            return
        flow, branched_on = self._flow, set(self._flow.read_by_python)
        self.parents[msg["name"]] = branched_on | flow.sources(sites.log_density(msg))
        flow.read_by_python = branched_on  # a distribution may check its own arguments
        if msg["name"] in self._values:
            flow.mark(msg["value"], {msg["name"]})


def _tensors(value: Any) -> Iterator[Tensor]:
    found: list[Any] = []
    fx.node.map_aggregate(value, found.append)
    return (item for item in found if isinstance(item, Tensor) and item.numel())
