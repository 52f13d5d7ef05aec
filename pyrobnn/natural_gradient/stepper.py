"""What the natural-gradient methods share: one draw's gradients, and the settings of a step."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyro
import torch
from pyro import poutine
from pyro.optim import PyroOptim
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.calls import Call, Model
from pyrobnn.curvature.information import rooted_log_density
from pyrobnn.curvature.taps import Taps
from pyrobnn.engine.program import CompileMode
from pyrobnn.guides.factorised import FactorisedGuide
from pyrobnn.primitives import sites
from pyrobnn.primitives.ownership import local_name
from pyrobnn.primitives.sites import Site
from pyrobnn.run import guard
from pyrobnn.svi import ELBO, SVI
from pyrobnn.svi.elbo import Scheduled, total
from pyrobnn.svi.stepper import Statistics, Update
from pyrobnn.svi.terms import Sites, loss_terms
from pyrobnn.target.enumeration import Enumerate


class Settings(NamedTuple):
    """The numbers of one step."""

    lr: Tensor
    curvature_rate: Tensor
    momentum: Tensor
    debias: Tensor  # for the momentum's start at zero
    max_step: Tensor
    kl_weight: Tensor
    step: Tensor


@dataclass(frozen=True)
class TappedRun:
    """The model at one draw of the guide, with the layers that were listened to."""

    sites: Sites
    enumeration: Enumerate
    taps: Taps
    kl_weight: Tensor

    @property
    def evidence(self) -> list[Site]:
        """The observed sites and the factors."""
        return [s for s in self.sites.values() if sites.is_data(s) or sites.is_factor(s)]

    def root_loss(self, draws_labels: bool = False) -> Tensor:
        """A loss whose squared gradients, summed over the rows, estimate the data's curvature.

        A row of weight w counts w times, so here it has the weight √w. With `draws_labels` the
        model's own draws stand in for the observations.
        """
        evidence = self.evidence
        readers = [site for site in evidence if self.enumeration.is_read_by(site)]
        if draws_labels and (readers or any(map(_is_factor_of_rows, evidence))):
            raise ValueError(
                "fisher='true' draws labels from the model, which a pyro.factor of the rows or a "
                "discrete latent site does not give. Use fisher='empirical'."
            )
        terms = [
            rooted_log_density(site, draws_labels)
            for site in evidence
            if not any(site is reader for reader in readers)
        ]
        for factor in self.enumeration.marginals(readers, is_weighted=False):
            terms.append((self.sites[factor.sites[0]]["scale"] ** 0.5 * factor.values).sum())
        return -torch.stack(terms).sum() / self.kl_weight.sqrt()

    @property
    def batch_weight(self) -> Tensor:
        """The factor by which the batch counts, leaving aside any weights of single rows."""
        rows = [site for site in self.evidence if site["cond_indep_stack"]] or self.evidence
        scale = rows[0]["scale"]
        return (scale.mean() if torch.is_tensor(scale) else scale) / self.kl_weight


def _is_factor_of_rows(site: Site) -> bool:
    return sites.is_factor(site) and bool(site["cond_indep_stack"])


class NaturalGradient(SVI):
    """An `SVI` that brings its own guide and update; `optim` trains any learned parameters."""

    guide: FactorisedGuide

    def __init__(
        self,
        model: Model,
        guide: FactorisedGuide,
        lr: Scheduled,
        curvature_rate: float,
        momentum: float,
        max_step: float | None,
        kl_weight: Scheduled,
        optim: PyroOptim | None,
        compile: CompileMode,
        split: str | None,
    ) -> None:
        optim = pyro.optim.Adam({"lr": 1e-3}) if optim is None else optim
        loss = ELBO(kl_weight=kl_weight)
        super().__init__(model, guide, optim, loss, compile=compile, split=split)
        self.lr, self.curvature_rate, self.momentum = lr, curvature_rate, momentum
        self.max_step = max_step
        self.controls()

    def tapped_sites(self, phase: Hashable) -> Iterable[str]:
        """The sites whose layers this step listens to."""
        return ()

    def curvature(self, run: TappedRun, phase: Hashable) -> Statistics:
        """What those layers tell."""
        return {}

    def updates(self, statistics: Statistics, controls: Tensor) -> list[Update]:
        """`statistics` has the curvature and, for each parameter of the guide, two gradients.

        Under "data" is that of minus the log-likelihood, scaled to the data set and by
        1 / kl_weight. Under "kl" is that of the KL.
        """
        raise NotImplementedError(f"{type(self).__name__} must define updates().")

    def own_parameters(self) -> dict[str, Tensor]:
        return dict(self.guide.named_parameters())

    def phase(self, controls: tuple[float, ...]) -> Hashable:
        return None

    def average(self, name: str, like: Tensor) -> Tensor:
        """A moving average's state, which starts at zero."""
        if name not in self.averages:
            self.averages[name] = torch.zeros_like(like)
        return self.averages[name]

    def smoothed_gradient(
        self, name: str, statistics: Statistics, settings: Settings, updates: list[Update]
    ) -> Tensor:
        """The gradient at a site's mean: the data's with momentum, and the prior's as it is."""
        key = f"loc.{name}"
        old = self.average(key, statistics["data", key])
        new = settings.momentum * old + (1 - settings.momentum) * statistics["data", key]
        updates.append(Update(name, old, new))
        return new * settings.debias + statistics["kl", key]

    def controls(self) -> tuple[float, ...]:
        """The fields of `Settings`."""
        step = self.objective.step
        momentum = checks.positive("momentum", self.momentum, or_zero=True)
        if momentum >= 1:
            raise ValueError(f"momentum must be below 1; got {momentum}.")
        if not (kl_weight := self.objective.controls()[0]):
            raise ValueError(
                "A natural gradient needs a kl_weight above 0: linear_warmup(steps, start=0.01)."
            )
        lr = checks.positive("lr", self.lr(step) if callable(self.lr) else self.lr, or_zero=True)
        rate = checks.fraction("curvature_rate", self.curvature_rate)
        limit = 1e30 if self.max_step is None else checks.positive("max_step", self.max_step)
        return lr, rate, momentum, 1 / (1 - momentum ** (step + 1)), limit, kl_weight, step

    def measure_in_python(self, call: Call, controls: tuple[float, ...]) -> tuple[Any, Statistics]:
        if self.guide.prototype_trace is None:
            self.guide._setup_prototype(*call.args, **call.kwargs)
        with poutine.trace(param_only=True) as capture:
            try:
                found = self.measure(call, self.as_tensor(controls), self.phase(controls), None)
            except torch.linalg.LinAlgError as error:
                raise guard.non_finite_loss(self.step_number, None, torch.nan) from error
        loss, gradients, statistics = found
        for leaf, gradient in zip(
            self.optimised_in(capture.trace).values(), gradients, strict=True
        ):
            leaf.grad = gradient.clone(memory_format=torch.contiguous_format)
        return float(loss), statistics

    def measure(
        self, call: Call, controls: Tensor, phase: Hashable, trained: Mapping[str, Tensor] | None
    ) -> tuple[Tensor, Sequence[Tensor], Statistics]:
        taps, weight = Taps(self.tapped_sites(phase)), Settings(*controls).kl_weight
        with (
            torch.enable_grad(),
            pyro.validation_enabled(False),
            poutine.trace(param_only=True) as capture,
        ):
            drawn = self.objective.particles(self.model, taps(self.guide), call)
            terms, guide_sites = loss_terms(drawn, 1.0, None), drawn.guide_sites
            if checks.are_immediate():
                guard.check_terms(terms, self.step_number)
            zero = {"": controls.new_zeros(())}
            kl = total(zero | {name: terms[name] for name in terms if name in guide_sites})
            data = total(zero | {n: terms[n] for n in terms if n not in guide_sites}) / weight
            leaves, learned = guard.leaves(capture.trace), self.optimised_in(capture.trace)
            slopes = {"data": _gradients(data, leaves), "kl": _gradients(kl, leaves)}
            statistics = self.curvature(
                TappedRun(drawn.model_sites, drawn.enumeration, taps, weight), phase
            )
        for kind, own in slopes.items():
            statistics |= {(kind, local_name(n)): own[n] for n in leaves if n not in learned}
        gradients = [weight * (slopes["data"][n] + slopes["kl"][n]) for n in trained or learned]
        return weight * (data + kl).detach(), gradients, statistics


def _gradients(loss: Tensor, leaves: dict[str, Tensor]) -> dict[str, Tensor]:
    if not loss.requires_grad:
        return {name: torch.zeros_like(leaf) for name, leaf in leaves.items()}
    found = torch.autograd.grad(loss, [*leaves.values()], retain_graph=True, materialize_grads=True)
    return dict(zip(leaves, found, strict=True))
