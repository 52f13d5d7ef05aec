"""Likelihoods of several views of each row (Nabarro et al. 2022).

    losses          mean_k log p(y | f(x_k))
    probabilities   log mean_k p(y | f(x_k))
    logits          log p(y | mean_k f(x_k))

The first is ordinary augmentation, and bounds the second from below. A row counts once, however
many views it has.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.nn.functional import logsigmoid

from pyrobnn.core import checks, data
from pyrobnn.likelihoods.base import Likelihood, Wrapping
from pyrobnn.likelihoods.evidential import Evidential
from pyrobnn.primitives import sites

Transform = Callable[[Any], Any]

_USUAL_VIEWS = 8


class Augmented(Wrapping):
    """Data augmentation as part of the model: a likelihood that averages over views of each row.

    A view is a transformed copy of an input, such as a shifted image. A row counts once, however
    many views it has (Nabarro et al. 2022). For a network f, a target y and views x₁ … x_K, the
    log-likelihood of a row is one of these, with each mean taken over k:

        "losses"          mean log p(y | f(x_k))
        "probabilities"   log mean p(y | f(x_k))
        "logits"          log p(y | mean f(x_k))

    The network sees every view as a row of its own. Methods that need each row's gradient (`VOGN`,
    `NoisyKFAC` and `AutoHetSNGP`) therefore raise an error with this likelihood.

    Args:
        likelihood: The likelihood of a single view: an object from `pyrobnn.likelihoods`, or a
            function from the network's output to a Pyro distribution.
        views: How to make the views. A function of a batch of inputs makes random views, and is
            called `num_views` times. A list of functions makes a fixed set, one view each. `None`
            means that the inputs already have the shape (rows, views, ...). With random views,
            only the MCMC kernels that have no accept-or-reject step can sample the model.
        average: What to average: "probabilities" (the default), "logits", or "losses", which is
            ordinary augmentation. Predictions average the network's outputs for "logits", and
            the probabilities for the other two.
        num_views: The number of views, if `views` is a single function. `None` then means 8.

    Raises:
        TypeError: If `views` or `likelihood` is of the wrong type.
        ValueError: If `average` is unknown, `num_views` is given without a single function,
            `likelihood` is already augmented, or it is `Evidential` and `average` is not "logits".

    Examples:
        >>> import torch, pyrobnn
        >>> from pyrobnn.likelihoods import Augmented, Categorical
        >>> mirrored = Augmented(Categorical(), [lambda x: x, lambda x: x.flip(-1)])
        >>> pyrobnn.BNN(torch.nn.Linear(4, 3), likelihood=mirrored)(torch.randn(5, 4)).shape
        torch.Size([5])
    """

    def __init__(
        self,
        likelihood: Likelihood | Callable[[Tensor], Any],
        views: Transform | Sequence[Transform] | None = None,
        *,
        average: str = "probabilities",
        num_views: int | None = None,
    ) -> None:
        super().__init__(likelihood)
        if isinstance(self.base, Augmented):
            raise ValueError("The likelihood is augmented already; compose the transforms instead.")
        if isinstance(self.base, Evidential) and average != "logits":
            raise ValueError(
                'Evidential has one belief for each row, so its views need average="logits".'
            )
        self.average = checks.one_of("average", average, ("losses", "probabilities", "logits"))
        if callable(views):
            views = [views] * checks.count(
                "num_views", _USUAL_VIEWS if num_views is None else num_views
            )
        elif num_views is not None:
            raise ValueError("num_views is for one random function; other views count themselves.")
        if views is not None and not (
            isinstance(views, Sequence) and views and all(map(callable, views))
        ):
            raise TypeError(
                f"views must be a function, a list of functions or None; got {views!r}."
            )
        self.views = None if views is None else tuple(views)

    @property
    def saved_label(self) -> str:
        return f"Augmented({self.average})"

    def extra_repr(self) -> str:
        return f"average={self.average!r}"

    def inputs(self, x: Any) -> tuple[Any, int]:
        """Every view as a row of its own, those of one row together; and how many a row has."""
        if self.views is not None:
            x = data.join(partial(torch.stack, dim=1), [self._view(view, x) for view in self.views])
        shapes = {name: tuple(tensor.shape) for name, tensor in data.named_tensors(x, "x")}
        leading = {shape[:2] for shape in shapes.values()}
        if len(leading) != 1 or min(map(len, shapes.values())) < 2:
            raise ValueError(f"Augmented needs inputs of shape (rows, views, ...); got {shapes}.")
        return data.map_arrays(lambda tensor, _: tensor.flatten(0, 1), x, "x"), leading.pop()[1]

    def _view(self, transform: Transform, x: Any) -> Any:
        # On a copy, since a transform that works in place would spoil the data.
        view = transform(data.map_arrays(lambda tensor, _: tensor.clone(), x, "x"))
        if (rows := data.count_rows(view, "A view")) != data.count_rows(x, "x"):
            raise ValueError(f"A view has {rows} rows; it must have one for each row of x.")
        return view

    def distribution(self, output: Tensor, **latents: Tensor) -> Distribution:
        """For `output` of shape (..., rows, views, outputs)."""
        dims = max(tensor.dim() for tensor in (output, *latents.values()))

        def views_first(tensor: Tensor) -> Tensor:
            return tensor[(None,) * (dims - tensor.dim())].movedim(-2, 0)

        output, latents = views_first(output), {n: views_first(v) for n, v in latents.items()}
        if self.average == "logits":
            return self.base.distribution(output.mean(0), **{n: v[0] for n, v in latents.items()})
        views = self.base.distribution(output, **latents)
        return _mixture(views) if self.average == "probabilities" else _AveragedLosses(views)


def of_one_view(likelihood: Likelihood) -> Likelihood:
    return likelihood.base if isinstance(likelihood, Augmented) else likelihood


def _mixture(views: Any) -> Any:
    if isinstance(views, torch.distributions.Categorical):
        return dist.Categorical(logits=views.logits.logsumexp(0))
    if isinstance(views, torch.distributions.Bernoulli):
        ones, zeros = (logsigmoid(sign * views.logits).logsumexp(0) for sign in (1, -1))
        return dist.Bernoulli(logits=ones - zeros)
    return _Mixture(views)


class _OverViews(dist.TorchDistribution):
    """Of a distribution whose first axis counts views."""

    arg_constraints: Any = {}  # noqa: RUF012

    def __init__(self, views: Any) -> None:
        self.views = views
        super().__init__(views.batch_shape[1:], views.event_shape, validate_args=False)

    @property
    def support(self) -> Any:
        return self.views.support

    def each(self, function: Callable[[Tensor], Tensor], value: Tensor) -> Tensor:
        """`function` of the value under each view, with the views last."""
        extra = max(value.dim() - len(self.shape()), 0)
        return function(value.unsqueeze(extra)).movedim(extra, -1)


class _Mixture(_OverViews):
    def log_prob(self, value: Tensor) -> Tensor:
        terms = self.each(self.views.log_prob, value)
        return terms.logsumexp(-1) - math.log(terms.shape[-1])

    def cdf(self, value: Tensor) -> Tensor:
        return self.each(self.views.cdf, value).mean(-1)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        draws = self.views.sample(sample_shape).movedim(len(sample_shape), 0)
        shape = (1, *sample_shape, *self.batch_shape, *[1] * len(self.event_shape))
        chosen = torch.randint(len(draws), shape, device=draws.device)
        return draws.take_along_dim(chosen, 0)[0]

    @property
    def mean(self) -> Tensor:
        return self.views.mean.mean(0)

    @property
    def variance(self) -> Tensor:
        return self.views.variance.mean(0) + self.views.mean.var(0, correction=0)


class _AveragedLosses(_OverViews, sites.Surrogate):
    def __init__(self, views: Any) -> None:
        super().__init__(views)
        self.base_dist = _mixture(views)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.each(self.views.log_prob, value).mean(-1)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.base_dist.sample(sample_shape)
