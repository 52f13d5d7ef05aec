"""The result of every inference method."""

import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from pyrobnn.core import checks
from pyrobnn.core.calls import ABSENT, Call, Model, declared_targets, yielding
from pyrobnn.core.data import TensorFormat, join
from pyrobnn.core.randomness import seeded
from pyrobnn.core.threads import exclusive
from pyrobnn.diagnostics import Diagnosis, build_inference_data
from pyrobnn.engine.program import CompileMode, check_mode
from pyrobnn.posterior import conversion, given_predictions, module, pieces, shares, storage
from pyrobnn.posterior.evaluator import Evaluator, Request
from pyrobnn.posterior.export import Export
from pyrobnn.posterior.plan import Plan, Redraw, Training, patterns_of
from pyrobnn.posterior.prediction import Prediction
from pyrobnn.posterior.report import Evidence, ExportOptions, Report, diagnosis, exported
from pyrobnn.posterior.sources import Draws
from pyrobnn.posterior.warm import WarmPath
from pyrobnn.primitives import sites
from pyrobnn.target.frozen import FrozenModel, ModelState, is_state, only_sites
from pyrobnn.target.loaders import holds_loader
from pyrobnn.target.structure import convert, prepare

DRAWS_TO_PREDICT = 500
DRAWS_TO_EXPORT = 1000
OPTIONS_OF_PREDICT = ("num_samples", "site", "resample", "chunk_size", "seed", "compile")


class Posterior:
    """A model together with a source of draws: a snapshot that further training does not change.

    Get one from `guide.posterior()`, `mcmc.posterior()`, `pyrobnn.load` or a `from_*` method.
    The model always runs in evaluation mode here. With `seed`, a method repeats its result and
    leaves the global random state alone. Keyword arguments that are not listed go to the model,
    as do `resample`, `coords`, `dims` and `predictions` if it has an argument of that name.
    """

    @exclusive
    def __init__(self, model: Model, contents: storage.Contents) -> None:
        self.model = model
        self._frozen = FrozenModel(model, contents.state)
        self._contents = replace(contents, state=self._frozen.state)
        self._source = contents.source
        self._evaluator = Evaluator(
            self._frozen,
            self._source.example(),
            Training(contents.observed, contents.row_checksums),
            contents.temperatures,
            self._source,
        )
        self._format = TensorFormat.of_modules(self._frozen.modules) or self._source.tensor_format
        self._warm = WarmPath(self._evaluator, self._source)

    def __getstate__(self) -> dict[str, Any]:
        """Without its plans and its compiled code."""
        state = vars(self)
        return (
            {name: state[name] for name in ("model", "_contents")}
            if "_contents" in state
            else state
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_contents" in state:  # those of an earlier release lack some fields
            Posterior.__init__(self, state["model"], storage.Contents(**vars(state["_contents"])))
        else:
            vars(self).update(state)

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
        """`n` draws of each site.

        Stored draws are taken evenly, from a random start, and repeat if they are fewer.
        """
        with seeded(seed):
            return _joined(self._source.random_blocks(checks.count("n", n)))

    def predict(
        self,
        *inputs: Any,
        num_samples: int | None = None,
        site: str | None = None,
        resample: Any = ABSENT,
        chunk_size: int | None = None,
        seed: int | None = None,
        compile: CompileMode = "auto",
        **kwargs: Any,
    ) -> Prediction:
        """The predictive distribution of the target, or of any other `site`.

        It is safe to call from several threads, and carries gradients if an input requires them.

        Args:
            *inputs: The model's arguments, without the targets, or one `DataLoader`.
            num_samples: How many draws to use: by default all that are stored, or 500 from a
                distribution. Stored draws are repeated up to 500 if sites are drawn afresh.
            site: A target, a deterministic site, or a latent site that is summed out or drawn
                afresh. By default, the one target that is not observed.
            resample: Glob patterns for latent sites to draw afresh from their prior, such as the
                effects of new groups, or a latent variable of each new row.
            chunk_size: How many draws run at once. By default, as many as keep an activation
                within a few megabytes.
            seed: Repeats the result.
            compile: "auto" answers repeated requests from a recorded graph, and never waits for a
                compiler. `True` builds native code at once, and `False` always runs Pyro.
            **kwargs: The model's keyword arguments.
        """
        (resample,), kwargs = yielding(self.model, kwargs, resample=resample)
        request = Request.of(num_samples, site, resample, chunk_size)
        if check_mode(compile) == "auto" and not holds_loader(inputs):
            call = self._checked(
                convert(self.model, Call.padded(self.model, inputs, kwargs), self._format)
            )
            if (found := self._warm.predict(call, request, seed)) is not None:
                return found
        pieces.warn_if_shuffled(inputs)
        parts = pieces.of(self, inputs, kwargs, request, 0, "unused")
        predicted = pieces.mapped(
            lambda p, s: self._predict(p.call, request, s, compile), parts, seed
        )
        return Prediction._of_pieces(predicted, pieces.count_rows(inputs))

    def _predict(
        self, call: Call, request: Request, seed: int | None, mode: CompileMode
    ) -> Prediction:
        with seeded(seed):
            name, count = self._resolved(
                plan := self._evaluator.plan(call, request.redraw), request
            )
            plan.warn_of_training_rows()
            options: Any = {"redraw": request.redraw, "chunk_size": request.chunk_size}
            blocks = self._source.random_blocks(count)
            results = self._evaluator.run(call, blocks, count, [name], compile=mode, **options)
            if mode == "auto":
                self._warm.note(call, request, name, count)
        return results.predictions[name]

    def _resolved(self, plan: Plan, request: Request) -> tuple[str, int]:
        """The site to predict, and the number of draws."""
        name = plan.choose_site(request.site)
        is_random = plan.samples_afresh or plan.draws_discrete_sites(name)
        is_random |= name + sites.UNOBSERVED in plan.fresh
        return name, self._count_for(is_random, request.num_samples)

    def as_module(
        self,
        num_samples: int | None = None,
        seed: int | None = None,
        *,
        example: Any = None,
        site: str | None = None,
        resample: Any = (),
    ) -> nn.Module:
        """A plain torch module that holds fixed draws, and needs neither Pyro nor this library.

        Its `forward` takes the model's input tensors, with any number of rows. It returns a dict
        with the `mean`, `variance`, `epistemic` and `means` of a `Prediction`, and for classes its
        `probs`. It is differentiable in its inputs, and passes `torch.export` and ONNX.

        Args:
            num_samples: How many draws it holds: by default all that are stored, or 500.
            seed: It then holds the draws that `predict` takes with the same seed.
            example: An input, or a tuple of the model's arguments without the targets. By default
                the inputs have the shapes and types that they had in training.
            site: As in `predict`.
            resample: As in `predict`. These sites are drawn anew in each call of the module.

        Raises:
            ValueError: If the model branches on the value of a tensor.
        """
        request = Request.of(num_samples, site, resample)
        return module.FixedDraws(self, request, pieces.common_seed(seed)).module_like(example)

    def log_likelihood(
        self,
        *data: Any,
        num_samples: int | None = None,
        resample: Any = ABSENT,
        seed: int | None = None,
        **kwargs: Any,
    ) -> dict[str, Tensor]:
        """For each observed site, the unscaled log-likelihood with shape (draws, rows).

        A masked observation counts as zero. A `pyro.factor` of the rows is added to their observed
        site or, if they have several, stands beside them. The arguments are as in `predict`, with
        the targets among `data`.
        """
        (resample,), kwargs = yielding(self.model, kwargs, resample=resample)
        redraw = Redraw(patterns_of(resample))

        def terms(piece: pieces.Piece, seed: int | None) -> dict[str, Tensor]:
            with seeded(seed):
                plan = self._evaluator.plan(piece.call, redraw)
                blocks = self._source.blocks(
                    count := self._count_for(plan.samples_afresh, num_samples)
                )
                results = self._evaluator.run(
                    piece.call, blocks, count, [], export=True, redraw=redraw
                )
            if not results.log_likelihood:
                raise ValueError("The log-likelihood needs the targets as well as the inputs.")
            return results.log_likelihood

        draws = self._count(num_samples, DRAWS_TO_PREDICT)
        parts = pieces.of(self, data, kwargs, Request(redraw=redraw), draws, "observed")
        return pieces.joined_terms(pieces.mapped(terms, parts, seed), pieces.count_rows(data))

    def to_arviz(
        self,
        *data: Any,
        num_samples: int | None = None,
        num_prior_samples: int = 200,
        weights: bool = True,
        coords: Any = ABSENT,
        dims: Any = ABSENT,
        predictions: Any = ABSENT,
        resample: Any = ABSENT,
        seed: int | None = None,
        **kwargs: Any,
    ) -> Any:
        """An `InferenceData` under ArviZ 0.23, or a `DataTree` under 1.x, ready for `az.loo`.

        Args:
            *data: The model's arguments, targets included, or one `DataLoader`: the training data.
            num_samples: How many draws to export: by default all that are stored, or 1,000 from a
                distribution, as one chain.
            num_prior_samples: How many draws the prior groups hold.
            weights: `False` leaves out the latent sites and keeps the networks' outputs, which is
                enough for LOO.
            coords: A dict from the name of a dimension to its labels, masked rows included.
            dims: A dict from the name of a variable to the names of its axes.
            predictions: For the group `predictions`, new inputs, or a tuple of the model's
                arguments; any others keep their values, unless they hold the training rows.
                Or finished ones: a `Prediction`, or a dict from target to its draws.
            resample: As in `predict`, for those new inputs.
            seed: Repeats the result.
            **kwargs: The model's keyword arguments.
        """
        (coords, dims, predictions, resample), kwargs = yielding(
            self.model, kwargs, coords=coords, dims=dims, predictions=predictions, resample=resample
        )
        targets = [n for leaf in self._leaves() for n in leaf._contents.observed or ()]
        if isinstance(predictions, DataLoader):
            seed = pieces.common_seed(seed)
            count = self._count(num_samples, DRAWS_TO_EXPORT)
            asked: Any = {"resample": resample} if resample else {}
            predictions = self.predict(predictions, num_samples=count, seed=seed, **asked)
            resample = None
        inputs = given_predictions.as_inputs(predictions, targets)
        if resample and inputs is None:
            raise ValueError("In to_arviz, resample is for the new inputs that predictions= gives.")
        prior_count = checks.count("num_prior_samples", num_prior_samples, minimum=0)
        options = ExportOptions(num_samples, weights, prior_count, inputs, patterns_of(resample))
        with seeded(seed):
            found = self._exported(data, kwargs, options)
            if predictions is not None and inputs is None:
                found.groups["predictions"] = given_predictions.as_group(predictions, found)
        return build_inference_data(*found.renamed(dims or {}, coords or {}))

    def diagnose(
        self, *data: Any, num_samples: int | None = None, seed: int | None = None, **kwargs: Any
    ) -> Diagnosis:
        """A short report on the training data: what looks wrong, and what to try. Print it.

        Args:
            *data: The model's arguments, targets included, or one `DataLoader`.
            num_samples: How many draws to use: by default all that are stored, or 1,000.
            seed: Repeats the result.
            **kwargs: The model's keyword arguments.
        """

        def evidence(piece: pieces.Piece, seed: int | None) -> Evidence:
            with seeded(seed):
                return self._report(piece.call, num_samples).evidence()

        draws = self._count(num_samples, DRAWS_TO_EXPORT)
        parts = pieces.of(self, data, kwargs, Request(), draws, "observed")
        return diagnosis(
            self._contents, pieces.mapped(evidence, parts, seed), pieces.count_rows(data)
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file, atomically, for `pyrobnn.load`."""
        storage.write(path, self._described())

    def _described(self) -> storage.Described:
        self._frozen.require_same_base()
        return storage.describe(self._contents)

    def _exported(self, data: Any, kwargs: Any, options: ExportOptions) -> Export:
        draws, given = self._count(options.num_samples, DRAWS_TO_EXPORT), options.new_inputs
        parts = iter([pieces.Piece(first := self._first_call(data, kwargs, "observed"))])
        if holds_loader(data):
            parts = pieces.of(self, data, kwargs, Request(), draws, "observed")
        new = None
        if given is not None:
            new = self._call(given, given_predictions.settings(self.model, first, len(given)))
        reports = pieces.mapped(lambda p, seed: (self._report(p.call, draws), seed), parts, None)
        return exported(reports, options, new, pieces.count_rows(data))

    @exclusive
    def _predicted_means(self, call: Call) -> dict[str, Tensor]:
        with seeded(0):
            return self._report(self._call(call.args, call.kwargs), None).predicted_means()

    @exclusive
    def _is_plain(self, data: Any, kwargs: dict[str, Any]) -> bool:
        """Whether the last of `data` can be scored by a prediction from the others."""
        own = {name: value for name, value in kwargs.items() if name not in OPTIONS_OF_PREDICT}
        try:
            plan = self._evaluator.plan(self._first_call(data, own, "observed"))
        except (TypeError, ValueError, RuntimeError, IndexError):
            return True  # the model need not take its targets; `predict` reports anything else
        return not plan.observed or plan.is_plain

    def _temperatures(self) -> set[float]:
        return set(self._contents.temperatures.values()) or {1.0}

    @exclusive
    def _tempered(self, temperature: float, inputs: Any, kwargs: dict[str, Any]) -> "Posterior":
        """A copy with temperature scaling at the site that `predict` gives for these inputs."""
        own = {name: value for name, value in kwargs.items() if name not in OPTIONS_OF_PREDICT}
        (resample,), own = yielding(self.model, own, resample=kwargs.get("resample", ABSENT))
        plan = self._evaluator.plan(
            self._first_call(inputs, own, "apart"), Redraw(patterns_of(resample))
        )
        site = plan.choose_site(kwargs.get("site"))
        known = self._contents.temperatures
        temperatures = known | {site: known.get(site, 1.0) * temperature}
        return type(self)(self.model, replace(self._contents, temperatures=temperatures))

    def _state_for(self, model: Model) -> ModelState | None:
        """A posterior of the same model brings its learned parameters to whatever it starts."""
        return (
            replace(self._contents.state, takes_output_as_is=False) if self.model is model else None
        )

    def _chain_starts(self, count: int) -> dict[str, Tensor]:
        """Draws that suit the state of `_state_for`, which is the first member's."""
        example = self._source.example()
        if any(map(is_state, example)):
            return only_sites(example)
        return _joined(self._source.blocks(count))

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

    def _known_inputs(self) -> Any:
        """The shapes and types of the model's inputs, if any fit has seen them."""
        known = (leaf._contents.inputs for leaf in self._leaves())
        return next((own for own in known if own is not None), None)

    def _total_draws(self, requested: int | None) -> int:
        """Of a prediction, over all the components of a mixture."""
        return sum(leaf._count(requested, DRAWS_TO_PREDICT) for leaf in self._leaves())

    def _seeded_leaves(self, seed: int) -> list[tuple["Posterior", int]]:
        """Each with the seed that it predicts with."""
        return [(self, seed)]

    def _draw_weights(self, counts: Iterator[int]) -> Tensor:
        """Each draw's share, if the leaves have so many draws."""
        return shares.normalised(None, next(counts))

    @exclusive
    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return self._checked(
            prepare(self.model, Call.padded(self.model, args, kwargs), self._format)
        )

    def _first_call(self, data: Any, kwargs: dict[str, Any], targets: pieces.Targets) -> Call:
        """`targets` applies to a loader's batches."""
        if not holds_loader(data):
            return self._call(data, kwargs)
        call = pieces.read(self.model, next(pieces.batches(data[0])), targets).call
        return self._call(call.args, call.kwargs | kwargs)

    def _checked(self, call: Call) -> Call:
        self._frozen.require_same_base()
        if declared_targets(self.model) and hasattr(self.model, "check_inputs"):
            self.model.check_inputs(next(iter(call.args), call.kwargs.get("x")))
        return call

    def _count(self, requested: int | None, default: int) -> int:
        size = self._source.size
        if requested is None:
            return size or default
        return min(checks.count("num_samples", requested), size or requested)

    def _count_for(self, samples_afresh: bool, requested: int | None) -> int:
        """A few stored draws would be as few draws of whatever is sampled afresh."""
        size = self._source.size
        if not (size and samples_afresh):
            return self._count(requested, DRAWS_TO_PREDICT)
        if requested is None:
            return size * math.ceil(DRAWS_TO_PREDICT / size)
        return checks.count("num_samples", requested)

    def _report(self, call: Call, count: int | None) -> Report:
        chains = self._source.chains
        count = max(self._count(count, DRAWS_TO_EXPORT) // chains, 1) * chains
        return Report(self._contents, self._frozen, self._evaluator, call, count)


def _joined(blocks: Iterable[Draws]) -> Draws:
    draws: Draws = join(torch.cat, [*map(only_sites, blocks)])
    return draws
