"""Variational dropout (Kingma et al. 2015; Molchanov et al. 2017): w = θ (1 + √α ξ).

Each weight learns its α, which matches dropout at the rate α / (1 + α).
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import pyro
import pyro.distributions as dist
import torch
import torch.nn.functional as F
from pyro.distributions import constraints
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.calls import Model
from pyrobnn.distributions.log_uniform import TINY, LogUniform
from pyrobnn.guides.estimators import LocalReparameterisation
from pyrobnn.guides.factorised import FactorisedGuide, Part, Read, parallel_draws, with_rule
from pyrobnn.posterior.sources import GaussianDraws
from pyrobnn.primitives import sites
from pyrobnn.primitives.sites import Site
from pyrobnn.target.initial_values import Start
from pyrobnn.target.layout import Layout


class AutoVariationalDropout(FactorisedGuide):
    """A guide that learns a dropout rate for each weight, and can find the weights to prune.

    Each weight is θ (1 + √α ξ), where θ and α are learned and ξ is standard normal. That
    corresponds to dropout at the rate α / (1 + α) (Kingma et al. 2015; Molchanov et al. 2017). Give
    the model `priors.LogUniform()` for the objective of the papers. Biases and other sites get
    independent Gaussians.

    Args:
        model: The model to fit: a `BNN`, or any Pyro program.
        rate: The starting rate, between 0 and `max_rate`, by default 0.01.
        max_rate: The upper limit of the rates, below 1 and by default 0.5. With None there is no
            limit, and weights that the data do not need reach rates near 1.
        estimator: How a training step samples. `"local"` (the default) samples each row's
            activations. `"weights"` draws the weights once for the whole batch.
        init_loc_fn: A function from a site of the model to its starting value, such as Pyro's
            `init_to_median`. With None, weights start at the network's present values, and other
            sites at a value that is typical of their prior.
        create_plates: A function of the model's arguments that returns its `pyro.plate`s. The guide
            needs it if the model subsamples a plate with latent sites by indices that you pass in.
            With None, the guide builds the plates itself.

    Raises:
        ValueError: If an argument is out of range, or `rate` is not below `max_rate`. The first run
            raises it if the model has no weight matrix.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.randn(20, 3), torch.randn(20)
        >>> model = pyrobnn.BNN(pyrobnn.models.MLP(3, [4], 1), pyrobnn.priors.LogUniform())
        >>> guide = pyrobnn.guides.AutoVariationalDropout(model)
        >>> history = pyrobnn.SVI(model, guide).fit(x, y, num_steps=5, progress=False)
        >>> bool(guide.rates()["0.weight"].max() < 0.5)
        True
    """

    def __init__(
        self,
        model: Model,
        rate: float = 0.01,
        *,
        max_rate: float | None = 0.5,
        estimator: Literal["local", "weights"] = "local",
        init_loc_fn: Start | None = None,
        create_plates: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(model, None, init_loc_fn, create_plates)
        self._alpha = _alpha("rate", rate)
        self._max_alpha = None if max_rate is None else _alpha("max_rate", max_rate)
        if max_rate is not None and rate >= max_rate:
            raise ValueError(f"rate={rate} must be below max_rate={max_rate}.")
        self.estimator = checks.one_of("estimator", estimator, ("local", "weights"))

    def make_parts(self) -> list[Part]:
        is_local = self.estimator == "local"
        if is_local:
            self.warn_of_sites_without_rules(self.estimator)
        return [
            _NoisyPart(site, self._alpha, self._max_alpha, is_local)
            for site in self.matrices().values()
        ]

    def rates(self) -> dict[str, Tensor]:
        """Return the learned dropout rate of every weight.

        Molchanov et al. (2017) prune the weights whose rate is above 0.95.

        Returns:
            A dict from the name of each weight matrix or filter to a tensor of its shape.

        Raises:
            ValueError: If the guide has never run.
        """
        self.require_fitted()
        rates = {}
        for part in self._parts:
            assert isinstance(part, _NoisyPart)
            loc, scale = (t.detach() for t in part.moments(self.stored_parameter))
            rates[part.names[0]] = scale.square() / (scale.square() + loc.square() + TINY)
        return rates


def _alpha(name: str, rate: float) -> float:
    return checks.fraction(name, rate) / (1 - rate)


class _NoisyPart(Part):
    def __init__(self, site: Site, alpha: float, max_alpha: float | None, is_local: bool) -> None:
        self.names, self._start = (site["name"],), site["value"]
        self._alpha, self._max_alpha, self._is_local = alpha, max_alpha, is_local
        is_log_uniform = isinstance(sites.base_distribution(site["fn"]), LogUniform)
        self._insists_on_formula = is_log_uniform and sites.IS_WEIGHT in site["infer"]

    def starts(self) -> dict[str, Tensor]:
        if self._max_alpha is None:
            typical = self._start.square().mean().clamp(min=1e-8)
            noise = ((self._alpha * typical).log() / 2).expand_as(self._start)
        else:
            logit = math.log(self._alpha / (self._max_alpha - self._alpha))
            noise = torch.full_like(self._start, logit)
        return {f"loc.{self.names[0]}": self._start, f"noise.{self.names[0]}": noise}

    def moments(self, read: Read) -> tuple[Tensor, Tensor]:
        loc, noise = read(f"loc.{self.names[0]}"), read(f"noise.{self.names[0]}")
        if self._max_alpha is None:  # as a parameter of its own, σ has less noisy gradients
            return loc, noise.exp()
        return loc, (self._max_alpha * F.sigmoid(noise) * (loc.square() + TINY)).sqrt()

    def sample(self, read: Read, earlier: Mapping[str, Tensor]) -> Iterator[Tensor]:
        loc, scale = self.moments(read)
        infer = with_rule(LocalReparameterisation(loc, scale) if self._is_local else None)
        distribution = dist.Normal(loc, scale).to_event(loc.dim())
        if self._insists_on_formula:  # sampled, this KL has gradients without a mean
            draw = distribution.rsample(parallel_draws())
            infer[sites.STAND_IN] = distribution, draw
            distribution = dist.Delta(draw, event_dim=loc.dim())
        yield pyro.sample(self.names[0], distribution, infer=infer)

    def source(self, read: Read) -> GaussianDraws:
        loc, scale = self.moments(read)
        layout = Layout({self.names[0]: loc.shape}, {self.names[0]: constraints.real})
        return GaussianDraws(layout, loc.flatten(), scale.flatten(), None)
