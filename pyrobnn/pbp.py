"""Probabilistic backpropagation (Hernández-Lobato and Adams 2015).

Each weight is N(m, v), and the noise's precision is Gamma(a, b). Means and variances pass through
the network to give Z, the density of one row's target, and matching moments gives

    m ← m + v ∂log Z/∂m,    v ← v - v² ((∂log Z/∂m)² - 2 ∂log Z/∂v).

Each pass counts the rows again, so the variances keep shrinking. It is no exact posterior.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch import distributions as dist

from pyrobnn.core import checks
from pyrobnn.core.calls import ABSENT, Call
from pyrobnn.core.snapshot import Names
from pyrobnn.core.threads import exclusive
from pyrobnn.engine.backends import Tensors
from pyrobnn.engine.program import CompileMode, Program
from pyrobnn.engine.states import States
from pyrobnn.errors import NonFiniteError
from pyrobnn.likelihoods import Gaussian
from pyrobnn.models import BNN
from pyrobnn.posterior import Posterior
from pyrobnn.posterior.sources import GaussianDraws
from pyrobnn.posterior.storage import Contents
from pyrobnn.primitives.sites import base_distribution
from pyrobnn.run.driver import held_out_loss
from pyrobnn.run.fitter import Fitter
from pyrobnn.run.method import Block, PureMethod, block_length
from pyrobnn.run.options import Callback, PathLike, separated
from pyrobnn.target import loaders
from pyrobnn.target.potential import Batching, Potential

_SHAPE = _RATE = 6.0  # of the paper's Gamma priors


class PBP(Fitter):
    """Fits a regression network one row at a time, with no learning rate to choose.

    This is probabilistic backpropagation (Hernández-Lobato and Adams 2015). Every weight is an
    independent Gaussian, whose mean and variance are updated after each row. Each pass counts the
    rows again, so the weights become overconfident as the passes add up. Standardise the inputs and
    the targets. The steps run in float64 on the CPU, wherever the network is.

    Args:
        model: A `BNN` of `Linear` and `ReLU` layers in sequence, with every weight random and a
            `Gaussian` likelihood. If it has the default prior or the default noise, PBP uses the
            paper's instead and infers their precisions. A Gaussian prior with independent entries,
            a fixed noise or a Gamma prior on the precision of the noise is used as given.
        compile: How the steps run. `False` runs them in Python, `"graph"` replays their recorded
            tensor operations, and `True` builds native code. `"auto"` (the default) chooses by the
            length of the run.

    Raises:
        TypeError: If `model` is not a `BNN` with a `Gaussian` likelihood.
        ValueError: If the network has other layers, or forward hooks.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.randn(20, 3), torch.randn(20)
        >>> model = pyrobnn.BNN(pyrobnn.models.MLP(3, [4], 1))
        >>> posterior = pyrobnn.PBP(model).fit(x, y, epochs=1, progress=False)
        >>> posterior.predict(x[:2], num_samples=10).mean.shape
        torch.Size([2])
    """

    def __init__(self, model: BNN, *, compile: CompileMode = "auto") -> None:
        super().__init__(model, compile)
        if not isinstance(model, BNN) or type(model.likelihood) is not Gaussian:
            raise TypeError("PBP needs a pyrobnn.BNN with a likelihoods.Gaussian.")
        self._layers = list(_layers_of(model.net.module))

    @exclusive
    def fit(
        self,
        *data: Any,
        epochs: int = 40,
        validation: Sequence[Any] | None = None,
        patience: int | None = None,
        callbacks: Iterable[Callback] = (),
        progress: bool = True,
        seed: int | None = None,
        checkpoint: PathLike | None = None,
        checkpoint_seconds: float = 30.0,
        compile: CompileMode = ABSENT,
        **kwargs: Any,
    ) -> Posterior:
        """Fit the network by shuffled passes over the rows.

        Each call starts anew, unless `checkpoint` holds a run. Afterwards `history` has one loss
        for each pass.

        Args:
            *data: The inputs, of shape (rows, inputs), and the targets, of shape (rows,) or (rows,
                outputs). Or one `DataLoader` that yields each row exactly once; its rows are read
                into memory.
            epochs: The number of passes over the rows, by default 40.
            validation: A tuple of held-out inputs and targets, or a `DataLoader`. After each pass,
                minus the mean log predictive density of its rows is recorded. None means no
                validation.
            patience: Stop after this many passes without a lower validation loss (or training loss,
                if there is no validation), and return to the best state. With None, the run does
                not stop early.
            callbacks: Functions that get the `History` after every pass. One that returns `True`
                stops the run. By default there are none.
            progress: Whether to show a progress bar, as it does by default.
            seed: A seed that makes the run repeatable and leaves the global random state unchanged.
                None uses the global random state.
            checkpoint: A folder to which the run is saved. If it holds a run, that run resumes.
                With None, nothing is saved.
            checkpoint_seconds: The time between two saves, by default 30 seconds. The end of a run
                is always saved.
            compile: `"auto"`, `"graph"`, `True` or `False`. If given, it replaces the constructor's
                `compile` for this fit.
            **kwargs: The model's arguments by name, such as `y=`. `sample_weight` is not supported.

        Returns:
            The fitted `Posterior`.

        Raises:
            NonFiniteError: If the density of a row is NaN or infinite.
            ValueError: If the prior, the noise or the data are of a kind that PBP does not support,
                or if `checkpoint` holds a different run.
        """
        options, kwargs = separated(self, self.model, kwargs, compile=compile)
        options.update(validation=validation, patience=patience, callbacks=callbacks, seed=seed)
        options.update(checkpoint=checkpoint, checkpoint_seconds=checkpoint_seconds)
        with self._fitting(options | {"progress": progress}) as fit:
            call, batching = Call.of(self.model, data, kwargs), Batching(None).always()
            potential = Potential(self.model, call, "PBP", batching, fit.model_state)
            start = potential.layout.unconstrain(potential.structure.starts())
            fit.start(potential, lambda: potential.layout.flatten(start)[None])
            method = _Propagation(potential, self._layers, *_rows(potential), fit.options.compile)
            fit.attach(method).run(method.steps_for(checks.count("epochs", epochs)))
        return self.posterior()

    @exclusive
    def posterior(self) -> Posterior:
        """Return the posterior of the last fit.

        The weights are independent Gaussians. An inferred noise is log-normal, and its variance has
        the same mean as in the paper: b / (a - 1), for the fitted Gamma(a, b) distribution of its
        precision.

        Returns:
            A `Posterior`, which predicts and can be saved.

        Raises:
            ValueError: If `fit` has not been called.
        """
        method = self._driver().method
        assert isinstance(method, _Propagation)
        return method.posterior()


class Beliefs(NamedTuple):
    mean: Tensor  # of all weights, in units of their prior
    variance: Tensor
    shape: Tensor  # of each output's noise precision
    rate: Tensor
    loss: Tensor  # -log Z, summed over this pass


class _Propagation(PureMethod[Beliefs]):
    saved: Names = ("_order", "_factors", "_prior_gamma")
    name = "PBP"

    def __init__(
        self,
        potential: Potential,
        layers: list[str | None],
        x: Tensor,
        y: Tensor,
        compile: CompileMode,
    ) -> None:
        self._potential, self._layers, self._x, self._y = potential, layers, x, y
        self.program = Program(self.name, [], compile, blocks_handlers=True)
        self._model = cast(BNN, potential.frozen.model)
        self._layout = potential.layout.only(potential.structure.weights)
        self._loc, self._unit, widths = map(self._layout.flatten, self._prior())
        self._fixed_noise, shape, rate = self._noise()
        # Hidden units that began alike would stay alike.
        mean = (None in layers) * torch.randn_like(widths) / widths.sqrt()
        variance = _RATE / (_SHAPE - 1) if self._model._has_default_prior else 1.0
        self.state = Beliefs(mean, torch.full_like(mean, variance), shape, rate, mean.new_zeros(()))
        # The prior's factor for each weight: a Gaussian's precision, and its part of the Gamma.
        self._factors = mean.new_tensor([1 / variance, 0, 0]).repeat(len(mean), 1)
        self._prior_gamma, self._order = [_SHAPE, _RATE], torch.randperm(len(x), device="cpu")

    def steps_for(self, losses: int) -> int:
        return losses * len(self._x)

    def inputs(self, first: int, most: int) -> tuple[int, Iterable[Tensors]]:
        count = min(most, block_length(len(self.state.mean)))
        rows = self._order[first % len(self._x) :][:count]
        return len(rows), States(columns=[self._x[rows], self._y[rows]])

    def apply(self, state: Beliefs, *inputs: Tensor) -> Beliefs:
        (x, y), shape, rate = inputs, state.shape, state.rate
        with torch.enable_grad():
            mean, variance = (t.detach().requires_grad_() for t in (state.mean, state.variance))
            output, spread = self._forward(x, mean, variance)
            total = spread + (
                rate / (shape - 1) if self._fixed_noise is None else self._fixed_noise
            )
            log_z = -((y - output).square() / total + (2 * math.pi * total).log()).sum() / 2
            by_mean, by_variance = torch.autograd.grad(log_z, (mean, variance))
        mean = state.mean + state.variance * by_mean
        variance = state.variance - state.variance.square() * (by_mean.square() - 2 * by_variance)
        is_proper = (variance > 1e-100) & (mean + variance).isfinite()
        shape, rate = matched_gamma(shape, rate, (y - output).detach(), spread.detach())
        is_gamma = (shape > 1) & (rate > 0) & (shape + rate).isfinite()
        return Beliefs(
            mean.where(is_proper, state.mean),
            variance.where(is_proper, state.variance),
            shape.where(is_gamma, state.shape),
            rate.where(is_gamma, state.rate),
            state.loss - log_z.detach(),
        )

    def _forward(self, x: Tensor, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the variance of the outputs."""
        means = self._layout.split(self._loc + self._unit * mean)
        variances = self._layout.split(self._unit.square() * variance)
        spread = torch.zeros_like(x)
        for layer in self._layers:
            if layer is None:
                x, spread = relu_moments(x, spread)
                continue
            m, v, bias = means[f"{layer}weight"], variances[f"{layer}weight"], f"{layer}bias"
            spread = (v * (spread + x * x) + m * m * spread).sum(1) + variances.get(bias, 0)
            x = (m * x).sum(1) + means.get(bias, 0)
        return x, spread

    def observe(self, first: int, states: States[Beliefs]) -> Block:
        if self.steps_taken % len(self._x):
            return Block()
        loss, self._order = float(self.state.loss), torch.randperm(len(self._x), device="cpu")
        self.state = self.state._replace(loss=torch.zeros_like(self.state.loss))
        if self._model._has_default_prior:
            self._refine_prior()
        return Block([loss])

    def _refine_prior(self) -> None:
        """Expectation propagation for the precision that all weights share, a weight at a time."""
        (shape, rate), factors = self._prior_gamma, self._factors.tolist()
        beliefs = torch.stack([self.state.mean, self.state.variance], 1).tolist()
        for belief, factor in zip(beliefs, factors, strict=True):
            (m, v), a, b = belief, shape - factor[1], rate - factor[2]
            precision = 1 / v - factor[0]  # this, a and b are those of the cavity
            if precision <= 1e-6 or a <= 1 or b <= 0:
                continue
            with suppress(ArithmeticError):  # a weight so far out that its density underflows
                shape, rate = matched_gamma(a, b, m / v / precision, 1 / precision)
                factor[:] = (a - 1) / b, shape - a, rate - b
                belief[:] = m / v / (precision + factor[0]), 1 / (precision + factor[0])
        self._prior_gamma, self._factors = [shape, rate], self._factors.new_tensor(factors)
        mean, variance = self._factors.new_tensor(beliefs).T.contiguous()
        self.state = self.state._replace(mean=mean, variance=variance)

    def checked(self, state: Beliefs) -> Tensors:
        return [state.loss]

    def failure(self, state: Beliefs, inputs: Tensors) -> NonFiniteError:
        row = int(self._order[self.steps_taken % len(self._x)])
        message = f"PBP failed at step {self.steps_taken}: row {row} has a non-finite density."
        return NonFiniteError(f"{message} Standardise the data.", self.steps_taken, "y")

    def learned(self) -> dict[str, Tensor]:
        return self.state._asdict()

    def held_out_loss(self, validation: Sequence[Any]) -> float:
        return held_out_loss(self.posterior, validation)

    @exclusive
    def posterior(self) -> Posterior:
        state, potential, layout = self.state, self._potential, self._potential.layout
        locs = self._layout.split(self._loc + self._unit * state.mean)
        scales = self._layout.split(self._unit * state.variance.sqrt())
        width = state.shape.polygamma(1)  # the variance of the log precision
        centre = (state.rate / (state.shape - 1)).log() - width / 2
        for name in layout.shapes.keys() - locs.keys():
            power = 0.5 if name.endswith("scale") else -1.0
            locs[name] = (power * centre).reshape(layout.shapes[name])
            scales[name] = (abs(power) * width.sqrt()).reshape(layout.shapes[name])
        like = self._model.net.tensor_format
        loc, scale = (
            layout.flatten(part).to(like.dtype).to(like.device) for part in (locs, scales)
        )
        source, held = GaussianDraws(layout, loc, scale, None), potential.frozen.state
        outline = potential.structure.outline
        return Posterior(self._model, Contents.of(self._model, outline, held, source, "pbp"))

    def _prior(self) -> tuple[dict[str, Tensor], ...]:
        """Each weight's prior mean and unit, and the number of its layer's inputs, a bias's too."""
        latents, locs, units, widths = self._potential.structure.latents, {}, {}, {}
        has_hyperprior = any(
            n not in self._layout.shapes and "likelihood." not in n for n in latents
        )
        for name, _ in self._model.net.module.named_parameters(remove_duplicate=False):
            prior = base_distribution(latents[name]["fn"]) if name in latents else None
            if not isinstance(prior, dist.Normal) or has_hyperprior:
                raise ValueError(
                    f"PBP needs an independent Gaussian prior of its own for {name!r}: leave out "
                    "only=, tied weights and hierarchical priors."
                )
            layer, ones = (
                name.removesuffix("weight").removesuffix("bias"),
                _on_cpu(torch.ones(self._layout.shapes[name])),
            )
            widths[name] = ones * (latents[f"{layer}weight"]["value"].shape[1] + 1)
            locs[name], units[name] = (ones * _on_cpu(t) for t in (prior.loc, prior.scale))
            units[name] = widths[name].rsqrt() if self._model._has_default_prior else units[name]
        return locs, units, widths

    def _noise(self) -> tuple[Tensor | None, Tensor, Tensor]:
        """Each output's variance if it is fixed, and the shape and the rate of its precision."""
        ones, priors = torch.ones_like(self._y[0]), cast(Gaussian, self._model.likelihood).priors
        if not priors:
            scale = base_distribution(self._potential.structure.observed["y"]["fn"]).scale[0]
            return ones * _on_cpu(scale).square(), _SHAPE * ones, _RATE * ones
        if priors == {"scale": None}:
            return None, _SHAPE * ones, _RATE * ones
        prior = priors.get("precision")
        if not isinstance(prior, dist.Gamma) or (prior.concentration <= 1).any():
            raise ValueError(
                "PBP needs the default noise, a fixed one, or Gaussian(precision=Gamma(a, b)) with "
                "a above 1."
            )
        return None, ones * _on_cpu(prior.concentration), ones * _on_cpu(prior.rate)


def relu_moments(mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    deviation = variance.clamp(min=1e-60).sqrt()
    score = mean / deviation
    active = torch.erfc(-score / math.sqrt(2)) / 2
    first = mean * active + deviation * (-score * score / 2).exp() / math.sqrt(2 * math.pi)
    return first, (variance * active + (mean - first) * first).clamp(min=0)


def matched_gamma(shape: Any, rate: Any, residual: Any, variance: Any) -> tuple[Any, Any]:
    """The Gamma of a precision, after a residual with this much other variance. Floats work too."""
    v0, v1, v2 = (variance + rate / (shape - 1 + k) for k in range(3))
    z1_by_z0, z2_by_z1 = (
        (old / new) ** 0.5 * math.e ** (residual**2 * (1 / old - 1 / new) / 2)
        for old, new in ((v0, v1), (v1, v2))
    )
    mean = z1_by_z0 * shape / rate
    new_rate = 1 / (z2_by_z1 * (shape + 1) / rate - mean)
    return mean * new_rate, new_rate


def _on_cpu(tensor: Tensor) -> Tensor:
    """One row at a time gains nothing from an accelerator, and a Gamma's update needs float64."""
    return tensor.detach().cpu().double()


def _layers_of(module: nn.Module, prefix: str = "") -> Iterator[str | None]:
    """The prefix of each linear layer's sites, and `None` for each ReLU."""
    if module._forward_hooks or module._forward_pre_hooks:
        raise ValueError(f"PBP cannot follow the hooks of a {type(module).__name__}.")
    if type(module).forward is nn.Sequential.forward:
        for name, child in module._modules.items():
            yield from () if child is None else _layers_of(child, f"{prefix}{name}.")
    elif type(module) in (nn.Linear, nn.ReLU):
        yield prefix if isinstance(module, nn.Linear) else None
    elif type(module) is not nn.Identity:
        raise ValueError(
            f"PBP needs Linear and ReLU layers in an nn.Sequential; got {type(module).__name__}."
        )


def _rows(potential: Potential) -> tuple[Tensor, Tensor]:
    feed, loader = potential.feed, getattr(potential.feed, "loader", None)
    assert feed is not None
    if loader is not None and not loaders.gives_each_row_once(loader):
        raise ValueError(
            "PBP needs each row once: use a DataLoader without drop_last or replacement."
        )
    with loaders.trial_pass([] if loader is None else loaders.own_generators(loader)):
        parts = [dict(feed.call(batch).items()) for batch in feed.one_pass()]
    is_plain = parts[0].get("sample_weight") is None and potential.frozen.model.ignore is None  # type: ignore[attr-defined]
    if not is_plain or getattr(parts[0]["x"], "ndim", 0) != 2:
        raise ValueError("PBP needs x of shape (rows, inputs), and no weighted or ignored targets.")
    x, y = (torch.cat([_on_cpu(part[name]) for part in parts]) for name in "xy")
    return x, y.reshape(len(y), -1)
