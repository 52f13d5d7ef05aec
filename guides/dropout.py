"""MC dropout (Gal and Ghahramani 2016) and DropConnect (Wan et al. 2013).

A weight is θ z / p, where z is a Bernoulli mask that keeps with probability p. The entropy of the
masks is constant, so the loss is the expected minus log joint: under a prior N(0, 1 / l²), the
weight decay p l² ‖θ / p‖² / 2.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.calls import Model
from pyrobnn.errors import warn
from pyrobnn.guides.factorised import (
    FactorisedGuide,
    Part,
    Read,
    by_pattern,
    parallel_draws,
    takes_rule,
    with_rule,
)
from pyrobnn.posterior.methods.layer_sources import MaskedDraws
from pyrobnn.primitives import sites
from pyrobnn.primitives.layer_rules import Layer, LayerRule
from pyrobnn.primitives.sites import Site
from pyrobnn.target.initial_values import Start

Rate = float | Mapping[str, float]


class _MaskedGuide(FactorisedGuide):
    _masks_each_weight: ClassVar[bool]
    estimator = "weights"

    def __init__(
        self,
        model: Model,
        rate: Rate = 0.1,
        *,
        init_loc_fn: Start | None = None,
        create_plates: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(model, None, init_loc_fn, create_plates)
        self._rate: Any = (
            {pattern: _checked_rate(value) for pattern, value in rate.items()}
            if isinstance(rate, Mapping)
            else _checked_rate(rate)
        )

    def make_parts(self) -> list[Part]:
        matrices = self.matrices()
        rates = self._rates(matrices)
        unknown = [n for n, rate in rates.items() if rate and "weight" not in n.rpartition(".")[2]]
        if unknown and not self._masks_each_weight:
            warn(
                f"AutoDropout reads {', '.join(unknown)} as (outputs, inputs), and drops whole "
                "columns. For a product `x @ w`, store the transpose; a name that holds 'weight' "
                "says that it is so."
            )
        parts: list[Part] = []
        for name, site in self._latents.items():
            if name not in matrices and not takes_rule(site):
                continue
            shape, rate = list(site["value"].shape), rates.get(name, 0.0)
            if not rate:
                parts.append(PointPart(site))
                continue
            if not self._masks_each_weight:
                shape = [n if axis == _input_axis(site) else 1 for axis, n in enumerate(shape)]
            parts.append(_MaskedPart(site, shape, 1 - rate, self.estimator == "local"))
        return parts

    def _rates(self, matrices: Mapping[str, Site]) -> dict[str, float]:
        if isinstance(self._rate, dict):
            return by_pattern("rate", self._rate, matrices)
        rates = dict.fromkeys(matrices, self._rate)
        if len(matrices) > 1 and not self._masks_each_weight:
            for name, site in matrices.items():
                if site["value"].shape[_input_axis(site)] == 1:
                    rates[name] = 0.0  # dropping a layer's only input would erase the whole row
        return rates


class AutoDropout(_MaskedGuide):
    """Monte Carlo dropout: a guide that drops the inputs of every weight matrix at random.

    Inputs are dropped both in training and in prediction (Gal and Ghahramani 2016). They may be
    units, channels or the words of an embedding, and a mask is the same at all positions and time
    steps. Biases are point estimates, and sites outside the network get independent Gaussians. The
    prior supplies the weight decay. Do not put `nn.Dropout` layers in the network for this purpose,
    because prediction switches them off.

    Args:
        model: The model to fit: a `BNN`, or any Pyro program.
        rate: The probability of dropping an input, at least 0 and below 1, by default 0.1. A single
            number applies to all layers, including the first. It skips layers that have only one
            input, unless the network has just one layer. A dict maps glob patterns of weight names
            to rates, and nothing is dropped where no pattern matches.
        estimator: With `"local"` (the default), each row has its own masks. With `"weights"`, all
            rows of a batch share them; use that for recurrent layers.
        init_loc_fn: A function from a site of the model to its starting value, such as Pyro's
            `init_to_median`. With None, weights start at the network's present values, and other
            sites at a value that is typical of their prior.
        create_plates: A function of the model's arguments that returns its `pyro.plate`s. The guide
            needs it if the model subsamples a plate with latent sites by indices that you pass in.
            With None, the guide builds the plates itself.

    Raises:
        ValueError: If an argument is out of range. The first run raises it if the model has no
            weight matrix.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.randn(20, 3), torch.randn(20)
        >>> model = pyrobnn.BNN(pyrobnn.models.MLP(3, [4], 1))
        >>> guide = pyrobnn.guides.AutoDropout(model, rate={"2.weight": 0.2})  # hidden units only
        >>> history = pyrobnn.SVI(model, guide).fit(x, y, num_steps=5, progress=False)
        >>> guide.posterior().predict(x[:2], num_samples=10).mean.shape
        torch.Size([2])
    """

    _masks_each_weight = False

    def __init__(
        self,
        model: Model,
        rate: Rate = 0.1,
        *,
        estimator: Literal["local", "weights"] = "local",
        init_loc_fn: Start | None = None,
        create_plates: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(model, rate, init_loc_fn=init_loc_fn, create_plates=create_plates)
        self.estimator = checks.one_of("estimator", estimator, ("local", "weights"))

    def make_parts(self) -> list[Part]:
        if self.estimator == "local":
            self.warn_of_sites_without_rules(self.estimator)
        return super().make_parts()

    @staticmethod
    def model_precision(
        rate: float, lengthscale: float, weight_decay: float, num_data: int
    ) -> float:
        """Convert the weight decay of a dropout network into the precision of its noise.

        Suppose that a network is trained on MSE / 2 + λ ‖W‖², where the weights W are not rescaled
        by the keep probability p = 1 - `rate`. This guide has the same objective under
        `priors.Normal(1 / l)` and `likelihoods.Gaussian(precision=τ)`, where τ = p l² / (2 N λ).

        Args:
            rate: The probability of dropping, at least 0 and below 1.
            lengthscale: l, the reciprocal of the standard deviation of the prior.
            weight_decay: λ, above 0. It is half of the `weight_decay` of a torch optimiser.
            num_data: N, the number of training rows.

        Returns:
            The precision τ, which is the reciprocal of the variance of the noise.

        Raises:
            ValueError: If an argument is out of range.

        Examples:
            >>> from pyrobnn.guides import AutoDropout
            >>> AutoDropout.model_precision(0.5, lengthscale=1.0, weight_decay=0.001, num_data=100)
            2.5
        """
        penalty = (
            2 * checks.count("num_data", num_data) * checks.positive("weight_decay", weight_decay)
        )
        return (
            (1 - _checked_rate(rate)) * checks.positive("lengthscale", lengthscale) ** 2 / penalty
        )


class AutoDropConnect(_MaskedGuide):
    """DropConnect: a guide that drops single weights at random.

    Weights are dropped both in training, with one mask for each batch, and in prediction (Wan et
    al. 2013). Biases are point estimates, and sites outside the network get independent Gaussians.
    The prior supplies the weight decay.

    Args:
        model: The model to fit: a `BNN`, or any Pyro program.
        rate: The probability of dropping a weight, at least 0 and below 1, by default 0.1. A dict
            maps glob patterns of weight names to rates, and nothing is dropped where no pattern
            matches.
        init_loc_fn: A function from a site of the model to its starting value, such as Pyro's
            `init_to_median`. With None, weights start at the network's present values, and other
            sites at a value that is typical of their prior.
        create_plates: A function of the model's arguments that returns its `pyro.plate`s. The guide
            needs it if the model subsamples a plate with latent sites by indices that you pass in.
            With None, the guide builds the plates itself.

    Raises:
        ValueError: If a rate is out of range. The first run raises it if the model has no weight
            matrix.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.randn(20, 3), torch.randn(20)
        >>> model = pyrobnn.BNN(pyrobnn.models.MLP(3, [4], 1))
        >>> guide = pyrobnn.guides.AutoDropConnect(model, rate=0.2)
        >>> history = pyrobnn.SVI(model, guide).fit(x, y, num_steps=5, progress=False)
        >>> guide.posterior().predict(x[:2], num_samples=10).mean.shape
        torch.Size([2])
    """

    _masks_each_weight = True


def _checked_rate(rate: Any) -> float:
    if checks.positive("rate", rate, or_zero=True) >= 1:
        raise ValueError(f"rate is the probability of dropping, and must be below 1; got {rate!r}.")
    return float(rate)


def _input_axis(site: Site) -> int:
    return int(site["infer"].get(sites.INPUT_AXIS, 1))


class PointPart(Part):
    def __init__(self, site: Site) -> None:
        self.names, self._start = (site["name"],), site["value"]

    def starts(self) -> dict[str, Tensor]:
        return {f"loc.{self.names[0]}": self._start}

    def sample(self, read: Read, earlier: Mapping[str, Tensor]) -> Iterator[Tensor]:
        loc = read(f"loc.{self.names[0]}")
        yield pyro.sample(self.names[0], dist.Delta(loc, event_dim=loc.dim()))

    def source(self, read: Read) -> Any:
        loc = read(f"loc.{self.names[0]}")
        return MaskedDraws(self.names[0], loc, loc.new_ones([1] * loc.dim()))


class _MaskedPart(PointPart):
    def __init__(self, site: Site, mask_shape: list[int], keep: float, is_local: bool) -> None:
        super().__init__(site)
        self._mask_shape, self._keep, self._is_local = mask_shape, keep, is_local

    def sample(self, read: Read, earlier: Mapping[str, Tensor]) -> Iterator[Tensor]:
        loc = read(f"loc.{self.names[0]}")
        value = loc * _mask([*parallel_draws(), *self._mask_shape], self._keep, loc)
        fits_layers = self._is_local and self._mask_shape[1] == loc.shape[1]
        infer = with_rule(_DropInputs(loc, self._keep) if fits_layers else None)
        yield pyro.sample(self.names[0], dist.Delta(value, event_dim=loc.dim()), infer=infer)

    def source(self, read: Read) -> MaskedDraws:
        loc = read(f"loc.{self.names[0]}")
        return MaskedDraws(self.names[0], loc, loc.new_full(self._mask_shape, self._keep))


def _mask(shape: list[int], keep: float, like: Tensor) -> Tensor:
    return (torch.rand(shape, device=like.device) < keep).to(like.dtype) / keep


@dataclass(frozen=True)
class _DropInputs(LayerRule):
    loc: Tensor
    keep: float

    def __call__(self, layer: Layer) -> Tensor:
        shape, repeats = layer.per_channel_shape(layer.input), [1] * layer.input.dim()
        # A mask on the weights is shared by the groups of a convolution.
        shape[layer.channel_axis], repeats[layer.channel_axis] = self.loc.shape[1], layer.groups
        mask = _mask(shape, self.keep, self.loc).repeat(repeats)
        return layer(layer.input * mask, self.loc, layer.bias)
