"""Sources of draws. Each holds only tensors, and is registered under the name its files use."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from pyrobnn.data import TensorFormat
from pyrobnn.engine import layout as layouts
from pyrobnn.engine.layout import Layout
from pyrobnn.randomness import spawn_generator

Draws = dict[str, Tensor]

BLOCK_ELEMENTS = 2**22
_DRAWS_FOR_MOMENTS = 4000

SOURCES: dict[str, type["Source"]] = {}


class Source(ABC):
    kind: ClassVar[str]
    chains: int = 1
    size: int | None = None  # the number of draws, if it is finite

    def __init_subclass__(cls) -> None:
        SOURCES[cls.kind] = cls

    @property
    @abstractmethod
    def tensor_format(self) -> TensorFormat: ...

    @abstractmethod
    def blocks(self, count: int) -> Iterator[Draws]:
        """`count` draws, a bounded amount of memory at a time."""

    @abstractmethod
    def example(self) -> Draws:
        """One value of each site, found without random numbers."""

    @abstractmethod
    def moments(self) -> tuple[Draws, Draws]:
        """Each site's mean and standard deviation."""

    @abstractmethod
    def state(self) -> tuple[dict[str, Tensor], Any]:
        """Tensors, and a description that JSON can hold."""

    @classmethod
    @abstractmethod
    def from_state(cls, tensors: Mapping[str, Tensor], description: Any) -> "Source": ...


def block_sizes(count: int, elements_per_draw: int) -> list[int]:
    size = max(BLOCK_ELEMENTS // max(elements_per_draw, 1), 1)
    return [min(size, count - start) for start in range(0, count, size)]


class StoredDraws(Source):
    """Draws with shape (chains, draws, ...) for each site."""

    kind = "draws"

    def __init__(self, draws: Mapping[str, Tensor]) -> None:
        self.draws = dict(draws)
        self.chains, self._length = next(iter(draws.values())).shape[:2]
        self.size = self.chains * self._length

    @property
    def tensor_format(self) -> TensorFormat:
        floats = [value for value in self.draws.values() if value.is_floating_point()]
        return TensorFormat.of(floats[0]) if floats else TensorFormat.default()

    def positions(self, count: int) -> tuple[Tensor, Tensor]:
        """The chain and the place in it of `count` evenly spaced draws."""
        spaced = torch.arange(count) * (self.chains * self._length) // count
        return spaced // self._length, spaced % self._length

    def blocks(self, count: int) -> Iterator[Draws]:
        sizes = block_sizes(count, sum(value[0, 0].numel() for value in self.draws.values()))
        for index in zip(*(part.split(sizes) for part in self.positions(count)), strict=True):
            yield {name: value[index] for name, value in self.draws.items()}

    def example(self) -> Draws:
        return {name: value[0, 0] for name, value in self.draws.items()}

    def moments(self) -> tuple[Draws, Draws]:
        floats = {n: v if v.is_floating_point() else v.float() for n, v in self.draws.items()}
        return (
            {name: value.mean((0, 1)) for name, value in floats.items()},
            {name: value.std((0, 1), correction=0) for name, value in floats.items()},
        )

    def state(self) -> tuple[dict[str, Tensor], Any]:
        return self.draws, list(self.draws)

    @classmethod
    def from_state(cls, tensors: Mapping[str, Tensor], description: Any) -> "StoredDraws":
        return cls({name: tensors[name] for name in description})


class GaussianDraws(Source):
    """N(loc, diag(scale²) + factor factorᵀ) over the unconstrained sites."""

    kind = "gaussian"

    def __init__(self, layout: Layout, loc: Tensor, scale: Tensor, factor: Tensor | None) -> None:
        self.layout = layout
        self.loc, self.scale = loc.detach().clone(), scale.detach().clone()
        self.factor = loc.new_zeros(len(loc), 0) if factor is None else factor.detach().clone()

    @classmethod
    def product(cls, parts: Sequence["GaussianDraws"]) -> "GaussianDraws":
        """Independent Gaussians over different sites, as one."""
        layout = Layout(
            {name: shape for part in parts for name, shape in part.layout.shapes.items()},
            {name: support for part in parts for name, support in part.layout.supports.items()},
        )
        loc, scale = torch.cat([p.loc for p in parts]), torch.cat([p.scale for p in parts])
        return cls(layout, loc, scale, torch.block_diag(*(part.factor for part in parts)))

    @property
    def tensor_format(self) -> TensorFormat:
        return TensorFormat.of(self.loc)

    def blocks(self, count: int) -> Iterator[Draws]:
        # A stream of its own keeps the draws apart from whatever runs between two blocks.
        generator = spawn_generator(self.loc.device)
        width, rank = self.factor.shape
        for size in block_sizes(count, width):
            noise = self.loc.new_empty(size, width).normal_(generator=generator)
            flat = torch.addcmul(self.loc, noise, self.scale, out=noise)
            if rank:
                flat += self.loc.new_empty(size, rank).normal_(generator=generator) @ self.factor.T
            yield self.layout.constrain(self.layout.split(flat))

    def example(self) -> Draws:
        return self.layout.constrain(self.layout.split(self.loc.clone()))

    def moments(self) -> tuple[Draws, Draws]:
        """Exact for real and positive sites; from a fixed set of draws for other supports."""
        spread = (self.scale.square() + self.factor.square().sum(-1)).sqrt()
        means, deviations = self.layout.split(self.loc.clone()), self.layout.split(spread)
        factors = self.layout.split(self.factor.T)
        for name, bijection in self.layout.bijections.items():
            loc, scale = means[name], deviations[name]
            if layouts.is_positive(self.layout.supports[name]):
                means[name] = (loc + scale.square() / 2).exp()
                deviations[name] = means[name] * scale.square().expm1().sqrt()
                continue
            generator, factor = torch.Generator(loc.device).manual_seed(0), factors[name]
            own = loc.new_empty(_DRAWS_FOR_MOMENTS, *loc.shape).normal_(generator=generator)
            shared = loc.new_empty(_DRAWS_FOR_MOMENTS, len(factor)).normal_(generator=generator)
            free = loc + own * self.layout.split(self.scale)[name]
            free += (shared @ factor.reshape(len(factor), loc.numel())).reshape(free.shape)
            deviations[name], means[name] = torch.std_mean(bijection(free), dim=0)
        return means, deviations

    def state(self) -> tuple[dict[str, Tensor], Any]:
        tensors = {"loc": self.loc, "scale": self.scale, "factor": self.factor}
        description = []
        for name, shape in self.layout.shapes.items():
            support, bounds = layouts.describe_support(self.layout.supports[name])
            tensors.update({f"{bound}/{name}": value for bound, value in bounds.items()})
            description.append(
                {"name": name, "shape": list(shape), "support": support, "bounds": list(bounds)}
            )
        return tensors, description

    @classmethod
    def from_state(cls, tensors: Mapping[str, Tensor], description: Any) -> "GaussianDraws":
        supports = {
            site["name"]: layouts.build_support(
                site["support"], {b: tensors[f"{b}/{site['name']}"] for b in site["bounds"]}
            )
            for site in description
        }
        layout = Layout({site["name"]: site["shape"] for site in description}, supports)
        return cls(layout, tensors["loc"], tensors["scale"], tensors["factor"])
