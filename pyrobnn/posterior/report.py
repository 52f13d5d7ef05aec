"""A posterior evaluated on its data, for ArviZ and for the diagnosis."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyrobnn import diagnostics
from pyrobnn.core.calls import Call
from pyrobnn.core.data import join
from pyrobnn.core.memory import require_memory
from pyrobnn.core.randomness import forked_random_state, seeded
from pyrobnn.errors import warn
from pyrobnn.posterior import export
from pyrobnn.posterior.evaluator import Evaluator
from pyrobnn.posterior.observed import Observed
from pyrobnn.posterior.plan import Redraw, Training
from pyrobnn.posterior.prior import ImproperPriorError, prior_blocks, prior_draw
from pyrobnn.posterior.sources import Draws, StoredDraws
from pyrobnn.posterior.storage import Contents
from pyrobnn.posterior.task import Results
from pyrobnn.primitives import sites
from pyrobnn.target.frozen import FrozenModel, only_sites
from pyrobnn.target.subsamples import whole_shape

_LARGEST_EXPORT = 2**31  # bytes of weights
_KEPT_MEANS = 1000


class ExportOptions(NamedTuple):
    num_samples: int | None
    weights: bool
    prior_count: int
    new_inputs: tuple[Any, ...] | None  # for the group "predictions"
    resample: tuple[str, ...]
    noise_seed: int | None = None  # for the sampled targets, which pieces must not share


class Evidence(NamedTuple):
    """What the diagnosis reads of some rows. Each array is (chains, draws, ...)."""

    predictions: dict[str, np.ndarray]  # an even spread of the means
    log_likelihood: dict[str, np.ndarray]
    coverage: dict[str, diagnostics.Coverage]
    left_out: list[str]


class Report:
    def __init__(
        self, contents: Contents, model: FrozenModel, evaluator: Evaluator, call: Call, count: int
    ) -> None:
        self._contents, self._model, self._evaluator = contents, model, evaluator
        self._call, self._count = call, count
        self._plan = evaluator.plan(call)
        self._chains = contents.source.chains

    def export(self, options: ExportOptions, new: Call | None) -> export.Export:
        source, plan = self._contents.source, self._plan
        size = (self._count + options.prior_count) * sum(
            v.nbytes for v in source.example().values()
        )
        if options.weights and size > _LARGEST_EXPORT:
            raise ValueError(
                f"The draws of the weights would take {size / 2**30:.1f} GiB. Pass weights=False "
                "to export only outputs and log-likelihoods, or a smaller num_samples."
            )
        predictions = self._new_predictions(new, Redraw(options.resample)) if new else {}
        latent, results = self._evaluate(source.blocks(self._count), self._count, options.weights)
        posterior = {**latent, **export.function_values(plan, results)}
        with seeded(options.noise_seed):
            predictive = {name: value.sample() for name, value in results.predictions.items()}
        observed = Observed(plan, results, self._evaluator.observations(self._call))
        dims = export.dimensions(plan, {**posterior, **predictive})
        dims |= observed.dimensions(dims)
        predicted = {name: value.sample() for name, value in predictions.items()}
        for name in predicted.keys() & {sites.target_name(name) for name in plan.targets}:
            dims.setdefault(name, dims.get(name + sites.OBSERVED, []))
        groups = {
            "posterior": export.by_chain(posterior, self._chains),
            "posterior_predictive": export.by_chain(observed.cut(predictive), self._chains),
            "log_likelihood": export.by_chain(observed.log_likelihood(), self._chains),
            "predictions": export.by_chain(predicted, self._chains),
            "sample_stats": export.by_chain(self._sample_stats(), self._chains),
            "observed_data": observed.arrays(),
            **self._prior_groups(options, observed),
        }
        attributes = {"inference_method": self._contents.method, **self._contents.settings}
        return export.Export(groups, dims, attributes, observed.kept(), observed.coords())

    def evidence(self) -> Evidence:
        blocks = self._contents.source.blocks(self._count)
        _, results = self._evaluate(blocks, self._count, keep_draws=False)
        if not results.log_likelihood:
            raise ValueError("diagnose needs the training data, targets included: diagnose(x, y).")
        observed = Observed(self._plan, results, self._evaluator.observations(self._call))
        means = export.predicted_means(results)
        return Evidence(
            export.by_chain({name: _spread(value) for name, value in means.items()}, self._chains),
            export.by_chain(observed.log_likelihood(), self._chains),
            observed.coverage(),
            observed.left_out(),
        )

    def predicted_means(self) -> dict[str, Tensor]:
        """Of each target, with shape (chains, draws, rows, ...)."""
        blocks, names = self._contents.source.blocks(self._count), self._plan.targets
        means = export.predicted_means(self._evaluator.run(self._call, blocks, self._count, names))
        return {f"{n}_mean": v.unflatten(0, (self._chains, -1)) for n, v in means.items()}

    def _new_predictions(self, call: Call, redraw: Redraw) -> dict[str, Any]:
        plan = self._evaluator.plan(call, redraw)
        plan.warn_of_training_rows()
        names = [name for name in plan.targets if name not in plan.observed] or plan.targets
        with forked_random_state():  # so that the other groups get the same draws
            blocks = self._contents.source.blocks(self._count)
            return self._evaluator.run(call, blocks, self._count, names, redraw=redraw).predictions

    def _evaluate(
        self,
        blocks: Iterable[Draws],
        count: int,
        keep_draws: bool,
        of_prior: Evaluator | None = None,
    ) -> tuple[Draws, Results]:
        evaluator, redraw = of_prior or self._evaluator, Redraw(is_prior=of_prior is not None)
        plan, kept = evaluator.plan(self._call, redraw) if of_prior else self._plan, []

        def keeping() -> Iterator[Draws]:
            for block in blocks:
                kept.extend([only_sites(block)] if keep_draws else [])
                yield block

        targets = self._plan.targets
        results = evaluator.run(self._call, keeping(), count, targets, export=True, redraw=redraw)
        draws = {
            n: v for n, v in (join(torch.cat, kept) if kept else {}).items() if n in plan.drawn
        }
        return {name: _shaped(value, plan.sites[name]) for name, value in draws.items()}, results

    def _sample_stats(self) -> dict[str, Tensor]:
        source = self._contents.source
        if not isinstance(source, StoredDraws):
            return {}
        index = source.positions(self._count)
        return {name: values[index] for name, values in self._contents.sample_stats.items()}

    def _prior_groups(self, options: ExportOptions, observed: Observed) -> dict[str, Any]:
        if not (count := options.prior_count):
            return {}
        context = self._model, self._call, self._plan.targets
        try:
            example = prior_draw(*context)
        except ImproperPriorError as reason:
            warn(f"{reason} The prior groups are left out; num_prior_samples=0 asks for that.")
            return {}
        # The prior's draws meet the model itself, and not what the posterior has made of it.
        plain = Evaluator(self._model, example, Training(self._plan.targets))
        blocks = prior_blocks(*context, example, count)
        latent, results = self._evaluate(blocks, count, options.weights, plain)
        with seeded(options.noise_seed and options.noise_seed + 2**31):
            predictive = {name: value.sample() for name, value in results.predictions.items()}
        return {
            "prior": export.by_chain({**latent, **export.function_values(self._plan, results)}, 1),
            "prior_predictive": export.by_chain(observed.cut(predictive), 1),
        }


def exported(
    reports: Iterator[tuple[Report, int | None]],
    options: ExportOptions,
    new: Call | None,
    rows: int,
) -> export.Export:
    """From the reports of pieces, each with the seed of the draws, of about so many `rows`."""
    parts: list[export.Export] = []
    for index, (report, seed) in enumerate(reports):
        if seed is None:
            return report.export(options, new)
        own = options._replace(weights=options.weights and not index, noise_seed=seed + 1 + index)
        with seeded(seed):
            parts.append(report.export(own, None if index else new))
        if not index:
            export.require_room(parts[0], rows)
    return export.of_all_rows(parts)


def diagnosis(contents: Contents, pieces: Iterator[Evidence], rows: int) -> diagnostics.Diagnosis:
    """From pieces of about so many `rows` in all."""
    parts = [first := next(pieces)]
    size = sum(terms[..., 0].nbytes for terms in first.log_likelihood.values() if terms.size)
    require_memory(size * rows, torch.device("cpu"), "The diagnosis")
    means = dict(first.predictions)
    for part in pieces:
        share = _KEPT_MEANS // len(parts) + 1  # of the columns, so that every piece has its say
        for name in means.keys() & part.predictions.keys():
            own = part.predictions[name]
            means[name] = np.concatenate([means[name], own[..., :: own.shape[-1] // share + 1]], -1)
        parts.append(part._replace(predictions={}))
    covered = {name: found for part in parts for name, found in part.coverage.items()}
    return diagnostics.diagnose(
        method=contents.method,
        settings=contents.settings,
        predictions=means,
        log_likelihood={
            name: np.concatenate([part.log_likelihood.pop(name) for part in parts], -1)
            for name in list(first.log_likelihood)
        },
        sample_stats={name: export.to_numpy(v) for name, v in contents.sample_stats.items()},
        coverage={
            name: found._replace(
                inside=np.concatenate(
                    [p.coverage[name].inside for p in parts if name in p.coverage]
                )
            )
            for name, found in covered.items()
        },
        left_out=first.left_out,
    )


def _spread(means: Tensor) -> Tensor:
    flat = means.reshape(len(means), -1)
    count = min(flat.shape[1], _KEPT_MEANS)
    return flat[:, torch.arange(count, device=flat.device) * flat.shape[1] // count]


def _shaped(draws: Tensor, site: sites.Site) -> Tensor:
    is_whole = draws[0].numel() == whole_shape(site).numel()
    return draws.reshape(len(draws), *(whole_shape(site) if is_whole else site["value"].shape))
