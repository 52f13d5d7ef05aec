"""Where a sampler's minibatches come from: arrays or a `DataLoader`.

A batch is a tuple of tensors, which a compiled step takes as arguments.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from pyrobnn.core.calls import Call, Model
from pyrobnn.core.randomness import RandomState
from pyrobnn.core.snapshot import Names, Resumable
from pyrobnn.errors import warn
from pyrobnn.target.loaders import (
    NO_BATCHES,
    keeps_order,
    own_generators,
    reshuffled,
    rows_in,
    sampling_bias,
)
from pyrobnn.target.minibatch import Rows
from pyrobnn.target.structure import convert, data_format, prepare

Batch = tuple[Tensor, ...]

_ROWS_AT_ONCE = 1024


class BatchSource(Resumable, ABC):
    size: int  # of a batch
    count: int  # of all rows
    rows: Rows  # some or all of them

    @abstractmethod
    def draw(self, shape: tuple[int, ...], generator: torch.Generator | None) -> Batch:
        """Batches along leading axes of `shape`, the last of which counts chains."""

    @abstractmethod
    def call(self, batch: Batch) -> Call:
        """The model's arguments for one batch."""

    @abstractmethod
    def one_pass(self) -> Iterator[Batch]:
        """The rows, once each, in pieces that fit in memory."""


class ArrayBatches(BatchSource):
    """Row numbers, drawn with replacement."""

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


class LoaderBatches(BatchSource):
    """A loader's epochs as one stream of rows, so that every batch is full and no row is left out.

    The loader runs on random numbers of its own, which lets a resumed run replay its epoch.
    """

    saved: Names = ("_epoch_start", "_used")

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
        batches = reshuffled(self.loader)
        return (self._tensors(Call.of_batch(self._model, batch, {})) for batch in batches)

    def draw(self, shape: tuple[int, ...], generator: torch.Generator | None) -> Batch:
        count, chains = math.prod(shape), shape[-1]
        if self._epoch is None:
            self._replay_epoch()
        with self._random.in_use():
            pieces = list(self._take(count * self.size))
        # Dealt in turn, the batches of a loader that does not shuffle could miss a chain for ever.
        device = self._format.device
        places = torch.rand(count // chains, chains, generator=generator, device=device).argsort()
        order = places + torch.arange(0, count, chains, device=device)[:, None]
        return tuple(
            torch.cat(column).unflatten(0, (count, self.size))[order.reshape(shape)]
            for column in zip(*pieces, strict=True)
        )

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
            raise ValueError(
                f"The DataLoader gave batches of shapes {expected} and {shapes}; pad all rows to "
                "one shape."
            )
        return tuple(flat.tensors)
