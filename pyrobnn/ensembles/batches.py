"""The batches that members train on: shuffled passes over the rows, or over a resample of them."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from pyrobnn.target.feed import ArrayBatches, Batch, BatchSource

_ROWS_AT_ONCE = 4096


def resamples(source: BatchSource, size: int) -> Tensor:
    """For each member, as many rows as there are, drawn with replacement."""
    assert isinstance(source, ArrayBatches)
    return torch.randint(source.count, (size, source.count), device=source.device)


def epochs_of(
    source: BatchSource | None, size: int, rows: Tensor | None = None, batch_size: int | None = None
) -> Iterator[Batch]:
    """Full batches without end, with a leading axis of `size` members.

    Each member goes through its own `rows`, or through all, in an order of its own.
    """
    if source is None:
        return itertools.repeat(())
    if not isinstance(source, ArrayBatches):
        return (source.draw((size,), None) for _ in itertools.count())
    if rows is None:
        rows = torch.arange(source.count, device=source.device).repeat(size, 1)
    batch_size = batch_size or source.size
    if batch_size >= source.count:
        return itertools.repeat((rows,))
    return _shuffled(rows, batch_size)


def _shuffled(rows: Tensor, batch_size: int) -> Iterator[Batch]:
    (size, count), spare = rows.shape, rows[:, :0]
    while True:
        noise = torch.rand(size, math.ceil(_ROWS_AT_ONCE / count), count, device=rows.device)
        stream = torch.cat([spare, rows.gather(1, noise.argsort().flatten(1))], 1)
        used = stream.shape[1] // batch_size * batch_size
        spare = stream[:, used:]
        yield from zip(stream[:, :used].unflatten(1, (-1, batch_size)).transpose(0, 1).contiguous())
