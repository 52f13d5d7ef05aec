"""Running a model at one draw."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import pyro
from pyro import poutine
from pyro.poutine.condition_messenger import ConditionMessenger
from pyro.poutine.do_messenger import DoMessenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.calls import Call
from pyrobnn.primitives import sites
from pyrobnn.primitives.sites import Site
from pyrobnn.target.frozen import FrozenModel, is_state
from pyrobnn.target.roles import MarkConditioned
from pyrobnn.target.subsamples import ChosenRows, Indices, whole_shape

Sites = dict[str, Site]


class AtValues(ChosenRows, MarkConditioned):
    """Gives latent sites their drawn values, and keeps every finished site.

    A site for which `is_stale(site, earlier sites)` holds is drawn afresh, and noted in `stale`.
    """

    def __init__(
        self,
        values: Mapping[str, Tensor],
        rows: Indices | None = None,
        is_stale: Callable[[Site, Sites], bool] | None = None,
    ) -> None:
        super().__init__(rows)
        self.values, self._is_stale = values, is_stale
        self.sites: Sites = {}
        self.stale: set[str] = set()

    def _pyro_sample(self, msg: Site) -> None:
        name = msg["name"]
        if site_is_subsample(msg):
            ChosenRows._pyro_sample(self, msg)
            return
        MarkConditioned._pyro_sample(self, msg)
        if msg["infer"].get(sites.IS_CONDITIONED) and _has_other_rows(msg):
            msg.update(value=None, is_observed=False)  # these are the training data
        if msg["value"] is not None:
            return
        if name in self.values and self._is_stale and self._is_stale(msg, self.sites):
            self.stale.add(name)
        elif name in self.values:
            msg["value"] = self._fitted(self.values[name], msg)

    def _fitted(self, value: Tensor, site: Site) -> Tensor:
        if fits(value, whole_shape(site)):
            return self.cut(value, site)
        if fits(value, sites.plain_shape(site)):
            return value.reshape(sites.plain_shape(site))
        raise ValueError(
            f"The posterior has shape {tuple(value.shape)} at {site['name']!r}, where the model "
            f"has {tuple(whole_shape(site))}. It belongs to another model, or the site has one "
            "value for each training row or group and so says nothing about new ones. For those, "
            f"resample=[{site['name']!r}] draws it afresh from its prior."
        )

    def _pyro_post_sample(self, msg: Site) -> None:
        super()._pyro_post_sample(msg)
        if not site_is_subsample(msg):
            self.sites[msg["name"]] = msg


def _has_other_rows(site: Site) -> bool:
    shape, event_dim = getattr(site["value"], "shape", ()), site["fn"].event_dim
    return any(
        event_dim - frame.dim <= len(shape) and shape[frame.dim - event_dim] not in (1, frame.size)
        for frame in site["cond_indep_stack"]
        if frame.vectorized
    )


def fits(value: Tensor, shape: Any) -> bool:
    return [n for n in value.shape if n != 1] == [n for n in shape if n != 1]


@contextmanager
def isolated(*handlers: Any) -> Iterator[None]:
    """For a run of a model that has been checked, under these handlers and no others."""
    with poutine.block(), checks.skipped(), pyro.validation_enabled(False), ExitStack() as stack:
        for handler in filter(None, handlers):
            stack.enter_context(handler)
        yield


def run_at(
    model: FrozenModel, call: Call, values: Mapping[str, Tensor] | AtValues, *handlers: Any
) -> tuple[Sites, dict[str, Tensor]]:
    """The model's sites and its networks' outputs, given the values of some sites.

    A draw may also bring tensors of the model's state, as a member of an ensemble does. Of the
    handlers around this call only `condition` and `do` apply, since they change the model.
    """
    conditioned = values if isinstance(values, AtValues) else AtValues(values)
    own = {name: value for name, value in conditioned.values.items() if is_state(name)}
    interventions = map(copy.copy, sites.enclosing_handlers(ConditionMessenger, DoMessenger))
    with isolated(conditioned, *handlers, *interventions), sites.recorded_outputs() as outputs:
        call(model.with_own(own))
    return conditioned.sites, outputs
