"""The base of a user's guide: two methods say what each tensor's distribution is."""

import reprlib
from collections.abc import Callable, Iterator, Mapping
from numbers import Real
from typing import Any, Literal, cast

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.calls import Call, Model
from pyrobnn.core.randomness import RandomState, spawn_generator
from pyrobnn.guides.estimators import NORMAL, SYMMETRIC, rule_for
from pyrobnn.guides.factorised import FactorisedGuide, Part, Read, is_free, with_rule
from pyrobnn.posterior.sources import GaussianDraws, Source, StoredDraws
from pyrobnn.primitives import sites
from pyrobnn.primitives.layer_rules import LayerRule
from pyrobnn.primitives.sites import Site
from pyrobnn.target.initial_values import Start
from pyrobnn.target.layout import Layout


class Guide(FactorisedGuide):
    """The base of your own guide: define `initial_parameters` and `distribution`.

    Each unconstrained site outside plates is offered to it. Others get a mean-field Gaussian.

    Args:
        model: A Pyro program.
        estimator: One draw of the `"weights"` for a batch, or noise for each row. `"local"` needs
            a `Normal`, and `"flipout"` independent entries that are symmetric about their `loc`.
        init_loc_fn: As in Pyro's `AutoNormal`. By default sites start at the network's weights.
        create_plates: As in Pyro's `AutoNormal`.

    Example:
        ```python
        class SharedScale(guides.Guide):
            def initial_parameters(self, name, value):
                return {"loc": value, "log_scale": -5.0}

            def distribution(self, name, parameters):
                return dist.Normal(parameters["loc"], parameters["log_scale"].exp())
        ```
    """

    def __init__(
        self,
        model: Model,
        estimator: Literal["weights", "local", "flipout"] = "weights",
        *,
        init_loc_fn: Start | None = None,
        create_plates: Callable[..., Any] | None = None,
    ) -> None:
        for method in ("initial_parameters", "distribution"):
            if getattr(type(self), method) is getattr(Guide, method):
                raise TypeError(f"{type(self).__name__} must be a subclass that defines {method}.")
        super().__init__(model, None, init_loc_fn, create_plates)
        self.estimator = checks.one_of("estimator", estimator, ("weights", "local", "flipout"))

    def initial_parameters(self, name: str, value: Tensor) -> Mapping[str, Tensor | float] | None:
        """Unconstrained first values for a site that starts at `value`; `None` for mean-field."""
        raise NotImplementedError

    def distribution(self, name: str, parameters: Mapping[str, Tensor]) -> Any:
        """The site's distribution, with `rsample`, in the site's own shape or flattened."""
        raise NotImplementedError

    def make_parts(self) -> list[Part]:
        # Pyro would share these between guides by name, or never train them. Ours have a slash.
        if strays := [n for n, p in self.named_parameters() if "/" not in n and p.requires_grad]:
            raise ValueError(f"Return {strays} from initial_parameters; do not make attributes.")
        if self.estimator != "weights":
            self.warn_of_sites_without_rules(self.estimator)
        parts: list[Part] = []
        for name, site in self._latents.items():
            if is_free(site) and sites.IS_READ not in site["infer"]:  # not a missing value
                starts = self.initial_parameters(name, site["value"].clone())
                parts += [] if starts is None else [_UsersPart(self, site, starts)]
        if not parts and self.master is None:
            raise ValueError(
                f"{type(self).__name__} guides none of {list(self._latents)}: initial_parameters "
                "must return a dict for some unconstrained site outside plates."
            )
        return parts

    def gaussian_rule(self, site: Site, loc: Tensor, scale: Tensor) -> LayerRule | None:
        return rule_for(self.estimator, site, dist.Normal(loc, scale, validate_args=False))

    def network_scale_rate(self, name: str) -> float | None:
        role, _, site = name.partition(".")
        is_spread = role != "loc" and f"loc.{site}" in self._named_parameters()
        return super().network_scale_rate(f"rho.{site}") if is_spread else None

    def _own(self) -> list[tuple[str, torch.Size, Any]]:
        self.require_fitted()
        parts: list[Any] = self._parts
        return [(p.names[0], p.shape, p.distribution(self.stored_parameter)) for p in parts]

    @torch.no_grad()
    def median(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Each site with all noise switched off: yours at their `loc`, or else at their `mean`."""
        try:
            own = {
                name: (q.loc if type(q) in SYMMETRIC else q.mean).reshape(shape).clone()
                for name, shape, q in self._own()
            }
        except NotImplementedError as error:
            raise TypeError("A distribution has no mean: use guide.posterior().mean.") from error
        return own | (self.gaussian_source().example() if self._layout.shapes else {})

    def source_for(self, call: Call, count: int) -> Source:
        """A file holds no code, so of any distribution but a `Normal` it holds draws."""
        own = self._own()
        if all(type(q) in NORMAL for _, _, q in own):
            return self.draw_source()
        draws = {name: q.sample((count,)).reshape(count, *shape).clone() for name, shape, q in own}
        if self._layout.shapes:
            others = self.gaussian_source()
            draws |= others.draw(count, spawn_generator(others.loc.device))
        return StoredDraws({name: draws[name][None] for name in self._latents})


class _UsersPart(Part):
    def __init__(self, guide: Guide, site: Site, starts: Any) -> None:
        self._guide, self._site, like = guide, site, site["value"]
        self.names, self.shape = (site["name"],), like.shape
        if not isinstance(starts, Mapping) or not all(
            isinstance(role, str) and role.isidentifier() and isinstance(start, Tensor | Real)
            for role, start in starts.items()
        ):
            raise TypeError(
                "initial_parameters must return None, or a dict from Python names to tensors or "
                f"numbers; for {site['name']!r} it returned {reprlib.repr(starts)}."
            )
        self._starts = {
            role: torch.as_tensor(start, dtype=like.dtype, device=like.device)
            for role, start in starts.items()
        }
        # Noise from outside the distribution would be missing from its density and its draws.
        before, q = RandomState(0).present(), self.distribution(self.starts().__getitem__)
        if not all(map(torch.equal, before.values(), RandomState(0).present().values())):
            raise ValueError(f"distribution must not draw random numbers, as for {site['name']!r}.")
        rule_for(guide.estimator, site, q)

    def starts(self) -> dict[str, Tensor]:
        return {f"{role}.{self.names[0]}": start for role, start in self._starts.items()}

    def distribution(self, read: Read) -> Any:
        """The user's, checked, and without any `to_event`."""
        name, shapes = self.names[0], (tuple(self.shape), (self.shape.numel(),))
        parameters = {role: read(f"{role}.{name}") for role in self._starts}
        q = self._guide.distribution(name, parameters)
        if not (isinstance(q, torch.distributions.Distribution) and q.has_rsample):
            raise TypeError(
                f"distribution must return a distribution that has rsample; for {name!r} it "
                f"returned a {type(q).__name__}."
            )
        if (shape := tuple(q.batch_shape + q.event_shape)) not in shapes:
            raise ValueError(
                f"The distribution of {name!r} has shape {shape}. It needs the site's shape "
                f"{shapes[0]}, or the flattened {shapes[1]}."
            )
        while type(q) in (dist.Independent, torch.distributions.Independent):
            q = cast(Any, q).base_dist
        return q

    def sample(self, read: Read, earlier: Mapping[str, Tensor]) -> Iterator[Tensor]:
        q = self.distribution(read)
        infer = with_rule(rule_for(self._guide.estimator, self._site, q))
        if q.batch_shape or not isinstance(q, dist.Distribution):  # torch's lack Pyro's methods
            q = dist.Independent(q, len(q.batch_shape))
        if q.event_shape != self.shape:
            reshape = torch.distributions.ReshapeTransform(q.event_shape, self.shape)
            q = dist.TransformedDistribution(q, reshape)
        yield pyro.sample(self.names[0], q, infer=infer)

    def source(self, read: Read) -> GaussianDraws:
        (name,), q = self.names, self.distribution(read)
        if type(q) not in NORMAL:
            raise TypeError(f"Only draws of {name!r} can be kept: use guide.posterior().")
        layout = Layout({name: self.shape}, {name: dist.constraints.real})
        return GaussianDraws(layout, q.loc.flatten(), q.scale.flatten(), None)
