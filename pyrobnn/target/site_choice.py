"""Picking latent sites, by pattern or by their place in a network."""

from collections.abc import Collection, Sequence
from typing import Any

from torch import nn

from pyrobnn.errors import warn
from pyrobnn.priors.assignment import select
from pyrobnn.target.frozen import has_power_iteration
from pyrobnn.target.layout import Layout
from pyrobnn.target.potential import Potential
from pyrobnn.target.structure import inspect_model


def matching(patterns: str | Sequence[str], layout: Layout, argument: str) -> list[str]:
    given = [patterns] if isinstance(patterns, str) else patterns
    found = select(given, {name: [name] for name in layout.shapes}, argument).values()
    return [name for name in layout.shapes if any(name in names for names in found)]


def last_layer(potential: Potential) -> list[str]:
    """The moving sites of the layer that a `BayesianNet` defines last."""
    weights = potential.structure.weights
    layers = {name: name.rpartition(".")[0] for name in weights}
    return [n for n in weights if layers[n] == layers[weights[-1]] and n in potential.layout.shapes]


def output_layer(potential: Potential) -> list[str]:
    """The sites of the random layer that runs last, wherever it is defined."""
    ran: list[nn.Module] = []
    with nn.modules.module.register_module_forward_pre_hook(lambda layer, _: ran.append(layer)):
        inspect_model(potential.frozen.model, potential.example_call)
    turns = {layer: turn for turn, layer in enumerate(ran)}
    layers = _layers_by_site(potential)
    last = max(reversed(layers.values()), key=lambda layer: turns.get(layer, -1), default=None)
    return [name for name, layer in layers.items() if layer is last]


def warn_of_spectral_norms(potential: Potential, names: Collection[str], method: str) -> None:
    """In evaluation mode, torch divides by uᵀ W v with the vectors u and v of the last training."""
    layers = {name: layer for name, layer in _layers_by_site(potential).items() if name in names}
    stale = [
        name
        for name, layer in layers.items()
        if name.endswith(("_orig", "original"))
        if any(map(has_power_iteration, (layer, *layer.children())))
    ]
    if stale:
        warn(
            f"{method} holds the vectors of torch's spectral_norm fixed, so the norm of a draw of "
            f"{', '.join(stale)} is 1 only near the present weights. Leave these out of only=, or "
            "use a guide or an Ensemble, which keep the vectors up to date."
        )


def _layers_by_site(potential: Potential) -> dict[str, nn.Module]:
    nets: list[Any] = [
        m for top in potential.frozen.modules for m in top.modules() if hasattr(m, "random_sites")
    ]
    return {
        net.site_name(name): net.module.get_submodule(name.rpartition(".")[0])
        for net in nets
        for name in net.priors
    }
