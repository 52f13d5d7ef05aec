"""The weights of a mixture, and how many draws each of its parts is owed."""

from typing import Any

import torch
from torch import Tensor

from pyrobnn.core import data


def normalised(weights: Any, count: int) -> Tensor:
    """`count` shares that sum to one; `None` makes them equal."""
    if weights is None:
        weights = torch.ones(count)
    shares = data.as_tensor(weights, "weights").detach().cpu().double()
    if shares.shape != (count,) or not (shares.isfinite() & (shares >= 0)).all() or not any(shares):
        raise ValueError(
            f"weights needs {count} numbers, one for each part, none negative and not all zero; "
            f"got {shares.tolist()}."
        )
    return shares / shares.sum()


def allot(shares: Tensor, count: int) -> list[int]:
    """Whole numbers that sum to `count`: each within one of its share, and right on average."""
    edges = (shares.cumsum(0) * count + torch.rand((), dtype=shares.dtype, device="cpu")).floor()
    edges[-1] = count
    return edges.clamp(max=count).diff(prepend=edges.new_zeros(1)).long().tolist()


def spread_over(size: int, count: int) -> Tensor:
    """`count` evenly spaced places among `size`, which repeat if those are fewer."""
    return torch.arange(count, device="cpu") * size // max(count, 1)


def spread_by_weight(weights: Tensor, count: int, offset: float) -> Tensor:
    """`count` places, each as often as its weight says. `offset`, in [0, 1), settles the ties."""
    levels = (torch.arange(count, dtype=torch.float64, device=weights.device) + offset) / count
    return torch.searchsorted(weights.cumsum(0)[:-1], levels)
