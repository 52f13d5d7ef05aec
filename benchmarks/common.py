"""The data folder, and results that survive an interrupted run."""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

RESULTS = Path("output/benchmarks")


def data_file(name: str) -> Path:
    folder = os.environ.get("PYROBNN_DATA")
    if not folder:
        raise SystemExit("Set PYROBNN_DATA to the data folder; see docs/results/index.md.")
    return Path(folder) / name


def load(name: str) -> Any:
    return np.load(data_file(name))


def remembered(name: str, measure: Callable[[], Any]) -> Any:
    """The result of `measure`, which runs only if no earlier run has stored one."""
    path = RESULTS / f"{name}.json"
    if not path.exists():
        result = measure()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(result))
    return json.loads(path.read_text())


def mean_and_error(values: Sequence[float]) -> tuple[float, float]:
    return float(np.mean(values)), float(np.std(values, ddof=1) / np.sqrt(len(values)))


def with_error(values: Sequence[float], digits: int = 3) -> str:
    mean, error = mean_and_error(values)
    return f"{mean:.{digits}f} ± {error:.{digits}f}"


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))
