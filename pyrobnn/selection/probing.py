"""Ranking fixed representations by their evidence (Immer, Torroba Hennigen et al. 2022).

The score of a pair of a representation and a probe is its evidence under its own learned prior.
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
    """Find out which fixed features suit a task best, and how complex a model they need.

    A probe is a small network that predicts the targets from the features. Each probe is fitted to
    each representation with `learn_prior`, and the pairs are ranked by their evidence (Immer,
    Torroba Hennigen et al. 2022). The features of a representation are centred, and divided by one
    common scale.

    Args:
        representations: A dict from a name to an array of features, with the shape
            (rows, features).
        y: The targets. Classes have the shape (rows,), and real numbers (rows,) or
            (rows, outputs).
        probes: For each probe, the widths of its hidden tanh layers. The default, `((), (100,))`,
            tries a linear probe and one with a hidden layer of 100 units.
        task: "classification", or "regression", for which the targets are standardised. None, the
            default, takes integers as classes and floating-point numbers as regression targets.
        seed: Makes the result repeatable. None, the default, uses torch's global random state.
        **options: Passed to `learn_prior`, such as `num_steps`, `epochs`, `batch_size`,
            `learning_rate`, `num_updates`, `burn_in`, `curvature`, `information` and `progress`.

    Returns:
        A `Ranking` whose keys are pairs of a representation's name and a probe's tuple of widths.

    Raises:
        TypeError: If `representations` is not a dict, or is empty.
        ValueError: If an array does not have one row for each target. Also if `task` is None and
            the targets are ambiguous: floating-point numbers that are all whole, or integers that
            use under half of the values from 0 to their maximum.

    Examples:
        >>> import torch, pyrobnn
        >>> x = torch.linspace(-1, 1, 40)[:, None]
        >>> features, y = {"useful": x, "useless": x.abs()}, (x[:, 0] > 0).long()
        >>> options = {"num_steps": 30, "learning_rate": 0.3, "num_updates": 1, "progress": False}
        >>> pyrobnn.selection.probe(features, y, probes=[()], seed=0, **options).best
        ('useful', ())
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
