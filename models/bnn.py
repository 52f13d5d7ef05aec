"""A network, a prior and a likelihood as one Pyro model."""

import copy
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.nn import PyroModule
from torch import Tensor, nn

from pyrobnn import likelihoods
from pyrobnn.core import checks, data
from pyrobnn.core.devices import moved
from pyrobnn.likelihoods.augmented import of_one_view
from pyrobnn.likelihoods.base import Likelihood, as_likelihood
from pyrobnn.likelihoods.heteroscedastic import Heteroscedastic
from pyrobnn.models import channels, targets
from pyrobnn.models.bayesian_net import BayesianNet
from pyrobnn.models.data_scale import warn_of_unusual_scale
from pyrobnn.models.ending import Ending
from pyrobnn.models.output_reading import ReadsOutput
from pyrobnn.models.parameters import Row, Summary
from pyrobnn.models.sngp import SNGP
from pyrobnn.models.transformer import Transformer, rows_plate
from pyrobnn.primitives import sites
from pyrobnn.primitives.observations import HOW_TO_LEAVE_OUT
from pyrobnn.primitives.ownership import owned_param, take_loaded
from pyrobnn.priors.assignment import PriorLike

_BATCH_KEYS = {"y": "y", "label": "y", "labels": "y", "sample_weight": "sample_weight"}


class BNN(ReadsOutput, PyroModule):
    """A Bayesian neural network: a torch network, a prior and a likelihood as one Pyro model.

    Call it as `model(x, y=None, sample_weight=None)`, or pass it to an inference method. Each
    random parameter is one site (a named random variable), named as in `net.named_parameters()`.
    The targets are the observed site "y", in the plate "data".

    Args:
        net: Any `torch.nn.Module` that returns one tensor, or an object with `logits`, whose first
            axis counts the rows. The model works on a copy, so `net` is left unchanged.
        prior: The prior of the random parameters. It is an object from `pyrobnn.priors`, a Pyro
            distribution, a function from a `priors.Parameter` to a distribution, or a dict from
            glob patterns to any of these. `None` means `priors.Normal()`, which also applies to
            parameters that no pattern matches.
        likelihood: An object from `pyrobnn.likelihoods`, or a function from the network's output
            to a Pyro distribution. It is copied too. `None` means `likelihoods.Gaussian()`.
        num_data: The number of rows in the training set, for when you call the model on batches.
            With `None`, each call counts as the whole data set. `SVI.fit` and `SGLD` scale the
            likelihood to the data that they are given, and warn if `num_data` differs.
        only: A glob pattern, or several, for the parameters that are random; `[]` makes none
            random. `None` selects all that require a gradient, or in an `SNGP` just `head.weight`.
            The others are learned without a prior, or stay frozen if they require no gradient.
        ignore: The value that marks a missing target, such as -100 or `float("nan")`. Entries of
            `y` with this value are left out of the likelihood. With `None`, no entry is.
        class_weights: A weight for each class, of shape (classes,), with the meaning of `weight`
            in torch's `cross_entropy`. For `Bernoulli` it has two entries, for the labels 0 and 1.
            With `None`, all classes count equally.
        channel_axis: The axis that holds the classes or outputs when the network's output has
            three or more axes: 1, as in torch's images, or -1. With `None`, it is 1 if the last
            layer is a convolution, and -1 if that layer is dense or the likelihood is your own.
        share_frozen: Whether to read the frozen parameters from `net` instead of copying them.
            Saved files then hold only their checksums. `None` shares them if `net` has adapters
            of the `peft` package.

    Attributes:
        net: The `BayesianNet` that samples the weights. `net.module` is the copy of the network.
        likelihood: The model's copy of the likelihood.

    Raises:
        TypeError: If `net` is not a plain `torch.nn.Module`, or if `prior`, `likelihood` or
            `ignore` is of the wrong type.
        ValueError: If a pattern matches no parameter, a parameter is lazy or not finite, all
            parameters are frozen and `only` is `None`, or an option has an invalid value.

    Examples:
        >>> import torch, pyrobnn
        >>> model = pyrobnn.BNN(torch.nn.Linear(3, 1))
        >>> x, y = torch.randn(20, 3), torch.randn(20)
        >>> guide = pyrobnn.guides.AutoMeanField(model)
        >>> history = pyrobnn.SVI(model, guide).fit(x, y, num_steps=5, progress=False)
        >>> guide.posterior().predict(x[:4], num_samples=10).mean.shape
        torch.Size([4])
    """

    observed_sites = ("y",)
    # For a model that an earlier release has pickled.
    ignore: float | None = None
    class_weights: Tensor | None = None

    def __init__(
        self,
        net: nn.Module,
        prior: PriorLike = None,
        likelihood: Likelihood | Callable[[Tensor], Any] | None = None,
        *,
        num_data: int | None = None,
        only: str | Iterable[str] | None = None,
        ignore: float | None = None,
        class_weights: Any = None,
        channel_axis: int | None = None,
        share_frozen: bool | None = None,
    ) -> None:
        super().__init__()
        if isinstance(ignore, bool) or not isinstance(ignore, Real | None):
            raise TypeError(
                f"ignore must be a number, such as -100 or float('nan'); got {ignore!r}."
            )
        self.ignore, self.takes_output_as_is = ignore, False
        self.channel_axis = checks.one_of("channel_axis", channel_axis, (None, 1, -1))
        if class_weights is not None:
            self.class_weights = targets.checked_class_weights(class_weights)
        self.net = BayesianNet(net, prior, only=only, share_frozen=share_frozen)
        given = likelihoods.Gaussian() if likelihood is None else as_likelihood(likelihood)
        self._modules["likelihood"] = copy.deepcopy(given)
        last = self.net.module
        while isinstance(last, nn.Sequential) and len(last):
            last = last[-1]
        if isinstance(last, SNGP):
            _match_noise_head(last, self.likelihood)
        self.num_data = None if num_data is None else checks.count("num_data", num_data)
        self._has_default_prior = prior is None
        self._has_checked_scale = False
        layers = self.net.module.modules()
        self._has_random_attention = any(isinstance(m, Transformer) and m.attention for m in layers)
        if self._has_random_attention and isinstance(given, likelihoods.Augmented):
            raise ValueError("Random attention belongs to a row, so it cannot have several views.")

    @property
    def likelihood(self) -> Likelihood:
        likelihood = self._modules["likelihood"]
        assert isinstance(likelihood, Likelihood)
        return likelihood

    def summary(self) -> Summary:
        """List the parameters of the network and of the likelihood, with the role of each.

        Returns:
            A tuple of rows that prints as a table. Each row has a `name`, a `shape`, a `role`
            ("random", "learned" or "frozen") and a `prior`. An unknown of the likelihood is
            listed with the shape (), although it has an entry for each output.
        """
        latents = self.likelihood.latents(torch.zeros(()))
        return Summary(
            [
                *self.net.summary(),
                *(Row(f"likelihood.{n}", (), "random", repr(d)) for n, d in latents.items()),
                *(
                    Row(n, tuple(p.shape), "learned" if p.requires_grad else "frozen", "")
                    for n, p in self.likelihood.named_parameters("likelihood")
                ),
            ]
        )

    def forward(self, x: Any, y: Any = None, sample_weight: Any = None) -> Tensor:
        """Sample the weights, run the network, and observe or sample the targets.

        Args:
            x: The inputs, of shape (rows, ...), as a tensor, a NumPy array or a pandas table. For
                a network with several inputs, pass a tuple of them or a dict of keyword inputs.
            y: The targets, with one row for each row of `x`. A single target may have the shape
                (rows,) or (rows, 1). With `None`, the targets are sampled.
            sample_weight: A non-negative weight for each row, of shape (rows,). A row of weight 2
                counts as two rows. With `None`, every row counts once.

        Returns:
            The value of the site "y": the targets if they were given, and otherwise a draw.

        Raises:
            ValueError: If the data are empty, not finite or of mismatched shapes, if a target is
                impossible under the likelihood, or if there are more rows than `num_data`.
            TypeError: If the network does not return one tensor, or the likelihood does not
                return a Pyro distribution.
        """
        tensor_format = self.net.tensor_format
        x = (tensor_format.tensor if data.is_nested_numbers(x) else tensor_format.convert)(x, "x")
        y = None if y is None else tensor_format.tensor(y, "y")
        rows = self._check(x, y)
        plate = self._plate(rows, y) if self._has_random_attention else None
        ending = self._new_ending()
        with checks.assigned(rows_plate, plate):
            output, draws, is_first = self._output_of_views(x, y, rows, ending)
        for net in self.net.sngps.values():  # one that is wrapped shows by its width
            if net.output_width == output.shape[-1]:
                _match_noise_head(net, self.likelihood)
        distribution, draw_dims = self._distribution(output, len(draws))
        if is_first:
            dims = output.dim() - len(draws) - isinstance(self.likelihood, likelihoods.Augmented)
            distribution = channels.moved_first(distribution, draw_dims, dims)
        if y is not None:
            weights = (
                None
                if sample_weight is None
                else tensor_format.tensor(sample_weight, "sample_weight")
            )
            distribution, y = targets.observation(
                self.likelihood,
                distribution,
                y,
                output,
                draw_dims=draw_dims,
                channels_first=is_first,
                ignore=self.ignore,
                class_weights=self.class_weights,
                row_weights=weights,
            )
        distribution = distribution.to_event(len(distribution.batch_shape) - draw_dims - 1)
        with plate or self._plate(rows, y):
            return pyro.sample("y", distribution, obs=y)

    def arguments_of(self, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        """In a flat batch, as Hugging Face's are, all but the labels are the network's keywords."""
        if "x" in batch:
            return batch
        own = {ours: batch[key] for key, ours in _BATCH_KEYS.items() if key in batch}
        return {"x": {key: value for key, value in batch.items() if key not in _BATCH_KEYS}, **own}

    def take_loaded(self) -> None:
        take_loaded(self, lambda: dict(self.likelihood.named_parameters("likelihood")))

    def check_inputs(self, x: Any) -> None:
        """What only the network can check, for methods that then run it without checks."""
        net = self.net.module
        if isinstance(net, Transformer) and not isinstance(self.likelihood, likelihoods.Augmented):
            args, keywords = _as_arguments(x)
            net.checked_mask(*args, **keywords)

    def _plate(self, rows: int, y: Tensor | None) -> Any:
        if y is None or self.num_data in (None, rows):
            return pyro.plate(sites.DATA_PLATE, rows, dim=-1)
        subsample = torch.arange(rows, device=y.device)
        return pyro.plate(sites.DATA_PLATE, self.num_data, subsample=subsample, dim=-1)

    def _check(self, x: Any, y: Tensor | None) -> int:
        data.check_values(x, "x")
        rows = data.count_rows(x, "x")
        if y is None:
            return rows
        if y.dim() == 0 or len(y) != rows:
            raise ValueError(
                f"x has {rows} rows, but y has shape {tuple(y.shape)}; their lengths must match."
            )
        if self.ignore is not None:
            y = y.masked_fill(targets.is_ignored(y, self.ignore), 0)
        if of_one_view(self.likelihood).takes_infinite_targets:
            y = y.masked_fill(y.isinf(), 0)
        try:
            data.check_values(y, "y")
        except data.NonFiniteDataError as error:
            error.args = (f"{error} {HOW_TO_LEAVE_OUT}",)
            raise
        if checks.are_immediate():
            if self.num_data is not None and rows > self.num_data:
                raise ValueError(
                    f"The batch has {rows} rows, more than num_data={self.num_data}, which must "
                    "be the number of rows in the whole training set."
                )
            if not self._has_checked_scale:
                self._has_checked_scale = True
                warn_of_unusual_scale(x, y, self.likelihood, self._has_default_prior)
        return rows

    def _output_of_views(
        self, x: Any, y: Tensor | None, rows: int, ending: Ending
    ) -> tuple[Tensor, torch.Size, bool]:
        """An augmented likelihood gets an axis of views, before that of the outputs."""
        if not isinstance(self.likelihood, likelihoods.Augmented):
            return self._output(x, y, rows, ending)
        x, views = self.likelihood.inputs(x)
        try:
            output, draws, is_first = self._output(x, y, rows * views, ending)
        except RuntimeError as error:
            error.args = (f"{error}\nAugmented made it from {rows} rows of {views} views each.",)
            raise
        by_view = output.unflatten(len(draws), (rows, views)).movedim(len(draws) + 1, -2)
        return by_view, draws, is_first

    def _output(
        self, x: Any, y: Tensor | None, rows: int, ending: Ending
    ) -> tuple[Tensor, torch.Size, bool]:
        """The output as (draws..., rows, ..., outputs), and whether its channels had been first."""
        try:
            output, draws = self.net.output_and_draws(*_as_arguments(x), ending)
        except (RuntimeError, IndexError) as error:
            given = [f"{n}: {tuple(t.shape)} {t.dtype}" for n, t in data.named_tensors(x, "x")]
            error.args = (f"{error}\nThe network's input had shape {'; '.join(given)}.",)
            raise
        output = getattr(output, "logits", output)
        if not isinstance(output, Tensor):
            raise TypeError(
                f"The network returned a {type(output).__name__}; BNN needs one tensor. Wrap the "
                "network in a module that picks it out."
            )
        if rows == 1 and output.shape[len(draws) :][:1] != (1,):  # after a bare `squeeze()`
            output = output.unsqueeze(len(draws))
        shape = tuple(output.shape[len(draws) :])
        if shape[:1] != (rows,):
            raise ValueError(
                f"x has {rows} rows, but the network's output has shape {shape}; it needs one row "
                "for each."
            )
        output, is_first = self._with_channels_last(output, len(draws), y, ending)
        return output, draws, is_first

    def _distribution(self, output: Tensor, draw_dims: int) -> tuple[Any, int]:
        """The targets' distribution, and the number of its axes before the rows."""
        self.take_loaded()
        for name, parameter in self.likelihood.named_parameters("likelihood"):
            owned_param(self, name, parameter)
        outputs = self.likelihood.num_targets(output.shape[-1])
        data_dims = output.dim() - draw_dims
        shape = (outputs,) if outputs > 1 else ()
        starts, latents = self.likelihood.starts(), {}
        for name, prior in self.likelihood.latents(output.new_zeros(())).items():
            infer = (
                {
                    sites.START: torch.as_tensor(
                        starts[name], dtype=output.dtype, device=output.device
                    ).expand(shape)
                }
                if name in starts
                else {}
            )
            prior = _per_output(moved(prior, output.device, output.dtype), shape)
            value, _ = sites.sample_global(f"likelihood.{name}", prior, infer)
            draws = sites.draw_shape(value, len(shape))
            latents[name] = value.reshape(*draws, *[1] * (data_dims - 1), outputs).to(output)
            draw_dims = max(draw_dims, len(draws))
        distribution: Any = self.likelihood.distribution(output, **latents)
        if not isinstance(distribution, dist.torch_distribution.TorchDistributionMixin):
            raise TypeError(
                f"The likelihood gave {distribution!r}; it must give a distribution from "
                "pyro.distributions."
            )
        batch = distribution.batch_shape
        if batch[draw_dims : draw_dims + 1] != (output.shape[-data_dims],):
            raise ValueError(
                f"The likelihood's distribution has batch shape {tuple(batch)} for an output of "
                f"shape {tuple(output.shape)}; it needs one entry for each row."
            )
        return distribution, draw_dims


def _as_arguments(x: Any) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
    if isinstance(x, Mapping):
        return (), x
    return (tuple(x) if isinstance(x, tuple | list) else (x,)), {}


def _match_noise_head(net: SNGP, likelihood: Likelihood) -> None:
    """Tell a heteroscedastic likelihood how a final `SNGP` lays out its output."""
    likelihood = of_one_view(likelihood)
    if isinstance(likelihood, Heteroscedastic):
        if likelihood.num_outputs not in (None, net.num_outputs):
            raise ValueError(
                f"The likelihood has num_outputs={likelihood.num_outputs}, and the SNGP "
                f"{net.num_outputs}."
            )
        likelihood.num_outputs = net.num_outputs
    elif net.noise_rank and type(likelihood) in vars(likelihoods).values():
        raise ValueError(
            f"An SNGP with noise_rank={net.noise_rank} also gives noise levels, which "
            f"{type(likelihood).__name__} would take for targets. Use HeteroscedasticCategorical "
            "or HeteroscedasticGaussian, or noise_rank=0."
        )


def _per_output(prior: Any, shape: tuple[int, ...]) -> Any:
    if isinstance(prior, torch.distributions.Independent):
        prior = prior.base_dist
    if prior.batch_shape + prior.event_shape not in ((), shape, (1,) * len(shape)):
        raise ValueError(
            f"The likelihood's prior {prior!r} must be scalar, or have one entry for each of "
            f"several outputs; the outputs have shape {shape}."
        )
    return prior.expand(shape).to_event(len(shape))
