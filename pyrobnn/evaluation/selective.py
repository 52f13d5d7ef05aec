"""The error that is left when the most uncertain rows are declined (Geifman and El-Yaniv 2017)."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from pyrobnn.evaluation import terms
from pyrobnn.posterior import Prediction


@dataclass(frozen=True)
class RiskCoverage:
    """`risk[i]` is the mean loss of the surest rows, which make up the share `coverage[i]`."""

    coverage: Tensor
    risk: Tensor

    @property
    def area(self) -> float:
        """The mean risk over all coverages. Lower is better."""
        return float(self.risk.mean())


def risk_coverage(
    prediction: terms.Scored,
    y: Any,
    uncertainty: Literal["total", "epistemic", "aleatoric"] = "total",
) -> RiskCoverage:
    """The loss is a wrong class, or the squared error. Rows that tie share their mean loss."""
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
