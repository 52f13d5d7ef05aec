"""The processes of a `torchrun` job. Every process must make the same calls, in the same order."""

import atexit
import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as distributed
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.data import stored_values

_Value = TypeVar("_Value")
_PATIENCE = timedelta(days=7)  # chains wait for the slowest


class Processes:
    """All processes of the job, or, where work is not `split`, this one alone."""

    def __init__(self, split: str | None = None, options: Sequence[str] = ()) -> None:
        is_split = checks.one_of("split", split, (None, *options)) is not None
        if is_split and not distributed.is_initialized() and "WORLD_SIZE" in os.environ:
            has_nccl = torch.cuda.is_available() and distributed.is_nccl_available()
            backend = "cpu:gloo,cuda:nccl" if has_nccl else "gloo"
            distributed.init_process_group(backend, timeout=_PATIENCE)
            atexit.register(_leave)
        in_job = is_split and distributed.is_initialized()
        self.rank = distributed.get_rank() if in_job else 0
        self.count = distributed.get_world_size() if in_job else 1
        self.split = split if self.count > 1 else None
        self.is_first = self.rank == 0

    def gathered(self, value: _Value) -> list[_Value]:
        """Every process's `value`, with any tensor of the others on the CPU."""
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        distributed.all_gather_object(values, _on_cpu(value))
        return values

    def of_first(self, value: _Value) -> _Value:
        return self.gathered(value if self.is_first else None)[0]  # type: ignore[return-value]

    def joined(self, part: Tensor, dim: int = 0) -> Tensor:
        return torch.cat([piece.to(part) for piece in self.gathered(part)], dim)

    def share(self, name: str, total: int) -> slice:
        """This process's part of `total` chains or members."""
        if total < self.count:
            raise ValueError(f"{name}={total} leaves some of the {self.count} processes idle.")
        return slice(total * self.rank // self.count, total * (self.rank + 1) // self.count)

    def own_seed(self) -> int | None:
        """Differs between processes, even if they were seeded alike."""
        return int(torch.randint(2**62, (self.count,))[self.rank]) if self.split else None

    def rows(self, index: Tensor) -> Tensor:
        """This process's part of the last axis; all of it, if there is too little to share."""
        return index[..., self.rank :: self.count] if 1 < self.count <= index.shape[-1] else index

    @torch.no_grad()
    def averaged(self, tensors: Sequence[Tensor], weight: int) -> list[Tensor]:
        """The weighted mean of each tensor over the processes, in one message. Counters stay."""
        real = [tensor for tensor in tensors if tensor.is_floating_point()]
        flat = weight * torch.cat([*(t.flatten() for t in real), real[0].new_ones(1)])
        distributed.all_reduce(flat)
        parts = iter((flat[:-1] / flat[-1]).split([tensor.numel() for tensor in real]))
        return [next(parts).view(t.shape).to(t) if t.is_floating_point() else t for t in tensors]

    @torch.no_grad()
    def adopt(self, tensors: Mapping[str, Tensor]) -> None:
        """Give these tensors the values that they have in the first process."""
        if self.split:
            shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
            self.require_same("the model's tensors", shapes)
            for name, first in self.of_first(dict(tensors)).items():
                tensors[name].copy_(first)

    def require_same(self, what: str, value: Any) -> None:
        first, *others = self.gathered(value)
        for rank, other in enumerate(others, 1):
            if other != first:
                raise ValueError(
                    f"Processes 0 and {rank} differ in {what}: {first} and {other}. Give each the "
                    "same model and the whole data set, and pyrobnn splits the work."
                )

    @contextmanager
    def together(self) -> Iterator[None]:
        """For work without messages: if it fails in one process, all raise and none is left."""
        try:
            yield
        except Exception as error:
            self.gathered(f"{type(error).__name__}: {error}")
            raise
        for rank, failure in enumerate(self.gathered(None)):
            if failure:
                raise RuntimeError(f"Process {rank} failed. {failure}")


def checksum(*tensors: Tensor) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(
            stored_values(tensor).flatten().contiguous().cpu().view(torch.uint8).numpy().data
        )
    return digest.hexdigest()[:16]


def _on_cpu(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)  # a view would be sent with all its storage
    if isinstance(value, dict):
        return {name: _on_cpu(item) for name, item in value.items()}
    return list(map(_on_cpu, value)) if isinstance(value, list) else value


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
