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
    """The guide of a `models.Transformer` whose attention is random.

    It runs the network, and draws each layer's attention around the scores that the layer computes
    (Cinquin et al. 2021), so it applies to new rows too. It learns one spread for each attention
    head. For Gaussian attention that is the standard deviation of the scores. For Dirichlet
    attention it is 1 / √a, where a is the total concentration. Any random weights, and other latent
    sites, get the distributions of `AutoMeanField`.

    Args:
        model: A `BNN` of a `models.Transformer` with `attention="gaussian"` or `"dirichlet"`.
        init_spread: The starting spread of every head, above 0 and by default 0.1.
        **options: Settings for the sites other than attention. `family` is `"normal"` (the
            default), `"laplace"`, `"logistic"`, `"cauchy"` or `"student_t"`, which has `df` (3)
            degrees of freedom. `init_scale` is the starting scale, by default at most 0.01.
            `init_loc_fn` gives a site's starting value, and `create_plates` makes the plates from
            the model's arguments.

    Raises:
        ValueError: If an argument is out of range. The first run raises it if the model has no
            random attention.

    Examples:
        >>> import torch, pyrobnn
        >>> tokens, labels = torch.randint(10, (6, 5)), torch.randint(2, (6,))
        >>> net = pyrobnn.models.Transformer(2, num_tokens=10, width=8, attention="gaussian")
        >>> model = pyrobnn.BNN(net, likelihood=pyrobnn.likelihoods.Categorical(), only=[])
        >>> guide = pyrobnn.guides.AutoAttention(model)
        >>> loss = pyrobnn.SVI(model, guide).step(tokens, labels)
        >>> guide.spreads()["attention.0"].shape
        torch.Size([4])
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
        """Return the learned spread of every attention head.

        Returns:
            A dict from each attention site, such as `"attention.0"`, to a tensor of shape (heads,).

        Raises:
            ValueError: If the guide has never run.
        """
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
