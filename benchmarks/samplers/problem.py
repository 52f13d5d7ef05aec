"""The regression problems and their scores. This file imports none of the samplers."""

from typing import NamedTuple

import numpy as np
from scipy import special, stats

from benchmarks.common import load

HIDDEN, CHAINS = 50, 4
SHARES = (1 / 8, 1 / 4, 1 / 2, 1)  # of a run's draws, after each of which it is scored


class Problem(NamedTuple):
    """Standardised by the training rows; `unit` is the target's standard deviation."""

    x: np.ndarray
    y: np.ndarray
    held_x: np.ndarray
    held_y: np.ndarray
    unit: float

    @classmethod
    def of(cls, name: str, split: int, validation: bool = False) -> "Problem":
        """With `validation`, a fifth of the training rows stand in for the test rows."""
        data = load(f"uci/{name}.npz")
        train, held = data["train_index"][split], data["test_index"][split]
        if validation:
            held, train = np.split(train, [len(train) // 5])
        x, y = (
            ((v - v[train].mean(0)) / v[train].std(0)).astype("f") for v in (data["x"], data["y"])
        )
        return cls(x[train], y[train], x[held], y[held], float(data["y"][train].std()))

    def score(self, means: np.ndarray, scales: np.ndarray, seconds: float) -> dict[str, float]:
        """`means` has shape (chains, draws, rows), and `scales` (chains, draws)."""
        import arviz

        terms = stats.norm.logpdf(self.held_y, means, scales[..., None])
        per_row = special.logsumexp(terms, (0, 1)) - np.log(scales.size * self.unit)
        ess = [float(arviz.ess(column)) for column in np.moveaxis(means, -1, 0)]
        return {
            "seconds": seconds,
            "log_likelihood": float(per_row.mean()),
            "median_ess": float(np.median(ess)),
            "least_ess": min(ess),
        }
