"""A kernel describes a method; its sampler holds the chains. One adapter serves Pyro's MCMC."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

import torch
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.calls import Call, Model, require_program
from pyrobnn.engine.program import CompileMode
from pyrobnn.engine.reachable import reachable_modules
from pyrobnn.errors import warn
from pyrobnn.kernels.sampler import Sampler, Timetable
from pyrobnn.kernels.starts import check_starts, learned_state, starting_points
from pyrobnn.primitives import ownership, sites
from pyrobnn.schedules import Constant, Schedule
from pyrobnn.target import site_choice
from pyrobnn.target.frozen import FrozenModel, ModelState, depends_on_mode, evaluating
from pyrobnn.target.loaders import holds_loader
from pyrobnn.target.potential import Batching, Potential
from pyrobnn.target.structure import Outline

_TAKE_NOISE = "SGLD, SGHMC, ConstantSGD and GGMC(metropolis=False) can take that, outside Gibbs."


class Kernel(MCMCKernel):
    sampler_class: Callable[[Any, Potential, Tensor, Timetable, CompileMode], Sampler]

    def __init__(self, model: Model, temperature: float, thinning: int, init: Any) -> None:
        require_program(model, type(self).__name__)
        self.target, self.init = model, init
        self.temperature = checks.positive("temperature", temperature)
        self.thinning = checks.count("thinning", thinning)
        self.transforms: dict[str, Any] | None = None
        self.outline: Outline | None = None
        self._given_start: Mapping[str, Tensor] | None = None
        self._chain: _PyroChain | None = None

    def at_temperature(self, temperature: float) -> Self:
        """A kernel that differs from this one in its temperature alone."""
        twin = copy.copy(self)
        twin.temperature = checks.positive("temperature", temperature)
        return twin

    @property
    def schedule(self) -> Schedule:
        return Constant()

    @property
    def model(self) -> Model:
        """The model in the mode that it is sampled in, for `az.from_pyro` to run again."""
        modules = reachable_modules(self.target).values()
        layers = (layer for module in modules for layer in module.modules())
        if any(layer.training and depends_on_mode(layer) for layer in layers):
            return partial(_in_evaluation_mode, self.target)
        return self.target

    @property
    def settings(self) -> dict[str, Any]:
        """What a posterior records about the kernel."""
        return {"kernel": type(self).__name__, "temperature": self.temperature}

    def sampler(
        self,
        potential: Potential,
        start: Tensor,
        warmup_steps: int,
        thinning: int,
        compile: CompileMode,
    ) -> Sampler:
        timetable = Timetable(warmup_steps, thinning * self.thinning, self.schedule)
        return self.sampler_class(self, potential, start, timetable, compile)

    def batching(self, call: Call) -> Batching | None:
        return None

    def accepts_noisy_gradients(self) -> bool:
        """Whether the kernel can do without the exact potential."""
        return False

    def potential(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], state: ModelState | None = None
    ) -> Potential:
        name, call = type(self).__name__, Call.of(self.target, args, kwargs)
        if holds_loader(args) and not self.accepts_noisy_gradients():
            raise ValueError(
                f"{name} needs the whole data set as arrays, not a DataLoader. {_TAKE_NOISE}"
            )
        potential = Potential(self.target, call, name, self.batching(call), state)
        self._refuse_partial_data(potential)
        if potential.is_random and not self.accepts_noisy_gradients():
            raise ValueError(
                f"{name} needs a density that is the same each time it is computed, but this model "
                "draws random numbers outside its sample sites (a random batch or augmentation, a "
                f"dropout that ignores eval(), or a FractionalMaxPool). {_TAKE_NOISE}"
            )
        structure = potential.structure
        site_choice.warn_of_spectral_norms(potential, structure.latents, name)
        if structure.param_names:
            names = ", ".join(map(ownership.local_name, structure.param_names))
            warn(f"{name} neither samples nor trains learned parameters. Held fixed: {names}.")
        if _lacks_statistics(potential.frozen):
            warn(
                f"{name} runs batch normalisation with its running statistics, which have never "
                "been updated, so it normalises nothing. Train the network first, or use LayerNorm."
            )
        self.outline = structure.outline
        return potential

    def _refuse_partial_data(self, potential: Potential) -> None:
        structure = potential.structure
        for name, site in sites.sample_sites(structure.trace):
            for frame in site["cond_indep_stack"]:
                if frame.full_size in (None, frame.size) or (
                    potential.batches and potential.plate == frame.name
                ):
                    continue
                is_fresh = structure.draws_own_subsample(frame.name) and site["is_observed"]
                if not (is_fresh and self.accepts_noisy_gradients()):
                    raise ValueError(
                        f"{type(self).__name__} cannot sample a minibatched target: site {name!r} "
                        f"sees {frame.size} of the {frame.full_size} rows of the plate "
                        f"{frame.name!r}. Pass the whole data set (num_data must be its length), "
                        "and use SGLD's batch_size for minibatches."
                    )

    def setup(self, warmup_steps: int, *args: Any, **kwargs: Any) -> None:
        potential = self.potential(args, kwargs, learned_state(self.target, self.init))
        layout = potential.layout
        if self._given_start is None:
            start = starting_points(potential, self.init, 1, "auto")
        elif {n: v.shape for n, v in self._given_start.items()} != layout.free_shapes:
            raise ValueError(
                f"initial_params must be unconstrained values of {layout.free_shapes}."
            )
        else:
            start = layout.flatten(self._given_start).detach()[None]
            check_starts(potential, start)
        self.transforms = {name: bijection.inv for name, bijection in layout.bijections.items()}
        self._chain = _PyroChain(self.sampler(potential, start, warmup_steps, 1, "auto"))

    @property
    def initial_params(self) -> Any:
        return self._given_start if self._chain is None else self._chain.start

    @initial_params.setter
    def initial_params(self, params: Mapping[str, Tensor] | None) -> None:
        self._given_start = params

    def sample(self, params: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if self._chain is None:
            raise RuntimeError("Call setup before sample; pyro.infer.MCMC does.")
        return self._chain.sample(params)

    def logging(self) -> dict[str, str] | None:
        return self._chain and {"step size": f"{self._chain.sampler.step_size:.2e}"}  # type: ignore[return-value]

    def diagnostics(self) -> dict[str, Any]:
        stats = self._chain.stats if self._chain else {}
        return {**summarise(stats), "sample_stats": stats}

    def cleanup(self) -> None:
        # Sequential chains share this object, and each needs a start of its own.
        self._chain = self._given_start = None


def _in_evaluation_mode(model: Model, *args: Any, **kwargs: Any) -> Any:
    with evaluating(reachable_modules(model).values()):
        return model(*args, **kwargs)


def summarise(stats: Mapping[str, list[Any]]) -> dict[str, Any]:
    """One chain's statistics under the keys that Pyro's kernels use."""
    summary: dict[str, Any] = {
        "divergences": [index for index, flag in enumerate(stats.get("diverging", ())) if flag]
    }
    if rates := stats.get("acceptance_rate"):
        summary["acceptance rate"] = sum(rates) / len(rates)
    return summary


def _lacks_statistics(model: FrozenModel) -> bool:
    held, counter = model.tensors, "num_batches_tracked"
    unused = (key.removesuffix(counter) for key in held if key.endswith(counter) and not held[key])
    return any(not held[f"{layer}running_mean"].any() for layer in unused)


class _PyroChain:
    """One chain, advanced a draw at a time. Pyro never says when warm-up ends, so this counts."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler, self._layout = sampler, sampler.potential.layout
        self.start = self._layout.split(sampler.position[0].clone())
        self.stats: dict[str, list[Any]] = {}

    def sample(self, params: Mapping[str, Tensor]) -> dict[str, Tensor]:
        sampler, timetable = self.sampler, self.sampler.timetable
        position = self._layout.flatten(params).detach()[None]
        if not torch.equal(position, sampler.position):
            sampler.move_to(position)
        (steps,) = sampler.steps_taken
        goal = (
            steps + 1 if steps < timetable.warmup else timetable.steps(timetable.draws(steps) + 1)
        )
        for progress in sampler.advance(goal, max(goal, timetable.warmup)):
            for draws in progress.draws:
                for name, value in draws.stats.items():
                    self.stats.setdefault(name, []).append(torch.as_tensor(value).item())
        return self._layout.split(sampler.position[0].clone())
