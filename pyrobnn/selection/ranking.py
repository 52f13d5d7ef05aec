"""Models of the same targets, in order of their evidence."""

import math
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch

from pyrobnn.errors import warn
from pyrobnn.models.parameters import table
from pyrobnn.posterior.methods.laplace import LaplacePosterior

_OF_METHOD = ("curvature", "information", "subset", "learned_parameters")


class Ranking(Mapping[Hashable, float]):
    """The result of `rank` or `probe`: a read-only mapping from name to log evidence.

    It iterates from the highest evidence to the lowest, and prints as a table.

    Attributes:
        fits: A dict from each name to the result that was ranked, in the same order.
    """

    def __init__(self, fits: Mapping[Any, Any]) -> None:
        self.fits = dict(sorted(fits.items(), key=lambda item: -item[1].log_evidence))

    def __getitem__(self, name: Hashable) -> float:
        return float(self.fits[name].log_evidence)

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self.fits)

    def __len__(self) -> int:
        return len(self.fits)

    @property
    def best(self) -> Hashable:
        """The name of the model with the highest evidence."""
        return next(iter(self))

    @property
    def probabilities(self) -> dict[Hashable, float]:
        """The posterior probability of each model, by name.

        It assumes that one of the models is true, and that all were equally likely beforehand.
        """
        shares = torch.tensor(list(self.values()), dtype=torch.float64).softmax(0)
        return dict(zip(self, shares.tolist(), strict=True))

    def __repr__(self) -> str:
        rows = (
            [str(name), f"{self[name]:.1f}", f"{self[self.best] - self[name]:.1f}", f"{share:.3g}"]
            for name, share in self.probabilities.items()
        )
        return table([["", "log evidence", "behind best", "probability"], *rows])


def rank(fits: Mapping[Any, Any]) -> Ranking:
    """Order several models of the same targets by their evidence.

    The estimate of a network's log evidence can be wrong by many nats and varies with the seed, so
    trust only large differences. There is a warning if the fits differ in `curvature`,
    `information`, `subset` or their number of trained parameters that are not random.

    Args:
        fits: A dict from a name to a result of `Laplace.fit` or of `learn_prior`.

    Returns:
        A `Ranking`, which maps each name to its log evidence, the highest first.

    Raises:
        TypeError: If `fits` is not a dict of such results, or is empty.
        ValueError: If the models were fitted to different targets, or to targets in different
            units.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y, net = torch.randn(30, 2), torch.randn(30), torch.nn.Linear(2, 1)
        >>> def fit(scale):
        ...     model = pyrobnn.BNN(net, pyrobnn.priors.Normal(scale))
        ...     return pyrobnn.Laplace(model).fit(x, y, num_steps=20, progress=False)
        >>> pyrobnn.selection.rank({"moderate": fit(1.0), "very wide": fit(1000.0)}).best
        'moderate'
    """
    posteriors = (
        {n: getattr(fit, "posterior", fit) for n, fit in fits.items()}
        if isinstance(fits, Mapping)
        else {}
    )
    if not posteriors or not all(isinstance(p, LaplacePosterior) for p in posteriors.values()):
        raise TypeError(
            "rank needs a dict of results of Laplace.fit or learn_prior. For other posteriors use "
            "evaluation.compare."
        )
    (name, first), *others = ((n, p._contents.settings) for n, p in posteriors.items())
    for other, settings in others:
        pairs = zip(
            *([s["target_squares"], *s["target_sums"]] for s in (first, settings)), strict=True
        )
        slack = 1e-5 * math.sqrt(first["num_targets"] * first["target_squares"])
        if first["num_targets"] != settings["num_targets"] or not all(
            math.isclose(a, b, rel_tol=1e-5, abs_tol=slack) for a, b in pairs
        ):
            raise ValueError(
                f"{name!r} and {other!r} were fitted to different targets, or in different units, "
                "so their evidences do not compare."
            )
        if unlike := [key for key in _OF_METHOD if first[key] != settings[key]]:
            warn(
                f"{name!r} and {other!r} differ in {' and '.join(unlike)}, which moves the "
                "evidence more than most changes of model do."
            )
    return Ranking(fits)
