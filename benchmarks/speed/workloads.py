"""The problems that every library is timed on. This file imports none of them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

# A timed function does some work, and returns how many units (steps, leapfrogs, calls) it did.
Timed = Callable[[], int]

NUTS_STEP_SIZE = 0.002  # small enough for trees of hundreds of steps, as on real networks
SGLD_STEP_SIZE = 1e-6
MCLMC_STEP_SIZE, MCLMC_LENGTH = 0.02, 1.0
CHAINS, GROUPS = 4, 9


@dataclass(frozen=True)
class Workload:
    task: str
    sizes: tuple[int, ...]
    rows: int  # in one step or call
    total_rows: int
    units: int  # steps, trees or calls in one timing of a compiled library
    draws: int = 100

    @property
    def classifies(self) -> bool:
        return self.sizes[-1] > 2

    @property
    def is_estimators(self) -> bool:
        """The regressor's perceptron: relevances, and Student-t noise of varying width."""
        return self.sizes[-1] == 2

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        generator = np.random.default_rng(0)
        x = generator.normal(size=(self.total_rows, self.sizes[0])).astype(np.float32)
        if self.classifies:
            return x, x[:, : self.sizes[-1]].argmax(1)
        return x, (np.sin(x[:, 0]) + 0.3 * generator.normal(size=len(x))).astype(np.float32)

    def counts(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Inputs, groups and counts, for a Poisson regression with an effect for each group."""
        generator, x = np.random.default_rng(1), self.data()[0]
        groups = generator.integers(GROUPS, size=len(x))
        rates = np.exp(0.3 * x[:, 0] + 0.5 * generator.normal(size=GROUPS)[groups])
        return x, groups, generator.poisson(rates).astype(np.float32)

    def batches(self) -> list[tuple[np.ndarray, np.ndarray]]:
        x, y = self.data()
        starts = range(0, self.total_rows - self.rows + 1, self.rows)
        return [(x[i : i + self.rows], y[i : i + self.rows]) for i in starts]

    def layers(self) -> list[tuple[int, int]]:
        return list(zip(self.sizes, self.sizes[1:], strict=False))


SMALL, LARGE = (8, 50, 1), (784, 400, 400, 10)
WORKLOADS = {
    "SVI step, small": Workload("svi", SMALL, 128, 1280, 4000),
    "SVI fit, small": Workload("fit", SMALL, 128, 1280, 20_000),
    "SVI step, large": Workload("svi", LARGE, 128, 1280, 60),
    "NUTS leapfrog, 277 rows": Workload("nuts", (6, 50, 1), 277, 277, 100),
    "NUTS leapfrog, 927 rows": Workload("nuts", SMALL, 927, 927, 40),
    "NUTS leapfrog, hierarchical": Workload("hierarchical", (7, 1), 1000, 1000, 400),
    "MCLMC step, 8-50-1": Workload("mclmc", SMALL, 927, 927, 16_000),
    "MCLMC step, 8-32-32-32-2": Workload("mclmc", (8, 32, 32, 32, 2), 927, 927, 4000),
    "SGLD step, small": Workload("sgld", SMALL, 128, 1280, 200_000),
    "SGLD step, large": Workload("sgld", LARGE, 128, 1280, 500),
    "100 predictive draws": Workload("predict", SMALL, 128, 128, 400),
}


def tenfold(base: Workload, what: str) -> Workload:
    units = max(base.units // 10, 2)
    if what == "rows":
        # More rows make trees shorter, and the set-up of a run would dominate a few of them.
        units = base.units if base.task == "nuts" else units
        return replace(base, rows=10 * base.rows, total_rows=10 * base.total_rows, units=units)
    if what == "weights":
        return replace(base, sizes=(base.sizes[0], 10 * base.sizes[1], base.sizes[2]), units=units)
    return replace(base, draws=10 * base.draws, units=units)
