"""Passes over the training data, from arrays or a `DataLoader`, as batches with their scales."""

from collections.abc import Callable, Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import torch
from pyro.infer.autoguide import AutoGuide
from torch.utils.data import DataLoader

from pyrobnn.core import checks
from pyrobnn.core.calls import Call, Model
from pyrobnn.core.processes import checksum
from pyrobnn.core.randomness import forked_random_state
from pyrobnn.errors import warn
from pyrobnn.primitives import sites
from pyrobnn.target.loaders import (
    NO_BATCHES,
    holds_loader,
    own_generators,
    require_whole_set,
    reshuffled,
    rows_in,
    sampling_bias,
    trial_pass,
)
from pyrobnn.target.minibatch import Rows, ScaleData, check_declared_rows
from pyrobnn.target.structure import Structure, inspect_model
from pyrobnn.target.trial_runs import check_data

Batch = tuple[Call, ScaleData | None]


@dataclass(frozen=True)
class Epochs:
    batches: Callable[[], Iterator[Batch]]  # one pass
    length: int | None  # batches in a pass, if that is known
    arrays: Call | None = None  # all the data, unless a loader gives them
    generators: Sequence[torch.Generator] = ()  # a loader's own
    is_recounted: bool = False  # whether a loader's rows differ from its data set's length

    def probe(self) -> Batch:
        """The same batch in every run. Not for the middle of a pass, which a loader may share."""
        with trial_pass(self.generators):
            for batch in self.batches():
                return batch
        raise ValueError(NO_BATCHES)


def make_epochs(
    svi: Any,
    data: tuple[Any, ...],
    kwargs: dict[str, Any],
    batch_size: int | None,
    batch_args: Sequence[str | int] | None,
    plate: str,
) -> Epochs:
    if holds_loader(data):
        if batch_size is not None:
            raise ValueError("A DataLoader makes its own batches; leave batch_size out.")
        return _from_loader(svi, data[0], kwargs, batch_args, plate)
    call = svi._converted(data, kwargs)
    check_data(svi.model, call)
    processes = svi._processes
    if processes.split:
        processes.require_same("the data's checksum", checksum(*call.flatten().tensors))
        processes.require_same("batch_size", batch_size)
    rows = None if batch_size is None and not processes.split else Rows(call, batch_args)
    is_whole = (
        rows is None or batch_size is None or checks.count("batch_size", batch_size) >= rows.count
    )
    if rows is None or (is_whole and not processes.split):
        scale = _whole_data_scale(svi.model, call, plate)
        return Epochs(lambda: iter([(call, scale)]), 1, call)
    size = min(batch_size or rows.count, rows.count)
    _check_batches(svi, rows, len(processes.rows(torch.arange(size))), rows.count, plate)

    def batches() -> Iterator[Batch]:
        order = torch.arange(size) if is_whole else processes.of_first(torch.randperm(rows.count))
        for index in map(processes.rows, order.split(size)):
            yield rows.take(index), ScaleData(plate, rows.count / len(index))

    return Epochs(batches, -(-rows.count // size), call)


def _from_loader(
    svi: Any,
    loader: DataLoader[Any],
    kwargs: dict[str, Any],
    batch_args: Sequence[str | int] | None,
    plate: str,
) -> Epochs:
    if bias := sampling_bias(loader):
        warn(bias)  # no error, since programs that do so have always run
    if svi._processes.split:
        require_whole_set(svi._processes, loader)

    def read(batch: Any) -> tuple[Call, Rows]:
        given = Call.of_batch(svi.model, batch, {})
        call = svi._converted(given.args, {**given.kwargs, **kwargs})
        return call, Rows(call, batch_args or [*call.names, *given.kwargs])

    count, is_checked = rows_in(loader, lambda batch: read(batch)[1].count), False

    def batches() -> Iterator[Batch]:
        nonlocal is_checked
        for call, rows in map(read, reshuffled(loader, svi._processes.of_first)):
            if not is_checked:
                check_data(svi.model, call)
                _check_batches(svi, rows, rows.count, count, plate)
                is_checked = True
            yield call, ScaleData(plate, count / rows.count) if count else None

    if not isinstance(loader.dataset, Sized):
        return Epochs(batches, None, None, own_generators(loader))
    return Epochs(batches, len(loader), None, own_generators(loader), count != len(loader.dataset))


def _whole_data_scale(model: Model, call: Call, plate: str) -> ScaleData | None:
    with forked_random_state():
        structure = inspect_model(model, call)
    frame = structure.frame(plate)
    if frame is None or frame.full_size == frame.size or structure.draws_own_subsample(plate):
        return None
    check_declared_rows(frame, frame.size)
    return ScaleData(plate, 1.0)


def _check_batches(svi: Any, rows: Rows, batch_size: int, count: int | None, plate: str) -> None:
    with forked_random_state():
        structure = rows.inspect(svi.model, batch_size, plate)
    _refuse_local_latents(svi.guide, structure, plate)
    frame = structure.frame(plate)
    if count is not None:
        check_declared_rows(frame, count)
    elif frame.full_size == frame.size:
        raise ValueError(
            "The DataLoader's data set has no length, so batches cannot be scaled to it. Give the "
            "model its size: BNN(..., num_data=)."
        )


def _refuse_local_latents(guide: Any, structure: Structure, plate: str) -> None:
    structure.require_local_sums(plate)
    if isinstance(guide, AutoGuide) and guide.create_plates is None:
        latents, unread = dict(structure.latents), structure.summed.unread
        if hasattr(guide, "leave_out"):
            guide.leave_out(unread)
        else:
            latents |= {name: structure.samples[name] for name in unread}
        for name, site in latents.items():
            if sites.plate_frame(site, plate):
                raise ValueError(
                    f"The latent site {name!r} has one value per row, and the guide cannot tell "
                    "which rows a batch holds. Fit the whole data set at once, or pass the row "
                    "numbers as an argument and give the guide create_plates."
                    + " The guides of pyrobnn.guides sum it out."
                    * (name in unread)
                )
