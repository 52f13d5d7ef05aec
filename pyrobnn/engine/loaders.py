"""What a `DataLoader` tells of its rows, their order and its random numbers."""

from collections.abc import Callable, Sequence, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler

from pyrobnn import data
from pyrobnn.processes import Processes, checksum
from pyrobnn.randomness import seeded

NO_BATCHES = "The DataLoader gave no batches: it is empty, or used up."


def holds_loader(args: Sequence[Any]) -> bool:
    return len(args) == 1 and isinstance(args[0], DataLoader)


def row_sampler(loader: DataLoader[Any]) -> Any:
    """What chooses a loader's rows, inside any sampler of batches."""
    outer = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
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

    def digest() -> str:
        with seeded(0):
            some = [rows[index] for index in (0, count // 2, count - 1)]
            batch = loader.collate_fn(some) if loader.batch_sampler else some
        return checksum(*(tensor for _, tensor in data.named_tensors(batch, "")))

    if all(processes.gathered(digest() == digest())):  # or else NumPy or Python augments them
        processes.require_same("the checksum of some rows of the loader's data set", digest())


def reshuffled(loader: DataLoader[Any], agree: Callable[[int], int] = int) -> DataLoader[Any]:
    """Left alone, a `DistributedSampler` gives a process the same rows in every epoch."""
    sampler = row_sampler(loader)
    if isinstance(sampler, DistributedSampler):
        if sampler.num_replicas > 1 and not sampler.shuffle:
            raise ValueError("The DistributedSampler needs shuffle=True, to treat all rows alike.")
        sampler.set_epoch(agree(int(torch.randint(2**31, ()))))
    return loader


def rows_in(loader: DataLoader[Any]) -> int | None:
    """The size of the training set: the subset that a sampler names, or else the whole."""
    sampler = row_sampler(loader)
    if hasattr(sampler, "indices"):
        return len(sampler.indices)
    if isinstance(sampler, list | range) and all(isinstance(row, int) for row in sampler):
        return len(sampler)
    return len(loader.dataset) if isinstance(loader.dataset, Sized) else None
