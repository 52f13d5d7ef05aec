"""Bayes by Backprop (Blundell et al. 2015): an independent distribution for every latent number.

Each unconstrained value is μ + exp(ρ) ξ. The Gaussian optimum on a posterior with precision
Λ has the right mean and the variances 1 / Λ_jj, which are too small where values are correlated.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import pyro
import torch
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.calls import Model
from pyrobnn.distributions import NormalScaleMixture, symmetric
from pyrobnn.errors import warn
from pyrobnn.guides.estimators import Flipout, LocalReparameterisation
from pyrobnn.guides.factorised import FactorisedGuide, Part, Read, is_free, takes_rule, with_rule
from pyrobnn.posterior.methods.layer_sources import FamilyDraws
from pyrobnn.primitives import sites
from pyrobnn.primitives.layer_rules import LayerRule
from pyrobnn.primitives.sites import Site
from pyrobnn.target.initial_values import Start

_RULES = {"weights": None, "local": LocalReparameterisation, "flipout": Flipout}
_GAUSSIAN_TAILS = (torch.distributions.Normal, NormalScaleMixture)


class AutoMeanField(FactorisedGuide):
    """A guide with an independent distribution for every weight, which suits very large networks.

    This is Bayes by Backprop (Blundell et al. 2015). Its variances are too small wherever the true
    posterior is correlated.

    Args:
        model: The model to fit: a `BNN`, or any Pyro program.
        estimator: How a training step samples. `"weights"` (the default) draws the weights once for
            the whole batch. `"local"` samples each row's activations (Kingma et al. 2015), and
            needs the normal family. `"flipout"` draws once, and gives each row its own random signs
            (Wen et al. 2018). The last two give less noisy gradients.
        family: `"normal"` (the default), `"laplace"`, `"logistic"`, `"cauchy"` or `"student_t"`. It
            applies to unconstrained sites outside plates, such as weights. Other sites are always
            Gaussian in their unconstrained values.
        df: The degrees of freedom of `"student_t"`, by default 3.
        init_scale: The starting scale (for a Gaussian, the standard deviation) of every latent
            number. With None it is 0.01, or 1% of the root mean square of a weight tensor if that
            is less.
        init_loc_fn: A function from a site of the model to its starting value, such as Pyro's
            `init_to_median`. With None, weights start at the network's present values, and other
            sites at a value that is typical of their prior.
        create_plates: A function of the model's arguments that returns its `pyro.plate`s. The guide
            needs it if the model subsamples a plate with latent sites by indices that you pass in.
            With None, the guide builds the plates itself.

    Raises:
        ValueError: If an argument is out of range, or `estimator="local"` is combined with a family
            other than `"normal"`.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.randn(20, 3), torch.randn(20)
        >>> model = pyrobnn.BNN(pyrobnn.models.MLP(3, [4], 1))
        >>> guide = pyrobnn.guides.AutoMeanField(model, estimator="local")
        >>> history = pyrobnn.SVI(model, guide).fit(x, y, num_steps=5, progress=False)
        >>> guide.quantiles([0.05, 0.95])["0.weight"].shape
        torch.Size([2, 4, 3])
    """

    def __init__(
        self,
        model: Model,
        estimator: Literal["weights", "local", "flipout"] = "weights",
        *,
        family: Literal["normal", "laplace", "logistic", "cauchy", "student_t"] = "normal",
        df: float = 3.0,
        init_scale: float | None = None,
        init_loc_fn: Start | None = None,
        create_plates: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(model, init_scale, init_loc_fn, create_plates)
        self.estimator = checks.one_of("estimator", estimator, list(_RULES))
        checks.one_of("family", family, ("normal", *symmetric.NAMES))
        self._family = symmetric.Family(family, checks.positive("df", df))
        if family != "normal" and estimator == "local":
            raise ValueError(
                f"estimator='local' needs Gaussian weights: a sum of {family} ones has another "
                "family. Use estimator='flipout'."
            )

    def make_parts(self) -> list[Part]:
        if self.estimator != "weights":
            self.warn_of_sites_without_rules(self.estimator)
        if self._family.name == "normal":
            return []
        free = {name: site for name, site in self._latents.items() if is_free(site)}
        if not free:
            raise ValueError(
                f"family={self._family.name!r} applies to unconstrained sites outside plates, and "
                f"none of {list(self._latents)} is one."
            )
        self._warn_of_infinite_kl(free)
        flips = self.estimator == "flipout"
        return [
            _FamilyPart(
                site, self._family, self.initial_log_scale(site), flips and takes_rule(site)
            )
            for site in free.values()
        ]

    def _warn_of_infinite_kl(self, free: Mapping[str, Site]) -> None:
        priors = {name: sites.base_distribution(site["fn"]) for name, site in free.items()}
        light = [name for name, prior in priors.items() if isinstance(prior, _GAUSSIAN_TAILS)]
        if light and not self._family.has_variance:
            warn(
                f"The guide's {self._family.name} family has no variance, so its KL from the "
                f"Gaussian prior of {', '.join(light)} is infinite, and the loss has no mean. Use "
                "priors.Cauchy or priors.StudentT."
            )

    def gaussian_rule(self, site: Site, loc: Tensor, scale: Tensor) -> LayerRule | None:
        rule = _RULES[self.estimator]
        return rule(loc, scale) if rule else None

    def quantiles(self, quantiles: list[float], *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Return quantiles of the marginal distribution of every latent number.

        Args:
            quantiles: The probabilities, each between 0 and 1.
            *args: The model's arguments. They are ignored, and accepted as in Pyro's autoguides.
            **kwargs: The model's keyword arguments, also ignored.

        Returns:
            A dict from each site's name to a tensor of shape (number of quantiles, *site's shape).

        Raises:
            ValueError: If the guide has never run.
        """
        self.require_fitted()
        found = {}
        for name in self._part_of:
            loc, rho = (self.stored_parameter(f"{r}.{name}").detach() for r in ("loc", "rho"))
            scores = self._family.score(loc.new_tensor(quantiles))
            found[name] = loc + scores.reshape(-1, *[1] * loc.dim()) * rho.exp()
        if self._layout.shapes:
            source = self.gaussian_source()
            scores = torch.special.ndtri(source.loc.new_tensor(quantiles))[:, None]
            found |= self._layout.constrain(self._layout.split(source.loc + scores * source.scale))
        return found


class _FamilyPart(Part):
    def __init__(self, site: Site, family: symmetric.Family, log_scale: float, flips: bool) -> None:
        self.names, self._start = (site["name"],), site["value"]
        self._family, self._log_scale, self._flips = family, log_scale, flips

    def starts(self) -> dict[str, Tensor]:
        rho = torch.full_like(self._start, self._log_scale)
        return {f"loc.{self.names[0]}": self._start, f"rho.{self.names[0]}": rho}

    def _parameters(self, read: Read) -> tuple[Tensor, Tensor]:
        return read(f"loc.{self.names[0]}"), read(f"rho.{self.names[0]}").exp()

    def sample(self, read: Read, earlier: Mapping[str, Tensor]) -> Iterator[Tensor]:
        loc, scale = self._parameters(read)
        infer = with_rule(Flipout(loc, scale) if self._flips else None)
        yield pyro.sample(self.names[0], self._family(loc, scale).to_event(loc.dim()), infer=infer)

    def source(self, read: Read) -> FamilyDraws:
        return FamilyDraws(self.names[0], self._family, *self._parameters(read))
