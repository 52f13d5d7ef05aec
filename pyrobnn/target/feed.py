"""Where minibatches come from, arrays or a `DataLoader`, and the three orders that they come in.

`Feed.draw` gives independent batches, as samplers need. A `Stream` gives full batches from shuffled
passes. `ArrayFeed.epoch` gives one shuffled pass, whose last batch may be short.
"""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from pyrobnn.core.calls import Call, Model
from pyrobnn.core.processes import Processes
from pyrobnn.core.randomness import RandomState
from pyrobnn.core.snapshot import Names, Resumable
from pyrobnn.errors import warn
from pyrobnn.target.loaders import (
    NO_BATCHES,
    calls_of,
    keeps_order,
    own_generators,
    rows_in,
    sampling_bias,
)
from pyrobnn.target.minibatch import Rows
from pyrobnn.target.structure import convert, data_format, prepare

Batch = tuple[Tensor, ...]  # row numbers, or a loader's tensors; a compiled step takes either

_ROWS_AT_ONCE, _ROWS_TO_SHUFFLE = 1024, 4096


class Feed(Resumable, ABC):
    size: int  # of a batch
    count: int  # of all rows
    rows: Rows  # some or all of them

    def steps_in(self, epochs: int) -> int:
        """The number of full batches that it takes to see every row so many times."""
        return -(-epochs * self.count // self.size)

    @abstractmethod
    def draw(self, shape: tuple[int, ...], generator: torch.Generator | None) -> Batch:
        """Batches along leading axes of `shape`, the last of which counts chains."""

    def ragged_batch(self, shape: tuple[int, ...]) -> Batch | None:
        """If each batch is padded to a length of its own, the next one, repeated along `shape`."""
        return None

    @abstractmethod
    def call(self, batch: Batch) -> Call:
        """The model's arguments for one batch."""

    @abstractmethod
    def one_pass(self) -> Iterator[Batch]:
        """The rows, once each, in pieces that fit in memory."""


class ArrayFeed(Feed):
    def __init__(self, rows: Rows, size: int, device: torch.device) -> None:
        self.rows, self.size, self.count, self.device = rows, size, rows.count, device

    def draw(self, shape: tuple[int, ...], generator: torch.Generator | None) -> Batch:
        size = (*shape, self.size)
        return (torch.randint(self.count, size, generator=generator, device=self.device),)

    def call(self, batch: Batch) -> Call:
        return self.rows.take(*batch)

    def one_pass(self) -> Iterator[Batch]:
        rows = torch.arange(self.count, device=self.device)
        return zip(rows.split(max(self.size, _ROWS_AT_ONCE)))

    def epoch(self, processes: Processes) -> Iterator[Tensor]:
        """This process's row numbers in each batch."""
        is_whole = self.size >= self.count
        order = torch.arange(self.count) if is_whole else torch.randperm(self.count)
        return map(
            processes.rows, (order if is_whole else processes.of_first(order)).split(self.size)
        )


class LoaderFeed(Feed):
    """A loader's epochs as one stream of rows, so that every batch is full and no row is left out.

    The loader runs on random numbers of its own, which lets a resumed run replay its epoch.
    """

    saved: Names = ("_epoch_start", "_used")
    _ragged_shapes: str | None = None  # of two batches that differ

    def __init__(self, model: Model, loader: DataLoader[Any], kwargs: Mapping[str, Any]) -> None:
        if bias := sampling_bias(loader):
            raise ValueError(bias)
        if keeps_order(loader):
            warn(
                "The DataLoader does not shuffle, so its batches are not random. Use shuffle=True."
            )
        self._model, self.loader = model, loader
        first = next((Call.of_batch(model, batch, {}) for batch in loader), None)
        if first is None:
            raise ValueError(NO_BATCHES)
        self._format = data_format(model, Call.of(model, first.args, {**first.kwargs, **kwargs}))
        self._template = convert(model, first, self._format)
        self._kwargs = prepare(model, Call((), dict(kwargs), ()), self._format).kwargs
        batch = self._tensors(first)
        self.size = len(batch[0])
        self.rows = Rows(self.call(batch), [name for name, _ in first.items()])
        count = rows_in(loader, lambda item: len(self._tensors(Call.of_batch(model, item, {}))[0]))
        self.count = count or sum(len(piece[0]) for piece in self.one_pass())
        self._random = RandomState(generators=own_generators(loader))
        self._epoch_start, self._used = dict(self._random.states), 0
        self._epoch: Iterator[Batch] | None = None
        self._spare: Batch = ()

    def restored(self) -> None:
        self._epoch = None

    def call(self, batch: Batch) -> Call:
        own = self._template.with_tensors(batch)
        return Call(own.args, {**own.kwargs, **self._kwargs}, own.names)

    def one_pass(self) -> Iterator[Batch]:
        return map(self._tensors, calls_of(self._model, self.loader))

    def draw(self, shape: tuple[int, ...], generator: torch.Generator | None) -> Batch:
        count, chains = math.prod(shape), shape[-1]
        if self._epoch is None:
            self._replay_epoch()
        with self._random.in_use():
            pieces = list(self._take(count * self.size))
        if self._ragged_shapes:
            raise ValueError(
                f"The DataLoader gave batches of shapes {self._ragged_shapes}; pad all rows to one "
                "shape."
            )
        # Dealt in turn, the batches of a loader that does not shuffle could miss a chain for ever.
        device = self._format.device
        places = torch.rand(count // chains, chains, generator=generator, device=device).argsort()
        order = places + torch.arange(0, count, chains, device=device)[:, None]
        return tuple(
            torch.cat(column).unflatten(0, (count, self.size))[order.reshape(shape)]
            for column in zip(*pieces, strict=True)
        )

    def ragged_batch(self, shape: tuple[int, ...]) -> Batch | None:
        if not self._ragged_shapes:
            return None
        if self._epoch is None:
            self._replay_epoch()
        with self._random.in_use():
            return tuple(t.expand(*shape, *t.shape) for t in next(self._take(sys.maxsize)))

    def _replay_epoch(self) -> None:
        used, self._random.states = self._used, dict(self._epoch_start)
        with self._random.in_use():
            self._begin_epoch()
            for _ in self._take(used):
                pass

    def _begin_epoch(self) -> None:
        self._epoch_start, self._used, self._spare = self._random.present(), 0, ()
        self._epoch = self.one_pass()

    def _take(self, count: int) -> Iterator[Batch]:
        while count:
            assert self._epoch is not None
            if not (self._spare and len(self._spare[0])):
                self._spare = next(self._epoch, ())
            if not self._spare:
                if not self._used:
                    raise ValueError("The DataLoader is spent; it must start anew for each epoch.")
                self._begin_epoch()
                continue
            piece = tuple(tensor[:count] for tensor in self._spare)
            self._spare = tuple(tensor[count:] for tensor in self._spare)
            self._used, count = self._used + len(piece[0]), count - len(piece[0])
            yield piece

    def _tensors(self, given: Call) -> Batch:
        flat, first = convert(self._model, given, self._format).flatten(), self._template.flatten()
        shapes, expected = ([tuple(t.shape) for t in f.tensors] for f in (flat, first))
        if flat.key != first.key or not shapes:
            raise ValueError(
                "The DataLoader's batches must hold tensors, and differ in nothing else; encode "
                "text and other objects as tensors in its collate_fn."
            )
        if len({shape[:1] for shape in shapes}) > 1 or not all(shapes):
            raise ValueError(
                f"A batch of the DataLoader has shapes {shapes}; each tensor needs one row per "
                "observation. Pass anything else to run as a keyword argument."
            )
        if [shape[1:] for shape in shapes] != [shape[1:] for shape in expected]:
            self._ragged_shapes = f"{expected} and {shapes}"
        return tuple(flat.tensors)


class Stream(Resumable):
    """Full batches without end, with a leading axis of `members`, or none if they share a batch.

    Each member goes through its own `rows`, or through all, in shuffled passes of its own, unless
    the batches are `independent`. Without a feed, every batch is empty.
    """

    saved: Names = ("feed", "_waiting", "_taken")

    def __init__(
        self,
        feed: Feed | None,
        members: int | None,
        *,
        rows: Tensor | None = None,
        size: int | None = None,
        independent: bool = False,
    ) -> None:
        self.feed, self.independent, self._members = feed, independent, members
        self.size = size or (feed.size if feed else 1)
        if rows is None and isinstance(feed, ArrayFeed) and not independent:
            rows = torch.arange(feed.count, device=feed.device).repeat(members or 1, 1)
        self._rows, self._waiting = rows, torch.zeros(1, 0) if rows is None else rows[:, :0]
        self._batches: tuple[Tensor, ...] = ()  # the full ones among the waiting rows
        self._taken = 0

    def __iter__(self) -> Iterator[Batch]:
        return self

    def __next__(self) -> Batch:
        if self.feed is None:
            return ()
        if self.independent or self._rows is None:
            batch = self.feed.draw((self._members or 1,), None)
        else:
            batch = (self._rows if self.size >= self.feed.count else self._next_rows(self._rows),)
        return batch if self._members else tuple(part[0] for part in batch)

    def ragged_batch(self) -> Batch | None:
        members = (self._members,) if self._members else ()
        return self.feed.ragged_batch(members) if self.feed else None

    def restored(self) -> None:
        used = self._waiting.shape[1] // self.size * self.size
        full = self._waiting[:, :used].unflatten(1, (used // self.size, self.size))
        self._batches = full.transpose(0, 1).clone(memory_format=torch.contiguous_format).unbind()

    def _next_rows(self, rows: Tensor) -> Tensor:
        if self._taken == len(self._batches):
            (members, count), spare = rows.shape, self._waiting[:, self._taken * self.size :]
            passes = math.ceil(_ROWS_TO_SHUFFLE / count)
            order = torch.rand(members, passes, count, device=rows.device).argsort().flatten(1)
            self._waiting, self._taken = torch.cat([spare, rows.gather(1, order)], 1), 0
            self.restored()
        self._taken += 1
        return self._batches[self._taken - 1]
