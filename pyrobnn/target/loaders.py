"""What a `DataLoader` tells of its rows, their order and its random numbers."""

from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from pyrobnn.core import data
from pyrobnn.core.calls import Call, Model
from pyrobnn.core.processes import Processes, checksum
from pyrobnn.core.randomness import RandomState, seeded
from pyrobnn.errors import warn

NO_BATCHES = "The DataLoader gave no batches: it is empty, or used up."
UNEVEN = "The batches cannot be joined, since their shapes differ: pad all rows to one shape."
_NEARLY_ALL = 0.9


def holds_loader(args: Sequence[Any]) -> bool:
    return len(args) == 1 and isinstance(args[0], DataLoader)


def _outer_sampler(loader: DataLoader[Any]) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def row_sampler(loader: DataLoader[Any]) -> Any:
    """What chooses a loader's rows, inside any sampler of batches."""
    outer = _outer_sampler(loader)
    return getattr(outer, "sampler", outer)


def own_generators(loader: DataLoader[Any]) -> list[torch.Generator]:
    owners = (loader, row_sampler(loader))
    return [generator for owner in owners if (generator := getattr(owner, "generator", None))]


def require_whole_set(processes: Processes, loader: DataLoader[Any]) -> None:
    """A loader of a part of the data would pass that part off as the whole."""
    sampler, rows = row_sampler(loader), loader.dataset
    if not isinstance(sampler, DistributedSampler) or sampler.num_replicas != processes.count:
        raise ValueError(
            "With split='data' a DataLoader needs sampler=DistributedSampler(dataset), of the "
            f"whole data set and for all {processes.count} processes."
        )
    count = len(rows)  # type: ignore[arg-type]
    processes.require_same("the number of rows and of batches", (count, len(loader)))

    def sample_checksum() -> str:
        with seeded(0):
            some = [rows[index] for index in (0, count // 2, count - 1)]
            batch = loader.collate_fn(some) if loader.batch_sampler else some
        return checksum(*(tensor for _, tensor in data.named_tensors(batch, "")))

    own = sample_checksum()
    if all(processes.gathered(own == sample_checksum())):  # or else NumPy or Python augments them
        processes.require_same("the checksum of some rows of the loader's data set", own)


def calls_of(
    model: Model, loader: DataLoader[Any], agree: Callable[[int], int] = int
) -> Iterator[Call]:
    """One pass. Left alone, a `DistributedSampler` would give a process the same rows in each."""
    sampler = row_sampler(loader)
    if isinstance(sampler, DistributedSampler):
        if sampler.num_replicas > 1 and not sampler.shuffle:
            raise ValueError("The DistributedSampler needs shuffle=True, to treat all rows alike.")
        sampler.set_epoch(agree(int(torch.randint(2**31, ()))))
    return (Call.of_batch(model, batch, {}) for batch in loader)


@contextmanager
def trial_pass(generators: Sequence[torch.Generator], seed: int = 0) -> Iterator[None]:
    """A pass inside is the same in every run, and leaves torch's random numbers as they were."""
    with RandomState(seed, generators).in_use():
        for generator in generators:
            generator.manual_seed(seed)
        yield


def sampling_bias(loader: DataLoader[Any]) -> str | None:
    """Why the loader's rows give another posterior than its data set does, if they do."""
    sampler = row_sampler(loader)
    if isinstance(sampler, WeightedRandomSampler):
        return (
            "A WeightedRandomSampler counts some rows more than others, which changes the "
            "posterior. Use shuffle=True, and put any weights in the model."
        )
    if keeps_order(loader) and drops_rows(loader):
        return (
            "With drop_last and no shuffling the DataLoader never gives its last rows. Use "
            "shuffle=True."
        )
    return None


def gives_each_row_once(loader: DataLoader[Any]) -> bool:
    """As a sum over the rows needs, such as that of the curvature."""
    return not (drops_rows(loader) or getattr(row_sampler(loader), "replacement", False))


def keeps_order(loader: DataLoader[Any]) -> bool:
    sampler = row_sampler(loader)
    return isinstance(sampler, SequentialSampler) or hasattr(sampler, "__getitem__")


def drops_rows(loader: DataLoader[Any]) -> bool:
    batches, sampler = _outer_sampler(loader), row_sampler(loader)
    size = getattr(batches, "batch_size", 1)
    is_cut = getattr(batches, "drop_last", False) and sampler is not batches
    return bool(is_cut and isinstance(sampler, Sized) and len(sampler) % size)


def rows_in(loader: DataLoader[Any], rows_of: Callable[[Any], int]) -> int | None:
    """The number of rows that the loader draws from, unless its data set has no length.

    `rows_of` counts the rows of a batch, for a data set whose items are whole batches.
    """
    dataset = loader.dataset
    if not isinstance(dataset, Sized):
        return None
    with trial_pass(own_generators(loader)):
        if isinstance(dataset, IterableDataset):
            if loader.batch_sampler is not None:
                return len(dataset)
            return sum(map(rows_of, islice(loader, len(dataset))))
        items = _chosen_items(loader, len(dataset))
        if loader.batch_sampler is not None or _is_list(next(iter(loader.sampler), [])):
            return len(items)
        return sum(rows_of(loader.collate_fn(dataset[item])) for item in items)


def _chosen_items(loader: DataLoader[Any], size: int) -> Sequence[Any]:
    """The indices that the sampler draws from. One of the user's own is asked for two passes."""
    sampler = row_sampler(loader)
    if type(sampler) is SubsetRandomSampler:
        return sampler.indices
    if type(sampler) in (RandomSampler, SequentialSampler):
        return range(len(sampler.data_source))
    if isinstance(sampler, WeightedRandomSampler | DistributedSampler):
        return range(size)

    is_list = hasattr(sampler, "__getitem__")  # any other sampler may be endless

    def one_pass(seed: int) -> list[Any]:
        gives_batches = sampler is loader.batch_sampler
        with trial_pass(own_generators(loader), seed):
            items = chain.from_iterable(i if gives_batches or _is_list(i) else [i] for i in sampler)
            some = islice(items, None if is_list else 2 * size)
            return [i.item() if hasattr(i, "item") else i for i in some]

    first, second = one_pass(0), one_pass(1)
    if is_list and len(first) >= 2 * size:
        warn(
            f"The DataLoader's sampler lists {len(first)} of its data set's {size} items, and each "
            "counts as often as it is listed. For several epochs, use shuffle=True and epochs=."
        )
    if (is_list or len(first) < 2 * size) and sorted(map(str, first)) == sorted(map(str, second)):
        return first
    if len({*map(str, first + second)}) < _NEARLY_ALL * size:
        warn(
            "The DataLoader's sampler does not give the same rows once in each pass, so it is "
            f"taken to draw evenly from all {size} items of its data set. If it draws from only "
            "some, give the loader a Subset of those."
        )
    return range(size)


def _is_list(index: Any) -> bool:
    return isinstance(index, list | range) or getattr(index, "ndim", 0) > 0
