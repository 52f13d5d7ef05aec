"""Bayes by Backprop (Blundell et al. 2015): an independent Gaussian for every latent number.

Each unconstrained value is μ + exp(ρ) ξ. The optimum on a Gaussian posterior with precision
Λ has the right mean and the variances 1 / Λ_jj, which are too small where values are correlated.
"""

from collections.abc import Callable
from typing import Any, Literal

import pyro
import pyro.distributions as dist
import torch
from pyro.ops.tensor_utils import periodic_repeat
from torch import Tensor

from pyrobnn import checks, sites
from pyrobnn.calls import Model
from pyrobnn.engine import layout
from pyrobnn.engine.structure import Start, Structure
from pyrobnn.errors import warn
from pyrobnn.guides.base import Guide
from pyrobnn.guides.estimators import Flipout, LocalReparameterisation
from pyrobnn.posterior.sources import GaussianDraws
from pyrobnn.sites import Site

_RULES = {"weights": None, "local": LocalReparameterisation, "flipout": Flipout}
_INITIAL_SCALE = 0.01
_INITIAL_SHARE_OF_WEIGHTS = 0.01


class AutoMeanField(Guide):
    """A factorised Gaussian guide that starts at the network's present weights.

    `estimator` chooses how a step samples: one draw of the `"weights"` for the whole batch, or
    noise for each row by `"local"` reparameterisation or `"flipout"`. `init_scale` is the first
    standard deviation: by default 0.01, or 1% of a tensor's typical weight if that is less.
    `init_loc_fn` and `create_plates` are as in Pyro's `AutoNormal`.
    """

    def __init__(
        self,
        model: Model,
        estimator: Literal["weights", "local", "flipout"] = "weights",
        *,
        init_scale: float | None = None,
        init_loc_fn: Start | None = None,
        create_plates: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(model, init_loc_fn, create_plates)
        self.estimator = checks.one_of("estimator", estimator, list(_RULES))
        self._init_scale = None if init_scale is None else checks.positive("init_scale", init_scale)

    def initialise(self, structure: Structure) -> None:
        shapes, supports = {}, {}
        for name, site in self._latents.items():
            value = _for_whole_plates(site)
            shapes[name], supports[name] = value.shape, site["fn"].support
            loc = layout.bijection(supports[name]).inv(value)
            if not loc.isfinite().all():
                raise ValueError(f"The starting value of {name!r} is not inside its support.")
            scale = torch.full_like(loc, self._initial_scale(site))
            self.add_parameter(f"loc.{name}", loc)
            self.add_parameter(f"rho.{name}", scale.log())
        self._layout = layout.Layout(shapes, supports)
        if self.estimator != "weights":
            self._warn_of_unreachable_sites()

    def _initial_scale(self, site: Site) -> float:
        if self._init_scale is not None or not site["infer"].get(sites.IS_WEIGHT):
            return self._init_scale or _INITIAL_SCALE
        typical = float(site["value"].square().mean().sqrt()) or _INITIAL_SCALE
        return min(_INITIAL_SCALE, _INITIAL_SHARE_OF_WEIGHTS * typical)

    def _warn_of_unreachable_sites(self) -> None:
        others = {name: site for name, site in self._latents.items() if not _takes_rule(site)}
        nothing_reached = len(others) == len(self._latents)
        names = [
            name
            for name, site in others.items()
            if nothing_reached or (site["infer"].get(sites.IS_WEIGHT) and site["value"].dim() > 1)
        ]
        if names:
            warn(
                f"estimator={self.estimator!r} cannot reach {', '.join(names)}: it needs "
                "unconstrained weights of a BayesianNet. These sites are sampled directly, which "
                "gives the same objective with noisier gradients."
            )

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        values, rule = {}, _RULES[self.estimator]
        for name, site, plates in self.latent_sites(*args, **kwargs):
            loc, scale = self.parameter(f"loc.{name}"), self.parameter(f"rho.{name}").exp()
            event_dim = site["fn"].event_dim + loc.dim() - site["value"].dim()
            infer: Any = {sites.LAYER_RULE: rule(loc, scale)} if rule and _takes_rule(site) else {}
            with plates:
                if site["cond_indep_stack"]:
                    loc, scale = (
                        pyro.subsample(part, event_dim=event_dim) for part in (loc, scale)
                    )
                distribution = _on_support(loc, scale, event_dim, site["fn"].support)
                values[name] = pyro.sample(name, distribution, infer=infer)
        return values

    def median(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Each site at the centre of its Gaussian."""
        return self.draw_source().example()

    def quantiles(self, quantiles: list[float], *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Each site at the given quantiles of its Gaussian, along a new first axis."""
        source = self.draw_source()
        scores = torch.special.ndtri(source.loc.new_tensor(quantiles))[:, None]
        return self._layout.constrain(self._layout.split(source.loc + scores * source.scale))

    def draw_source(self) -> GaussianDraws:
        if self.prototype_trace is None:
            raise ValueError("The guide has not been fitted: it has never seen its model run.")
        loc, rho = (
            self._layout.flatten({n: self.stored_parameter(f"{kind}.{n}") for n in self._latents})
            for kind in ("loc", "rho")
        )
        return GaussianDraws(self._layout, loc, rho.exp(), None)


def _takes_rule(site: Site) -> bool:
    is_weight = bool(site["infer"].get(sites.IS_WEIGHT))
    return is_weight and layout.is_real(site["fn"].support) and not site["cond_indep_stack"]


def _for_whole_plates(site: Site) -> Tensor:
    value: Tensor = site["value"]
    for frame in site["cond_indep_stack"]:
        if frame.full_size != frame.size:
            value = periodic_repeat(value, frame.full_size, frame.dim - site["fn"].event_dim)
    return value


def _on_support(loc: Tensor, scale: Tensor, event_dim: int, support: Any) -> Any:
    """The guide's distribution at the model's own site, so that a closed-form KL can apply."""
    if layout.is_positive(support):
        return dist.LogNormal(loc, scale).to_event(event_dim)
    normal = dist.Normal(loc, scale).to_event(event_dim)
    if layout.is_real(support):
        return normal
    return dist.TransformedDistribution(normal, layout.bijection(support).with_cache())
