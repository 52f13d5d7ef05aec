"""From a `BNN`'s targets as people hold them to an observation of its distribution."""

import math
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td

from pyrobnn.core import checks, data
from pyrobnn.likelihoods import Likelihood
from pyrobnn.likelihoods.soft_labels import SoftLabels, Tilted
from pyrobnn.primitives import masking, sites
from pyrobnn.primitives.observations import HOW_TO_LEAVE_OUT, check_support


def is_ignored(y: Tensor, ignore: float) -> Tensor:
    return y.isnan() if math.isnan(ignore) else y == ignore


def checked_class_weights(given: Any) -> Tensor:
    weights = data.as_tensor(given, "class_weights").detach().cpu().double().clone()
    if weights.dim() != 1 or not (weights.isfinite() & (weights >= 0)).all() or not weights.any():
        raise ValueError(
            f"class_weights needs a number for each class, none negative; got {weights.tolist()}."
        )
    return weights


def observation(
    likelihood: Likelihood,
    distribution: Any,
    y: Tensor,
    like: Tensor,
    *,
    draw_dims: int,
    channels_first: bool,
    ignore: float | None,
    class_weights: Tensor | None,
    row_weights: Tensor | None,
) -> tuple[Any, Tensor]:
    """The distribution to observe, entry by entry, and its value.

    Masked entries are given a harmless value, so that Pyro's own losses and kernels take them too.
    """
    base, batch = sites.base_distribution(distribution), distribution.batch_shape[draw_dims:]
    is_label = isinstance(base, td.Categorical)
    if is_label and y.numel() == batch.numel() * base.param_shape[-1]:
        distribution, is_label = SoftLabels(distribution), False
        y = y.movedim(1, -1) if channels_first else y
    else:
        distribution = likelihood.of_targets(distribution)
    y = _shaped(y, (*batch, *distribution.event_shape), channels_first)
    mask = None
    if ignore is not None:
        mask = _observed_entries(is_ignored(y, ignore), len(distribution.event_shape))
    if y.dtype == torch.bool or not is_label:
        y = y.to(like.dtype)
    y = masking.entries(distribution, y, mask).value
    try:
        check_support(distribution, y, "y")
    except ValueError as error:
        if (y < 0).any() and base.support.is_discrete:
            error.args = (f"{error} {HOW_TO_LEAVE_OUT}",)
        elif isinstance(distribution, td.Bernoulli):
            error.args = (f"{error} For probabilities, use Bernoulli(soft_labels=True).",)
        raise
    if is_label:  # a compiled step learns of a bad label only after it has used it as an index
        y = y.long().clamp(0, base.param_shape[-1] - 1)
    weights = None
    if class_weights is not None:
        distribution, weights = _by_class(distribution, y, class_weights.to(like))
    if row_weights is not None:
        of_rows = (
            _checked_row_weights(row_weights, len(y)).to(like).reshape(-1, *[1] * (len(batch) - 1))
        )
        weights = of_rows if weights is None else weights * of_rows
        mask = of_rows > 0 if mask is None else mask & (of_rows > 0)
    distribution = distribution if weights is None else masking.Weighted(distribution, weights)
    return (distribution if mask is None else distribution.mask(mask)), y


def _shaped(y: Tensor, shape: tuple[int, ...], channels_first: bool) -> Tensor:
    if channels_first and data.differ_by_a_channel(y.shape, shape):
        return y.reshape(shape)
    try:
        return data.match_shape(y, shape, "y")
    except ValueError as error:
        if len(shape) > 1 and y.dim() > 1:
            taken, other = ("1", "-1") if channels_first else ("-1", "1")
            error.args = (
                f"{error} The output's channels were read from axis {taken}; if they are on axis "
                f"{other}, pass channel_axis={other} to BNN.",
            )
        raise


def _observed_entries(ignored: Tensor, event_dim: int) -> Tensor:
    if not event_dim:
        return ~ignored
    ignored = ignored.flatten(-event_dim)

    def message(invalid: Tensor) -> str:
        return (
            f"y is partly missing at index {list(checks.first_index(invalid))}, but this "
            "likelihood takes those numbers together. Ignore all of them there, or none."
        )

    checks.require(lambda: ignored.all(-1) == ignored.any(-1), message)
    return ~ignored.any(-1)


def _by_class(distribution: Any, y: Tensor, weights: Tensor) -> tuple[Any, Tensor]:
    """As `cross_entropy` weighs them, with `reduction="sum"`."""
    base = sites.base_distribution(distribution)
    classes = base.param_shape[-1] if isinstance(base, td.Categorical) else 2
    if not isinstance(base, td.Categorical | td.Bernoulli) or len(weights) != classes:
        has = f"{classes} classes" if isinstance(base, td.Categorical | td.Bernoulli) else "none"
        raise ValueError(f"class_weights has {len(weights)} entries, and the likelihood has {has}.")
    if not isinstance(distribution, SoftLabels):
        return distribution, weights[y.long()]
    tilted = Tilted(distribution, weights)
    return tilted, tilted.total_weight(y)


def _checked_row_weights(weights: Tensor, rows: int) -> Tensor:
    if weights.shape not in ((rows,), (rows, 1)):
        raise ValueError(
            f"sample_weight has shape {tuple(weights.shape)}; it needs one number for each of the "
            f"{rows} rows."
        )
    checks.require(
        lambda: (weights >= 0) & (weights < math.inf),
        lambda invalid: (
            "sample_weight must be finite and not negative; see index "
            f"{checks.first_index(invalid)[0]}."
        ),
    )
    return weights
