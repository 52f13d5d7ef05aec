"""Several posteriors on the same held-out rows, as one table with standard errors."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.data import join
from pyrobnn.core.randomness import seeded
from pyrobnn.evaluation import calibration, selective, terms
from pyrobnn.models.parameters import table
from pyrobnn.posterior import Posterior, Prediction, held_out

_RESAMPLES = 200
_BINS = 15
_ROUNDING = 1e-6


class Estimate(NamedTuple):
    """A score with its standard error, which is one cell of a `Comparison`.

    Attributes:
        value: The score.
        error: The standard error that comes from the choice of test rows. It is NaN for a single
            row.
    """

    value: float
    error: float  # the standard error that comes from the choice of rows

    def __str__(self) -> str:
        if not _ROUNDING * abs(self.value) < self.error < math.inf:
            return f"{self.value:.4g}"
        digits = 1 - math.floor(math.log10(self.error))
        if not 0 <= digits <= 6:
            return f"{self.value:.4g} ± {self.error:.2g}"
        return f"{self.value:.{digits}f} ± {self.error:.{digits}f}"


class Comparison(Mapping[str, dict[str, Estimate]]):
    """The table of scores that `compare` returns. Print it to read it.

    It is a read-only mapping, in which `comparison[name][score]` is an `Estimate` with a `value`
    and an `error`. The posterior with the best log-likelihood comes first.
    """

    def __init__(self, rows: dict[str, dict[str, Estimate]]) -> None:
        self._rows = rows

    def __getitem__(self, name: str) -> dict[str, Estimate]:
        return self._rows[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        lines = ([name, *map(str, row.values())] for name, row in self.items())
        return table([["", *self[self.best]], *lines])

    @property
    def best(self) -> str:
        """The name of the posterior with the best log-likelihood."""
        return next(iter(self))

    def to_frame(self) -> Any:
        """Convert the table to a pandas `DataFrame`. This needs pandas.

        Returns:
            A frame with a row for each posterior. Each score has the column `{score}` for its value
            and the column `{score}_se` for its standard error.
        """
        import pandas

        rows = (
            {k: v for s, e in row.items() for k, v in zip((s, f"{s}_se"), e, strict=True)}
            for row in self.values()
        )
        return pandas.DataFrame(rows, index=list(self))


def compare(
    posteriors: Mapping[str, Posterior | Prediction] | Sequence[Posterior | Prediction],
    *data: Any,
    mass: float = 0.9,
    seed: int | None = 0,
    **kwargs: Any,
) -> Comparison:
    """Score several posteriors on the same held-out rows, with standard errors.

    Judge a ranking by `behind_best`, the gap in log-likelihood to the best posterior. Its standard
    error comes from the differences row by row, so it is usually much smaller than that of either
    log-likelihood.

    The standard errors describe the choice of test rows alone, and not the seed of a fit or the
    finite number of draws. Those of `calibration_error` and `risk_area` come from 200 bootstrap
    resamples.

    Args:
        posteriors: A dict from a name to a posterior, or a list. In a list each is named by its
            position and method, as in "0: ensemble". A `Prediction` of the rows may take the place
            of a posterior.
        *data: The inputs and then the targets of held-out rows, or one `DataLoader`.
        mass: The probability that the central interval holds, strictly between 0 and 1. The default
            is 0.9.
        seed: The seed of the predictions. The default is 0. With None, torch's global generator is
            used.
        **kwargs: The options of `Posterior.predict` (`num_samples`, `site`, `resample`,
            `chunk_size` and `compile`), and the model's keyword arguments.

    Returns:
        A `Comparison` with `log_likelihood`, `behind_best`, `calibration_error` and `risk_area`.
        For classes it also has `accuracy` and `brier_score`. For a numeric target it also has
        `rmse`, `crps`, `interval_coverage` and `interval_width`.

    Raises:
        TypeError: If `posteriors` is empty, or holds anything but posteriors and predictions.
        ValueError: If the targets do not suit a posterior, or the posteriors predict different
            kinds of target (classes, counts or real numbers).

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.randn(40, 3), torch.randn(40)
        >>> ensemble = pyrobnn.Ensemble(pyrobnn.BNN(torch.nn.Linear(3, 1)), 4)
        >>> posterior = ensemble.fit(x[:20], y[:20], num_steps=10, progress=False)
        >>> fitted = posterior.predict(x[20:])
        >>> rivals = {"fitted": fitted, "overconfident": fitted.tempered(1e-6)}
        >>> pyrobnn.evaluation.compare(rivals, x[20:], y[20:]).best
        'fitted'
    """
    checks.fraction("mass", mass)
    densities, rows, kinds = {}, {}, {}
    for name, given in named(posteriors, (Posterior, Prediction)).items():
        try:
            parts = []
            for prediction, y in held_out.scored(given, data, "compare", seed=seed, **kwargs):
                parts.append(_terms(prediction, y, mass))
                kinds[name] = _kind(prediction)
        except (ValueError, NotImplementedError) as error:
            error.args = (f"While scoring {name!r}: {error}",)
            raise
        found = join(torch.cat, parts)
        densities[name], rows[name] = found.pop("densities"), _other_scores(found)
    if len(set(kinds.values())) > 1:
        raise ValueError(f"Log-likelihoods of different kinds of target do not compare: {kinds}.")
    order = sorted(rows, key=lambda n: -float(densities[n].mean().nan_to_num(-math.inf)))
    return Comparison(
        {
            name: {
                "log_likelihood": _mean(densities[name]),
                "behind_best": _mean(densities[order[0]] - densities[name]),
                **rows[name],
            }
            for name in order
        }
    )


def named(given: Any, kinds: Any) -> dict[str, Any]:
    """A dict as it is, and the items of a list, or a lone one, by their places."""
    if not isinstance(given, Mapping):
        items = given if isinstance(given, list | tuple) else [given]
        given = {f"{i}: {p.method}" if hasattr(p, "method") else i: p for i, p in enumerate(items)}
    if not given or not all(isinstance(value, kinds) for value in given.values()):
        raise TypeError(
            f"Expected a dict or list of {' or '.join(kind.__name__ for kind in kinds)} objects; "
            f"got {[type(value).__name__ for value in given.values()]}."
        )
    return {str(name): value for name, value in given.items()}


def _kind(prediction: Prediction) -> str:
    if prediction.is_classification:
        return "classes"
    return "counts" if prediction.is_discrete else "real numbers"


def _terms(prediction: Prediction, y: Any, mass: float) -> dict[str, Tensor]:
    found = {"densities": terms.log_densities(prediction, y)}
    if prediction.is_classification:
        found |= {"accuracy": terms.hits(prediction, y), "brier_score": terms.brier(prediction, y)}
    else:
        interval = prediction.interval(mass)
        found |= {
            "rmse": terms.squared_errors(prediction, y),
            "crps": terms.crps(prediction, y),
            "interval_coverage": terms.inside(interval, prediction.aligned(y)),
            "interval_width": terms.by_row(interval[1] - interval[0]),
        }
    return found | {
        "tallies": calibration.tallies(prediction, y, _BINS),
        "risks": selective.risks(prediction, y, "total"),
    }


def _other_scores(rows: dict[str, Tensor]) -> dict[str, Estimate]:
    tallies, risks = rows.pop("tallies"), rows.pop("risks")
    found = {name: _mean(values) for name, values in rows.items()}
    if square := found.get("rmse"):
        root = math.sqrt(square.value)
        found["rmse"] = Estimate(root, square.error / (2 * root) if root else 0.0)
    return found | {
        "calibration_error": _resampled(lambda rows: calibration.summed(rows).error, tallies),
        "risk_area": _resampled(lambda rows: selective.curve(rows).area, risks),
    }


def _mean(values: Tensor) -> Estimate:
    error = float(values.std()) / math.sqrt(len(values)) if len(values) > 1 else math.nan
    return Estimate(float(values.mean()), error)


def _resampled(score: Callable[[Tensor], float], rows: Tensor) -> Estimate:
    """For a score that is no mean, the error of a bootstrap over the rows."""
    with seeded(0):
        again = [score(rows[torch.randint(len(rows), (len(rows),))]) for _ in range(_RESAMPLES)]
    spread = float(torch.tensor(again, dtype=torch.float64).std())
    return Estimate(score(rows), spread if len(rows) > 1 else math.nan)
