"""Latent sites as one flat, unconstrained vector."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import pyro.distributions as dist
import torch
from pyro.distributions import constraints
from torch import Tensor
from torch.distributions import biject_to

_BOUNDS = ("lower_bound", "upper_bound")
_NAMED_SUPPORTS = (
    "softplus_positive",
    "simplex",
    "ordered_vector",
    "positive_ordered_vector",
    "corr_cholesky",
    "corr_matrix",
    "lower_cholesky",
    "softplus_lower_cholesky",
    "unit_lower_cholesky",
    "positive_definite",
)


def base_support(support: Any) -> Any:
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


def is_real(support: Any) -> bool:
    return isinstance(base_support(support), type(constraints.real))


def is_positive(support: Any) -> bool:
    """Whether the support is mapped to the real line by a plain logarithm."""
    base = base_support(support)
    is_half_line = type(base) in (constraints.greater_than, constraints.greater_than_eq)
    return is_half_line and not isinstance(base.lower_bound, Tensor) and base.lower_bound == 0


def bounds(support: Any) -> dict[str, Any]:
    base = base_support(support)
    return {name: getattr(base, name) for name in _BOUNDS if hasattr(base, name)}


def bijection(support: Any) -> Any:
    """From the real line to `support`, as Pyro's own inference does it."""
    return (
        dist.transforms.ExpTransform() if is_positive(support) else biject_to(base_support(support))
    )


def describe_support(support: Any) -> tuple[str, dict[str, Tensor]]:
    """A name and tensors from which `build_support` makes the support again."""
    base = base_support(support)
    if is_real(base) or is_positive(base):
        return ("real" if is_real(base) else "positive"), {}
    for name in _NAMED_SUPPORTS:
        if type(base) is type(getattr(constraints, name)):
            return name, {}
    if not bounds(base):
        raise ValueError(f"The support {base} cannot be written to a file.")
    return "bounded", {name: torch.as_tensor(bound) for name, bound in bounds(base).items()}


def build_support(name: str, limits: Mapping[str, Tensor]) -> Any:
    if name in ("real", "positive", *_NAMED_SUPPORTS):
        return getattr(constraints, name)
    if len(limits) == 2:
        return constraints.interval(**limits)
    return (constraints.greater_than if "lower_bound" in limits else constraints.less_than)(
        **limits
    )


class Layout:
    """The order, shapes and supports of the sites in a flat vector."""

    def __init__(self, shapes: Mapping[str, torch.Size], supports: Mapping[str, Any]) -> None:
        self.shapes = {name: torch.Size(shape) for name, shape in shapes.items()}
        self.supports = dict(supports)
        self.bijections = {n: bijection(s) for n, s in supports.items() if not is_real(s)}
        self.free_shapes = {
            name: torch.Size(self.bijections[name].inverse_shape(shape))
            if name in self.bijections
            else shape
            for name, shape in self.shapes.items()
        }
        self._sizes = [shape.numel() for shape in self.free_shapes.values()]
        self.size = sum(self._sizes)

    def split(self, flat: Tensor) -> dict[str, Tensor]:
        """Unconstrained values by site; leading axes are kept."""
        parts = zip(self.free_shapes.items(), flat.split(self._sizes, dim=-1), strict=True)
        return {name: part.reshape(flat.shape[:-1] + shape) for (name, shape), part in parts}

    def flatten(self, free: Mapping[str, Tensor]) -> Tensor:
        parts = []
        for name, shape in self.free_shapes.items():
            leading = free[name].shape[: free[name].dim() - len(shape)]
            parts.append(free[name].reshape(*leading, shape.numel()))
        return torch.cat(parts, dim=-1)

    def only(self, names: Sequence[str]) -> "Layout":
        return Layout({n: self.shapes[n] for n in names}, {n: self.supports[n] for n in names})

    def positions(self, names: Collection[str], device: torch.device) -> Tensor:
        """Where the entries of these sites are in the flat vector."""
        places = self.split(torch.arange(self.size, device=device))
        return torch.cat([place.flatten() for name, place in places.items() if name in names])

    def constrain(self, free: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {n: self.bijections[n](v) if n in self.bijections else v for n, v in free.items()}

    def unconstrain(self, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {
            n: self.bijections[n].inv(v) if n in self.bijections else v for n, v in values.items()
        }

    def first_non_finite(self, flat: Tensor) -> str | None:
        return next((n for n, v in self.split(flat).items() if not v.isfinite().all()), None)
