"""A posterior evaluated on its data, for ArviZ and for the diagnosis."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyrobnn import diagnostics
from pyrobnn.calls import Call
from pyrobnn.data import join
from pyrobnn.engine.frozen import FrozenModel, only_sites
from pyrobnn.errors import warn
from pyrobnn.posterior import export
from pyrobnn.posterior.evaluator import Evaluator, Results
from pyrobnn.posterior.prior import ImproperPriorError, prior_blocks, prior_draw
from pyrobnn.posterior.sources import Draws, StoredDraws
from pyrobnn.posterior.storage import Contents

_LARGEST_EXPORT = 2**31  # bytes of weights


class Export(NamedTuple):
    """The arguments of `diagnostics.build_inference_data`."""

    groups: dict[str, dict[str, np.ndarray]]
    dims: dict[str, list[str]]
    attributes: dict[str, Any]

    @property
    def draws(self) -> int:
        return int(np.prod(next(iter(self.groups["posterior_predictive"].values())).shape[:2]))


def pooled(exports: Sequence[Export], picks: Sequence[np.ndarray], labels: np.ndarray) -> Export:
    """The picked draws of several exports as one chain, of the variables that all have alike."""

    def joined(group: str, chosen: Sequence[Any]) -> dict[str, np.ndarray]:
        pairs = [
            (e.groups[group], c) for e, c in zip(exports, chosen, strict=True) if group in e.groups
        ]
        return {
            name: np.concatenate([t[name].reshape(-1, *first.shape[2:])[c] for t, c in pairs])[None]
            for name, first in (pairs[0][0].items() if pairs else ())
            if all(name in t and t[name].shape[2:] == first.shape[2:] for t, _ in pairs)
        }

    groups = {g: joined(g, picks) for g in ("posterior", "posterior_predictive", "log_likelihood")}
    groups |= {g: joined(g, [slice(None)] * len(exports)) for g in ("prior", "prior_predictive")}
    groups["posterior"]["component"] = labels[None]
    groups["observed_data"] = exports[0].groups["observed_data"]
    return Export(groups, exports[0].dims, {"inference_method": "mixture"})


class Report:
    def __init__(
        self, contents: Contents, model: FrozenModel, evaluator: Evaluator, call: Call, count: int
    ) -> None:
        self._contents, self._model, self._evaluator = contents, model, evaluator
        self._call, self._count = call, count
        self._plan = evaluator.plan(call)
        self._chains = contents.source.chains

    def export(self, weights: bool, prior_count: int) -> Export:
        source, plan = self._contents.source, self._plan
        example = source.example()
        size = (self._count + prior_count) * sum(value.nbytes for value in example.values())
        if weights and size > _LARGEST_EXPORT:
            raise ValueError(
                f"The draws of the weights would take {size / 2**30:.1f} GiB. Pass weights=False "
                "to export only outputs and log-likelihoods, or a smaller num_samples."
            )
        latent, results = self._evaluate(source.blocks(self._count), self._count, weights)
        posterior = {**latent, **export.function_values(plan, results)}
        predictive = {name: value.sample() for name, value in results.predictions.items()}
        observed = export.observations(plan, results)
        dims = export.dimensions(plan, {**posterior, **predictive})
        groups = {
            "posterior": export.by_chain(posterior, self._chains),
            "posterior_predictive": export.by_chain(predictive, self._chains),
            "log_likelihood": export.by_chain(results.log_likelihood, self._chains),
            "sample_stats": export.by_chain(self._sample_stats(), self._chains),
            "observed_data": {name: export.to_numpy(value) for name, value in observed.items()},
            **self._prior_groups(prior_count, weights),
        }
        attributes = {"inference_method": self._contents.method, **self._contents.settings}
        return Export(groups, dims, attributes)

    def diagnose(self) -> diagnostics.Diagnosis:
        blocks = self._contents.source.blocks(self._count)
        _, results = self._evaluate(blocks, self._count, keep_draws=False)
        if not results.log_likelihood:
            raise ValueError("diagnose needs the training data, targets included: diagnose(x, y).")
        coverage = {}
        for name, target in export.observations(self._plan, results).items():
            prediction, site = results.predictions[name], self._plan.sites[name]
            if site["mask"] is not None or "_mask" in vars(site["fn"]):
                continue  # some of its values are not observations
            if prediction.is_classification:
                coverage[name] = _set_coverage(prediction.probs, target)
            else:
                lower, upper = prediction.interval(diagnostics.COVERAGE_MASS)
                inside = (lower <= target) & (target <= upper)
                coverage[name] = diagnostics.Coverage(
                    export.to_numpy(inside), prediction.is_discrete
                )
        return diagnostics.diagnose(
            method=self._contents.method,
            settings=self._contents.settings,
            predictions=export.by_chain(export.predicted_means(results), self._chains),
            log_likelihood=export.by_chain(results.log_likelihood, self._chains),
            sample_stats={n: export.to_numpy(v) for n, v in self._contents.sample_stats.items()},
            coverage=coverage,
        )

    def _evaluate(
        self,
        blocks: Iterable[Draws],
        count: int,
        keep_draws: bool,
        evaluator: Evaluator | None = None,
    ) -> tuple[Draws, Results]:
        kept: list[Draws] = []

        def keeping() -> Iterator[Draws]:
            for block in blocks:
                kept.extend([only_sites(block)] if keep_draws else [])
                yield block

        evaluator = evaluator or self._evaluator
        results = evaluator.run(self._call, keeping(), count, self._plan.targets, export=True)
        draws = join(torch.cat, kept) if kept else {}
        plan = evaluator.plan(self._call)
        shapes = {name: plan.sites[name]["value"].shape for name in draws}
        return {name: value.reshape(count, *shapes[name]) for name, value in draws.items()}, results

    def _sample_stats(self) -> dict[str, Tensor]:
        source = self._contents.source
        if not isinstance(source, StoredDraws):
            return {}
        index = source.positions(self._count)
        return {name: values[index] for name, values in self._contents.sample_stats.items()}

    def _prior_groups(self, count: int, weights: bool) -> dict[str, Any]:
        if not count:
            return {}
        context = self._model, self._call, self._plan.targets
        try:
            example = prior_draw(*context)
        except ImproperPriorError as reason:
            warn(f"{reason} The prior groups are left out; num_prior_samples=0 asks for that.")
            return {}
        # The prior's draws meet the model itself, and not what the posterior has made of it.
        plain = Evaluator(self._model, example, self._plan.targets)
        blocks = prior_blocks(*context, example, count)
        latent, results = self._evaluate(blocks, count, weights, plain)
        predictive = {name: value.sample() for name, value in results.predictions.items()}
        return {
            "prior": export.by_chain({**latent, **export.function_values(self._plan, results)}, 1),
            "prior_predictive": export.by_chain(predictive, 1),
        }


def _set_coverage(probs: Tensor, labels: Tensor) -> diagnostics.Coverage:
    """Whether each label is among the likeliest classes that together reach the nominal mass."""
    labels = labels.argmax(-1) if labels.shape == probs.shape else labels.long()
    own = probs.gather(-1, labels.unsqueeze(-1))
    ahead = (probs * (probs > own)).sum(-1)
    return diagnostics.Coverage(export.to_numpy(ahead < diagnostics.COVERAGE_MASS), True)
