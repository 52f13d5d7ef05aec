"""What every kernel is: settings and, in a copy that has been started, the chains themselves."""

import copy
from abc import abstractmethod
from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any, Self

import torch
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.calls import Call, Model, require_program
from pyrobnn.core.snapshot import Names
from pyrobnn.engine.backends import Tensors
from pyrobnn.engine.program import CompileMode, Program
from pyrobnn.engine.reachable import reachable_modules
from pyrobnn.engine.recorder import Function
from pyrobnn.errors import warn
from pyrobnn.kernels.draws import DrawPlan, Keep
from pyrobnn.kernels.in_pyro import PyroChain, summarise
from pyrobnn.kernels.starts import Init, check_starts, learned_state, starting_points
from pyrobnn.primitives import ownership, sites
from pyrobnn.run.method import Method
from pyrobnn.schedules import Constant, Schedule
from pyrobnn.target import site_choice
from pyrobnn.target.frozen import FrozenModel, ModelState, depends_on_mode, evaluating
from pyrobnn.target.loaders import holds_loader
from pyrobnn.target.potential import Batching, Potential
from pyrobnn.target.structure import Outline

_TAKE_NOISE = "SGLD, SGHMC, ConstantSGD and GGMC(metropolis=False) can take that, outside Gibbs."
_CALLS_IN_TUNING = 100
_COARSEST_TEST = 0.1


class Kernel(MCMCKernel, Method):
    """The base class of the kernels in `pyrobnn.kernels`.

    A kernel holds settings. `pyrobnn.MCMC` runs its chains in a copy, so one kernel can serve
    several runs. To write a method of your own, use `Custom`.
    """

    saved: Names = ("program", "_helper")

    # Of a started copy, whose chains adapt during the plan's warm-up:
    potential: Potential
    plan: DrawPlan
    compile: CompileMode
    keep: Keep  # takes the draws
    _helper: Program

    def __init__(self, model: Model, temperature: float, thinning: int, init: Init) -> None:
        require_program(model, type(self).__name__)
        self.target, self.init = model, init
        self.temperature = checks.positive("temperature", temperature)
        self.thinning = checks.count("thinning", thinning)
        self.transforms: dict[str, Any] | None = None
        self.outline: Outline | None = None
        self._given_start: Mapping[str, Tensor] | None = None
        self._chain: PyroChain | None = None

    @abstractmethod
    def begin(self, start: Tensor) -> None:
        """Set up chains at these (chains, dimension) positions."""

    @property
    @abstractmethod
    def position(self) -> Tensor:
        """(chains, dimension); after an error, the last good state."""

    @property
    def value(self) -> Tensor:
        """U at each chain's position, perhaps from a batch."""
        return self.potential.value(self.position).detach()

    @property
    @abstractmethod
    def present_step_size(self) -> float:
        """The first chain's, for a progress bar."""

    @abstractmethod
    def move_to(self, position: Tensor) -> None:
        """Go on from here; also call it when the potential has changed."""

    def at_temperature(self, temperature: float) -> Self:
        """Return a copy of this kernel that differs only in its temperature.

        Args:
            temperature: The new temperature, a positive number.

        Returns:
            A kernel of the same class. The original is unchanged.

        Raises:
            ValueError: If `temperature` is not positive, or if this is a `ConstantSGD` with a given
                `step_size` and `temperature` is not 1.
        """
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

    @property
    def roots(self) -> list[object]:
        """The user's objects, besides the model, that its step reads."""
        return []

    def draw_plan(self, warmup_steps: int, thinning: int = 1) -> DrawPlan:
        return DrawPlan(warmup_steps, thinning * self.thinning, self.schedule)

    def started(
        self, potential: Potential, start: Tensor, plan: DrawPlan, compile: CompileMode, keep: Keep
    ) -> "Kernel":
        """A copy with chains at `start`. This kernel is left as it is, for other runs."""
        running = self.copy_to_run()
        running.potential, running.plan, running.keep = potential, plan, keep
        running.name, running.compile = type(self).__name__, compile
        running.program = potential.program(running.name, compile, *self.roots)
        # Work beside the step is rarely worth native code.
        running._helper = potential.program(None, compile and "auto")
        running.begin(start)
        return running

    def copy_to_run(self) -> "Kernel":
        return copy.copy(self)

    def call(self, function: Function, *arguments: Tensor, key: Hashable = "") -> Tensors:
        """Call a function of the model that is not the step, from a graph once that pays."""
        arguments = tuple(argument.contiguous() for argument in arguments)
        upcoming, key = min(self.plan.warmup, _CALLS_IN_TUNING), (function.__name__, key)
        return self._helper.backend(function, arguments, key=key, upcoming=upcoming)(*arguments)

    def evaluate(self, position: Tensor, *batch: Tensor) -> Tensors:
        return self.call(self.potential.value_and_gradient, position, *batch)

    def check_resolution(self, values: Tensor) -> None:
        """A Metropolis test is only as exact as the difference of two values of U / T."""
        rounding = torch.finfo(values.dtype).eps * float(values.abs().min()) / self.temperature
        if rounding > _COARSEST_TEST:
            warn(
                f"{self.name}'s Metropolis test cannot see differences below {rounding:.1g} in "
                f"U / T, so it is not exact in {values.dtype}. Use a float64 model."
            )

    def batching(self, call: Call) -> Batching | None:
        return None

    def accepts_noisy_gradients(self) -> bool:
        """Whether the kernel can do without the exact potential."""
        return False

    def potential_on(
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
                    potential.feed and potential.plate == frame.name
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
        potential = self.potential_on(args, kwargs, learned_state(self.target, self.init))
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
        plan = self.draw_plan(warmup_steps)
        self._chain = PyroChain(partial(self.started, potential, start, plan, "auto"))

    @property
    def initial_params(self) -> Mapping[str, Tensor] | None:
        return self._given_start if self._chain is None else self._chain.start

    @initial_params.setter
    def initial_params(self, params: Mapping[str, Tensor] | None) -> None:
        self._given_start = params

    def sample(self, params: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if self._chain is None:
            raise RuntimeError("Call setup before sample; pyro.infer.MCMC does.")
        return self._chain.sample(params)

    def logging(self) -> dict[str, str] | None:
        return {"step size": f"{self._chain.kernel.present_step_size:.2e}"} if self._chain else None

    def diagnostics(self) -> dict[str, Any]:
        stats = self._chain.stats if self._chain else {}
        return {**summarise(stats), "sample_stats": stats}

    def cleanup(self) -> None:
        # Sequential chains share this object, and each needs a start of its own.
        self._chain = self._given_start = None


def _in_evaluation_mode(model: Model, *args: Any, **kwargs: Any) -> Any:
    with evaluating(reachable_modules(model).values()):
        return model(*args, **kwargs)


def _lacks_statistics(model: FrozenModel) -> bool:
    held, counter = model.tensors, "num_batches_tracked"
    unused = (key.removesuffix(counter) for key in held if key.endswith(counter) and not held[key])
    return any(not held[f"{layer}running_mean"].any() for layer in unused)
