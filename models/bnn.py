"""A network, a prior and a likelihood as one Pyro model."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.nn import PyroModule
from torch import Tensor, nn

from pyrobnn import checks, data, likelihoods, sites
from pyrobnn.errors import warn
from pyrobnn.likelihoods.augmented import of_one_view
from pyrobnn.likelihoods.base import Likelihood, as_likelihood
from pyrobnn.likelihoods.heteroscedastic import Heteroscedastic
from pyrobnn.models.bayesian_net import BayesianNet
from pyrobnn.models.parameters import Row, Summary
from pyrobnn.models.sngp import SNGP
from pyrobnn.models.transformer import Transformer, rows_plate
from pyrobnn.ownership import owned_param
from pyrobnn.priors.assignment import PriorLike

_LARGEST_USUAL_SIZE = 20.0
_SMALLEST_USUAL_SPREAD = 0.01


class BNN(PyroModule):
    """The Pyro model `model(x, y=None)`, with the plate "data" and the observed site "y".

    `x` is an array with one row per observation, or a tuple or dict of them for a network with
    several inputs. `prior` and `only` are as in `BayesianNet`. `likelihood` is an object from
    `pyrobnn.likelihoods` (by default `Gaussian()`), or a function from the network's output to a
    distribution. With `num_data`, each call sees a batch of that many rows in all, and its
    likelihood is scaled to match; without, each call sees the whole data set.
    """

    observed_sites = ("y",)

    def __init__(
        self,
        net: nn.Module,
        prior: PriorLike = None,
        likelihood: Likelihood | Callable[[Tensor], Any] | None = None,
        *,
        num_data: int | None = None,
        only: str | Iterable[str] | None = None,
    ) -> None:
        super().__init__()
        self.net = BayesianNet(net, prior, only=only)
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
        """The network's parameters, then the likelihood's; its unknowns count once per output."""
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

    def forward(self, x: Any, y: Any = None) -> Tensor:
        tensor_format = self.net.tensor_format
        x = (tensor_format.tensor if data.is_nested_numbers(x) else tensor_format.convert)(x, "x")
        y = None if y is None else tensor_format.tensor(y, "y")
        rows = self._check(x, y)
        plate = self._plate(rows, y) if self._has_random_attention else None
        with checks.assigned(rows_plate, plate):
            output, draws = self._output_of_views(x, rows)
        for net in self.net.sngps.values():  # one that is wrapped shows by its width
            if net.output_width == output.shape[-1]:
                _match_noise_head(net, self.likelihood)
        distribution = self._distribution(output, len(draws))
        if y is not None:
            y = _as_observation(y, distribution, output)
        with plate or self._plate(rows, y):
            return pyro.sample("y", distribution, obs=y)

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
        data.check_values(y, "y")
        if checks.are_immediate():
            if self.num_data is not None and rows > self.num_data:
                raise ValueError(
                    f"The batch has {rows} rows, more than num_data={self.num_data}, which must "
                    "be the number of rows in the whole training set."
                )
            if not self._has_checked_scale:
                self._has_checked_scale = True
                self._warn_of_unusual_scale(x, y)
        return rows

    def _warn_of_unusual_scale(self, x: Any, y: Tensor) -> None:
        findings = []
        if self._has_default_prior:
            for name, tensor in data.named_tensors(x, "x"):
                if tensor.is_floating_point() and tensor.numel() and tensor.dim():
                    size = float(tensor.detach().square().mean(0).max().sqrt())
                    if size > _LARGEST_USUAL_SIZE:
                        findings.append(f"{name} has a feature of typical size {size:.3g}")
        has_default_noise = "scale" in self.likelihood.starts()
        is_real = isinstance(
            self.likelihood,
            likelihoods.Gaussian
            | likelihoods.StudentT
            | likelihoods.HeteroscedasticGaussian
            | likelihoods.Evidential,
        )
        if has_default_noise or (self._has_default_prior and is_real):
            targets = y.detach().float()
            size = float(targets.square().mean(0).max().sqrt())
            if size > _LARGEST_USUAL_SIZE:
                findings.append(f"y has typical size {size:.3g}")
            elif len(y) >= 10 and 0 < (sd := float(targets.std(0).min())) < _SMALLEST_USUAL_SPREAD:
                findings.append(f"y has standard deviation {sd:.3g}")
        if findings:
            warn(
                f"{' and '.join(findings)}, but the default priors assume a scale near 1. "
                "Standardise the data with the training rows' mean and standard deviation."
            )

    def _output_of_views(self, x: Any, rows: int) -> tuple[Tensor, torch.Size]:
        """An augmented likelihood gets an axis of views, before that of the outputs."""
        if not isinstance(self.likelihood, likelihoods.Augmented):
            return self._output(x, rows)
        x, views = self.likelihood.inputs(x)
        try:
            output, draws = self._output(x, rows * views)
        except RuntimeError as error:
            error.args = (f"{error}\nAugmented made it from {rows} rows of {views} views each.",)
            raise
        return output.unflatten(len(draws), (rows, views)).movedim(len(draws) + 1, -2), draws

    def _output(self, x: Any, rows: int) -> tuple[Tensor, torch.Size]:
        """The network's output with shape (draws..., rows, ..., outputs)."""
        try:
            output, draws = self.net.output_and_draws(*_as_arguments(x))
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
        if output.shape[len(draws) : len(draws) + 1] != (rows,):
            raise ValueError(
                f"x has {rows} rows, but the network's output has shape "
                f"{tuple(output.shape[len(draws) :])}; it needs one row for each."
            )
        return (output.unsqueeze(-1) if output.dim() == len(draws) + 1 else output), draws

    def _distribution(self, output: Tensor, draw_dims: int) -> Any:
        """The targets' distribution, whose batch shape ends with the rows."""
        for name, parameter in self.likelihood.named_parameters("likelihood"):
            owned_param(self, name, parameter)
        outputs = self.likelihood.num_targets(output.shape[-1])
        data_dims = output.dim() - draw_dims
        shape = (outputs,) if outputs > 1 else ()
        starts, latents = self.likelihood.starts(), {}
        for name, prior in self.likelihood.latents(output.new_zeros(())).items():
            infer = {sites.START: output.new_full(shape, starts[name])} if name in starts else {}
            value, _ = sites.sample_global(f"likelihood.{name}", _per_output(prior, shape), infer)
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
        return distribution.to_event(len(batch) - draw_dims - 1)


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


def _as_observation(y: Tensor, distribution: Any, output: Tensor) -> Tensor:
    y = data.match_shape(y, (distribution.batch_shape[-1], *distribution.event_shape), "y")
    base = sites.base_distribution(distribution)
    is_label = isinstance(base, torch.distributions.Categorical)
    if y.dtype == torch.bool or not is_label:
        y = y.to(output.dtype)
    sites.check_support(distribution, y, "y")
    # A compiled step learns of a bad label only after it has used it as an index.
    return y.long().clamp(0, base.param_shape[-1] - 1) if is_label else y
