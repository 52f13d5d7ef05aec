"""Guides made of independent parts. Sites that no part claims get a mean-field Gaussian."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import nullcontext
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.ops.tensor_utils import periodic_repeat
from pyro.poutine.runtime import am_i_wrapped, get_plates
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.calls import Model
from pyrobnn.errors import warn
from pyrobnn.guides.base import Guide
from pyrobnn.posterior.sources import GaussianDraws, Parametric, Product
from pyrobnn.primitives import sites
from pyrobnn.primitives.layer_rules import LayerRule
from pyrobnn.primitives.ownership import take_loaded
from pyrobnn.primitives.sites import Site
from pyrobnn.priors.assignment import select, specificity
from pyrobnn.target import layout
from pyrobnn.target.initial_values import Start
from pyrobnn.target.structure import Structure
from pyrobnn.target.subsamples import subsampled_frames

Read = Callable[[str], Tensor]  # a parameter of the guide, by its name: "{role}.{site}"
Setting = TypeVar("Setting")

_INITIAL_SCALE = 0.01
_INITIAL_SHARE_OF_WEIGHTS = 0.01
_SCALE_RATE = 0.003


class Part(ABC):
    """The guide of one tensor, or of one layer's weight and bias."""

    names: tuple[str, ...]  # its sites, in the model's order

    @abstractmethod
    def starts(self) -> dict[str, Tensor]:
        """The first values of its parameters."""

    @abstractmethod
    def sample(self, read: Read, earlier: Mapping[str, Tensor]) -> Iterator[Tensor]:
        """Sample each of its sites in turn; other sites may come between them."""

    @abstractmethod
    def source(self, read: Read) -> Parametric: ...


class FactorisedGuide(Guide):
    _factor_rate = 0.001  # a row's and a column's factor add up, and have steadier gradients

    def __init__(
        self,
        model: Model,
        init_scale: float | None = None,
        init_loc_fn: Start | None = None,
        create_plates: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(model, init_loc_fn, create_plates)
        self._init_scale = None if init_scale is None else checks.positive("init_scale", init_scale)
        self._parts: list[Part] = []

    def make_parts(self) -> list[Part]:
        return []

    def gaussian_rule(self, site: Site, loc: Tensor, scale: Tensor) -> LayerRule | None:
        """The layer rule of a site that no part claims."""
        return None

    def initialise(self, structure: Structure) -> None:
        self._parts = self.make_parts()
        self._part_of = {name: part for part in self._parts for name in part.names}
        for part in self._parts:
            for name, value in part.starts().items():
                self.add_parameter(name, value)
        shapes, supports = {}, {}
        for name, site in self._latents.items():
            if name in self._part_of:
                continue
            value = _for_whole_plates(site)
            shapes[name], supports[name] = value.shape, site["fn"].support
            loc = layout.bijection(supports[name]).inv(value)
            if not loc.isfinite().all():
                raise ValueError(f"The starting value of {name!r} is not inside its support.")
            self.add_parameter(f"loc.{name}", loc)
            self.add_parameter(f"rho.{name}", torch.full_like(loc, self.initial_log_scale(site)))
        self._layout = layout.Layout(shapes, supports)

    def leave_out(self, names: Collection[str]) -> None:
        super().leave_out(names)
        if self.prototype_trace is not None:
            self._layout = self._layout.only([n for n in self._layout.shapes if n not in names])

    def initial_log_scale(self, site: Site) -> float:
        is_weight = site["infer"].get(sites.IS_WEIGHT)
        if self._init_scale is not None or not is_weight:
            return math.log(self._init_scale or _INITIAL_SCALE)
        typical = float(site["value"].square().mean().sqrt()) or _INITIAL_SCALE
        return math.log(min(_INITIAL_SCALE, _INITIAL_SHARE_OF_WEIGHTS * typical))

    def network_scale_rate(self, name: str) -> float | None:
        role, _, site = name.partition(".")
        matrices = [n for n, s in self._latents.items() if is_free(s) and s["value"].dim() >= 2]
        is_weight = site in matrices or (site in self._latents and takes_rule(self._latents[site]))
        if not (role.endswith("rho") and is_weight and len(matrices) > 1):
            return None
        return _SCALE_RATE if role == "rho" else self._factor_rate

    def matrices(self) -> dict[str, Site]:
        """The sites that can be read as weight matrices; there must be one."""
        found = {
            name: site
            for name, site in self._latents.items()
            if is_free(site) and site["value"].dim() >= 2
        }
        if not found and self.master is None:
            raise ValueError(
                f"{type(self).__name__} found no weight matrix among {list(self._latents)}: it "
                "needs an unconstrained site with two or more axes, outside any plate. Use "
                "AutoMeanField."
            )
        return found

    def warn_of_sites_without_rules(self, estimator: str) -> None:
        others = {name: site for name, site in self._latents.items() if not takes_rule(site)}
        nothing_reached = len(others) == len(self._latents)
        names = [
            name
            for name, site in others.items()
            if nothing_reached or (site["infer"].get(sites.IS_WEIGHT) and site["value"].dim() > 1)
        ]
        if names:
            warn(
                f"estimator={estimator!r} cannot reach {', '.join(names)}: it needs "
                "unconstrained weights of a BayesianNet, or of torch's layers in a PyroModule. "
                "These sites are sampled directly, which gives the same objective with noisier "
                "gradients."
            )

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        values: dict[str, Tensor] = {}
        running: dict[Part, Iterator[Tensor]] = {}
        for name, site, plates in self.latent_sites(*args, **kwargs):
            part = self._part_of.get(name)
            if part is None:
                values[name] = self._sample_gaussian(name, site, plates)
                continue
            if part not in running:
                running[part] = part.sample(self.parameter, values)
            values[name] = next(running[part])
        return values

    def _sample_gaussian(self, name: str, site: Site, plates: Any) -> Tensor:
        loc, scale = self.parameter(f"loc.{name}"), self.parameter(f"rho.{name}").exp()
        event_dim = site["fn"].event_dim + loc.dim() - site["value"].dim()
        infer = with_rule(self.gaussian_rule(site, loc, scale) if takes_rule(site) else None)
        mask: Any = nullcontext()
        if sites.IS_READ in site["infer"]:
            infer[sites.IS_READ] = site["infer"][sites.IS_READ]
            # Unmasked, the entropy of an entry that is observed would grow without end.
            mask = mask if subsampled_frames(site) else poutine.mask(mask=site["mask"])
        with plates, mask:
            if site["cond_indep_stack"]:
                loc, scale = (pyro.subsample(part, event_dim=event_dim) for part in (loc, scale))
            distribution = _on_support(loc, scale, event_dim, site["fn"].support)
            return pyro.sample(name, distribution, infer=infer)

    def median(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Return the value of each latent site with all of the guide's noise switched off.

        Args:
            *args: The model's arguments. They are ignored, and accepted as in Pyro's autoguides.
            **kwargs: The model's keyword arguments, also ignored.

        Returns:
            A dict from each site's name to a tensor of the site's shape.

        Raises:
            ValueError: If the guide has never run.
        """
        with torch.no_grad():
            return FactorisedGuide.draw_source(self).example()

    def draw_source(self) -> Parametric:
        self.require_fitted()
        parts = [part.source(self.stored_parameter) for part in self._parts]
        parts += [self.gaussian_source()] if self._layout.shapes else []
        return parts[0] if len(parts) == 1 else Product(parts)

    def require_fitted(self) -> None:
        if self.prototype_trace is None:
            raise ValueError("The guide has not been fitted: it has never seen its model run.")
        take_loaded(self, self._named_parameters)

    def gaussian_source(self) -> GaussianDraws:
        loc, rho = (
            self._layout.flatten(
                {name: self.stored_parameter(f"{role}.{name}") for name in self._layout.shapes}
            )
            for role in ("loc", "rho")
        )
        return GaussianDraws(self._layout, loc, rho.exp(), None)


def is_free(site: Site) -> bool:
    """Whether the site is unconstrained and outside all plates."""
    is_one_event = len(site["fn"].event_shape) == site["value"].dim()
    return layout.is_real(site["fn"].support) and not site["cond_indep_stack"] and is_one_event


def takes_rule(site: Site) -> bool:
    return bool(site["infer"].get(sites.IS_WEIGHT)) and is_free(site)


def with_rule(rule: LayerRule | None) -> Any:
    return {} if rule is None else {sites.LAYER_RULE: rule}


def add_to_loss(name: str, term: Tensor) -> None:
    if am_i_wrapped():  # outside inference, Pyro warns of a factor
        pyro.factor(name, term, has_rsample=True)


def parallel_draws() -> tuple[int, ...]:
    """The shape of the plates around the guide, with which Pyro runs many draws at once."""
    frames = {frame.dim: frame.size for frame in get_plates() if frame.vectorized}
    return tuple(frames.get(axis, 1) for axis in range(min(frames, default=0), 0))


def by_pattern(
    argument: str, settings: Mapping[str, Setting], names: Mapping[str, Any]
) -> dict[str, Setting]:
    """The setting of each name that a pattern matches; the most specific pattern wins."""
    select(settings, {name: [name] for name in names}, argument)
    ordered = sorted(settings, key=specificity, reverse=True)
    matches = {name: [p for p in ordered if fnmatchcase(name, p)] for name in names}
    return {name: settings[patterns[0]] for name, patterns in matches.items() if patterns}


def _for_whole_plates(site: Site) -> Tensor:
    value: Tensor = site["value"]
    for frame in site["cond_indep_stack"]:
        if frame.full_size != frame.size:
            value = periodic_repeat(value, frame.full_size, frame.dim - site["fn"].event_dim)
    return value


class _LogNormal(dist.LogNormal):
    """A class of our own, so that its KL can be registered without changing Pyro's."""


@torch.distributions.register_kl(_LogNormal, torch.distributions.Gamma)
def _kl_to_gamma(q: Any, p: Any) -> Tensor:
    log_normaliser = p.concentration * p.rate.log() - p.concentration.lgamma()
    expected: Tensor = log_normaliser + (p.concentration - 1) * q.loc - p.rate * q.mean
    return -expected - q.entropy()


def _on_support(loc: Tensor, scale: Tensor, event_dim: int, support: Any) -> Any:
    """The guide's distribution at the model's own site, so that a closed-form KL can apply."""
    if layout.is_positive(support):
        return _LogNormal(loc, scale).to_event(event_dim)
    normal = dist.Normal(loc, scale).to_event(event_dim)
    if layout.is_real(support):
        return normal
    return dist.TransformedDistribution(normal, layout.bijection(support).with_cache())
