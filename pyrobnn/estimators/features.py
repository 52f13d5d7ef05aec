"""From a table of numbers to a network's inputs, in tensor operations that can be exported."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

LINEAR_RANGE = 3.0  # in robust standard deviations


class Features(NamedTuple):
    """The scaled numbers, which of them are missing, indicators of categories, and the rest."""

    places: Tensor  # of the table's columns of numbers
    scalings: Tensor  # (4, those): a robust centre and spread, and then a mean and a deviation
    indicated: Tensor  # the columns that had missing numbers in training
    levels: Tensor  # (2, indicators): a column, and a code
    passed: Tensor = torch.zeros(0, dtype=torch.int64)  # topics, and codes of large categories

    @classmethod
    def of(
        cls,
        places: Sequence[int],
        scalings: np.ndarray,
        indicated: Sequence[int],
        levels: Sequence[tuple[int, int]],
    ) -> "Features":
        first, second, third = (np.array(own, np.int64) for own in (places, indicated, levels))
        return cls(*map(torch.from_numpy, (first, scalings, second, third.reshape(-1, 2).T.copy())))

    def __call__(self, table: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        parts = []
        if len(self.places):
            robust = (table.index_select(1, self.places) - self.scalings[0]) / self.scalings[1]
            is_missing = robust.isnan()
            robust = robust.masked_fill(is_missing, 0).to(dtype)
            mean, deviation = self.scalings[2].to(dtype), self.scalings[3].to(dtype)
            # Logarithmic far out: an outlier cannot swamp a column, and still looks far away.
            scaled = (LINEAR_RANGE * (robust / LINEAR_RANGE).asinh() - mean) / deviation
            parts.append(scaled.masked_fill(is_missing, 0))
        if len(self.indicated):
            parts.append(table.index_select(1, self.indicated).isnan().to(dtype))
        if self.levels.numel():
            parts.append((table.index_select(1, self.levels[0]) == self.levels[1]).to(dtype))
        if len(self.passed):
            parts.append(table.index_select(1, self.passed).to(dtype))
        return torch.cat(parts, 1) if parts else table.new_zeros(len(table), 1, dtype=dtype)
