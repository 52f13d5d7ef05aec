"""The error that remains when the most uncertain rows are set aside."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from pyrobnn.evaluation import terms
from pyrobnn.posterior import Prediction


@dataclass(frozen=True)
class RiskCoverage:
    """The error on the most certain rows against their share, as `risk_coverage` returns it.

    Attributes:
        coverage: The share of rows that are kept, from 1 / rows to 1, with shape (rows,).
        risk: The error rate or mean squared error of the rows kept at each coverage, with shape
            (rows,).
    """

    coverage: Tensor
    risk: Tensor

    @property
    def area(self) -> float:
        """The mean risk over all coverages, which `compare` calls `risk_area`. Lower is better."""
        return float(self.risk.mean())


def risk_coverage(
    prediction: terms.Scored,
    y: Any,
    uncertainty: Literal["total", "epistemic", "aleatoric"] = "total",
) -> RiskCoverage:
    """Compute the error that remains as the most uncertain rows are set aside.

    If the uncertainty is useful, the error falls as fewer rows are kept (Geifman and El-Yaniv
    2017). The error is the error rate for classes, and the mean squared error otherwise. Rows with
    equal uncertainty share their mean error.

    Args:
        prediction: The `Prediction` of the test rows. If `y` is a `DataLoader`, this may be the
            `Posterior` itself, which is then scored a few batches at a time with seed 0.
        y: The targets, with shape (rows, ...), or a `DataLoader` of inputs and targets.
        uncertainty: What the rows are ranked by: "total" (the default), "epistemic" or "aleatoric".
            The total is the entropy for classes, and the variance otherwise.

    Returns:
        A `RiskCoverage`, with one point for each row.

    Raises:
        TypeError: If a `Posterior` is given without a `DataLoader`.
        ValueError: If `y` has the wrong shape or an impossible value.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.randn(40, 3), torch.randn(40)
        >>> ensemble = pyrobnn.Ensemble(pyrobnn.BNN(torch.nn.Linear(3, 1)), 4)
        >>> posterior = ensemble.fit(x[:20], y[:20], num_steps=10, progress=False)
        >>> curve = pyrobnn.evaluation.risk_coverage(posterior.predict(x[20:24]), y[20:24])
        >>> curve.coverage.tolist()
        [0.25, 0.5, 0.75, 1.0]
    """
    return curve(
        terms.of_rows(partial(risks, uncertainty=uncertainty), prediction, y, "risk_coverage")
    )


def risks(prediction: Prediction, y: Any, uncertainty: str) -> Tensor:
    """Each row's uncertainty and loss."""
    if prediction.is_classification:
        losses = 1 - terms.hits(prediction, y)
    else:
        losses = terms.squared_errors(prediction, y)
    return torch.stack([terms.uncertainty(prediction, uncertainty), losses], 1)


def curve(rows: Tensor) -> RiskCoverage:
    _, group, sizes = rows[:, 0].unique(return_inverse=True, return_counts=True)
    shared = rows.new_zeros(len(sizes)).index_add(0, group, rows[:, 1]) / sizes
    kept = torch.arange(1, len(rows) + 1).to(rows)
    return RiskCoverage(kept / len(rows), shared.repeat_interleave(sizes).cumsum(0) / kept)
