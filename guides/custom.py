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
    """The base class for a guide of your own, in which you choose each tensor's distribution.

    Define `initial_parameters` and `distribution` in a subclass. They are called for each
    unconstrained site outside plates, such as a weight matrix or a bias. All other sites get
    independent Gaussians. Different sites are independent of each other.

    Args:
        model: The model to fit: a `BNN`, or any Pyro program.
        estimator: How a training step samples. `"weights"` (the default) draws the weights once for
            the whole batch, and works with any distribution. `"local"` and `"flipout"` give each
            row its own noise. `"local"` needs a `Normal`. `"flipout"` needs a `Normal`, `StudentT`,
            `Laplace`, `Cauchy`, `Logistic` or `SoftLaplace`.
        init_loc_fn: A function from a site of the model to its starting value, such as Pyro's
            `init_to_median`. With None, weights start at the network's present values, and other
            sites at a value that is typical of their prior.
        create_plates: A function of the model's arguments that returns its `pyro.plate`s. The guide
            needs it if the model subsamples a plate with latent sites by indices that you pass in.
            With None, the guide builds the plates itself.

    Raises:
        TypeError: If the subclass does not define both methods. The first run raises it if one of
            them returns the wrong type.
        ValueError: At the first run, if a distribution has the wrong shape or does not suit
            `estimator`, if the guide has trainable attributes, or if `initial_parameters` returns
            None for every site.

    Examples:
        >>> import pyro.distributions as dist, torch, pyrobnn
        >>> class SharedScale(pyrobnn.guides.Guide):
        ...     def initial_parameters(self, name, value):
        ...         return {"loc": value, "log_scale": -5.0}
        ...
        ...     def distribution(self, name, parameters):
        ...         return dist.Normal(parameters["loc"], parameters["log_scale"].exp())
        >>> guide = SharedScale(pyrobnn.BNN(torch.nn.Linear(3, 1)))
        >>> guide(torch.randn(20, 3), torch.randn(20))["weight"].shape
        torch.Size([1, 3])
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
        """Give the starting values of one site's parameters. A subclass must define this.

        It is called once for each site. The parameters are not constrained, so learn the logarithm
        of a scale. Name the centre `"loc"`: the default optimiser of `SVI` then treats it as a
        mean, and the site's other parameters as scales.

        Args:
            name: The name of the site, such as `"0.weight"`.
            value: The site's starting value, which for a network is its present weights.

        Returns:
            A dict from parameter names (Python identifiers) to numbers or tensors of any shape, or
                None to give this site independent Gaussians.
        """
        raise NotImplementedError

    def distribution(self, name: str, parameters: Mapping[str, Tensor]) -> Any:
        """Build one site's distribution from its parameters. A subclass must define this.

        It must not draw random numbers itself.

        Args:
            name: The name of the site, such as `"0.weight"`.
            parameters: The present values of the parameters that `initial_parameters` gave for this
                site, under the same names.

        Returns:
            A Pyro or torch distribution that has `rsample`, with the shape of the site or of the
                flattened site. It does not need `to_event`.
        """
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
        """Return a central value of each latent site.

        That is the `loc` of a `Normal`, `StudentT`, `Laplace`, `Cauchy`, `Logistic` or
        `SoftLaplace`, and the mean of any other distribution that the subclass returns.

        Args:
            *args: The model's arguments. They are ignored, and accepted as in Pyro's autoguides.
            **kwargs: The model's keyword arguments, also ignored.

        Returns:
            A dict from each site's name to a tensor of the site's shape.

        Raises:
            TypeError: If one of the other distributions does not implement `mean`.
            ValueError: If the guide has never run.
        """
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
