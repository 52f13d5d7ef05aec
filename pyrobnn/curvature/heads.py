"""The posterior precision of each row of an output layer, with all else held fixed."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from pyrobnn.core.calls import Call, Model
from pyrobnn.core.devices import precise
from pyrobnn.curvature.information import expected_loss, input_weights
from pyrobnn.curvature.priors import block_precisions, independent_precision
from pyrobnn.curvature.taps import Tap, Taps, tapped_run
from pyrobnn.primitives import sites
from pyrobnn.primitives.sites import Site
from pyrobnn.target.loaders import NO_BATCHES


def head_precisions(
    model: Model,
    calls: Iterable[Call],
    values: Mapping[str, Tensor],
    heads: Sequence[str],
    shared: bool,
) -> dict[str, Tensor]:
    """For each head, prior + Σ w φ φᵀ, as (outputs, features, features); one matrix if `shared`."""
    totals: dict[str, Tensor] = {}
    for call in calls:
        taps = Taps(heads, values)
        found = tapped_run(model, call, taps)
        observed = [s for s in found.values() if sites.is_data(s) or sites.is_factor(s)]
        if not observed:
            raise ValueError("The head's covariance needs the targets too: guide.posterior(x, y).")
        with torch.enable_grad():
            losses = list(map(expected_loss, observed))
            slopes = taps.gradients(torch.stack(losses).sum(), create_graph=True)
            if missing := set(heads) - {tap.site for tap in slopes}:
                raise ValueError(
                    f"The head {missing.pop()!r} must be applied once, with rows first, and "
                    "reach an observed site."
                )
            for tap, slope in slopes.items():
                if tap.site not in totals:
                    totals[tap.site] = _prior_precision(found[tap.site], shared)
                features = tap.inputs().flatten(0, 1)
                weights = _row_weights(tap, slope, observed) if shared else _curvature(tap, slope)
                for total, weight in zip(totals[tap.site], weights, strict=True):
                    weighted = precise(features) * precise(weight[:, None])
                    total.addmm_(weighted.mT, precise(features))
    if not totals:
        raise ValueError(NO_BATCHES)
    return totals


def _row_weights(tap: Tap, slope: Tensor, observed: list[Site]) -> Tensor:
    has_slope = slope.new_ones(tap.inputs().shape[:2], dtype=torch.bool)
    if has_slope.shape[1] > 1 and input_weights(observed, sites.DATA_PLATE, has_slope) is not None:
        has_slope = (_curvature(tap, slope) != 0).any(0).reshape(has_slope.shape)
    weights = input_weights(observed, sites.DATA_PLATE, has_slope)
    if weights is None:
        return slope.new_ones(1, has_slope.numel())
    batch_factor = max(sites.plate_factor(site, sites.DATA_PLATE) for site in observed)
    return weights.reshape(1, -1) / batch_factor


def _curvature(tap: Tap, slope: Tensor) -> Tensor:
    """The diagonal of each row's Hessian in the head's outputs, as (outputs, rows)."""
    assert tap.probe is not None
    diagonal = []
    for output in range(slope.shape[-1]):
        (column,) = torch.autograd.grad(slope[..., output].sum(), tap.probe, retain_graph=True)
        diagonal.append(column[..., output].flatten())
    return torch.stack(diagonal).clamp(min=0)


def _prior_precision(site: Site, shared: bool) -> Tensor:
    entries = independent_precision(site)
    precision = block_precisions(site) if entries is None else torch.diag_embed(precise(entries))
    if precision is None:
        kind = type(sites.base_distribution(site["fn"])).__name__
        raise ValueError(f"The head {site['name']!r} needs a Gaussian prior; it has {kind}.")
    if shared and not torch.allclose(precision, precision[:1].expand_as(precision)):
        raise ValueError(
            f"The outputs of {site['name']!r} have different priors, so they cannot share a "
            "covariance. Use covariance='per_output'."
        )
    return precision[: 1 if shared else None].detach().clone()
