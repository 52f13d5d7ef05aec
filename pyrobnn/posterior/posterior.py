"""The result of every inference method."""

import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pyrobnn import checks, sites
from pyrobnn.calls import Call, Model
from pyrobnn.data import TensorFormat, join
from pyrobnn.diagnostics import Diagnosis, build_inference_data
from pyrobnn.engine.frozen import FrozenModel, ModelState, is_state, only_sites
from pyrobnn.engine.program import CompileMode, check_mode
from pyrobnn.engine.structure import declared_targets, inspect_model, prepare
from pyrobnn.errors import warn
from pyrobnn.posterior import conversion, storage
from pyrobnn.posterior.evaluator import Evaluator
from pyrobnn.posterior.plan import Plan, run_at
from pyrobnn.posterior.prediction import Prediction
from pyrobnn.posterior.prior import prior_blocks, prior_draw
from pyrobnn.posterior.report import Export, Report
from pyrobnn.randomness import forked_random_state, seeded

DRAWS_TO_PREDICT = 500
DRAWS_TO_EXPORT = 1000
_OF_PREDICT = ("num_samples", "site", "chunk_size", "seed", "compile")


class Posterior:
    """A model together with a source of draws: a snapshot that further training does not change.

    Get one from `guide.posterior()`, `mcmc.posterior()`, `pyrobnn.load` or a `from_*` method.
    The model always runs in evaluation mode here. With `seed`, a method repeats its result and
    leaves the global random state alone. Keyword arguments that are not listed go to the model.
    """

    def __init__(self, model: Model, contents: storage.Contents) -> None:
        self.model = model
        self._frozen = FrozenModel(model, contents.state)
        self._contents = replace(contents, state=self._frozen.state)
        self._source = contents.source
        self._evaluator = Evaluator(
            self._frozen,
            self._source.example(),
            contents.observed,
            contents.temperatures,
            self._source,
        )
        self._format = TensorFormat.of_modules(self._frozen.modules) or self._source.tensor_format

    @classmethod
    def from_guide(
        cls, model: Model, guide: Any, *data: Any, num_samples: int = 1000, **kwargs: Any
    ) -> "Posterior":
        """The posterior of any fitted guide.

        Gaussian autoguides are kept as distributions; of other guides `num_samples` draws are
        stored. Pass the training `data` if the guide reads them, or the model has several targets.
        """
        count = checks.count("num_samples", num_samples)
        return cls(model, conversion.guide_contents(model, guide, data, kwargs, count))

    @classmethod
    def from_mcmc(cls, mcmc: Any, *data: Any, **kwargs: Any) -> "Posterior":
        """The posterior of a finished `pyro.infer.MCMC` or `pyrobnn.MCMC`."""
        if hasattr(mcmc, "posterior"):
            own: Posterior = mcmc.posterior()
            return own
        contents = conversion.mcmc_contents(mcmc, data, kwargs)
        return cls(conversion.sampled_model(mcmc.kernel), contents)

    @classmethod
    def from_samples(
        cls,
        model: Model,
        samples: Mapping[str, Any],
        *data: Any,
        group_by_chain: bool = False,
        **kwargs: Any,
    ) -> "Posterior":
        """A posterior of given draws: (draws, ...) for each site, or (chains, draws, ...)."""
        return cls(model, conversion.sample_contents(model, samples, group_by_chain, data, kwargs))

    @classmethod
    def from_model(cls, model: Model, *data: Any, **kwargs: Any) -> "Posterior":
        """A model with no latent site, as it is now: `BNN(trained, likelihood=..., only=[])`."""
        return cls(model, conversion.model_contents(model, data, kwargs))

    def __repr__(self) -> str:
        source = self._source
        size = f", {source.chains} x {source.size // source.chains} draws" if source.size else ""
        return f"Posterior({self.method}{size}, sites={list(only_sites(source.example()))})"

    @property
    def method(self) -> str:
        """How it was made, such as "variational", "mcmc", "laplace" or "ensemble"."""
        return self._contents.method

    @property
    def temperature(self) -> float:
        """What `evaluation.temperature_scaled` has applied; without it, 1."""
        first, *others = self._temperatures()
        if others:
            raise ValueError(f"Its parts have different temperatures: {[first, *others]}.")
        return first

    @property
    def mean(self) -> dict[str, Tensor]:
        """The mean of each latent site."""
        return self._moments[0]

    @property
    def stddev(self) -> dict[str, Tensor]:
        """The standard deviation of each latent site."""
        return self._moments[1]

    @cached_property
    def _moments(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        means, deviations = self._source.moments()
        return only_sites(means), only_sites(deviations)

    def sample(self, n: int, *, seed: int | None = None) -> dict[str, Tensor]:
        """`n` draws of each site. Stored draws are taken evenly, and repeat if they are fewer."""
        with seeded(seed):
            blocks = self._source.blocks(checks.count("n", n))
            draws: dict[str, Tensor] = join(torch.cat, [*map(only_sites, blocks)])
        return draws

    def predict(
        self,
        *inputs: Any,
        num_samples: int | None = None,
        site: str | None = None,
        chunk_size: int | None = None,
        seed: int | None = None,
        compile: CompileMode = "auto",
        **kwargs: Any,
    ) -> Prediction:
        """The predictive distribution of the target, or of any other `site`.

        It uses all stored draws, or 500 from a distribution. They run `chunk_size` at a time, by
        default as many as keep an activation within a few megabytes.
        """
        call = self._call(inputs, kwargs)
        count = self._count(num_samples, DRAWS_TO_PREDICT)
        plan = self._evaluator.plan(call)
        name = _choose_site(plan, site)
        if plan.per_row_latents:
            warn(
                f"The latent sites {plan.per_row_latents} have one value for each training row, so "
                "this prediction is right for those rows only, in their order."
            )
        with seeded(seed):
            results = self._evaluator.run(
                call,
                self._source.blocks(count),
                count,
                [name],
                chunk_size=None if chunk_size is None else checks.count("chunk_size", chunk_size),
                compile=check_mode(compile),
            )
        return results.predictions[name]

    def log_likelihood(
        self, *data: Any, num_samples: int | None = None, seed: int | None = None, **kwargs: Any
    ) -> dict[str, Tensor]:
        """For each observed site, the unscaled log-likelihood with shape (draws, rows)."""
        call, count = self._call(data, kwargs), self._count(num_samples, DRAWS_TO_PREDICT)
        with seeded(seed):
            results = self._evaluator.run(call, self._source.blocks(count), count, [], export=True)
        if not results.log_likelihood:
            raise ValueError("The log-likelihood needs the targets as well as the inputs.")
        return results.log_likelihood

    def to_arviz(
        self,
        *data: Any,
        num_samples: int | None = None,
        num_prior_samples: int = 200,
        weights: bool = True,
        seed: int | None = None,
        **kwargs: Any,
    ) -> Any:
        """An `InferenceData` under ArviZ 0.23, or a `DataTree` under 1.x.

        It holds all stored draws, or 1,000 from a distribution as one chain. `weights=False`
        leaves out the latent sites and keeps the networks' outputs, which is enough for LOO.
        """
        prior_count = checks.count("num_prior_samples", num_prior_samples, minimum=0)
        with seeded(seed):
            export = self._exported(data, kwargs, num_samples, weights, prior_count)
        return build_inference_data(*export)

    def diagnose(
        self, *data: Any, num_samples: int | None = None, seed: int | None = None, **kwargs: Any
    ) -> Diagnosis:
        """A short report on the training data: what looks wrong, and what to try. Print it."""
        with seeded(seed):
            return self._report(data, kwargs, num_samples).diagnose()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file, atomically, for `pyrobnn.load`."""
        storage.write(path, self._described())

    def _described(self) -> storage.Described:
        return storage.describe(self._contents)

    def _exported(
        self, data: Any, kwargs: Any, count: int | None, weights: bool, prior_count: int
    ) -> Export:
        return self._report(data, kwargs, count).export(weights, prior_count)

    def _temperatures(self) -> set[float]:
        return set(self._contents.temperatures.values()) or {1.0}

    def _tempered(self, temperature: float, inputs: Any, kwargs: dict[str, Any]) -> "Posterior":
        """With the site tempered that `predict(*inputs, **kwargs)` gives."""
        own = {name: value for name, value in kwargs.items() if name not in _OF_PREDICT}
        site = _choose_site(self._evaluator.plan(self._call(inputs, own)), kwargs.get("site"))
        known = self._contents.temperatures
        temperatures = known | {site: known.get(site, 1.0) * temperature}
        return type(self)(self.model, replace(self._contents, temperatures=temperatures))

    def _state_for(self, model: Model) -> ModelState | None:
        """A posterior of the same model brings its learned parameters to whatever it starts."""
        return self._contents.state if self.model is model else None

    def _chain_starts(self, count: int) -> dict[str, Tensor]:
        """Draws that suit the state of `_state_for`, which is the first member's."""
        example = self._source.example()
        return only_sites(example) if any(map(is_state, example)) else self.sample(count)

    def _member_starts(self, count: int, keys: Collection[str]) -> dict[str, Tensor]:
        """Draws, each with its own value of these tensors of the model's state, if it has one."""
        held = self._frozen.tensors
        common = {key: held[key].expand(count, *held[key].shape) for key in keys if key in held}
        draws: dict[str, Tensor] = join(torch.cat, [*self._source.blocks(count)])
        return common | {n: v for n, v in draws.items() if n in keys or not is_state(n)}

    def _leaves(self) -> list["Posterior"]:
        return [self]

    def _single(self, purpose: str) -> "Posterior":
        """For code that reads the source of draws, which a mixture lacks."""
        return self

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        call = prepare(self.model, Call.padded(self.model, args, kwargs), self._format)
        if declared_targets(self.model) and hasattr(self.model, "check_inputs"):
            self.model.check_inputs(next(iter(call.args), call.kwargs.get("x")))
        return call

    def _count(self, requested: int | None, default: int) -> int:
        size = self._source.size
        if requested is None:
            return size or default
        return min(checks.count("num_samples", requested), size or requested)

    def _report(self, data: tuple[Any, ...], kwargs: dict[str, Any], count: int | None) -> Report:
        chains = self._source.chains
        count = max(self._count(count, DRAWS_TO_EXPORT) // chains, 1) * chains
        return Report(
            self._contents, self._frozen, self._evaluator, self._call(data, kwargs), count
        )


def prior_predictive(
    model: Model,
    *inputs: Any,
    num_samples: int = 200,
    site: str | None = None,
    seed: int | None = None,
    **kwargs: Any,
) -> Prediction:
    """What the model predicts before it sees data, at `site` or else at its last sample site."""
    count = checks.count("num_samples", num_samples)
    call = prepare(model, Call.padded(model, inputs, kwargs))
    with forked_random_state():
        names = inspect_model(model, call).param_names
        frozen = FrozenModel(model, ModelState.capture(model, names))
        found, _ = run_at(frozen, call, {})
    random = [name for name, found_site in found.items() if not found_site["is_observed"]]
    observed = [name for name, found_site in found.items() if sites.is_data(found_site)]
    targets = declared_targets(model) or tuple(
        [site] if site in random else observed or random[-1:]
    )
    with seeded(seed):
        example = prior_draw(frozen, call, targets)
        evaluator = Evaluator(frozen, example, targets)
        name = _choose_site(evaluator.plan(call), site)
        blocks = prior_blocks(frozen, call, targets, example, count)
        return evaluator.run(call, blocks, count, [name]).predictions[name]


def _choose_site(plan: Plan, site: str | None) -> str:
    options = [n for n, s in plan.sites.items() if n in plan.targets or sites.is_deterministic(s)]
    if site is None and len(plan.targets) == 1:
        return plan.targets[0]
    if site not in options:
        raise ValueError(
            f"Say which site to predict: site= must be one of {options}; got {site!r}. "
            "For latent sites, use sample()."
        )
    return site
