"""The Variational Matrix Gaussian (Louizos and Welling 2016).

Each layer's matrix normal is conditioned on learned pseudo inputs Ã and outputs B̃. With
K = Ã U Ãᵀ and k = Ã U aᵀ, a row a gives N(a M + kᵀ K⁻¹ (B̃ - Ã M), (a U aᵀ - kᵀ K⁻¹ k) V),
independently of other rows (FITC). The loss holds the KL of the *unconditioned* matrix normal and
the variational-dropout KL of the pseudo data, so it bounds no evidence.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import pyro
import pyro.distributions as dist
import torch
import torch.nn.functional as F
from pyro.poutine.runtime import am_i_wrapped
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.calls import Model
from pyrobnn.distributions.log_uniform import kl_below_cap
from pyrobnn.distributions.matrix_normal import LayerGaussian, noise_like
from pyrobnn.distributions.pseudo_data import Conditioned, PseudoData
from pyrobnn.errors import warn
from pyrobnn.guides.base import HAS_FIXED_PRIOR
from pyrobnn.guides.factorised import (
    Part,
    Read,
    add_to_loss,
    by_pattern,
    parallel_draws,
    takes_rule,
)
from pyrobnn.guides.matrix_normal import Form, LayerwiseGuide, LocalMatrix, MatrixPart
from pyrobnn.posterior.methods.layer_sources import MatrixDraws
from pyrobnn.primitives import sites
from pyrobnn.primitives.layer_rules import Layer
from pyrobnn.primitives.sites import Site
from pyrobnn.target.initial_values import Start

_USUAL_COUNT = 10
_NEAR_THE_CAP = 4.0  # a logit
_KINDS = ("input", "output")


@dataclass(frozen=True)
class _Pseudo:
    count: int
    max_noise: float
    first_size: float


class AutoInducingPoint(LayerwiseGuide):
    """A matrix normal guide in which each layer is conditioned on learned pseudo data.

    This is the Variational Matrix Gaussian (Louizos and Welling 2016). Each layer learns a few
    pseudo inputs (patches, in a convolution) and their outputs. Minus its loss is not a bound on
    the log evidence, and the prior does not constrain the weights in the directions that the pseudo
    inputs span.

    Args:
        model: The model to fit. Its weight matrices must belong to a `BNN`, a `BayesianNet` or
            torch's layers in a `PyroModule`.
        num_inducing: The number of pseudo inputs in each layer, or a dict from a glob pattern of
            weight names to that number, such as `{"0.*": 4, "*": 20}`. With None, and where no
            pattern matches, it is 10, or half the layer's inputs if that is less. A layer gets at
            most one fewer than it has inputs, counting the bias; a warning says if a number was
            lowered.
        covariance: The form of both factors of a layer's covariance. With `"diagonal"` (the
            default), weights stay uncorrelated and a side of length n has n parameters.
            `"low_rank"` adds a term of low rank, for n (1 + rank) parameters. `"full"` allows any
            covariance, for n (n + 1) / 2.
        rank: The rank for `covariance="low_rank"`. None means 4.
        max_noise: The upper limit of the learned variance of the noise that multiplies the pseudo
            data. It lies between 0 and 1, and is 0.005 by default.
        init_pseudo_scale: Pseudo inputs start uniformly between minus and plus this value, by
            default 1. The layer sees them divided by the square root of its number of inputs.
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
        ValueError: If an argument is out of range, or `rank` is given without `"low_rank"`. The
            first run raises it if the model has no weight matrix, or one of another kind.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.randn(20, 3), torch.randn(20)
        >>> model = pyrobnn.BNN(pyrobnn.models.MLP(3, [4], 1))
        >>> guide = pyrobnn.guides.AutoInducingPoint(model, num_inducing=2)
        >>> history = pyrobnn.SVI(model, guide).fit(x, y, num_steps=3, progress=False)
        >>> guide.median()["0.weight"].shape
        torch.Size([4, 3])
    """

    _factor_rate = 0.0014  # the pseudo data take a part of the variance away again

    def __init__(
        self,
        model: Model,
        num_inducing: int | Mapping[str, int] | None = None,
        *,
        covariance: Literal["diagonal", "low_rank", "full"] = "diagonal",
        rank: int | None = None,
        max_noise: float = 0.005,
        init_pseudo_scale: float = 1.0,
        init_scale: float | None = None,
        init_loc_fn: Start | None = None,
        create_plates: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(model, init_scale, init_loc_fn, create_plates)
        self._form = Form.checked(covariance, rank)
        self._counts: dict[str, int] = {}
        if isinstance(num_inducing, Mapping):
            for pattern, count in num_inducing.items():
                self._counts[pattern] = checks.count("num_inducing", count, minimum=0)
        elif num_inducing is not None:
            self._counts["*"] = checks.count("num_inducing", num_inducing)
        self._max_noise = checks.fraction("max_noise", max_noise)
        self._first_size = checks.positive("init_pseudo_scale", init_pseudo_scale)

    def make_parts(self) -> list[Part]:
        counts = self._pseudo_counts()
        self._warn_of_informed_priors([name for name, count in counts.items() if count])
        parts: list[Part] = []
        for weight, bias in self.layers():
            shared = weight, bias, self._form, self.initial_log_scale(weight), True
            pseudo = _Pseudo(counts[weight["name"]], self._max_noise, self._first_size)
            parts.append(_InducingPart(pseudo, *shared) if pseudo.count else MatrixPart(*shared))
        return parts

    def _warn_of_informed_priors(self, names: list[str]) -> None:
        priors = {name: sites.base_distribution(self._latents[name]["fn"]) for name in names}
        if informed := [n for n, p in priors.items() if getattr(p, "loc", torch.zeros(())).any()]:
            warn(
                f"The prior of {', '.join(informed)} is centred away from zero, but no prior binds "
                "the directions that pseudo inputs span, so the fit can forget it. For pretrained "
                "weights and continual learning, use AutoMatrixNormal."
            )

    def _pseudo_counts(self) -> dict[str, int]:
        widths = {w["name"]: w["value"][0].numel() + (b is not None) for w, b in self.layers()}
        if strangers := [name for name in widths if not takes_rule(self._latents[name])]:
            raise ValueError(
                f"AutoInducingPoint needs the weights of a BayesianNet or BNN, and {strangers} are "
                "not, nor those of a torch layer in a PyroModule. Wrap the network in one, or use "
                "AutoMatrixNormal."
            )
        counts = {name: min(_USUAL_COUNT, width // 2) for name, width in widths.items()}
        counts |= by_pattern("num_inducing", self._counts, widths) if widths else {}
        if cut := {name: widths[name] - 1 for name in widths if counts[name] >= widths[name]}:
            warn(
                "As many pseudo inputs as a layer has inputs would leave it no variance, so these "
                f"layers get fewer: {cut}. num_inducing also takes a dict, such as {{'0.*': 1}}."
            )
        return counts | cut


class _InducingPart(MatrixPart):
    def __init__(self, pseudo: _Pseudo, weight: Site, bias: Site | None, *settings: Any) -> None:
        super().__init__(weight, bias, *settings)
        self._pseudo = pseudo
        self._sites = {site["name"]: site for site in (weight, bias) if site is not None}
        # As a tensor, so that fits which differ in it share their native code.
        self._cap = weight["value"].new_tensor(pseudo.max_noise)

    def starts(self) -> dict[str, Tensor]:
        starts, site = super().starts(), self.names[0]
        layer = self.layer(starts.__getitem__)
        inputs = layer.weight.new_empty(self._pseudo.count, layer.inputs.size).uniform_(-1, 1)
        inputs *= self._pseudo.first_size
        # Outputs that agree with the weights leave the network's function as it is.
        outputs = layer.apply(inputs / math.sqrt(layer.inputs.size))
        for kind, values in zip(_KINDS, (inputs, outputs), strict=True):
            starts[f"pseudo_{kind}s.{site}"] = values
            starts[f"{kind}_noise.{site}"] = values.new_full([sum(values.shape)], _NEAR_THE_CAP)
        return starts

    def _log_shares(self, read: Read) -> list[list[Tensor]]:
        """α is its cap times a share for each point and one for each column."""
        shares = (F.logsigmoid(read(f"{kind}_noise.{self.names[0]}")) for kind in _KINDS)
        return [[share[: self._pseudo.count], share[self._pseudo.count :]] for share in shares]

    def _pseudo_data(self, read: Read, log_shares: list[list[Tensor]]) -> PseudoData:
        inputs, outputs = (read(f"pseudo_{kind}s.{self.names[0]}") for kind in _KINDS)
        deviations = (
            self._cap.sqrt() * (points / 2).exp()[:, None] * (columns / 2).exp()
            for points, columns in log_shares
        )
        return PseudoData(inputs / math.sqrt(inputs.shape[-1]), outputs, *deviations)

    def sample(self, read: Read, earlier: Mapping[str, Tensor]) -> Iterator[Tensor]:
        layer, log_shares = self.layer(read), self._log_shares(read)
        pseudo, draws = self._pseudo_data(read, log_shares), parallel_draws()
        inputs, outputs = (kl_below_cap(self._cap, *pair) for pair in log_shares)
        add_to_loss(f"{self.names[0]}_pseudo_kl", inputs + outputs)

        free: list[Any] = [layer.weight_distribution()]
        self.average_over_precisions(free[0], read, earlier)
        free_draws = [free[0].rsample(draws)]
        if layer.bias is not None:
            free.append(layer.bias_distribution(free_draws[0]).expand(draws))
            free_draws.append(free[1].rsample())
        noise = noise_like(layer.weight)
        given = Conditioned(layer, *pseudo.noisy(noise, draws))
        values = layer.split(given.move(layer.join(*free_draws), noise))

        rule = _LocalConditioned(layer, pseudo, None if draws else given)
        for name, value, own_rule, distribution, draw in zip(
            self.names, values, (rule, rule.bias_rule), free, free_draws, strict=False
        ):
            infer: Any = {sites.LAYER_RULE: own_rule, sites.STAND_IN: (distribution, draw)}
            self._correct_stock_loss(self._sites[name], value, distribution, draw)
            yield pyro.sample(
                name, dist.Delta(value, event_dim=distribution.event_dim), infer=infer
            )

    def _correct_stock_loss(self, site: Site, value: Any, stand_in: Any, draw: Tensor) -> None:
        """A `BayesianNet` does this for its own weights, and `pyrobnn.ELBO` has no need of it."""
        if not site["infer"].get(sites.IS_PYRO_SAMPLE) or sites.in_own_loss.get():
            return
        if site["infer"][HAS_FIXED_PRIOR]:
            correction = sites.stand_in_correction(site["fn"], value, stand_in, draw)
            add_to_loss(f"{site['name']}_kl", correction)
        elif am_i_wrapped() and torch.is_grad_enabled():
            raise ValueError(
                f"The prior of {site['name']!r} depends on other unknowns, so with Pyro's losses "
                "AutoInducingPoint cannot give it its KL. Use pyrobnn.ELBO."
            )

    def source(self, read: Read) -> MatrixDraws:
        pseudo = self._pseudo_data(read, self._log_shares(read))
        return MatrixDraws.of(self.names, self.layer(read), pseudo)


class _LocalConditioned(LocalMatrix):
    def __init__(
        self, gaussian: LayerGaussian, pseudo: PseudoData, given: Conditioned | None
    ) -> None:
        super().__init__(gaussian)
        self._pseudo, self._given = pseudo, given

    def moments(self, layer: Layer) -> tuple[Tensor, Tensor]:
        mean, spread = super().moments(layer)
        # Of many draws at once, the rule sees one at a time, and each needs noise of its own.
        given = self._given or Conditioned(self.gaussian, *self._pseudo.noisy(noise_like(mean)))
        likeness = self.project(layer, layer.input, given.cross)
        weights = given.solve(likeness)
        left = spread - (weights * likeness).sum(-1, keepdim=True).to(spread)
        rounding = torch.finfo(spread.dtype).eps * spread
        return mean + weights.to(mean) @ given.misfit(), torch.maximum(left, rounding)
