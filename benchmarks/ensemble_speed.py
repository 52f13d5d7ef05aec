"""Ten members of an 8-50-1 network trained together, against ten compiled single fits."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import pyro
import torch
from pyro.infer.autoguide import AutoDelta

import pyrobnn
from benchmarks.common import header, remembered, row
from pyrobnn import models

ROWS, BATCH, MEMBERS, ROUNDS = 928, 32, 10, 3
LENGTHS = (2000, 10_000)
SINGLES = "ten fits of `Ensemble(model, 1)`"


def together(size: int, x: Any, y: Any, steps: int, **kind: Any) -> None:
    ensemble = pyrobnn.Ensemble(pyrobnn.BNN(models.MLP(8, 50, 1)), size, compile=True, **kind)
    ensemble.fit(x, y, num_steps=steps, batch_size=BATCH, progress=False)
    assert ensemble.route == "native"


def by_svi(x: Any, y: Any, steps: int) -> None:
    pyro.clear_param_store()
    model = pyrobnn.BNN(models.MLP(8, 50, 1))
    svi = pyrobnn.SVI(model, AutoDelta(model), compile=True)
    svi.fit(x, y, num_steps=steps, batch_size=BATCH, progress=False)
    assert svi.route == "native"


# How to fit, and how often that makes ten members.
WAYS: dict[str, tuple[Callable[..., None], int]] = {
    "`Ensemble(model, 10)`": (partial(together, MEMBERS), 1),
    'the same with `repulsion="kde"`': (partial(together, MEMBERS, repulsion="kde"), 1),
    SINGLES: (partial(together, 1), MEMBERS),
    "ten fits of `SVI` with `AutoDelta`": (by_svi, MEMBERS),
}


def measure(steps: int) -> dict[str, float]:
    """The best of alternating rounds, once each way's native code is built."""
    x, y = torch.randn(ROWS, 8), torch.randn(ROWS)
    seconds: dict[str, list[float]] = {name: [] for name in WAYS}
    for fit, _ in WAYS.values():
        fit(x, y, 10)
    for _ in range(ROUNDS):
        for name, (fit, repeats) in WAYS.items():
            start = time.perf_counter()
            for _ in range(repeats):
                fit(x, y, steps)
            seconds[name].append(time.perf_counter() - start)
    return {name: min(values) for name, values in seconds.items()}


if __name__ == "__main__":
    torch.set_num_threads(1)
    found = [remembered(f"ensemble_speed/{n}", partial(measure, n)) for n in LENGTHS]
    header(
        "Ten members", *(f"{n:,} steps: seconds, and share of the single fits'" for n in LENGTHS)
    )
    for way in WAYS:
        row(
            way,
            *(f"{seconds[way]:.2f}, {seconds[way] / seconds[SINGLES]:.2f}" for seconds in found),
        )
