"""A kernel describes a method; its sampler holds the chains. One adapter serves Pyro's MCMC."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel
from torch import Tensor, nn

from pyrobnn import checks, ownership, sites
from pyrobnn.calls import Call, Model
from pyrobnn.engine.frozen import ModelState, depends_on_mode, evaluating
from pyrobnn.engine.potential import Batching, Potential
from pyrobnn.engine.program import CompileMode, Program
from pyrobnn.engine.reach import reachable_modules
from pyrobnn.engine.structure import Outline
from pyrobnn.errors import warn
from pyrobnn.kernels.starts import check_starts, starting_points


class Progress(NamedTuple):
    """What a sampler has done since its last report."""

    transitions: int  # summed over chains
    chains: slice
    first: int  # the number of the first draw here, within this run
    draws: Tensor  # (chains, draws, size)
    stats: Mapping[str, Any]  # each broadcasts to (chains, draws)


class Sampler(ABC):
    """Several chains of one method, which adapt for their first `warmup_steps` transitions."""

    position: Tensor  # (chains, size); after an error, the last good state
    program: Program

    @abstractmethod
    def run(self, draws: int, thinning: int, upcoming: int) -> Iterator[Progress]:
        """Take `draws * thinning` transitions; `upcoming` more are to follow this run."""

    @abstractmethod
    def move_to(self, position: Tensor) -> None: ...


class Kernel(MCMCKernel):
    def __init__(
        self, model: Model, temperature: float, thinning: int, batching: Batching | None
    ) -> None:
        if not callable(model):
            raise TypeError(f"model must be a Pyro program; got {type(model).__name__}.")
        self.target = model
        self.temperature = checks.positive("temperature", temperature)
        self.thinning = checks.count("thinning", thinning)
        self.transforms: dict[str, Any] | None = None
        self.outline: Outline | None = None
        self._batching = batching
        self._given_start: Mapping[str, Tensor] | None = None
        self._chain: _PyroChain | None = None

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

    @abstractmethod
    def sampler(
        self, potential: Potential, start: Tensor, warmup_steps: int, compile: CompileMode
    ) -> Sampler: ...

    def accepts_noisy_gradients(self) -> bool:
        return False

    def potential(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], state: ModelState | None = None
    ) -> Potential:
        name = type(self).__name__
        potential = Potential(
            self.target, Call.of(self.target, args, kwargs), name, self._batching, state
        )
        self._refuse_partial_data(potential)
        structure = potential.structure
        if structure.param_names:
            names = ", ".join(map(ownership.local_name, structure.param_names))
            warn(f"{name} neither samples nor trains learned parameters. Held fixed: {names}.")
        if any(
            map(_has_no_statistics, (m for top in potential.frozen.modules for m in top.modules()))
        ):
            warn(
                f"{name} runs batch normalisation with its running statistics, which have never "
                "been updated, so it normalises nothing. Train the network first, or use LayerNorm."
            )
        self.outline = structure.outline
        return potential

    def _refuse_partial_data(self, potential: Potential) -> None:
        structure, batching = potential.structure, potential.batching
        for name, site in sites.sample_sites(structure.trace):
            for frame in site["cond_indep_stack"]:
                if frame.full_size in (None, frame.size) or (
                    batching and batching.plate == frame.name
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
        potential = self.potential(args, kwargs)
        layout = potential.layout
        if self._given_start is None:
            start = starting_points(potential, None, 1, "auto")
        elif {n: v.shape for n, v in self._given_start.items()} != layout.free_shapes:
            raise ValueError(
                f"initial_params must be unconstrained values of {layout.free_shapes}."
            )
        else:
            start = layout.flatten(self._given_start).detach()[None]
            check_starts(potential, start)
        self.transforms = {name: bijection.inv for name, bijection in layout.bijections.items()}
        sampler = self.sampler(potential, start, warmup_steps, "auto")
        self._chain = _PyroChain(sampler, layout, warmup_steps, self.thinning)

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
        return self._chain and {"step size": f"{self._chain.step_size:.2e}"}  # type: ignore[return-value]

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


def _has_no_statistics(layer: nn.Module) -> bool:
    count = getattr(layer, "num_batches_tracked", None)
    return count is not None and not count and not layer.running_mean.any()  # type: ignore[operator]


class _PyroChain:
    """One chain, advanced a draw at a time. Pyro never says when warm-up ends, so this counts."""

    def __init__(self, sampler: Sampler, layout: Any, warmup_steps: int, thinning: int) -> None:
        self._sampler, self._layout = sampler, layout
        self._warmup_left, self._thinning = warmup_steps, thinning
        self.start = layout.split(sampler.position[0].clone())
        self.stats: dict[str, list[Any]] = {}
        self.step_size = 0.0

    def sample(self, params: Mapping[str, Tensor]) -> dict[str, Tensor]:
        position = self._layout.flatten(params).detach()[None]
        if not torch.equal(position, self._sampler.position):
            self._sampler.move_to(position)
        is_warm = self._warmup_left == 0
        *_, last = self._sampler.run(1, self._thinning if is_warm else 1, self._warmup_left)
        stats = {name: torch.as_tensor(value).item() for name, value in last.stats.items()}
        self.step_size = stats["step_size"]
        if is_warm:
            for name, value in stats.items():
                self.stats.setdefault(name, []).append(value)
        else:
            self._warmup_left -= 1
        draw: dict[str, Tensor] = self._layout.split(last.draws[0, 0].clone())
        return draw
