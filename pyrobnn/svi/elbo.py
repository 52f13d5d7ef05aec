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
    """Make a schedule that changes linearly and then stays constant.

    Its usual use is to raise the `kl_weight` of an `ELBO` gradually, so that the network can fit
    the data before the prior has its full effect.

    Args:
        steps: The number of steps that the change takes, at least 1.
        start: The value at step 0, by default 0.
        end: The value from step `steps` on, by default 1.

    Returns:
        A function from the step number to the value.

    Raises:
        ValueError: If `steps` is below 1.

    Examples:
        >>> import pyrobnn
        >>> schedule = pyrobnn.linear_warmup(100)
        >>> schedule(0), schedule(25), schedule(500)
        (0.0, 0.25, 1.0)
    """
    checks.count("steps", steps)
    return lambda step: start + (end - start) * min(step / steps, 1.0)


class ELBO(pyro.infer.ELBO):
    """The loss of variational inference: minus the evidence lower bound (ELBO).

    It works in `pyrobnn.SVI`, in `pyro.infer.SVI` and in a loop of your own. For the guide q over
    the latent values z, with entropy H(q) over their unconstrained values, the loss is

        -E_q log p(data | z) + β (KL(q ‖ prior) + (1 - T) H(q)),

    where β is `kl_weight` and T is `temperature`. The KL divergence is exact where torch has a
    closed form, and is estimated from the draw elsewhere. Every site of the guide must be
    reparameterised (have `rsample`). A discrete latent site that the guide leaves out is summed
    out.

    Args:
        kl_weight: β, at least 0 and by default 1, or a function from the step number to it. The
            guide then approximates prior × likelihood^(1/β).
        temperature: T, above 0 and by default 1, or a function from the step number to it. The
            guide then approximates (prior × likelihood)^(1/T), as a density over the unconstrained
            values.
        num_particles: The number of draws from the guide over which the loss is averaged, by
            default 1.

    Attributes:
        step: The number of gradients taken so far, which is what the schedules are called with. Set
            it when you resume a loop of your own.

    Raises:
        ValueError: If `kl_weight`, `temperature` or `num_particles` is out of range.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.randn(20, 3), torch.randn(20)
        >>> model = pyrobnn.BNN(pyrobnn.models.MLP(3, [4], 1))
        >>> elbo = pyrobnn.ELBO(kl_weight=pyrobnn.linear_warmup(100))
        >>> svi = pyrobnn.SVI(model, pyrobnn.guides.AutoMeanField(model), loss=elbo)
        >>> loss = svi.step(x, y)
        >>> elbo.step
        1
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
        """Compute the loss as a tensor, for training with a torch optimiser.

        A call with gradients enabled adds 1 to `step`.

        Args:
            model: The model: a `BNN`, or any Pyro program.
            guide: Its guide.
            *args: The model's arguments, targets included, such as `x, y`.
            **kwargs: The model's keyword arguments.

        Returns:
            A scalar tensor to call `backward` on. It is a sum over the data set and not a mean.

        Raises:
            NonFiniteError: If the loss is NaN or infinite.
            ValueError: If the sites of the guide do not match the latent sites of the model, or one
                of them is not reparameterised.
        """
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
