"""The states after each step of a block, or the inputs of those steps."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

State = TypeVar("State")


@dataclass(frozen=True)
class States(Sequence[State]):
    """Python keeps a row for each step. Native code fills a column for each tensor of the state."""

    rows: Sequence[Any] = ()
    columns: Sequence[Tensor] = ()
    error: Exception | None = None  # what ended the block early
    named: Callable[[Any], Any] = tuple

    @classmethod
    def of(cls, steps: Iterable[Any]) -> "States[Any]":
        rows: list[Any] = []
        try:
            rows.extend(steps)
        except Exception as error:
            return cls(rows, error=error)
        return cls(rows)

    def __len__(self) -> int:
        return len(self.columns[0] if self.columns else self.rows)

    def __getitem__(self, index: Any) -> Any:
        """An index gives a state, and a slice or a list gives `States`."""
        if isinstance(index, int):
            return self.named([c[index] for c in self.columns] or self.rows[index])
        if self.columns:
            return replace(self, columns=[column[index] for column in self.columns])
        rows = self.rows
        return replace(
            self, rows=rows[index] if isinstance(index, slice) else [rows[i] for i in index]
        )

    def __iter__(self) -> Iterator[State]:
        return map(self.named, zip(*self.columns, strict=True) if self.columns else self.rows)

    def stacked(self, field: Callable[[State], Tensor]) -> Tensor:
        """One field of every state, along a new first axis."""
        if self.columns:
            return field(self.named(self.columns))
        return torch.stack([field(self.named(row)) for row in self.rows])
