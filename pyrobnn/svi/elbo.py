"""The evidence lower bound, with a KL weight and a temperature."""

import gc
from collections.abc import Callable
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoGuide
from torch import Tensor, nn
from torch.optim import Optimizer

from pyrobnn.core import checks
from pyrobnn.core.calls import Call, Model, unwrap
from pyrobnn.core.threads import exclusive
from pyrobnn.engine.batching import Mapper, PerMemberNoise
from pyrobnn.engine.reachable import reachable_modules
from pyrobnn.errors import warn
from pyrobnn.run import guard
from pyrobnn.svi.terms import Particles, loss_terms

Scheduled = float | Callable[[int], float]


def linear_warmup(steps: int, start: float = 0.0, end: float = 1.0) -> Callable[[int], float]:
    """A schedule that goes from `start` to `end` in `steps` steps, and stays there."""
    checks.count("steps", steps)
    return lambda step: start + (end - start) * min(step / steps, 1.0)


class ELBO(pyro.infer.ELBO):
    """The loss -E log p(data | z) + kl_weight KL(q ‖ prior), for stock SVI or `pyrobnn.SVI`.

    A `kl_weight` β targets prior x likelihood^(1/β). A `temperature` T targets the whole
    unconstrained posterior density to the power 1/T. Either may be a function of `step`, the
    number of gradients taken so far. The KL is exact where torch knows a closed form, and
    sampled elsewhere.
    """

    def __init__(
        self, *, kl_weight: Scheduled = 1.0, temperature: Scheduled = 1.0, num_particles: int = 1
    ) -> None:
        super().__init__(num_particles=checks.count("num_particles", num_particles))
        self.kl_weight = kl_weight
        self.temperature = temperature
        self.step = 0
        self._mapper, self.particles = Mapper(), Particles()
        self._has_run: set[int] = set()
        self.controls()

    def controls(self) -> tuple[float, float]:
        """The KL weight and the temperature at the present step."""
        weight, temperature = self.kl_weight, self.temperature
        return (
            checks.positive(
                "kl_weight", weight(self.step) if callable(weight) else weight, or_zero=True
            ),
            checks.positive(
                "temperature", temperature(self.step) if callable(temperature) else temperature
            ),
        )

    def terms(
        self,
        model: Model,
        guide: Model,
        call: Call,
        kl_weight: float | Tensor,
        temperature: float | Tensor | None,
    ) -> dict[str, Tensor]:
        """Each site's share of the loss, with no branch on a tensor's value."""

        def particle() -> dict[str, Tensor]:
            return loss_terms(self.particles(model, guide, call), kl_weight, temperature)

        def mapped_particle(member: Tensor) -> dict[str, Tensor]:
            with PerMemberNoise(member):
                return particle()

        def particles(members: Tensor) -> dict[str, Tensor]:
            stacked: dict[str, Tensor] = self._mapper(mapped_particle, members)
            return stacked

        mixture: Any = unwrap(guide)
        is_mixture = hasattr(mixture, "over_components")
        # Pyro's own validation would stop at a NaN without naming its site.
        with pyro.validation_enabled(False):
            if self.num_particles == 1 and not is_mixture:
                return particle()
            if id(guide) not in self._has_run:  # parameters must not be created inside vmap
                with torch.no_grad():
                    particle()
                self._has_run.add(id(guide))
            if is_mixture:
                members = torch.zeros(mixture.size, self.num_particles)
                stacked = mixture.over_components(particles, members, call)
            else:
                stacked = particles(torch.zeros(self.num_particles))
        return {name: term.mean() for name, term in stacked.items()}

    def differentiable_loss(self, model: Model, guide: Model, *args: Any, **kwargs: Any) -> Tensor:
        """The loss as a tensor. A call with gradients enabled counts as a step."""
        parts = guide.modules() if isinstance(guide, nn.Module) else ()
        unset = [p for p in parts if isinstance(p, AutoGuide) and not [*p.parameters()]]
        loss = self._checked_loss(model, guide, args, kwargs)
        if made := [parameter for part in unset for parameter in part.parameters()]:
            _warn_of_early_optimisers(model, made)
        self.step += torch.is_grad_enabled()
        return loss

    def loss(self, model: Model, guide: Model, *args: Any, **kwargs: Any) -> float:
        with torch.no_grad():
            return float(self._checked_loss(model, guide, args, kwargs))

    @exclusive
    def loss_and_grads(self, model: Model, guide: Model, *args: Any, **kwargs: Any) -> float:
        with poutine.trace(param_only=True) as capture:
            loss = self._checked_loss(model, guide, args, kwargs)
        if loss.requires_grad:
            loss.backward()
        guard.check_gradients(guard.leaves(capture.trace), self.step)
        self.step += 1
        return float(loss.detach())

    @exclusive
    def _checked_loss(
        self, model: Model, guide: Model, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Tensor:
        kl_weight, temperature = self.controls()
        call = Call(args, kwargs, ())
        terms = self.terms(model, guide, call, kl_weight, None if temperature == 1 else temperature)
        loss = total(terms)
        if not loss.isfinite():
            guard.check_terms(terms, self.step)
            raise guard.non_finite_loss(self.step, None, float(loss.detach()))
        return loss

    def _get_trace(self, model: Model, guide: Model, args: Any, kwargs: Any) -> tuple[Any, Any]:
        guide_trace = poutine.trace(guide).get_trace(*args, **kwargs)
        replayed = poutine.replay(model, trace=guide_trace)
        return poutine.trace(replayed).get_trace(*args, **kwargs), guide_trace


def _warn_of_early_optimisers(model: Model, made: list[nn.Parameter]) -> None:
    """Pyro's own guides make their parameters in their first run, and hold no place for them."""
    own = {id(p) for module in reachable_modules(model).values() for p in module.parameters()}
    optimisers = (item for item in gc.get_objects() if issubclass(type(item), Optimizer))
    groups = (group for optimiser in optimisers for group in optimiser.param_groups)
    if any(id(parameter) in own for group in groups for parameter in group["params"]):
        warn(
            f"The guide has only now made {len(made)} parameters, so an optimiser that was built "
            "earlier will not train them. Call guide(x, y) once before you build it."
        )


def total(terms: dict[str, Tensor]) -> Tensor:
    if not terms:
        raise ValueError("The model and the guide have no sample sites, so there is no loss.")
    first, *rest = terms.values()
    return sum(rest, first)
