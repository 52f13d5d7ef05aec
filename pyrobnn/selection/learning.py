"""Empirical Bayes with the Laplace estimate of the evidence (MacKay 1992; Immer et al. 2021, 2022).

The weights are trained under the current prior. At intervals the curvature is measured, and the
prior precisions, the noise and any invariances are updated to raise the evidence at fixed weights.
"""

import glob
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from pyrobnn import likelihoods, priors
from pyrobnn.core import checks
from pyrobnn.core.calls import keyword_parameters
from pyrobnn.core.shared_weights import shared_in, sharing_copy
from pyrobnn.core.threads import exclusive
from pyrobnn.curvature.priors import independent_precision
from pyrobnn.engine.program import CompileMode
from pyrobnn.ensembles.fitter import Training
from pyrobnn.ensembles.members import Members
from pyrobnn.laplace import expansion
from pyrobnn.laplace.fitter import Curvature, Information, Laplace
from pyrobnn.likelihoods.augmented import of_one_view
from pyrobnn.models import BNN
from pyrobnn.models.parameters import table
from pyrobnn.posterior.methods.laplace import LaplaceDraws, LaplacePosterior
from pyrobnn.primitives import sites
from pyrobnn.run.fitter import Fit
from pyrobnn.selection.surface import Change, Surface
from pyrobnn.target.feed import Batch

# The most that a log precision moves: in one update of many, and for weights that stay as they are.
_ONLINE_LIMIT, _FINAL_LIMIT = 2.0, 20.0
_SMALLEST_RANGE = 0.01  # at zero the evidence is stationary, by symmetry


@dataclass(frozen=True, repr=False)
class Selection:
    """The result of `learn_prior`, taken at the update that had the highest evidence.

    Printing it shows the evidence and the learned values.

    Attributes:
        model: A `BNN` with the learned prior, the trained weights and any learned invariances,
            which any other inference method can fit. A noise that was unknown is still unknown in
            this model.
        posterior: The Laplace posterior, with the noise held at its learned value. If you save it,
            you can load it with the original model.
        precisions: The prior precision (1 / variance) of each weight tensor, by name. Where the
            entries of a tensor have different precisions, it is their mean.
        noise: The standard deviation of the noise of each output, or None if it was not learned.
        history: The log evidence at each update.
    """

    model: BNN
    posterior: LaplacePosterior
    precisions: dict[str, float]  # of each weight tensor's prior; a mean, where entries differ
    noise: Tensor | None  # each output's standard deviation, if it was learned
    history: list[float]  # the log evidence at each update

    @property
    def log_evidence(self) -> float:
        """The Laplace estimate of log p(targets | inputs) under the learned prior."""
        return self.posterior.log_evidence

    @property
    def prior(self) -> dict[str, Any]:
        """The learned prior of each weight tensor, as a dict to pass to `BNN(net, prior=...)`."""
        return {glob.escape(name): prior for name, prior in self.model.net.priors.items()}

    @property
    def ranges(self) -> dict[str, float]:
        """The learned ranges of an `Invariant` likelihood, by name; empty for other likelihoods."""
        return dict(getattr(self.model.likelihood, "ranges", {}))

    def __repr__(self) -> str:
        rows = {f"precision of {name}": value for name, value in self.precisions.items()}
        noises = [] if self.noise is None else self.noise.flatten().tolist()
        rows |= {f"noise of output {index}": value for index, value in enumerate(noises)}
        rows |= {f"range of {name}": value for name, value in self.ranges.items()}
        lines = ([name, f"{value:.3g}"] for name, value in rows.items())
        return table([["log evidence", f"{self.log_evidence:.1f}"], *lines])


@exclusive
def learn_prior(
    model: BNN,
    *data: Any,
    num_updates: int = 20,
    burn_in: float = 0.25,
    curvature: Curvature = "kfac",
    information: Information = "ggn",
    subset: str | Sequence[str] | None = None,
    compile: CompileMode = "auto",
    **options: Any,
) -> Selection:
    """Choose a model's prior from the training data alone, by maximising the evidence.

    It trains a copy of the model, and at intervals updates the hyperparameters to raise the Laplace
    estimate of the evidence (Immer et al. 2021, 2022). They are the precision of each weight
    tensor's prior, the noise of a `Gaussian` likelihood unless it is fixed, and the ranges of an
    `Invariant` likelihood. The priors keep their means.

    The weights must fit the data by the first update, or the signal is mistaken for noise. For a
    network that is already trained, `num_steps=0` keeps the weights and optimises the precisions at
    once.

    Args:
        model: A `BNN` whose weights have independent Gaussian priors. It is left unchanged.
        *data: The model's arguments, such as `x, y`, or one `DataLoader` that yields each row
            exactly once in a pass.
        num_updates: The number of updates, by default 20. They are evenly spaced over the steps
            after the burn-in.
        burn_in: The fraction of the steps in which only the weights are trained, by default 0.25.
        curvature: Which correlations the Laplace approximation keeps: "kfac" (Kronecker factors,
            the default), "full" or "diagonal".
        information: How the curvature is measured: "ggn" (the generalised Gauss-Newton matrix, the
            default), "sampled" (an estimate of it that suits many classes) or "empirical" (the
            empirical Fisher information). "sampled" cannot be combined with "full" or with an
            `Invariant` likelihood.
        subset: Which weights are random and have their priors learned: "last_layer", or glob
            patterns for their names. None, the default, selects all.
        compile: How the training steps run. "auto", the default, records the step and compiles it
            once the run is long enough to repay that. True compiles at once, "graph" records the
            step but never compiles it, and False runs every step in Pyro.
        **options: The options of `Laplace.fit`, except `checkpoint` and `patience`. They are
            `epochs` or `num_steps` (by default 2,000 steps), `batch_size`, `learning_rate` (0.01),
            `batch_args`, `data_plate`, `progress`, `seed`, `validation` and `callbacks`. Any other
            keyword goes to the model.

    Returns:
        A `Selection`, with the learned values, the posterior and a model that has the new prior.

    Raises:
        TypeError: If `model` is not a `BNN`, or `checkpoint` or `patience` is given.
        ValueError: If a prior is not an independent Gaussian, or `Laplace` does not support the
            model.

    Examples:
        >>> import torch, pyrobnn
        >>> x = torch.randn(30, 2)
        >>> y = x[:, 0] + 0.3 * torch.randn(30)
        >>> model = pyrobnn.BNN(torch.nn.Linear(2, 1))
        >>> options = {"num_steps": 30, "learning_rate": 0.2, "num_updates": 2, "progress": False}
        >>> sorted(pyrobnn.selection.learn_prior(model, x, y, **options).precisions)
        ['bias', 'weight']
    """
    if not isinstance(model, BNN):
        raise TypeError(f"learn_prior needs a pyrobnn.BNN; got {type(model).__name__}.")
    if refused := {"checkpoint", "patience"} & options.keys() - {*keyword_parameters(model)[0]}:
        raise TypeError(
            f"learn_prior keeps its best state by the evidence; it takes no {refused.pop()}."
        )
    learner = _Learner(
        sharing_copy(model), curvature, information=information, subset=subset, compile=compile
    )
    learner.prepare(
        model,
        checks.count("num_updates", num_updates),
        burn_in and checks.fraction("burn_in", burn_in),
    )
    learner.fit(*data, **options)
    return learner.best


class _Scaled(priors.Prior):
    """A Gaussian prior, `factor` times as wide. Any other is left for the fit to refuse."""

    def __init__(self, prior: priors.Prior, factor: Any) -> None:
        self.prior, self.factor = prior, factor

    def distribution(self, parameter: priors.Parameter) -> Any:
        given = self.prior.distribution(parameter)
        base = sites.base_distribution(given)
        if not isinstance(base, torch.distributions.Normal):
            return given
        return dist.Normal(base.loc, base.scale * self.factor)

    def start(self, parameter: priors.Parameter) -> Tensor:
        return self.prior.start(parameter)


class _Gaussian(priors.Prior):
    def __init__(self, loc: Tensor, scale: Tensor) -> None:
        self._loc, self._scale = loc, scale

    def distribution(self, parameter: priors.Parameter) -> Any:
        return dist.Normal(parameter.constant(self._loc), parameter.constant(self._scale))


class _Learner(Laplace):
    model: Any
    best: Selection

    def prepare(self, original: BNN, num_updates: int, burn_in: float) -> None:
        self._name, self._burn_in = "learn_prior", burn_in
        net = self.model.net
        self._original, self._num_updates = original, num_updates
        # Tensors that change in place are inputs of the compiled step.
        self._factors = {n: net.module.get_parameter(n).new_ones(()) for n in net.priors}
        net.priors = {name: _Scaled(p, self._factors[name]) for name, p in net.priors.items()}
        likelihood = of_one_view(self.model.likelihood)
        unknown = likelihood.priors if type(likelihood) is likelihoods.Gaussian else ()
        self._noise_site = next((f"likelihood.{name}" for name in unknown), None)
        self._history: list[float] = []

    @torch.enable_grad()
    def _train(self, fit: Fit, members: Members, steps: int, rate: float) -> None:
        names = [name for name in self._random_sites(members.potential) if name != self._noise_site]
        for name, site in members.potential.structure.latents.items():
            if name in names and name in self._factors and independent_precision(site) is None:
                kind = type(sites.base_distribution(site["fn"])).__name__
                raise ValueError(
                    f"learn_prior needs independent Gaussian priors, and {name!r} has {kind}."
                )
        descent = self._descent(fit, members, names, steps, rate)
        self._hold_noise(descent)
        widths = getattr(self.model.likelihood, "half_widths", None)
        self._ranges_key = None if widths is None else members.frozen.key_of[id(widths)]
        if self._ranges_key:
            self._ranges = members.frozen.tensors[self._ranges_key].clone().requires_grad_()
            self._ascent = torch.optim.Rprop(
                [self._ranges], 0.1, step_sizes=(1e-4, 0.3), maximize=True
            )
        span, count = steps - round(self._burn_in * steps), self._num_updates
        descent.pauses = [steps - span * later // count for later in range(count)]
        descent.tune = lambda step: self._update(descent, names, _ONLINE_LIMIT)  # type: ignore[method-assign]
        fit.attach(descent).run(steps)
        outputs = members.layout.shapes[self._noise_site].numel() if self._noise_site else 1
        for _ in range(count if not steps and (self._ranges_key or outputs > 1) else 1):
            self._update(descent, names, _ONLINE_LIMIT if steps else _FINAL_LIMIT)
        self._result = self.best.posterior

    def _hold_noise(self, descent: Training) -> None:
        """The training loss would fit it to the residuals, with no regard for overfitting."""
        if self._noise_site is None:
            return
        self._gains, plain = torch.ones_like(descent.state.position), descent.gradient
        descent.members.layout.split(self._gains)[self._noise_site].zero_()

        def gradient(positions: Tensor, buffers: Sequence[Tensor], batch: Batch) -> Any:
            losses, slope, *buffers = plain(positions, buffers, batch)
            return losses, slope * self._gains, *buffers

        descent.gradient = gradient

    def _update(self, descent: Training, names: Sequence[str], limit: float) -> None:
        weights = [name for name in names if name in self._factors]
        is_empirical = self.information == "empirical"
        surface = Surface(self._measure(descent, names), weights, self._noise_site, is_empirical)
        change = surface.best(limit)
        if self._ranges_key:
            live = self._measure(descent, names, {self._ranges_key: self._ranges})
            self._ranges.grad = surface.slope(change, live, self._ranges)
        for name, log_factor in zip(weights, change.precisions.tolist(), strict=True):
            self._factors[name].mul_(math.exp(-log_factor / 2))
        if self._noise_site:
            descent.state = descent.state._replace(position=descent.state.position.clone())
            free = descent.members.layout.split(descent.state.position)[self._noise_site]
            power = 1 if self._noise_site.endswith("scale") else -2
            free += power * change.noise.reshape(free.shape).to(free)
            # Adam would take a thousand steps to forget the old size of the gradients.
            self._gains /= float((-2 * change.noise).exp().mean())
        if len(change.noise) > 1:  # one gain cannot follow several noises
            surface = Surface(
                self._measure(descent, names), weights, self._noise_site, is_empirical
            )
            change = Change(*map(torch.zeros_like, change))
        self._history.append(float(surface.log_evidence(change)))
        if self._history[-1] >= max(self._history):
            self.best = self._selection(descent, surface, change)
        if self._ranges_key:
            self._move_ranges(descent.members.frozen.tensors[self._ranges_key])

    @torch.no_grad()
    def _move_ranges(self, in_use: Tensor) -> None:
        self._ascent.step()
        most = [math.pi if name == "rotation" else math.inf for name in self.model.likelihood.names]
        self._ranges.clamp_(min=_SMALLEST_RANGE).clamp_(max=in_use.new_tensor(most))
        in_use.copy_(self._ranges)

    def _selection(self, descent: Training, surface: Surface, change: Change) -> Selection:
        members, precisions = descent.members, surface.priors(change)
        values = {n: v[0] for n, v in descent.values().items()}
        constants = {n: values[n] for n in members.potential.layout.shapes if n not in precisions}
        source = LaplaceDraws(
            surface.precision.gaussian(precisions, surface.gain(change)), constants, True
        )
        settings = self._settings(members, self._history[-1])
        contents = expansion.contents(descent, source, surface.sums, settings)
        model = sharing_copy(self._original)
        reached = contents.state.modules[0].tensors | {
            f"net.module.{n}": values[n] for n in self._factors
        }
        shared = shared_in(model)
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if name not in shared:
                tensor.detach().copy_(reached[name])
        for name in precisions.keys() & self._factors.keys():
            model.net.priors[name] = self._learned(name, surface, precisions[name])
        noise = values[self._noise_site].clone() if self._noise_site else None
        if noise is not None and str(self._noise_site).endswith("precision"):
            noise = noise.rsqrt()
        means = {n: float(value.mean()) for n, value in precisions.items() if n in self._factors}
        return Selection(model, LaplacePosterior(model, contents), means, noise, self._history)

    def _learned(self, name: str, surface: Surface, precision: Tensor) -> priors.Prior:
        normal = sites.base_distribution(surface.measure.sites[name]["fn"])
        if not normal.loc.any() and not precision.dim():
            return priors.Normal(float(precision.rsqrt()))
        return _Gaussian(normal.loc.detach().clone(), precision.rsqrt())
