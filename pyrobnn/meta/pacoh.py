"""PACOH-NN (Rothfuss et al. 2021): SVGD over Gaussian priors P, with the target density

    hyperprior(P) × Π Z_i(P)^(1 / ((β + 1) w)),   Z_i = E_P exp(β × task i's mean log-lik.)

β is `beta`, and w is `hyperprior_weight`, which is 1 in the PAC-Bayes bound. Each Z_i is estimated
from a few draws of P, so the estimate of its logarithm is too low on average.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyrobnn.core import checks, data
from pyrobnn.core.calls import Call
from pyrobnn.core.devices import widened
from pyrobnn.core.randomness import seeded
from pyrobnn.core.threads import exclusive
from pyrobnn.engine.batching import Mapper
from pyrobnn.engine.program import CompileMode, Route, check_mode
from pyrobnn.ensembles import Ensemble
from pyrobnn.errors import NotFittedError
from pyrobnn.meta.learned_prior import OF_LIKELIHOOD, LearnedPrior, require_bnn
from pyrobnn.models import BNN
from pyrobnn.primitives import sites
from pyrobnn.run.options import Callback, PathLike, unknown_keyword
from pyrobnn.target.layout import Layout
from pyrobnn.target.potential import Potential
from pyrobnn.target.runs import run_at
from pyrobnn.target.structure import inspect_model, prepare

_SHARED_UNIT = 0.05  # so that one learning rate suits standard units and bare weights


class PACOH:
    """Learn a prior for a new task from many small data sets of related tasks.

    This is PACOH-NN (Rothfuss et al. 2021). It learns several diagonal Gaussian priors by SVGD, so
    that networks drawn from them explain the tasks well. A hyperprior, which is a distribution over
    priors, keeps them near the model's own prior. Parameters that are not random are learned too,
    with one value for all tasks.

    Args:
        model: A `BNN` with Gaussian priors, for regression or classification. The hyperprior of
            each learned mean is this model's prior.
        num_priors: The number of Gaussians to learn, by default 3.
        num_samples: How many networks are drawn from each Gaussian at each step, to estimate how
            well it explains a task. It is 10 by default. Few draws favour narrow priors.
        beta: The factor on a task's mean log-likelihood. None, the default, uses the task's number
            of rows, so that a task is scored by its evidence. The authors use the square root of
            that number.
        hyperprior_weight: The weight of the hyperprior against the tasks, by default 0.005. The
            PAC-Bayes bound has 1, at which a few priors learn little from tens of tasks. Raise it
            if the prior overfits a few tasks.
        relative_scale: The hyperprior's median for each learned standard deviation, as a fraction
            of that of the model's prior, by default 0.1.
        scale_spread: The hyperprior's standard deviation for the logarithm of each learned
            standard deviation, by default 1.
        compile: How the training steps run. "auto", the default, records the step and compiles it
            once the run is long enough to repay that. True compiles at once, "graph" records the
            step but never compiles it, and False runs every step in Pyro.
        split: "data" gives each process of `torchrun` some of the tasks of every step. None, the
            default, does not share the work.

    Raises:
        TypeError: If `model` is not a `BNN`.
        ValueError: If its likelihood has unknowns for which no prior can be learned.

    Examples:
        >>> import torch, pyrobnn
        >>> tasks = [(torch.randn(5, 1), torch.randn(5)) for _ in range(4)]
        >>> pacoh = pyrobnn.meta.PACOH(pyrobnn.BNN(torch.nn.Linear(1, 1)), num_priors=2)
        >>> pacoh.fit(tasks, num_steps=3, progress=False)
        LearnedPrior(2 components)
    """

    def __init__(
        self,
        model: BNN,
        num_priors: int = 3,
        *,
        num_samples: int = 10,
        beta: float | None = None,
        hyperprior_weight: float = 0.005,
        relative_scale: float = 0.1,
        scale_spread: float = 1.0,
        compile: CompileMode = "auto",
        split: str | None = None,
    ) -> None:
        self.split = checks.one_of("split", split, (None, "data"))
        self.model, self.compile = require_bnn(model), check_mode(compile)
        self.num_priors = checks.count("num_priors", num_priors)
        self.num_samples = checks.count("num_samples", num_samples)
        self.beta = None if beta is None else checks.positive("beta", beta)
        self.hyperprior_weight = checks.positive("hyperprior_weight", hyperprior_weight)
        self.relative_scale = checks.positive("relative_scale", relative_scale)
        self.scale_spread = checks.positive("scale_spread", scale_spread, or_zero=True)
        self._ensemble: Ensemble | None = None

    @exclusive
    def fit(
        self,
        tasks: Iterable[Sequence[Any]],
        *,
        num_steps: int = 4000,
        tasks_per_step: int = 4,
        learning_rate: float = 0.05,
        progress: bool = True,
        seed: int | None = None,
        callbacks: Iterable[Callback] = (),
        checkpoint: PathLike | None = None,
        checkpoint_seconds: float = 30.0,
        compile: CompileMode | None = None,
        **unknown: Any,
    ) -> LearnedPrior:
        """Learn the prior from the tasks.

        Args:
            tasks: A pair `(x, y)` for each task. Tasks may have different numbers of rows.
                Standardise all of them together, never each by itself.
            num_steps: The number of steps, by default 4,000.
            tasks_per_step: How many tasks each step uses, by default 4.
            learning_rate: Adam's initial learning rate, by default 0.05. It falls to zero along a
                cosine.
            progress: Whether to show a progress bar, which is the default.
            seed: Makes the fit repeatable. None, the default, uses torch's global random state.
            callbacks: Functions that receive the `History` after each pass over the tasks. One that
                returns True stops the run. By default there are none.
            checkpoint: A folder in which to save the run. If it already holds this run, the fit
                resumes from there. By default nothing is saved.
            checkpoint_seconds: The time between saves, by default 30 seconds.
            compile: "auto", "graph", True or False. None, the default, uses the constructor's.
            **unknown: Any other keyword raises a `TypeError` that suggests the nearest valid name.

        Returns:
            The `LearnedPrior`.

        Raises:
            TypeError: If a task is not a pair.
            ValueError: If there are no tasks, if a task's data are invalid, if the shape of a row
                differs between tasks, or if a prior of the weights is not Gaussian.
            NonFiniteError: If a loss or a gradient becomes NaN or infinite.
        """
        if unknown:
            raise TypeError(unknown_keyword(self, next(iter(unknown)), ()))
        compile = self.compile if compile is None else compile
        with seeded(seed), pyro.get_param_store().scope():
            calls = _checked(self.model, tasks)
            lengths = [len(call.args[1]) for call in calls]
            kappa = 1 / ((self.beta or sum(lengths) / len(lengths)) + 1) / self.hyperprior_weight
            hyper = _HyperModel(self, calls[0], kappa)
            self._ensemble = Ensemble(
                hyper, self.num_priors, repulsion="svgd", compile=compile, split=self.split
            )
            self._ensemble._name = "PACOH"
            particles = self._ensemble.fit(
                *_padded(calls, self.beta),
                num_steps=num_steps,
                batch_size=checks.count("tasks_per_step", tasks_per_step),
                learning_rate=learning_rate,
                progress=progress,
                callbacks=callbacks,
                checkpoint=checkpoint,
                checkpoint_seconds=checkpoint_seconds,
            )
        flat = hyper.prior(particles.sample(self.num_priors)["prior"])
        locs, scales = map(hyper.layout.split, flat)
        return LearnedPrior(locs, scales, hyper.shared(particles._contents.state.params))

    @property
    def losses(self) -> Tensor:
        """The training losses of the last fit, with the shape (steps, priors).

        Each is the negative log of the target density at one prior, as that step estimated it.
        """
        return self._started().losses

    @property
    def route(self) -> Route:
        """How the last step ran: "eager" in Pyro, as a recorded "graph", or as "native" code."""
        return self._started().route

    def explain_route(self) -> str:
        """Explain how the last step ran, and why no faster route was used.

        Returns:
            The explanation, as text to print.

        Raises:
            RuntimeError: If `fit` has not been called.
        """
        return self._started().explain_route()

    def _started(self) -> Ensemble:
        if self._ensemble is None:
            raise NotFittedError("This PACOH has not been fitted; call fit first.")
        return self._ensemble


class _HyperModel:
    """A Pyro model whose rows are tasks, and whose one site is a prior in standard units."""

    def __init__(self, settings: PACOH, example: Call, kappa: float) -> None:
        potential = Potential(settings.model, example, "PACOH", None)
        model, held = settings.model, potential.frozen
        own = {n: p for n, p in model.named_parameters() if p.requires_grad}
        self._keys = {name: held.key_of[id(parameter)] for name, parameter in own.items()}
        self._frozen, self._example, shapes = potential.frozen, example, potential.layout.shapes
        # A log-normal replaces the noise's own prior, whatever bounds that has.
        logged = {n: dist.constraints.positive for n in shapes if n.startswith(OF_LIKELIHOOD)}
        self.layout = Layout(shapes, potential.layout.supports | logged)
        self._count, self._kappa, self._mapper = settings.num_samples, kappa, Mapper()
        self._relative_scale, self._spread = settings.relative_scale, settings.scale_spread
        moments = {n: _centre_and_width(s) for n, s in potential.structure.latents.items()}
        self._centre, self._width = (
            self.layout.flatten({name: pair[i] for name, pair in moments.items()}) for i in (0, 1)
        )

    def prior(self, standard: Tensor) -> tuple[Tensor, Tensor]:
        shift, stretch = standard.unbind(-2)
        scale = self._relative_scale * self._width * (self._spread * stretch).exp()
        return self._centre + self._width * shift, scale

    def shared(self, moves: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The parameters that are not random, by name, after these moves from the model's own."""
        starts = self._frozen.tensors
        return {n: starts[key] + _SHARED_UNIT * moves[n] for n, key in self._keys.items()}

    def __call__(self, weights: Tensor, *tensors: Tensor) -> None:
        zeros = self._centre.new_zeros(2, self.layout.size)
        loc, scale = self.prior(pyro.sample("prior", dist.Normal(zeros, 1.0).to_event(2)))
        noise = torch.randn(self._count, len(loc), dtype=loc.dtype, device=loc.device)
        call = self._example.with_tensors(tensor.flatten(0, 1) for tensor in tensors)
        starts = self._frozen.tensors
        moves = {n: pyro.param(n, torch.zeros_like(starts[key])) for n, key in self._keys.items()}
        state = {self._keys[name]: value for name, value in self.shared(moves).items()}
        terms = self._mapper(partial(self._log_likelihoods, call, state), loc + scale * noise)
        by_task = (terms.unflatten(1, weights.shape) * weights).sum(-1)
        with pyro.plate(sites.DATA_PLATE, len(weights)):
            pyro.factor("tasks", self._kappa * (by_task.logsumexp(0) - math.log(self._count)))

    def _log_likelihoods(self, call: Call, state: dict[str, Tensor], position: Tensor) -> Tensor:
        values = self.layout.constrain(self.layout.split(position))
        site = run_at(self._frozen, call, values | state)[0]["y"]
        terms: Tensor = site["fn"].log_prob(site["value"])
        return terms


def _centre_and_width(site: sites.Site) -> tuple[Tensor, Tensor]:
    value, prior = site["value"].detach(), sites.base_distribution(site["fn"])
    if site["name"].startswith(OF_LIKELIHOOD):
        return value.log(), torch.ones_like(value)
    if not isinstance(prior, torch.distributions.Normal):
        raise ValueError(
            f"PACOH takes its hyperprior from the model's Gaussian priors, and {site['name']!r} "
            f"has {type(prior).__name__}."
        )
    return prior.loc.detach().expand_as(value), prior.scale.detach().expand_as(value)


def _checked(model: BNN, tasks: Iterable[Sequence[Any]]) -> list[Call]:
    calls = []
    for index, task in enumerate(tasks):
        if not isinstance(task, tuple | list) or len(task) != 2:
            raise TypeError(f"tasks must be a list of pairs (x, y); item {index} is not one.")
        try:
            call = prepare(model, Call.of(model, task, {}))
            target = inspect_model(model, call).observed["y"]
        except (ValueError, RuntimeError) as error:
            error.args = (f"In task {index}: {error}",)
            raise
        # The site's own value has lost the marks of what is ignored.
        y = target["value"] if model.ignore is None else call.args[1].reshape_as(target["value"])
        calls.append(Call((call.args[0], y), {}, call.names))
    if not calls:
        raise ValueError("PACOH was given no tasks.")
    shapes = [[tuple(t.shape[1:]) for t in call.flatten().tensors] for call in calls]
    if odd := [index for index, found in enumerate(shapes) if found != shapes[0]]:
        raise ValueError(
            f"Rows have shapes {shapes[0]} in task 0, and {shapes[odd[0]]} in {odd[0]}."
        )
    return calls


def _padded(calls: Sequence[Call], beta: float | None) -> list[Tensor]:
    """Each row's weight, and the data, as (tasks, rows, ...). Padding has no weight."""
    rows = torch.arange(max(len(call.args[1]) for call in calls), device=calls[0].args[1].device)
    padded = []
    for call in calls:
        count = len(call.args[1])
        weights = widened(rows < count) * (beta or count) / count
        padded.append([weights, *(tensor[rows % count] for tensor in call.flatten().tensors)])
    stacked: list[Tensor] = data.join(torch.stack, padded)
    return stacked
