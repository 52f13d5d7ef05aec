"""Taking a distribution apart into tensors, and building it again from others."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch import distributions as td
from torch.distributions.utils import lazy_property

from pyrobnn.distributions.zero_inflated import ZeroInflated

# A distribution takes one of each group and derives the others; the first is preferred.
_ALTERNATIVES = (
    ("logits", "probs"),
    ("scale_tril", "covariance_matrix", "precision_matrix"),
    ("gate_logits", "gate"),
)
# The attributes that hold a distribution's first arguments, where those are no tensors.
_LEADING: dict[type, tuple[str, ...]] = {
    td.Independent: ("base_dist", "reinterpreted_batch_ndims"),
    dist.Independent: ("base_dist", "reinterpreted_batch_ndims"),
    td.MixtureSameFamily: ("mixture_distribution", "component_distribution"),
    dist.MixtureSameFamily: ("mixture_distribution", "component_distribution"),
    dist.ZeroInflatedDistribution: ("base_dist",),
    ZeroInflated: ("base_dist",),
}
FAILURES = (TypeError, ValueError, RuntimeError, AttributeError, IndexError)


@dataclass(frozen=True)
class Family:
    """A class of distributions, and what its constructor needs."""

    kind: type
    tensors: tuple[str, ...]
    leading: tuple[tuple[str, Any], ...]  # each a `Family` in its turn, or a plain setting

    @classmethod
    def of(cls, example: Any) -> "Family":
        kind: Any = type(example)
        leading = []
        for attribute in _LEADING.get(kind, ()):
            part = getattr(example, attribute)
            leading.append((attribute, cls.of(part) if isinstance(part, td.Distribution) else part))
        names = (name for name in example.arg_constraints if name in _accepted(kind))
        return cls(kind, tuple(n for n in names if not _is_derived(example, n)), tuple(leading))

    @classmethod
    def checked(cls, example: Any) -> "Family | None":
        """`None` if `example` cannot be built again from its parameters. It draws a value."""
        try:
            family = cls.of(example)
            twin, value = family.mapped(example, lambda tensor: tensor[None]), example.sample()
            same = torch.allclose(twin.log_prob(value)[0], example.log_prob(value), atol=1e-5)
        except FAILURES:
            return None
        return family if same and twin.batch_shape == (1, *example.batch_shape) else None

    @property
    def names(self) -> tuple[str, ...]:
        inner = (f"{a}.{name}" for a, part in self._parts().items() for name in part.names)
        return (*self.tensors, *inner)

    def _parts(self) -> dict[str, "Family"]:
        return {attribute: part for attribute, part in self.leading if isinstance(part, Family)}

    def parameters(self, distribution: Any) -> dict[str, Tensor]:
        """The shape of each begins with the batch shape."""
        parameters, batch = {}, distribution.batch_shape
        for name in self.tensors:
            value = getattr(distribution, name)
            is_point = isinstance(distribution, dist.Delta)  # its constraint does not tell
            event_dim = 0 if is_point else distribution.arg_constraints[name].event_dim
            parameters[name] = value.expand(batch + value.shape[value.dim() - event_dim :])
        for attribute, family in self._parts().items():
            part = getattr(distribution, attribute)
            if part.batch_shape[: len(batch)] != batch:
                part = part.expand(batch)
            parameters |= {f"{attribute}.{n}": v for n, v in family.parameters(part).items()}
        return parameters

    def build(self, parameters: Mapping[str, Tensor]) -> Any:
        leading = [
            part.build({name: parameters[f"{attribute}.{name}"] for name in part.names})
            if isinstance(part, Family)
            else part
            for attribute, part in self.leading
        ]
        return self.kind(*leading, **{n: parameters[n] for n in self.tensors}, validate_args=False)

    def mapped(self, distribution: Any, change: Callable[[Tensor], Tensor]) -> Any:
        """The distribution with its batch axes rearranged by `change`."""
        return self.build({n: change(p) for n, p in self.parameters(distribution).items()})


@cache
def _accepted(kind: type) -> frozenset[str]:
    return frozenset(inspect.signature(kind).parameters)


def _is_derived(distribution: Any, name: str) -> bool:
    group = next((group for group in _ALTERNATIVES if name in group), (name,))
    if not isinstance(getattr(type(distribution), name, None), lazy_property):
        return name != group[0]
    return name != next((key for key in vars(distribution) if key in group), None)
