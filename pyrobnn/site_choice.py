"""Picking latent sites, by pattern or by their place in a network."""

from collections.abc import Sequence

from pyrobnn import sites
from pyrobnn.engine.layout import Layout
from pyrobnn.engine.potential import Potential
from pyrobnn.priors.assignment import select


def matching(patterns: str | Sequence[str], layout: Layout, argument: str) -> list[str]:
    given = [patterns] if isinstance(patterns, str) else patterns
    found = select(given, {name: [name] for name in layout.shapes}, argument).values()
    return [name for name in layout.shapes if any(name in names for names in found)]


def last_layer(potential: Potential) -> list[str]:
    """The moving sites of the layer that a `BayesianNet` defines last."""
    latents = potential.structure.latents
    weights = [name for name, site in latents.items() if site["infer"].get(sites.IS_WEIGHT)]
    layers = {name: name.rpartition(".")[0] for name in weights}
    return [n for n in weights if layers[n] == layers[weights[-1]] and n in potential.layout.shapes]
