"""The weights under which a mixture best predicts rows that it has not seen (Yao et al. 2018)."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from pyrobnn import diagnostics
from pyrobnn.errors import warn

_TOLERANCE = 1e-7  # in nats for each row
_MOST_ROUNDS = 50_000
_NEGLIGIBLE_ROWS = 0.01


def best_weights(log_densities: Sequence[Tensor]) -> Tensor:
    """Maximise the mean of log Σ w p by expectation-maximisation. The problem is concave."""
    terms = torch.stack([part.cpu().double() for part in log_densities])
    best = terms.amax(0)
    if not best.isfinite().all():
        row = int((~best.isfinite()).nonzero()[0])
        raise ValueError(f"Row {row} has the log densities {terms[:, row].tolist()}: cannot stack.")
    densities = (terms - best).exp()
    weights = terms.new_full((len(terms),), 1 / len(terms))
    for _ in range(_MOST_ROUNDS):
        slopes = densities @ (1 / (weights @ densities)) / len(best)
        weights = weights * slopes
        if slopes.max() - 1 < _TOLERANCE:  # which bounds the distance from the optimum
            break
    # A component that explains no row would still cost its predictions.
    return weights.where(weights * len(best) > _NEGLIGIBLE_ROWS / len(terms), 0.0)


def check_methods(methods: set[str], index: int) -> None:
    """Draws that are too narrow return their training fit, and a Pareto k that looks sound."""
    reason = "leave_one_out needs draws from the true posterior, and favours any that are narrower"
    if unfit := methods & {"ensemble", "swag", "point"}:
        raise ValueError(f"{reason}; component {index} is {unfit.pop()!r}. Stack on held-out rows.")
    if rough := methods - {"mcmc", "samples"}:
        warn(f"{reason}; component {index} is {rough.pop()!r}. Prefer held-out rows.")


def by_row(by_site: Mapping[str, Tensor]) -> Tensor:
    """Sites with as many rows are taken to share them."""
    parts = list(by_site.values())
    return torch.stack(parts).sum(0) if len({p.shape for p in parts}) == 1 else torch.cat(parts, 1)


def leave_one_out(terms: Tensor, weights: Tensor, index: int) -> Tensor:
    """Each training row's log density without it, by Pareto-smoothed importance sampling."""
    terms = terms.cpu().double()
    varies = torch.from_numpy(diagnostics.has_a_tail(terms.numpy()))
    is_weighted = len(weights.unique()) > 1
    if len(terms) < diagnostics.FEWEST_DRAWS or is_weighted or not varies.any():
        raise ValueError(
            f"leave_one_out needs {diagnostics.FEWEST_DRAWS} or more distinct draws that count "
            f"equally, and component {index} has no such draws. Stack on held-out rows."
        )
    found, shapes, limit = diagnostics.leave_one_out(terms[None][..., varies].numpy(), 1.0)
    if count := int((shapes > limit).sum()):
        warn(
            f"Leave-one-out is unreliable for component {index}: {count} of {len(varies)} rows "
            f"have a Pareto k above {limit:.2f}, which favours it. Stack on held-out rows."
        )
    densities = -(-terms).logsumexp(0) + torch.tensor(len(terms)).log()
    densities[varies] = torch.from_numpy(found)
    return densities
