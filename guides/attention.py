"""The guide of a transformer with random attention (Cinquin et al. 2021).

It runs the network, and draws each layer's attention around that layer's own scores. So it suits
any rows, and its KL is a sum over them that scales with the batch as the likelihood does.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.calls import Model
from pyrobnn.guides.mean_field import AutoMeanField
from pyrobnn.posterior.methods.attention import AttentionDraws
from pyrobnn.posterior.sources import NoSites
from pyrobnn.primitives import sites
from pyrobnn.target.structure import Structure


class AutoAttention(AutoMeanField):
    """Learns each head's spread: σ for Gaussian attention, and 1 / √sharpness for Dirichlet.

    Any random weights, and other sites, get a mean-field guide, to which `options` go.
    """

    def __init__(self, model: Model, *, init_spread: float = 0.1, **options: Any) -> None:
        super().__init__(model, "weights", **options)
        self._init_spread = checks.positive("init_spread", init_spread)

    def check_sites(self, structure: Structure) -> None:
        if not structure.attention:
            raise ValueError(
                "AutoAttention needs a BNN of models.Transformer(..., attention='gaussian' or "
                "'dirichlet'); this model has no random attention."
            )
        if structure.latents:
            super().check_sites(replace(structure, attention={}))

    def initialise(self, structure: Structure) -> None:
        super().initialise(structure)
        self._layers = list(structure.attention)
        for name, site in structure.attention.items():
            heads = site["value"].shape[1:2]
            self.add_parameter(
                f"rho.{name}", site["value"].new_full(heads, math.log(self._init_spread))
            )

    def spreads(self) -> dict[str, Tensor]:
        """By site, one for each head."""
        self.require_fitted()
        return {name: self.stored_parameter(f"rho.{name}").detach().exp() for name in self._layers}

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        values = super().forward(*args, **kwargs)
        with _Propose(values, {name: self.parameter(f"rho.{name}").exp() for name in self._layers}):
            self.model(*args, **kwargs)
        return values

    def draw_source(self) -> Any:
        spreads = self.spreads()
        return AttentionDraws(super().draw_source() if self._latents else NoSites(), spreads)


class _Propose(Messenger):
    """Makes the model's attention sites the guide's, and hides its other sites."""

    def __init__(self, values: dict[str, Tensor], spreads: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._values, self._spreads = values, spreads

    def _pyro_sample(self, msg: sites.Site) -> None:
        name = msg["name"]
        if name in self._spreads:
            msg["fn"], msg["infer"] = msg["infer"][sites.SCORES].posterior(self._spreads[name]), {}
        elif not site_is_subsample(msg):
            msg["value"], msg["stop"] = self._values.get(name, msg["value"]), True

    def _pyro_post_sample(self, msg: sites.Site) -> None:
        if msg["name"] in self._spreads:
            self._values[msg["name"]] = msg["value"]
