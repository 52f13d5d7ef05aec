"""The matrix-normal posterior of Louizos and Welling (2016): W = M + L_V E L_Uᵀ for each layer.

V is the covariance between a layer's outputs, and U that between its inputs, of which the bias is
the last. With full factors the family holds the exact posterior of a linear-Gaussian model.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import pyro
import torch
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.calls import Model
from pyrobnn.distributions.covariances import Covariance, Diagonal, Full, LowRank
from pyrobnn.distributions.matrix_normal import LayerGaussian, MatrixNormal, noise_like
from pyrobnn.guides.factorised import FactorisedGuide, Part, Read, add_to_loss, is_free, with_rule
from pyrobnn.posterior.methods.layer_sources import MatrixDraws
from pyrobnn.primitives.layer_rules import Companion, Layer, LayerRule
from pyrobnn.primitives.sites import Site
from pyrobnn.target.initial_values import Start

COVARIANCES = ("diagonal", "low_rank", "full")
_LARGEST_FIRST_BIAS_SCALE = 0.01
_FIRST_LOADING = 0.01  # at exactly zero a low-rank factor has no gradient


@dataclass(frozen=True)
class Form:
    """How a covariance follows from parameters. Correlations are relative to the scales."""

    kind: str
    rank: int

    @classmethod
    def checked(cls, covariance: str, rank: int | None) -> "Form":
        checks.one_of("covariance", covariance, COVARIANCES)
        if rank is not None and covariance != "low_rank":
            raise ValueError(f"rank= belongs to covariance='low_rank', not {covariance!r}.")
        return cls(covariance, 4 if rank is None else checks.count("rank", rank))

    def starts(self, side: str, site: str, log_scale: Tensor) -> dict[str, Tensor]:
        size, starts = len(log_scale), {f"{side}_rho.{site}": log_scale}
        if self.kind == "low_rank" and size > 1:
            loadings = noise_like(log_scale)((size, min(self.rank, size)))
            starts[f"{side}_factor.{site}"] = _FIRST_LOADING * loadings
        elif self.kind == "full" and size > 1:
            starts[f"{side}_factor.{site}"] = log_scale.new_zeros(size, size)
        return starts

    def covariance(self, side: str, site: str, read: Read) -> Covariance:
        scale = read(f"{side}_rho.{site}").exp()
        if self.kind == "diagonal" or len(scale) == 1:
            return Diagonal(scale)
        relative = read(f"{side}_factor.{site}")
        if self.kind == "low_rank":
            return LowRank(scale, scale[:, None] * relative)
        # The root keeps an optimiser's jitter from making a wide factor ill-conditioned.
        below = relative.tril(-1) / math.sqrt(len(scale))
        return Full(scale[:, None] * (below + torch.diag(torch.ones_like(scale))))


class LayerwiseGuide(FactorisedGuide):
    def layers(self) -> Iterator[tuple[Site, Site | None]]:
        """Each weight matrix, with the bias that follows it and bears the same name."""
        order = list(self._latents)
        for name, site in self.matrices().items():
            stem, is_weight, suffix = name.rpartition("weight")
            partner = f"{stem}bias{suffix}"
            bias = self._latents[partner] if partner in order[order.index(name) :] else None
            fits = is_weight and bias and bias["value"].shape == site["value"].shape[:1]
            yield site, bias if fits and is_free(bias) else None


class AutoMatrixNormal(LayerwiseGuide):
    """A guide that can correlate the weights within each layer, with a matrix normal distribution.

    The covariance of a layer's weights is the Kronecker product of a factor between its outputs and
    a factor between its inputs (Louizos and Welling 2016). The bias counts as the last input, and a
    filter is flattened. Any unconstrained site with two or more axes outside plates is treated as a
    weight matrix. All other sites get independent Gaussians.

    Args:
        model: The model to fit: a `BNN`, or any Pyro program.
        covariance: The form of both factors of a layer's covariance. With `"diagonal"` (the
            default), weights stay uncorrelated and a side of length n has n parameters.
            `"low_rank"` adds a term of low rank, for n (1 + rank) parameters. `"full"` allows any
            covariance, for n (n + 1) / 2.
        rank: The rank for `covariance="low_rank"`. None means 4.
        estimator: How a training step samples. `"weights"` (the default) draws the weights once for
            the whole batch. `"local"` samples each row's activations, which gives less noisy
            gradients.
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
            first run raises it if the model has no weight matrix.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.randn(20, 3), torch.randn(20)
        >>> model = pyrobnn.BNN(pyrobnn.models.MLP(3, [4], 1))
        >>> guide = pyrobnn.guides.AutoMatrixNormal(model, covariance="full", estimator="local")
        >>> history = pyrobnn.SVI(model, guide).fit(x, y, num_steps=5, progress=False)
        >>> guide.median()["0.weight"].shape
        torch.Size([4, 3])
    """

    def __init__(
        self,
        model: Model,
        covariance: Literal["diagonal", "low_rank", "full"] = "diagonal",
        *,
        rank: int | None = None,
        estimator: Literal["weights", "local"] = "weights",
        init_scale: float | None = None,
        init_loc_fn: Start | None = None,
        create_plates: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(model, init_scale, init_loc_fn, create_plates)
        self._form = Form.checked(covariance, rank)
        self.estimator = checks.one_of("estimator", estimator, ("weights", "local"))

    def make_parts(self) -> list[Part]:
        is_local = self.estimator == "local"
        if is_local:
            self.warn_of_sites_without_rules(self.estimator)
        return [
            MatrixPart(weight, bias, self._form, self.initial_log_scale(weight), is_local)
            for weight, bias in self.layers()
        ]


class MatrixPart(Part):
    def __init__(
        self, weight: Site, bias: Site | None, form: Form, log_scale: float, is_local: bool
    ) -> None:
        self._locs = {site["name"]: site["value"] for site in (weight, bias) if site is not None}
        self.names = tuple(self._locs)
        self._form, self._log_scale, self._is_local = form, log_scale, is_local

    def starts(self) -> dict[str, Tensor]:
        site = self.names[0]
        weight, has_bias = self._locs[site], len(self.names) > 1
        inputs = weight.new_zeros(weight[0].numel() + has_bias)
        if has_bias:
            inputs[-1] = min(0.0, math.log(_LARGEST_FIRST_BIAS_SCALE) - self._log_scale)
        return {
            **{f"loc.{name}": value for name, value in self._locs.items()},
            **self._form.starts("output", site, weight.new_full(weight.shape[:1], self._log_scale)),
            **self._form.starts("input", site, inputs),
        }

    def layer(self, read: Read) -> LayerGaussian:
        weight, *bias = (read(f"loc.{name}") for name in self.names)
        outputs, inputs = (
            self._form.covariance(side, self.names[0], read) for side in ("output", "input")
        )
        return LayerGaussian(weight, bias[0] if bias else None, outputs, inputs)

    def sample(self, read: Read, earlier: Mapping[str, Tensor]) -> Iterator[Tensor]:
        layer = self.layer(read)
        rule = LocalMatrix(layer) if self._is_local else None
        distribution = layer.weight_distribution()
        self.average_over_precisions(distribution, read, earlier)
        weight = pyro.sample(self.names[0], distribution, infer=with_rule(rule))
        yield weight
        infer = with_rule(rule.bias_rule if rule else None)
        yield pyro.sample(self.names[1], layer.bias_distribution(weight), infer=infer)

    def average_over_precisions(
        self, distribution: MatrixNormal, read: Read, earlier: Mapping[str, Tensor]
    ) -> None:
        """Under `priors.MatrixNormal`, take the KL at E[τ] and E[log τ] instead of at a draw.

        The term has mean zero, so it is harmless under any other prior with such sites.
        """
        names = [f"{self.names[0]}_{side}_precision" for side in ("row", "column")]
        if not all(name in earlier and read(f"loc.{name}").dim() == 0 for name in names):
            return
        mean_log = read(f"loc.{names[0]}") + read(f"loc.{names[1]}")
        variance = sum((2 * read(f"rho.{name}")).exp() for name in names)
        drawn = earlier[names[0]] * earlier[names[1]]
        spread = distribution.rows.diagonal().sum() * distribution.columns.diagonal().sum()
        size = spread + distribution.loc.square().sum()
        gap = ((mean_log + variance / 2).exp() - drawn) * size
        gap = gap - distribution.loc.numel() * (mean_log - drawn.log())
        add_to_loss(f"{self.names[0]}_expected_precision", gap / 2)

    def source(self, read: Read) -> MatrixDraws:
        return MatrixDraws.of(self.names, self.layer(read))


class LocalMatrix(LayerRule):
    """A row a gives N(a M, (a U aᵀ) V), independently of the other rows and positions."""

    def __init__(self, gaussian: LayerGaussian) -> None:
        self.gaussian = gaussian
        self.bias_rule = None if gaussian.bias is None else Companion()

    def accepts(self, layer: Layer) -> bool:
        return layer.groups == 1 and (self.bias_rule is None or layer.bias_rule is self.bias_rule)

    def __call__(self, layer: Layer) -> Tensor:
        mean, spread = self.moments(layer)
        outputs = self.gaussian.outputs
        noise = outputs.colour(noise_like(mean)((*mean.shape[:-1], outputs.noise_size)))
        # The root of an exact zero, from a row of zeros, has an infinite gradient.
        deviation = spread.clamp(min=torch.finfo(spread.dtype).tiny).sqrt()
        return (mean + deviation * noise).movedim(-1, layer.channel_axis).contiguous()

    def moments(self, layer: Layer) -> tuple[Tensor, Tensor]:
        """a M and a U aᵀ, with channels last."""
        gaussian, parts = self.gaussian, []
        bias = layer.bias if gaussian.bias is None else gaussian.bias
        mean = layer(layer.input, gaussian.weight, bias).movedim(layer.channel_axis, -1)
        if gaussian.inputs.scale is not None:
            parts.append(self.project(layer, layer.input**2, gaussian.inputs.scale[None] ** 2))
        if gaussian.inputs.factor is not None:
            loadings = self.project(layer, layer.input, gaussian.inputs.factor.mT)
            parts.append(loadings.square().sum(-1, keepdim=True))
        return mean, sum(parts[1:], parts[0])

    def project(self, layer: Layer, input: Tensor, rows: Tensor) -> Tensor:
        """Each row's or patch's product with each of `rows`, with channels last."""
        return layer(input, *self.gaussian.split(rows)).movedim(layer.channel_axis, -1)
