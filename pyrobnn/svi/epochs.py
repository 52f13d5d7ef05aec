"""What the driver runs for `SVI.fit`: passes over arrays or a `DataLoader`."""

import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from functools import partial
from typing import Any, cast

import torch
from pyro.infer.autoguide import AutoGuide
from torch import Tensor
from torch.utils.data import DataLoader

from pyrobnn.core.calls import Call, Model
from pyrobnn.core.processes import checksum
from pyrobnn.core.randomness import RandomState, forked_random_state
from pyrobnn.errors import warn
from pyrobnn.posterior import Posterior
from pyrobnn.posterior.methods.from_guides import held_out_rows
from pyrobnn.primitives import sites
from pyrobnn.run.driver import VALIDATION_DRAWS, held_out_loss
from pyrobnn.run.method import Block, Method
from pyrobnn.run.options import Options
from pyrobnn.svi.blocks import repeat_step
from pyrobnn.svi.stepper import Stepper
from pyrobnn.target import loaders
from pyrobnn.target.feed import ArrayFeed
from pyrobnn.target.minibatch import Rows, ScaleData, check_declared_rows
from pyrobnn.target.potential import Batching
from pyrobnn.target.structure import Structure, inspect_model
from pyrobnn.target.trial_runs import check_data

ScaledCall = tuple[Call, ScaleData | None]


class Epochs(Method):
    """Its state is the guide's parameters and the real optimiser, which each step writes."""

    length: int | None = 1  # batches in a pass, if that is known
    arrays: Call | None = None  # all the data, unless a loader gives them
    generators: Sequence[torch.Generator] = ()  # a loader's own
    is_recounted = False  # whether a loader's rows differ from its data set's length
    joins_epochs = False  # whether a block of steps may go on into the next epoch
    _take: Callable[[Tensor], Call] | None = None  # of arrays that are cut into batches
    _has_short_batch = False

    def __init__(
        self,
        svi: Stepper,
        data: tuple[Any, ...],
        kwargs: dict[str, Any],
        batching: Batching,
        options: Options,
    ) -> None:
        self.name, self.program, self.steps_taken = type(svi).__name__, svi.program, 0
        self.data, self.kwargs = data, kwargs
        self._svi, self._batching, self._options = svi, batching, options
        batching.check(data)
        if loaders.holds_loader(data):
            self._batches = self._of_loader(data[0])
        else:
            self._batches = self._of_arrays(svi.converted(data, kwargs))
        self.random = RandomState(0, self.generators)  # as it was when this epoch began
        self.done = 0  # the steps of this epoch that were taken before the run was resumed

    def advance(self, goal: int, end: int) -> Iterator[Block]:
        """One epoch, or what is left of it."""
        done, self.done = self.done, 0
        if done:
            with self.random.in_use():
                start, self._pass = self.random.present(), self._batches()
                deque(itertools.islice(self._pass, done), 0)
            self.random.states, self._in_pass = start, done
        else:
            self._begin_pass()
        is_planned = end < sys.maxsize and not self._options.patience
        while self.steps_taken < goal and (batch := next(self._pass, None)) is not None:
            upcoming, self._in_pass = is_planned * (end - self.steps_taken), self._in_pass + 1
            if self._in_pass == self.length:  # the last batch may have its own shape
                upcoming //= self._in_pass
            call, scale = self._read(batch)
            loss = self._svi.step_on(call, scale, upcoming)
            self.steps_taken += 1
            yield Block([loss])
            if self.arrays is not None:
                ends: list[int] = []
                rows, most = self._full_batches(ends), goal - self.steps_taken
                losses = repeat_step(self._svi, call, scale, rows, self._take, most)
                self.steps_taken += len(losses)
                if losses:
                    yield Block(losses, earlier_ends=ends)
        if not self._in_pass:
            raise ValueError(loaders.NO_BATCHES)
        yield Block(ends_epoch=True)

    def _begin_pass(self) -> None:
        if self._options.checkpoint is not None:
            self.random.states = self.random.present()
        self._pass, self._in_pass = self._batches(), 0

    def _full_batches(self, ends: list[int]) -> Iterator[Any]:
        """The next batches, while they are full. `ends` gets the ends of epochs."""
        for count in itertools.count():
            if self._in_pass == self.length:
                if not self.joins_epochs or self._has_short_batch:
                    return
                ends.append(count)
                self._begin_pass()
            if self._has_short_batch and self._in_pass + 1 == self.length:
                return
            self._in_pass += 1
            yield next(self._pass)

    def _read(self, batch: Any) -> ScaledCall:
        """A batch of arrays comes as the numbers of its rows."""
        if self._take is None:
            return cast(ScaledCall, batch)
        return self._take(batch), ScaleData(self._batching.plate, self._row_count / len(batch))

    def losses_in(self, epochs: int) -> None:
        return None

    def probe(self) -> ScaledCall:
        """The same batch in every run. Not for the middle of a pass, which a loader may share."""
        with loaders.trial_pass(self.generators):
            for batch in self._batches():
                return self._read(batch)
        raise ValueError(loaders.NO_BATCHES)

    def held_out_loss(self, validation: Sequence[Any]) -> float:
        svi, training = self._svi, self.arrays
        outline = getattr(svi.guide, "outline", None)
        make = partial(Posterior.from_guide, svi.model, svi.guide, num_samples=VALIDATION_DRAWS)
        if training and outline and outline.shared_discrete:  # the training rows tell of these
            return held_out_loss(partial(make, *training.args, **training.kwargs), validation)
        with held_out_rows():
            return held_out_loss(partial(make, *validation), validation)

    def learned(self) -> Mapping[str, Tensor]:
        svi = self._svi
        moving = set(map(id, [*svi.parameters().values(), *svi.moving_buffers()]))
        return {name: tensor for name, tensor in svi.tensors().items() if id(tensor) in moving}

    def annealing(self) -> list[float]:
        return self._svi.annealing()

    def _of_arrays(self, call: Call) -> Callable[[], Iterator[Any]]:
        self.arrays, processes, batching = call, self._svi.processes, self._batching
        check_data(self._svi.model, call)
        if processes.split:
            processes.require_same("the data's checksum", checksum(*call.flatten().tensors))
            processes.require_same("batch_size", batching.size)
        rows = Rows(call, batching.args) if batching.size or processes.split else None
        if rows is None or ((batching.size or 0) >= rows.count and not processes.split):
            whole = [(call, _whole_data_scale(self._svi.model, call, batching.plate))]
            return whole.__iter__
        feed = ArrayFeed(rows, min(batching.size or rows.count, rows.count), torch.device("cpu"))
        self._check_batches(rows, len(processes.rows(torch.arange(feed.size))), rows.count)
        self.length, self._has_short_batch = feed.steps_in(1), feed.count % feed.size > 0
        self._take, self._row_count = rows.take, feed.count
        return partial(feed.epoch, processes)

    def _of_loader(self, loader: DataLoader[Any]) -> Callable[[], Iterator[ScaledCall]]:
        svi, model, batching = self._svi, self._svi.model, self._batching
        if bias := loaders.sampling_bias(loader):
            warn(bias)  # no error, since programs that do so have always run
        if svi.processes.split:
            loaders.require_whole_set(svi.processes, loader)

        def read(given: Call) -> tuple[Call, Rows]:
            call = svi.converted(given.args, {**given.kwargs, **self.kwargs})
            return call, Rows(call, batching.args or [*call.names, *given.kwargs])

        count = loaders.rows_in(loader, lambda item: read(Call.of_batch(model, item, {}))[1].count)
        self.generators, self.length, is_checked = loaders.own_generators(loader), None, False
        if isinstance(loader.dataset, Sized):
            self.length, self.is_recounted = len(loader), count != len(loader.dataset)

        def batches() -> Iterator[ScaledCall]:
            nonlocal is_checked
            for call, rows in map(read, loaders.calls_of(model, loader, svi.processes.of_first)):
                if not is_checked:
                    check_data(model, call)
                    self._check_batches(rows, rows.count, count)
                    is_checked = True
                yield call, ScaleData(batching.plate, count / rows.count) if count else None

        return batches

    def _check_batches(self, rows: Rows, batch_size: int, count: int | None) -> None:
        plate = self._batching.plate
        with forked_random_state():
            structure = rows.inspect(self._svi.model, batch_size, plate)
        _refuse_local_latents(self._svi.guide, structure, plate)
        frame = structure.frame(plate)
        if count is not None:
            check_declared_rows(frame, count)
        elif frame.full_size == frame.size:
            raise ValueError(
                "The DataLoader's data set has no length, so batches cannot be scaled to it. Give "
                "the model its size: BNN(..., num_data=)."
            )


def _whole_data_scale(model: Model, call: Call, plate: str) -> ScaleData | None:
    with forked_random_state():
        structure = inspect_model(model, call)
    frame = structure.frame(plate)
    if frame is None or frame.full_size == frame.size or structure.draws_own_subsample(plate):
        return None
    check_declared_rows(frame, frame.size)
    return ScaleData(plate, 1.0)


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
