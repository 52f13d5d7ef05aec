"""What the natural-gradient methods share: a step that is checked, and compiled when that pays."""

import math
from collections.abc import Callable, Hashable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyro
import torch
from pyro import poutine
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.calls import Call, Model
from pyrobnn.curvature.information import rooted_log_density
from pyrobnn.curvature.taps import Taps
from pyrobnn.engine.program import CompileMode
from pyrobnn.guides.factorised import FactorisedGuide, takes_rule
from pyrobnn.posterior import Posterior
from pyrobnn.primitives import sites
from pyrobnn.primitives.ownership import is_owned, local_name
from pyrobnn.svi import ELBO, SVI, finite
from pyrobnn.svi.elbo import Schedule, total
from pyrobnn.svi.terms import Sites, loss_terms
from pyrobnn.target.enumeration import Enumerate
from pyrobnn.target.minibatch import ScaleData

Updates = list[tuple[str, Tensor, Tensor]]  # a site, a tensor of its state, and the next value


@dataclass(frozen=True)
class Particle:
    """One draw, differentiated. The loss is `data` + `kl`, and targets the posterior."""

    sites: Sites
    enumeration: Enumerate
    taps: Taps
    # For each parameter of the guide, the gradient of minus the log-likelihood, scaled to the
    # data set and by 1 / kl_weight; and that of the KL.
    data: dict[str, Tensor]
    kl: dict[str, Tensor]
    settings: dict[str, Tensor]  # numbers that may change from step to step

    @property
    def evidence(self) -> list[Any]:
        """The observed sites and the factors."""
        return [s for s in self.sites.values() if sites.is_data(s) or sites.is_factor(s)]

    def root_loss(self, draws_labels: bool = False) -> Tensor:
        """A loss whose squared gradients, summed over the rows, estimate the curvature of `data`.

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
        return -torch.stack(terms).sum() / self.settings["kl_weight"].sqrt()

    @property
    def batch_weight(self) -> Any:
        """The factor by which the batch counts, leaving aside any weights of single rows."""
        rows = [site for site in self.evidence if site["cond_indep_stack"]] or self.evidence
        scale = rows[0]["scale"]
        return (scale.mean() if torch.is_tensor(scale) else scale) / self.settings["kl_weight"]


def _is_factor_of_rows(site: Any) -> bool:
    return sites.is_factor(site) and bool(site["cond_indep_stack"])


class NaturalGradient(SVI):
    """An `SVI` that brings its own guide and update; `optim` trains any learned parameters."""

    guide: FactorisedGuide

    def __init__(
        self,
        model: Model,
        guide: FactorisedGuide,
        lr: Schedule,
        curvature_rate: float,
        momentum: float,
        max_step: float | None,
        kl_weight: Schedule,
        optim: Any,
        compile: CompileMode,
    ) -> None:
        optim = pyro.optim.Adam({"lr": 1e-3}) if optim is None else optim
        super().__init__(model, guide, optim, ELBO(kl_weight=kl_weight), compile=compile)
        self.lr, self.curvature_rate, self.momentum = lr, curvature_rate, momentum
        self.max_step = max_step
        self._learned: dict[str, Tensor] = {}
        self._seen: set[Hashable] = set()
        self._settings()

    def posterior(self, *data: Any, **kwargs: Any) -> Posterior:
        """A snapshot of the guide and its model. Before any step, it needs the data."""
        return self.guide.posterior(*data, **kwargs)

    def updates(self, particle: Particle) -> Updates:
        raise TypeError(f"{type(self).__name__} must define updates().")

    def tapped_sites(self) -> Iterable[str]:
        """The sites whose layers this step listens to."""
        return [name for name, site in self.guide._latents.items() if takes_rule(site)]

    def phase(self) -> Hashable:
        """Tells apart steps that do different work."""
        return None

    def average(self, name: str, like: Tensor) -> Tensor:
        """A moving average's state, which starts at zero."""
        if name not in self._averages:
            self._averages[name] = torch.zeros_like(like)
        return self._averages[name]

    def smoothed_gradient(self, name: str, particle: Particle, updates: Updates) -> Tensor:
        """The gradient at a site's mean: the data's with momentum, and the prior's as it is."""
        key, settings = f"loc.{name}", particle.settings
        old = self.average(key, particle.data[key])
        new = settings["momentum"] * old + (1 - settings["momentum"]) * particle.data[key]
        updates.append((name, old, new))
        return new * settings["debias"] + particle.kl[key]

    def _settings(self) -> dict[str, float]:
        step = self.objective.step
        momentum = checks.positive("momentum", self.momentum, or_zero=True)
        if momentum >= 1:
            raise ValueError(f"momentum must be below 1; got {momentum}.")
        if not (kl_weight := self.objective.controls()[0]):
            raise ValueError(
                "A natural gradient needs a kl_weight above 0: linear_warmup(steps, start=0.01)."
            )
        return {
            "lr": checks.positive(
                "lr", self.lr(step) if callable(self.lr) else self.lr, or_zero=True
            ),
            "curvature_rate": checks.fraction("curvature_rate", self.curvature_rate),
            "momentum": momentum,
            "debias": 1 / (1 - momentum ** (step + 1)),
            "max_step": 1e30
            if self.max_step is None
            else checks.positive("max_step", self.max_step),
            "kl_weight": kl_weight,
            "step": step,
        }

    def _step_on(self, call: Call, scale: ScaleData | None = None, upcoming: int = 0) -> float:
        settings, flat = self._settings(), call.flatten()
        numbers = torch.tensor(list(settings.values()), dtype=torch.float64, device="cpu")
        key = flat.key, scale and (scale.plate, scale.scale), self.phase()
        result = None
        if (key, flat.signature) in self._seen and self._has_same_parameters():
            function = partial(self._checked_step, call, scale, tuple(settings))
            arguments = [numbers, *flat.tensors]
            run = self._program.prepare(
                function,
                arguments,
                key=key,
                extra_roots=flat.objects,
                upcoming=upcoming,
                is_current=lambda: self.phase() == key[-1] and self._has_same_parameters(),
            )
            result = _attempt(run, arguments)
        if result is None:
            self._program.route = "eager"
            result = self._python_step(call, scale, dict(zip(settings, numbers, strict=True)))
            self._seen.add((key, flat.signature))
            if scale is None:
                self._note_batch_size(call)
        loss, gradients = result
        if gradients:
            for parameter, gradient in zip(self._learned.values(), gradients, strict=True):
                parameter.grad = gradient.clone(memory_format=torch.contiguous_format)
            finite.guarded_update(self.optim, self._learned, self.objective.step)
        self.objective.step += 1
        self.steps_taken += 1
        return loss

    def _has_same_parameters(self) -> bool:
        store = pyro.get_param_store().named_parameters().mapping
        if all(is_owned(name) or store.get(name) is p for name, p in self._learned.items()):
            return True
        self._program.forget([self.model, self.guide])
        return False

    def _python_step(
        self, call: Call, scale: ScaleData | None, settings: dict[str, Tensor]
    ) -> tuple[float, list[Tensor]]:
        if self.guide.prototype_trace is None:
            self.guide._setup_prototype(*call.args, **call.kwargs)
        step, backup = self.objective.step, finite.Backup(finite.moving_buffers(self._modules))
        try:
            with self._checked(call):
                loss, updates, gradients = self._propose(call, scale, settings)
            finite.check_tensors(dict(zip(self._learned, gradients, strict=True)), "gradient", step)
            for name, _, new in updates:
                finite.check_tensors({name: new}, "new value", step)
        except Exception as error:
            backup.restore()
            if isinstance(error, torch.linalg.LinAlgError):
                raise finite.non_finite_loss(step, None, math.nan) from error
            raise
        finite.restore((old for _, old, _ in updates), (new for *_, new in updates))
        self._parameters = {**dict(self.guide.named_parameters()), **self._learned}
        return float(loss), gradients

    def _checked_step(
        self,
        call: Call,
        scale: ScaleData | None,
        names: tuple[str, ...],
        numbers: Tensor,
        *tensors: Tensor,
    ) -> tuple[Tensor, ...]:
        """The step as a tensor function. If anything is amiss it gives NaN, and changes nothing."""
        call, backup = (
            call.with_tensors(tensors),
            finite.Backup(finite.moving_buffers(self._modules)),
        )
        with checks.collected() as conditions:
            settings = dict(zip(names, numbers, strict=True))
            loss, updates, gradients = self._propose(call, scale, settings)
        with torch.no_grad():
            sizes = [new.abs().mean() for new in (*(new for *_, new in updates), *gradients)]
            digest = torch.stack(sizes).sum()
            is_good = torch.stack([(loss + digest).isfinite(), *conditions]).all()
            for _, old, new in updates:
                old.copy_(torch.where(is_good, new, old))
            backup.restore_unless(is_good)
            return torch.where(is_good, loss, torch.nan), digest, *gradients

    def _propose(
        self, call: Call, scale: ScaleData | None, settings: dict[str, Tensor]
    ) -> tuple[Tensor, Updates, list[Tensor]]:
        """The loss, the guide's next state, and the gradients of the learned parameters."""
        like, taps = next(self.guide.parameters()), Taps(self.tapped_sites())
        settings = {name: value.to(like) for name, value in settings.items()}
        with (
            torch.enable_grad(),
            pyro.validation_enabled(False),
            poutine.trace(param_only=True) as capture,
            scale or nullcontext(),
        ):
            drawn = self.objective.particles(self.model, taps(self.guide), call)
            terms, guide_sites = loss_terms(drawn, 1.0, None), drawn.guide_sites
            if checks.are_immediate():
                finite.check_terms(terms, self.objective.step)
            zero = {"": like.new_zeros(())}
            kl = total(zero | {name: terms[name] for name in terms if name in guide_sites})
            data = total(zero | {name: terms[name] for name in terms if name not in guide_sites})
            data = data / settings["kl_weight"]
            leaves = finite.leaves(capture.trace)
            own = {id(parameter) for parameter in self.guide.parameters()}
            slopes = [_gradients(part, leaves) for part in (data, kl)]
            by_role = [
                {local_name(name): slope[name] for name in leaves if id(leaves[name]) in own}
                for slope in slopes
            ]
            updates = self.updates(
                Particle(
                    drawn.model_sites, drawn.enumeration, taps, by_role[0], by_role[1], settings
                )
            )
        learned = {name: leaf for name, leaf in leaves.items() if id(leaf) not in own}
        if checks.are_immediate():
            self._learned = learned
        weight = settings["kl_weight"]
        gradients = [weight * (slopes[0][name] + slopes[1][name]) for name in learned]
        return weight * (data + kl).detach(), updates, gradients


def _gradients(loss: Tensor, leaves: dict[str, Tensor]) -> dict[str, Tensor]:
    if not loss.requires_grad:
        return {name: torch.zeros_like(leaf) for name, leaf in leaves.items()}
    found = torch.autograd.grad(loss, [*leaves.values()], retain_graph=True, materialize_grads=True)
    return dict(zip(leaves, found, strict=True))


def _attempt(
    run: Callable[..., Any] | None, arguments: list[Tensor]
) -> tuple[float, list[Tensor]] | None:
    """Whatever fails here, the same step in Python will say it in the model's own terms."""
    if run is None:
        return None
    try:
        loss, _, *gradients = run(*arguments)
    except (RuntimeError, IndexError):
        return None
    return None if math.isnan(value := float(loss)) else (value, gradients)
