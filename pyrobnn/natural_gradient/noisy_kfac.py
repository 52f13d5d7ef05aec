"""Noisy K-FAC (Zhang et al. 2018): natural gradients of a matrix normal for each layer.

A and S are moving averages of a aᵀ and g gᵀ, over a layer's inputs and its outputs' gradients. With
γ = kl_weight / (N prior variance), W ~ MN(M, (S + √γ / π I)⁻¹, (A + π √γ I)⁻¹ kl_weight / N), and M
moves by lr times that covariance times the gradient. On a linear-Gaussian model M tends to the
exact mean, and the damping leaves the precision above the exact one.
"""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, Literal

import pyro
import torch
from pyro.optim import PyroOptim
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.calls import Call, Model
from pyrobnn.core.randomness import forked_random_state
from pyrobnn.curvature.information import input_weights
from pyrobnn.curvature.layers import damped_inverse_roots, kronecker_factors
from pyrobnn.curvature.priors import independent_precision
from pyrobnn.curvature.taps import Tap, Taps, refuse_views, tapped_run
from pyrobnn.distributions.covariances import Full
from pyrobnn.distributions.matrix_normal import LayerGaussian
from pyrobnn.engine.program import CompileMode
from pyrobnn.guides.factorised import FactorisedGuide, Part, Read, takes_rule
from pyrobnn.natural_gradient.diagonal import diagonal_updates
from pyrobnn.natural_gradient.stepper import NaturalGradient, Settings, TappedRun
from pyrobnn.posterior.methods.layer_sources import MatrixDraws
from pyrobnn.primitives import sites
from pyrobnn.primitives.sites import Site
from pyrobnn.svi.elbo import Scheduled
from pyrobnn.svi.stepper import Statistics, Update
from pyrobnn.target.structure import Structure, prepare

_SIDES = ("output_root", "input_root")


class NoisyKFAC(NaturalGradient):
    """Fits Gaussian weights that are correlated within each layer, by natural gradients.

    This is noisy K-FAC (Zhang et al. 2018). Each dense or ungrouped convolutional layer that is
    used once gets a matrix normal distribution, whose covariance comes from Kronecker factors of
    the Fisher information. Other sites get independent Gaussians and follow the rule of `IVON`. It
    creates its own guide, and is trained with `step` or `fit`.

    Args:
        model: The model to fit: a `BNN`, or a Pyro program with a Bayesian network. The layers need
            Gaussian priors with independent entries.
        lr: The learning rate, as a fraction of the Newton step, by default 0.03. It may be a
            function of the step number; a falling rate gives a more precise fit.
        curvature_rate: The rate per step of the moving averages of the curvature, between 0 and 1
            and by default 0.003. Use less for long runs with small batches.
        refresh_every: The number of steps from one measurement and inversion of the factors to the
            next, by default 5.
        fisher: With `"true"` (the default), the factors are measured with targets drawn from the
            model. With `"empirical"` they use the observed targets, which is required for censored
            targets, a `pyro.factor` of the rows and discrete latent sites.
        momentum: The momentum on the gradient of the likelihood, at least 0 and below 1. The
            default is 0.9.
        max_step: The furthest that a layer's means may move in one step, in posterior standard
            deviations and as a root mean square over the layer. The default is 0.3. None gives the
            paper's update, with no limit.
        kl_weight: The factor on the KL divergence from the prior, by default 1. With 0.2, each row
            counts five times. It must be above 0, and may be a function of the step number.
        optim: The Pyro optimiser of those parameters of the model that are learned but not random.
            None means Adam with a learning rate of 0.001.
        compile: How the steps run. `False` always runs the Pyro program. `"graph"` records the
            tensor operations and replays them from the second step. `True` builds native code at
            the second step. `"auto"` (the default) moves on to a recording, and then to native
            code, when the run is long enough to repay the cost.
        split: With `"data"`, each process that `torchrun` started computes a part of every batch.
            With None (the default), the processes do not cooperate.

    Attributes:
        guide: The guide that is being fitted. Its `state_dict()` holds the distribution, but not
            the moving averages of the method; `save` writes both.
        steps_taken: The number of steps taken so far.

    Raises:
        ValueError: If a setting is out of range, or the likelihood is `Augmented`. The first step
            raises it if the model has no suitable layer, if a layer has another kind of prior, or
            if the model needs `fisher="empirical"`.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.randn(20, 3), torch.randn(20)
        >>> model = pyrobnn.BNN(pyrobnn.models.MLP(3, [4], 1))
        >>> kfac = pyrobnn.NoisyKFAC(model)
        >>> history = kfac.fit(x, y, num_steps=5, progress=False)  # a real fit takes thousands
        >>> kfac.posterior().predict(x[:2], num_samples=10).mean.shape
        torch.Size([2])
    """

    def __init__(
        self,
        model: Model,
        lr: Scheduled = 0.03,
        *,
        curvature_rate: float = 0.003,
        refresh_every: int = 5,
        fisher: Literal["true", "empirical"] = "true",
        momentum: float = 0.9,
        max_step: float | None = 0.3,
        kl_weight: Scheduled = 1.0,
        optim: PyroOptim | None = None,
        compile: CompileMode = "auto",
        split: str | None = None,
    ) -> None:
        shared = lr, curvature_rate, momentum, max_step, kl_weight, optim, compile, split
        refuse_views(model, "NoisyKFAC")
        super().__init__(model, _KroneckerGuide(model), *shared)
        self._period = checks.count("refresh_every", refresh_every)
        self._draws_labels = checks.one_of("fisher", fisher, ("true", "empirical")) == "true"

    def phase(self, controls: tuple[float, ...]) -> Hashable:
        return self.step_number % self._period == 0

    def tapped_sites(self, phase: Hashable) -> Iterable[str]:
        return self.guide._part_of if phase else ()

    def curvature(self, run: TappedRun, phase: Hashable) -> Statistics:
        if not phase:
            return {}
        # At each layer's outputs, these are the gradients of each row's own loss.
        loss = run.root_loss(self._draws_labels) / run.batch_weight.sqrt()
        measured = {tap.names: (tap, g) for tap, g in run.taps.gradients(loss).items()}
        statistics: Statistics = {}
        for part in self.guide._parts:
            if part.names not in measured:
                raise ValueError(
                    f"NoisyKFAC cannot measure the layer of {part.names[0]!r} in this batch: its "
                    "input must always have the rows first. Use IVON."
                )
            statistics |= self._factors(run, *measured[part.names])
        return statistics

    @torch.no_grad()
    def _factors(self, run: TappedRun, tap: Tap, gradient: Tensor) -> Statistics:
        seen, slopes = tap.inputs(), tap.by_position(gradient)
        weights = input_weights(run.evidence, sites.DATA_PLATE, (slopes != 0).any(-1))
        if weights is not None:  # S has the weights too, so here only their ratios count
            seen = seen * (weights / weights.mean().clamp(min=1e-30)).sqrt().to(seen)[..., None]
        inputs, outputs = kronecker_factors(seen, slopes)
        found = {"A": inputs, "S": outputs, "share": 1 / (run.batch_weight * len(gradient))}
        priors = {("prior", name): _prior_precision(run.sites[name]) for name in tap.names}
        return priors | {(kind, tap.site): value for kind, value in found.items()}

    def updates(self, statistics: Statistics, controls: Tensor) -> list[Update]:
        settings = Settings(*controls)
        updates = diagonal_updates(self, statistics, settings, settings.curvature_rate)
        for part in self.guide._parts:
            assert isinstance(part, _KroneckerPart)
            layer, names = part.layer(self.guide.stored_parameter), part.names
            if ("A", names[0]) in statistics:
                layer = self._refreshed(layer, names, statistics, settings, updates)
            gradient = layer.join(
                *(self.smoothed_gradient(name, statistics, settings, updates) for name in names)
            )
            natural = layer.outputs.times(layer.inputs.times(gradient).mT).mT
            length = (natural * gradient).mean().clamp(min=1e-30).sqrt()
            moves = layer.split(torch.minimum(settings.lr, settings.max_step / length) * natural)
            for name, loc, move in zip(names, (layer.weight, layer.bias), moves, strict=False):
                assert loc is not None
                assert move is not None
                updates.append(Update(name, loc, loc - move))
        return updates

    def _refreshed(
        self,
        layer: LayerGaussian,
        names: tuple[str, ...],
        statistics: Statistics,
        settings: Settings,
        updates: list[Update],
    ) -> LayerGaussian:
        # A plain mean at first, so that the start at zero leaves no trace.
        rate = torch.maximum(
            1 - (1 - settings.curvature_rate) ** self._period,
            1 / (1 + settings.step / self._period / 10),
        )
        factors, site = [], names[0]
        for side in "AS":
            old = self.average(f"{side}.{site}", statistics[side, site])
            factors.append(torch.lerp(old, statistics[side, site], rate))
            updates.append(Update(site, old, factors[-1]))
        # In units of each input's prior deviation, weights and bias have one prior.
        units = layer.join(*(statistics["prior", name] for name in names)).mean(0).rsqrt()
        share = statistics["share", site]
        inputs, outputs = damped_inverse_roots(
            units[:, None] * factors[0] * units, factors[1], share
        )
        roots = outputs.to(units), (share.sqrt() * units[:, None] * inputs).to(units)
        for side, root in zip(_SIDES, roots, strict=True):
            updates.append(Update(site, self.guide.stored_parameter(f"{side}.{site}"), root))
        return LayerGaussian(layer.weight, layer.bias, *map(Full, roots))


def _prior_precision(site: Site) -> Tensor:
    if (precision := independent_precision(site)) is None:
        prior = sites.base_distribution(site["fn"])
        raise ValueError(
            f"NoisyKFAC needs a Gaussian prior with independent entries at {site['name']!r}, which "
            f"has {type(prior).__name__}. Use IVON, SVI with AutoMatrixNormal, or "
            "FromPosterior(..., approximate=True)."
        )
    return precision


class _KroneckerGuide(FactorisedGuide):
    _call: Call | None = None

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        self._call = prepare(self.model, Call.padded(self.model, args, kwargs))
        try:
            super()._setup_prototype(*args, **kwargs)
        finally:
            self._call = None

    def make_parts(self) -> list[Part]:
        assert self._call is not None
        names = [name for name, site in self._latents.items() if takes_rule(site)]
        taps = Taps(names, {name: site["value"] for name, site in self._latents.items()})
        with forked_random_state(), torch.enable_grad():
            found = tapped_run(self.model, self._call, taps).values()
            densities = [sites.log_density(site) for site in found]
            reached = taps.gradients(torch.stack(densities).sum())
        if not reached:
            raise ValueError(
                "NoisyKFAC found no dense or convolutional layer with random weights that is "
                "used once, with rows first. Use IVON."
            )
        return [
            _KroneckerPart(
                {name: self._latents[name]["value"] for name in tap.names},
                math.exp(self.initial_log_scale(self._latents[tap.site])),
            )
            for tap in reached
        ]

    def initialise(self, structure: Structure) -> None:
        super().initialise(structure)
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(not name.startswith(_SIDES))


class _KroneckerPart(Part):
    def __init__(self, locs: dict[str, Tensor], scale: float) -> None:
        self.names, self._locs, self._scale = tuple(locs), locs, scale

    def starts(self) -> dict[str, Tensor]:
        weight = self._locs[self.names[0]]
        outputs = weight.new_full(weight.shape[:1], self._scale)
        inputs = weight.new_ones(weight[0].numel() + len(self.names) - 1)
        roots = zip(_SIDES, (outputs, inputs), strict=True)
        return {
            **{f"loc.{name}": value for name, value in self._locs.items()},
            **{f"{side}.{self.names[0]}": torch.diag(scale) for side, scale in roots},
        }

    def layer(self, read: Read) -> LayerGaussian:
        weight, *bias = (read(f"loc.{name}") for name in self.names)
        outputs, inputs = (Full(read(f"{side}.{self.names[0]}")) for side in _SIDES)
        return LayerGaussian(weight, bias[0] if bias else None, outputs, inputs)

    def sample(self, read: Read, earlier: Mapping[str, Tensor]) -> Iterator[Tensor]:
        layer = self.layer(read)
        weight = pyro.sample(self.names[0], layer.weight_distribution())
        yield weight
        yield pyro.sample(self.names[1], layer.bias_distribution(weight))

    def source(self, read: Read) -> MatrixDraws:
        return MatrixDraws.of(self.names, self.layer(read))
