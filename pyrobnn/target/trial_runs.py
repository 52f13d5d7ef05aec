"""Questions about a model and its data that only a run can answer."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import pyro
import torch
from pyro import poutine
from torch import Tensor

from pyrobnn.core import data
from pyrobnn.core.calls import Call, Model, declared_targets
from pyrobnn.core.randomness import forked_random_state, seeded
from pyrobnn.engine.batching import in_turn
from pyrobnn.engine.reachable import reachable_modules
from pyrobnn.primitives import sites
from pyrobnn.primitives.observations import HOW_TO_LEAVE_OUT
from pyrobnn.primitives.sites import Site
from pyrobnn.target import layout
from pyrobnn.target.enumeration import Enumerate, Summed
from pyrobnn.target.frozen import evaluating
from pyrobnn.target.initial_values import StartAt, default_start
from pyrobnn.target.subsamples import ChosenRows, over_all_rows


def check_enumeration(model: Model, call: Call, summed: Summed) -> None:
    """Refuse a program whose discrete sites cannot take all their values at once."""
    if not summed.discrete:
        return
    fixed: dict[str, Tensor] = {}

    def run(values: Mapping[str, Tensor], handler: Any) -> dict[str, Site]:
        def start(site: Site) -> Tensor:
            name = site["name"]
            if name not in fixed and name not in values:
                fixed[name] = default_start(site)
                if layout.is_real(site["fn"].support):  # a layer of zeros would hide a wrong index
                    fixed[name] = fixed[name] + 0.1 * torch.randn_like(fixed[name])
            return values[name] if name in values else fixed[name]

        inner = handler or nullcontext()
        with seeded(0), poutine.trace() as tracer, StartAt(start, ()), ChosenRows(), inner:
            call(model)
        return dict(sites.sample_sites(tracer.trace))

    with (
        seeded(1),
        poutine.block(),
        evaluating(reachable_modules(model).values()),
        pyro.validation_enabled(False),
        torch.no_grad(),
    ):
        run({}, None)
        Enumerate(summed).check(run)


def check_data(model: Model, call: Call) -> bool:
    """Refuse NaN and infinities, unless the model masks them. Returns whether there are any."""
    try:
        call.check_values()
    except data.NonFiniteDataError as error:
        if not _is_finite(model, call):
            error.args = (f"{error} {HOW_TO_LEAVE_OUT}",)
            raise
        return True
    return False


def _is_finite(model: Model, call: Call) -> bool:
    """Whether the model's density and its gradient are, at some point and on all rows."""

    def on_rows(chosen: Any) -> dict[str, Tensor]:
        rows = ChosenRows(chosen)
        with poutine.trace() as tracer, StartAt(default_start, declared_targets(model)), rows:
            call(model)
        plates.blocks, plates.sizes = rows.blocks, rows.sizes
        nodes = tracer.trace.nodes.values()
        total: Any = sum(sites.log_density(site) for _, site in sites.sample_sites(tracer.trace))
        leaves = [s["value"] for s in nodes if getattr(s.get("value"), "requires_grad", False)]
        slopes = torch.autograd.grad(total, leaves, materialize_grads=True) if leaves else ()
        if not all(part.isfinite().all() for part in (total, *slopes)):
            raise FloatingPointError
        return {}

    plates, store = ChosenRows(), pyro.get_param_store()
    with (
        forked_random_state(),
        store.scope(store.get_state()),
        poutine.block(),
        evaluating(reachable_modules(model).values()),
        torch.inference_mode(False),
        torch.enable_grad(),
        pyro.validation_enabled(False),
    ):
        try:
            on_rows({})
            if plates.blocks:
                over_all_rows(on_rows, plates, {}, in_turn)
        except (FloatingPointError, data.NonFiniteDataError, RuntimeError, IndexError):
            return False
    return True
