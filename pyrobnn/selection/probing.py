"""How well frozen representations suit a task (Immer, Torroba Hennigen et al. 2022).

A representation's score is the best evidence of any probe on it, each under its own best prior.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pyrobnn import likelihoods, priors
from pyrobnn.core import checks, data
from pyrobnn.core.devices import precise
from pyrobnn.core.randomness import seeded
from pyrobnn.models import BNN, MLP
from pyrobnn.selection.learning import learn_prior
from pyrobnn.selection.ranking import Ranking, rank


class _Standardise(nn.Module):
    """Centres the features, and gives them one common scale, which keeps their geometry."""

    mean: Tensor
    scale: Tensor

    def __init__(self, features: Tensor) -> None:
        super().__init__()
        spread = features.var(0, correction=0).mean().sqrt()
        self.register_buffer("mean", features.mean(0))
        self.register_buffer("scale", spread if spread else torch.ones_like(spread))

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.scale


def probe(
    representations: Mapping[str, Any],
    y: Any,
    probes: Sequence[Sequence[int]] = ((), (100,)),
    *,
    task: str | None = None,
    seed: int | None = None,
    **options: Any,
) -> Ranking:
    """Rank each pair of a representation, (rows, features), and a probe's tanh hidden widths.

    `task` is "classification", the default for integer `y`, or "regression", whose targets are
    standardised. `options` go to `learn_prior`. The names are (representation, widths).
    """
    if not isinstance(representations, Mapping) or not representations:
        raise TypeError("probe needs a dict from name to an array of features, (rows, features).")
    targets = data.as_tensor(y, "y")
    outputs, likelihood = _head(targets, task)
    if isinstance(likelihood, likelihoods.Gaussian):
        spread, mean = torch.std_mean(precise(targets), 0)
        targets = (targets - mean) / spread.where(spread > 0, 1.0)
    tables = {name: _features(name, given, len(targets)) for name, given in representations.items()}
    fits = {}
    with seeded(seed):
        for name, x in tables.items():
            for hidden in probes:
                widths = tuple(hidden) if isinstance(hidden, Sequence) else (hidden,)
                net = MLP(x.shape[1], widths, outputs, activation=nn.Tanh).to(x.device)
                model = BNN(nn.Sequential(_Standardise(x), net), priors.Normal(), likelihood)
                fits[name, widths] = learn_prior(model, x, targets, **options)
    return rank(fits)


def _head(targets: Tensor, task: str | None) -> tuple[int, likelihoods.Likelihood]:
    data.check_values(targets, "y")
    is_whole = bool((precise(targets) % 1 == 0).all())
    has_gaps = 2 * len(targets.unique()) < targets.max() + 1
    if task is None and is_whole and (targets.is_floating_point() or has_gaps):
        raise ValueError(
            "y may be classes or quantities: say task='classification' or 'regression'."
        )
    usual = "regression" if targets.is_floating_point() else "classification"
    if checks.one_of("task", task or usual, ("classification", "regression")) == "regression":
        return targets[0].numel(), likelihoods.Gaussian()
    return max(int(targets.max()) + 1, 2), likelihoods.Categorical()


def _features(name: str, given: Any, rows: int) -> Tensor:
    features = data.as_tensor(given, name).detach()
    features = features[:, None] if features.dim() == 1 else features
    if features.dim() != 2 or len(features) != rows:
        raise ValueError(
            f"{name!r} has shape {tuple(features.shape)}; it needs ({rows}, features), with one "
            "row for each target."
        )
    data.check_values(features, name)
    return features.to(torch.get_default_dtype())
