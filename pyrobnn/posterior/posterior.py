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
    """A fitted model, which predicts with uncertainty, checks its own fit and can be saved.

    A posterior holds the model together with either stored draws of its latent sites (the unknown
    quantities, such as weights) or a distribution to draw them from. It is a snapshot, so further
    training does not change it. The model always runs in evaluation mode.

    You do not call the constructor. A posterior comes from `guide.posterior()`, from
    `mcmc.posterior()`, from the `fit` of `Ensemble`, `SWAG` or `Laplace`, from `pyrobnn.load`, or
    from one of the `from_*` methods. The one from `Laplace` also has `log_evidence` and
    `output_moments`.

    A method that is given a `seed` repeats its result and leaves the global random state alone.
    Keyword arguments that a method does not list are passed to the model. So are `resample`,
    `coords`, `dims` and `predictions`, if the model has an argument of that name.

    Attributes:
        model: The model that was fitted.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.randn(40, 3), torch.randn(40)
        >>> ensemble = pyrobnn.Ensemble(pyrobnn.BNN(torch.nn.Linear(3, 1)), 4)
        >>> posterior = ensemble.fit(x[:20], y[:20], num_steps=10, progress=False)
        >>> posterior.method, posterior.mean["weight"].shape
        ('ensemble', torch.Size([1, 3]))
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
        """Make a posterior from any fitted guide, including Pyro's own and hand-written ones.

        Pyro's Gaussian autoguides and `AutoDelta` are kept as distributions. A guide whose form is
        not known is represented by `num_samples` stored draws.

        Args:
            model: The model that the guide was fitted to.
            guide: The fitted guide.
            *data: The training data, targets included, or one `DataLoader`. They are needed only if
                the guide reads them, if the model has several observed sites, or if it has a
                discrete latent site that the rows share.
            num_samples: How many draws to store, if draws are stored. The default is 1,000.
            **kwargs: The model's keyword arguments.

        Returns:
            The posterior.

        Raises:
            ValueError: If an autoguide has never been run on its model.

        Examples:
            >>> import pyro, torch, pyrobnn
            >>> x, y = torch.randn(20, 3), torch.randn(20)
            >>> model = pyrobnn.BNN(torch.nn.Linear(3, 1))
            >>> guide = pyro.infer.autoguide.AutoNormal(model)
            >>> history = pyrobnn.SVI(model, guide).fit(x, y, num_steps=2, progress=False)
            >>> pyrobnn.Posterior.from_guide(model, guide).method
            'variational'
        """
        count = checks.count("num_samples", num_samples)
        return cls(model, conversion.guide_contents(model, guide, data, kwargs, count))

    @classmethod
    def from_mcmc(cls, mcmc: Any, *data: Any, **kwargs: Any) -> "Posterior":
        """Make a posterior from a finished run of Pyro's MCMC or of pyrobnn's.

        Args:
            mcmc: A `pyro.infer.MCMC` or a `pyrobnn.MCMC` that has run.
            *data: The training data, targets included, or one `DataLoader`. They are needed only
                for Pyro's MCMC, and only if the model has several observed sites or a discrete
                latent site that the rows share.
            **kwargs: The model's keyword arguments.

        Returns:
            The posterior, which keeps the chains apart and holds the sampler's statistics.

        Raises:
            ValueError: If the sampler has not run, or its kernel has no model.
        """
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
        """Make a posterior from draws that you already have, such as those of another library.

        A latent site that has no draws causes an error at prediction, unless `resample` asks for it
        to be drawn from its prior.

        Args:
            model: The model whose latent sites were drawn.
            samples: A dict from the name of each latent site to its draws, with shape (draws, ...).
            *data: The training data, targets included, or one `DataLoader`. They are needed only if
                the model has several observed sites or a discrete latent site that the rows share.
            group_by_chain: If True, the draws have shape (chains, draws, ...), and `diagnose` can
                compare the chains. The default is False.
            **kwargs: The model's keyword arguments.

        Returns:
            The posterior, which holds a copy of the draws.

        Raises:
            ValueError: If the sites have different numbers of draws, or a draw is not finite.

        Examples:
            >>> import torch, pyrobnn
            >>> net = torch.nn.Linear(1, 1, bias=False)
            >>> model = pyrobnn.BNN(net, likelihood=pyrobnn.likelihoods.Gaussian(0.3))
            >>> draws = {"weight": torch.tensor([1.0, 3.0]).reshape(2, 1, 1)}
            >>> pyrobnn.Posterior.from_samples(model, draws).predict(torch.ones(1, 1)).mean
            tensor([2.])
        """
        return cls(model, conversion.sample_contents(model, samples, group_by_chain, data, kwargs))

    @classmethod
    def from_model(cls, model: Model, *data: Any, **kwargs: Any) -> "Posterior":
        """Wrap a model that has no latent site, so that it can be scored like any posterior.

        This is how an ordinary trained network becomes a baseline for a comparison. Wrap it as
        `BNN(trained, likelihood=..., only=[])`, and give any noise scale as a number.

        Args:
            model: The model. Its parameters are kept at their present values.
            *data: The training data, targets included, or one `DataLoader`. They are needed only if
                the model has several observed sites.
            **kwargs: The model's keyword arguments.

        Returns:
            A posterior whose `method` is "point".

        Raises:
            ValueError: If the network has random weights, or the likelihood has an unknown
                parameter.
        """
        return cls(model, conversion.model_contents(model, data, kwargs))

    def __repr__(self) -> str:
        source = self._source
        size = f", {source.chains} x {source.size // source.chains} draws" if source.size else ""
        return f"Posterior({self.method}{size}, sites={list(only_sites(source.example()))})"

    @property
    def method(self) -> str:
        """The kind of inference that made this posterior.

        It is "variational", "mcmc", "samples", "laplace", "ensemble", "swag", "pbp", "point" or
        "mixture".
        """
        return self._contents.method

    @property
    def temperature(self) -> float:
        """The temperature that `evaluation.temperature_scaled` has applied, or else 1.

        Reading it raises a `ValueError` if the posterior's targets or components have different
        temperatures.
        """
        first, *others = self._temperatures()
        if others:
            raise ValueError(f"Its parts have different temperatures: {[first, *others]}.")
        return first

    @property
    def mean(self) -> dict[str, Tensor]:
        """A dict from the name of each latent site to its posterior mean, in the site's shape."""
        return self._moments[0]

    @property
    def stddev(self) -> dict[str, Tensor]:
        """A dict from the name of each latent site to its posterior standard deviation."""
        return self._moments[1]

    @cached_property
    def _moments(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        means, deviations = self._source.moments()
        return only_sites(means), only_sites(deviations)

    def sample(self, n: int, *, seed: int | None = None) -> dict[str, Tensor]:
        """Draw values of the latent sites, such as the network's weights.

        Stored draws are taken at even spacing from a random start. They repeat if there are fewer
        than `n`.

        Args:
            n: The number of draws.
            seed: A non-negative integer that makes the result repeatable. With None, the default,
                torch's global generator is used.

        Returns:
            A dict from the name of each latent site to a tensor of shape (n, ...).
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
        """Predict the target at new inputs, with its uncertainty.

        The draws are made and run in chunks, so memory grows with draws × rows × outputs and not
        with draws × weights. Several threads may call this method at once. If an input requires
        gradients, the prediction carries them.

        Args:
            *inputs: The model's arguments without the targets, or one `DataLoader`.
            num_samples: How many draws to use. The default is all the stored draws, or 500 from a
                distribution. No more are used than are stored, unless some sites are drawn afresh:
                stored draws are then repeated, by default until there are at least 500.
            site: The name of the site to predict. It may be a target, a deterministic site, or a
                latent site that is summed out or drawn afresh. The default is the one target that
                is not observed.
            resample: Glob patterns for latent sites to draw afresh from their prior, such as the
                effects of new groups or a latent variable of each new row. By default there are
                none.
            chunk_size: How many draws run at once. The default is as many as keep an activation
                within a few megabytes.
            seed: A non-negative integer that makes the result repeatable. With None, the default,
                torch's global generator is used.
            compile: "auto", the default, answers repeated requests from a recording of the model's
                tensor operations, and never waits for a compiler. True builds native code at once,
                and False always runs Pyro.
            **kwargs: The model's keyword arguments.

        Returns:
            The predictive distribution of every row, as a `Prediction`.

        Raises:
            ValueError: If an input is not finite, if a latent site has no draws and is not named in
                `resample`, or if `site` is unknown or is needed to choose among several targets.
            MemoryError: If the result would take more than a third of the free memory.

        Examples:
            >>> import torch, pyrobnn
            >>> x, y = torch.randn(40, 3), torch.randn(40)
            >>> ensemble = pyrobnn.Ensemble(pyrobnn.BNN(torch.nn.Linear(3, 1)), 4)
            >>> posterior = ensemble.fit(x[:20], y[:20], num_steps=10, progress=False)
            >>> prediction = posterior.predict(x[20:25])
            >>> prediction.mean.shape, prediction.means.shape
            (torch.Size([5]), torch.Size([4, 5]))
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
        """Convert the posterior to a plain torch module, for serving without Pyro or pyrobnn.

        The module holds a fixed set of draws. It is differentiable in its inputs, and can be
        exported with `torch.export` or to ONNX.

        Args:
            num_samples: How many draws the module holds. The default is all the stored draws, or
                500 from a distribution.
            seed: With a seed, the module holds the draws that `predict` takes with that seed. With
                None, the default, they are chosen at random.
            example: An example input, or a tuple of the model's arguments without the targets. By
                default the inputs have the shapes and types that they had in training. If those are
                not known, the module takes them from its first call.
            site: The name of the site to predict. The default is the one target that is not
                observed.
            resample: Glob patterns for latent sites that each call of the module draws afresh from
                their prior. By default there are none.

        Returns:
            A module whose `forward` takes the model's input tensors, with any number of rows. It
            returns a dict of `mean`, `variance` and `epistemic`, each (rows, ...), and `means`,
            which is (draws, rows, ...). For classes it also returns `probs`, which is
            (rows, classes). They have the same meanings as in a `Prediction`.

        Raises:
            ValueError: If the model cannot be recorded, as when it branches on the value of a
                tensor.
            MemoryError: If running all the draws at once would not fit in memory.

        Examples:
            >>> import torch, pyrobnn
            >>> x, y = torch.randn(40, 3), torch.randn(40)
            >>> ensemble = pyrobnn.Ensemble(pyrobnn.BNN(torch.nn.Linear(3, 1)), 4)
            >>> posterior = ensemble.fit(x[:20], y[:20], num_steps=10, progress=False)
            >>> list(posterior.as_module(seed=0)(x[:5]))
            ['mean', 'variance', 'epistemic', 'means']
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
        """Compute the log-likelihood of each row under each draw.

        The terms are not scaled. A masked observation counts as zero. A `pyro.factor` with a term
        for each row is added to the observed site of those rows. If the rows have several observed
        sites, the factor has an entry of its own.

        Args:
            *data: The model's arguments, targets included, or one `DataLoader`.
            num_samples: How many draws to use. The default is all the stored draws, or 500 from a
                distribution.
            resample: Glob patterns for latent sites to draw afresh from their prior, such as the
                effects of new groups. By default there are none.
            seed: A non-negative integer that makes the result repeatable. With None, the default,
                torch's global generator is used.
            **kwargs: The model's keyword arguments.

        Returns:
            A dict from the name of each observed site to a tensor of shape (draws, rows).

        Raises:
            ValueError: If the targets are missing.
            MemoryError: If the result would take more than a third of the free memory.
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
        """Export to ArviZ, for trace plots, leave-one-out estimates and predictive checks.

        Args:
            *data: The training data: the model's arguments, targets included, or one `DataLoader`.
            num_samples: How many draws to export. The default is all the stored draws, or 1,000
                from a distribution, as one chain.
            num_prior_samples: How many draws the groups `prior` and `prior_predictive` hold. The
                default is 200, and 0 leaves these groups out.
            weights: Whether to export the latent sites. The default is True. False keeps the
                networks' outputs and the log-likelihood, which are enough for `az.loo`.
            coords: A dict from the name of a dimension to its labels, masked rows included. By
                default the entries are numbered.
            dims: A dict from the name of a variable to a list of names for its axes, without chain
                and draw. By default the names come from the model's plates.
            predictions: What the group `predictions` holds; by default there is no such group. Give
                new inputs, a `DataLoader`, or a tuple of the model's leading arguments. The other
                arguments keep their values, unless they hold the training rows. You may also give a
                finished `Prediction`, or a dict from the name of a target to its draws.
            resample: Glob patterns for latent sites to draw afresh from their prior at the new
                inputs of `predictions`. By default there are none.
            seed: A non-negative integer that makes the result repeatable. With None, the default,
                torch's global generator is used.
            **kwargs: The model's keyword arguments.

        Returns:
            An `InferenceData` under ArviZ 0.23, or a `DataTree` under ArviZ 1.x.

        Raises:
            ValueError: If the weights' draws would take more than 2 GiB, if `dims` or `coords` do
                not match the variables, or if `resample` is given without new inputs.
            MemoryError: If the result would take more than a third of the free memory.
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
        """Check the fit on its training data, and report what looks wrong and what to try.

        Args:
            *data: The training data: the model's arguments, targets included, or one `DataLoader`.
            num_samples: How many draws to use. The default is all the stored draws, or 1,000 from a
                distribution.
            seed: A non-negative integer that makes the result repeatable. With None, the default,
                torch's global generator is used.
            **kwargs: The model's keyword arguments.

        Returns:
            A `Diagnosis`. Print it to read the report.

        Raises:
            ValueError: If the targets are missing.
            MemoryError: If the log-likelihoods would take more than a third of the free memory.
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
        """Save the posterior as a safetensors file, which `pyrobnn.load` reads.

        The file holds the draws or their distribution, the sampler's statistics and the model's
        parameters and buffers. It holds no code, training data or pickle. The write is atomic, so a
        reader sees either the old file or the whole new one.

        Args:
            path: The file to write. An existing file is replaced.

        Raises:
            OSError: If the folder does not exist, or the file cannot be written.
        """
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
