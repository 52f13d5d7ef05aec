"""The table that `MCMC.summary` prints."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from pyro.infer.mcmc import util
from torch import Tensor

from pyrobnn.core import checks

_FEWEST_DRAWS = 4  # for a split R-hat


def summary(
    predictions: Mapping[str, Tensor],
    samples: Mapping[str, Tensor],
    diverging: Tensor | None,
    prob: float,
    max_rows: int | None,
) -> str:
    """Tensors have shape (chains, draws, ...). The statistics are Pyro's own."""
    prob = checks.fraction("prob", prob)
    limit = None if max_rows is None else checks.count("max_rows", max_rows)
    draws = {name: v.cpu().double() for name, v in {**predictions, **samples}.items() if v.numel()}
    if (length := next(iter(samples.values())).shape[1]) < _FEWEST_DRAWS:
        raise ValueError(f"A summary needs {_FEWEST_DRAWS} draws in each chain; got {length}.")
    statistics = util.summary(draws, prob)
    rows = [("", *next(iter(statistics.values())))]
    rows += [row for name, columns in statistics.items() for row in _rows(name, columns, limit)]
    width = max(10, *(len(row[0]) for row in rows if len(row) > 1))
    lines = [" ".join([name.rjust(width), *(f"{c:>9}" for c in cells)]) for name, *cells in rows]
    if diverging is not None:
        lines += ["", f"Number of divergences: {int(diverging.sum())}"]
    return "\n".join(["", *lines])


def _rows(name: str, columns: Mapping[str, Tensor], limit: int | None) -> Iterator[tuple[str, ...]]:
    shape, rhat = columns["r_hat"].shape, columns["r_hat"].flatten()
    shown = list(range(len(rhat)))
    if limit is not None and len(rhat) > limit:
        spread = torch.linspace(0, len(rhat) - 1, limit - 1).long().tolist()
        shown = sorted({*spread, int(rhat.nan_to_num(0).argmax())})
    for index in shown:
        place = f"[{','.join(map(str, np.unravel_index(index, shape)))}]" if shape else ""
        yield (
            name + place,
            *(f"{float(column.flatten()[index]):.2f}" for column in columns.values()),
        )
    if len(shown) < len(rhat):
        yield (f"... and {len(rhat) - len(shown)} more of {name}",)
