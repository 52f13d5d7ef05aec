"""The network that stands in for an expensive function, and the chains that follow its data."""

import math
from typing import Any

import pyro
import pyro.distributions as dist
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pyrobnn import kernels, priors
from pyrobnn.mcmc import MCMC
from pyrobnn.models import BayesianNet
from pyrobnn.posterior import Posterior
from pyrobnn.primitives import sites

_CHAINS, _DRAWS_OF_A_CHAIN = 8, 16
_WARM_UP, _THINNING, _ENERGY_VARIANCE = 160, 20, (0.01, 0.003)
_ROUNDS_OF_A_FIT = 6
_ROW_BLOCK = 64
_UNITS = 16  # of each kind
# For targets of unit variance. Without a floor, exact values would leave the sampler no room.
_LEAST_NOISE, _USUAL_NOISE = 0.01, 0.03
_PRIOR = {name: priors.Normal(1.0) for name in ("log_*", "centres")} | {"*": priors.Normal()}


class Network(nn.Module):
    """A quadratic trend, and a layer of Gaussian bumps that a linear and a hidden layer read.

    Half of the bumps are ridges, which carry trends across the space, and half are blobs with a
    width along each input, which can fit a narrow peak. Each input has an inferred relevance, as a
    kernel has length scales, and each layer an inferred gain.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.log_relevance = nn.Parameter(torch.zeros(inputs))
        self.log_gains = nn.Parameter(torch.zeros(3))
        self.ridges, self.hidden = nn.Linear(inputs, _UNITS), nn.Linear(2 * _UNITS, _UNITS)
        self.last, self.direct = nn.Linear(_UNITS, outputs), nn.Linear(2 * _UNITS, outputs)
        self.trend = nn.Linear(2 * inputs, outputs, bias=False)
        self.inverse_widths = nn.Parameter(torch.ones(_UNITS, inputs))
        self.centres = nn.Parameter(torch.zeros(_UNITS, inputs))

    def forward(self, x: Tensor) -> Tensor:
        """`x` lies in about [-1, 1]. The factors set the priors' scales for that range."""
        gains = (0.6 * self.log_gains).exp()
        scale = 1.6 * (0.4 * self.log_relevance).exp() * gains[0]
        ridges = F.linear(x, self.ridges.weight * scale, 2 * self.ridges.bias).square()
        precision, centres = (self.inverse_widths * scale).square(), 0.7 * self.centres
        # The sum of precision * (x - centres)², as matrix products.
        blobs = F.linear(x * x, precision, (precision * centres * centres).sum(-1))
        blobs = blobs - F.linear(x, 2 * precision * centres)
        bumps = (-0.5 * torch.cat([ridges, blobs], -1)).exp()
        hidden = F.silu(F.linear(bumps, self.hidden.weight * gains[1], self.hidden.bias))
        direct: Tensor = 2 * gains[2] * self.direct(bumps) + self.trend(torch.cat([x, x * x], -1))
        return direct + F.linear(hidden, self.last.weight * gains[2], self.last.bias)


class Surrogate(nn.Module):
    """A Pyro program for standardised data, of which only the rows that are `in_use` count."""

    def __init__(self, inputs: int, outputs: int, infers_noise: bool) -> None:
        super().__init__()
        self.net = BayesianNet(Network(inputs, outputs).to("cpu", torch.float32), _PRIOR)
        self.infers_noise = infers_noise

    def forward(self, x: Tensor, y: Any = None, in_use: Any = True, variance: Any = 0.0) -> Tensor:
        mean = self.net(x)
        if self.infers_noise:
            usual = mean.new_full(mean.shape[-1:], _USUAL_NOISE)
            prior = dist.LogNormal(usual.log(), 1.3).to_event(1)
            variance = pyro.sample("noise", prior).square()
        normal = dist.Normal(mean, (variance + _LEAST_NOISE**2) ** 0.5).to_event(1)
        with pyro.plate(sites.DATA_PLATE, len(x)):
            return pyro.sample("y", normal.mask(in_use), obs=y)

    def gentle_starts(self, count: int) -> dict[str, Tensor]:
        """Smooth, flat functions under much noise. From prior draws, chains keep wild ones."""
        starts = {}
        for name, value in self.net.module.named_parameters():
            is_weight = value.dim() == 2 and name != "centres"
            spread = math.sqrt(2 / value.shape[1]) if is_weight else 1.0
            is_small = name.startswith(("log_", "last", "direct", "trend"))
            starts[name] = (
                (0.1 if is_small else 1) * spread * value.new_empty(count, *value.shape).normal_()
            )
        starts["log_gains"][:, 0] -= 1
        noise = torch.full_like(starts["last.bias"], 0.5)
        return starts | ({"noise": noise} if self.infers_noise else {})


class Chains:
    """MCLMC on tables with spare rows, so that new data need neither a recording nor a compiler."""

    def __init__(self, model: Surrogate, effort: float) -> None:
        self._model, self._effort = model, effort
        self._mcmc: MCMC | None = None
        self._tables: list[Tensor] = []
        self._last: dict[str, Tensor] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts new chains where these have got to."""
        return vars(self) | {"_mcmc": None, "_tables": []}

    def follow(self, x: Tensor, y: Tensor, variance: Tensor) -> Posterior:
        """The posterior of these data, from where the chains are."""
        rows, rounds = len(x), _ROUNDS_OF_A_FIT if self._last is None else 1
        given = x, y, x.new_ones(rows, dtype=torch.bool), variance
        if self._mcmc is None or rows > len(self._tables[0]):
            size = math.ceil(1.25 * rows / _ROW_BLOCK) * _ROW_BLOCK
            self._mcmc, self._tables = None, [t.new_zeros(size, *t.shape[1:]) for t in given]
        for table, values in zip(self._tables, given, strict=True):
            table.zero_()[:rows] = values
        if self._mcmc is None:
            self._mcmc, rounds = self._new_sampler().run(*self._tables), rounds - 1
        for _ in range(rounds):
            self._mcmc._run_again()
        self._last = self._mcmc.last_state
        return self._mcmc.posterior()

    def _new_sampler(self) -> MCMC:
        return MCMC(
            kernels.MCLMC(self._model, energy_variance=_ENERGY_VARIANCE),
            _DRAWS_OF_A_CHAIN,
            max(math.ceil(self._effort * _WARM_UP), 100),
            num_chains=_CHAINS,
            thinning=math.ceil(self._effort * _THINNING),
            init=self._last or self._model.gentle_starts(_CHAINS),
            progress=False,
        )
