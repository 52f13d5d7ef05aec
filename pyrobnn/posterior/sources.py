"""Sources of draws. Each holds only tensors, and is registered under the name its files use."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, ClassVar, Self

import pyro.distributions as dist
import torch
from torch import Tensor

from pyrobnn.core.data import TensorFormat, join
from pyrobnn.core.randomness import random_integer, spawn_generator
from pyrobnn.target import layout as layouts
from pyrobnn.target.layout import Layout

Draws = dict[str, Tensor]

BLOCK_ELEMENTS = 2**22
_DRAWS_FOR_MOMENTS = 4000

SOURCES: dict[str, type["Source"]] = {}


class Source(ABC):
    kind: ClassVar[str]
    chains: int = 1
    size: int | None = None  # the number of draws, if it is finite
    constants: Mapping[str, Tensor] = {}  # sites that have one value in all draws
    is_linearised = False

    def __init_subclass__(cls) -> None:
        if hasattr(cls, "kind"):
            SOURCES[cls.kind] = cls

    @property
    @abstractmethod
    def tensor_format(self) -> TensorFormat: ...

    @abstractmethod
    def blocks(self, count: int) -> Iterator[Draws]:
        """`count` draws, a bounded amount of memory at a time."""

    def random_blocks(self, count: int, seeds: torch.Generator | None = None) -> Iterator[Draws]:
        """As `blocks`, but stored draws too differ from one call to the next.

        Before it returns, it takes what it needs from `seeds`, or else from the global generator.
        """
        return self.blocks(count)

    def varying(self, block: Draws) -> Draws:
        return {name: value for name, value in block.items() if name not in self.constants}

    @cached_property
    def width(self) -> int:
        """How many numbers differ from draw to draw."""
        return sum(value.numel() for value in self.varying(self.example()).values())

    @abstractmethod
    def example(self) -> Draws:
        """One value of each site, found without random numbers."""

    @abstractmethod
    def moments(self) -> tuple[Draws, Draws]:
        """Each site's mean and standard deviation."""

    def handler(self, is_plan: bool) -> AbstractContextManager[Any] | None:
        """A Pyro handler that the model must run under, which also supplies the `constants`."""
        return None

    def distribution(self, name: str, earlier: Mapping[str, Tensor]) -> Any:
        """The site's exact distribution given `earlier` sites, or `None` if it has no such form."""
        return None

    @abstractmethod
    def state(self) -> tuple[dict[str, Tensor], Any]:
        """Tensors, and a description that JSON can hold."""

    @classmethod
    @abstractmethod
    def from_state(cls, tensors: Mapping[str, Tensor], description: Any) -> "Source": ...


def block_sizes(count: int, elements_per_draw: int) -> list[int]:
    size = max(BLOCK_ELEMENTS // max(elements_per_draw, 1), 1)
    return [min(size, count - start) for start in range(0, count, size)]


def grouped(groups: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Tensor]:
    return {f"{g}/{name}": t for g, members in groups.items() for name, t in members.items()}


def ungrouped(tensors: Mapping[str, Tensor], group: str) -> dict[str, Tensor]:
    prefix = f"{group}/"
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


class Parametric(Source):
    """A distribution, which gives any number of draws."""

    @abstractmethod
    def draw(self, count: int, generator: torch.Generator) -> Draws: ...

    @cached_property
    def tensor_format(self) -> TensorFormat:
        return TensorFormat.of(next(iter(self.example().values())))

    def blocks(self, count: int) -> Iterator[Draws]:
        yield from self.random_blocks(count)

    def random_blocks(self, count: int, seeds: torch.Generator | None = None) -> Iterator[Draws]:
        # A stream of its own keeps the draws apart from whatever runs between two blocks.
        generator = spawn_generator(self.tensor_format.device, seeds)
        return (self.draw(size, generator) for size in block_sizes(count, self.width))


class _Compound(Parametric):
    def __init__(self, parts: Sequence[Parametric]) -> None:
        self.parts = list(parts)

    def state(self) -> tuple[dict[str, Tensor], Any]:
        states = [part.state() for part in self.parts]
        tensors = grouped({str(index): state[0] for index, state in enumerate(states)})
        pairs = zip(self.parts, states, strict=True)
        return tensors, [{"kind": part.kind, "description": state[1]} for part, state in pairs]

    @classmethod
    def from_state(cls, tensors: Mapping[str, Tensor], description: Any) -> Self:
        parts: list[Any] = [
            SOURCES[part["kind"]].from_state(ungrouped(tensors, str(index)), part["description"])
            for index, part in enumerate(description)
        ]
        return cls(parts)


class Product(_Compound):
    """Independent distributions over different sites."""

    kind = "product"

    def __init__(self, parts: Sequence[Parametric]) -> None:
        super().__init__(parts)
        self._owners = {name: part for part in parts for name in part.example()}

    def draw(self, count: int, generator: torch.Generator) -> Draws:
        return _merged(part.draw(count, generator) for part in self.parts)

    def example(self) -> Draws:
        return _merged(part.example() for part in self.parts)

    def moments(self) -> tuple[Draws, Draws]:
        means, deviations = zip(*(part.moments() for part in self.parts), strict=True)
        return _merged(means), _merged(deviations)

    def distribution(self, name: str, earlier: Mapping[str, Tensor]) -> Any:
        return self._owners[name].distribution(name, earlier)


class EqualMixture(_Compound):
    """Distributions over the same sites, which share the draws evenly."""

    kind = "equal_mixture"

    def draw(self, count: int, generator: torch.Generator) -> Draws:
        options: Any = {"generator": generator, "device": generator.device}
        first = torch.randint(len(self.parts), (), **options)
        counts = ((first + torch.arange(count).to(first)) % len(self.parts)).bincount().tolist()
        draws = [part.draw(n, generator) for part, n in zip(self.parts, counts, strict=False) if n]
        order = torch.randperm(count, **options)
        return {name: values[order] for name, values in join(torch.cat, draws).items()}

    def example(self) -> Draws:
        return self.parts[0].example()

    def moments(self) -> tuple[Draws, Draws]:
        means, deviations = join(torch.stack, [part.moments() for part in self.parts])
        return {name: values.mean(0) for name, values in means.items()}, {
            name: (values.square().mean(0) + means[name].var(0, correction=0)).sqrt()
            for name, values in deviations.items()
        }


def mixture_of(sources: Sequence[Any]) -> Source:
    """Of distributions, or of single chains of equally many stored draws."""
    if all(isinstance(source, Parametric) for source in sources):
        return EqualMixture(sources)
    draws = join(torch.cat, [source.draws for source in sources])
    # In random order, so that evenly spaced draws cannot all belong to one component.
    order = torch.randperm(sum(source.size for source in sources))
    return StoredDraws({name: values.flatten(0, 1)[None, order] for name, values in draws.items()})


def _merged(tables: Iterable[Draws]) -> Draws:
    return {name: value for table in tables for name, value in table.items()}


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

    def positions(self, count: int, offset: int = 0) -> tuple[Tensor, Tensor]:
        """The chain and the place in it of `count` evenly spaced draws."""
        spaced = (torch.arange(count) * (self.chains * self._length) + offset) // count
        return spaced // self._length, spaced % self._length

    def random_blocks(self, count: int, seeds: torch.Generator | None = None) -> Iterator[Draws]:
        """Systematic sampling: still evenly spaced, and every draw is as likely as any other."""
        size = self.chains * self._length
        return self.blocks(count, random_integer(size, seeds) if count % size else 0)

    def blocks(self, count: int, offset: int = 0) -> Iterator[Draws]:
        sizes = block_sizes(count, self.width)
        positions = self.positions(count, offset)
        for index in zip(*(part.split(sizes) for part in positions), strict=True):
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


class NoSites(Source):
    """The one draw of a model that has no latent site."""

    kind, size = "point", 1

    @property
    def tensor_format(self) -> TensorFormat:
        return TensorFormat.default()

    def blocks(self, count: int) -> Iterator[Draws]:
        yield {}

    def example(self) -> Draws:
        return {}

    def moments(self) -> tuple[Draws, Draws]:
        return {}, {}

    def state(self) -> tuple[dict[str, Tensor], Any]:
        return {}, None

    @classmethod
    def from_state(cls, tensors: Mapping[str, Tensor], description: Any) -> "NoSites":
        return cls()


class GaussianDraws(Parametric):
    """N(loc, diag(scale²) + factor factorᵀ) over the unconstrained sites."""

    kind = "gaussian"

    def __init__(self, layout: Layout, loc: Tensor, scale: Tensor, factor: Tensor | None) -> None:
        self.layout = layout
        self.loc, self.scale = loc.detach().clone(), scale.detach().clone()
        self.factor = loc.new_zeros(len(loc), 0) if factor is None else factor.detach().clone()

    def draw(self, count: int, generator: torch.Generator) -> Draws:
        return self.layout.constrain(self.layout.split(self.flat_draws(count, generator)))

    def flat_draws(self, count: int, generator: torch.Generator) -> Tensor:
        width, rank = self.factor.shape
        noise = self.loc.new_empty(count, width).normal_(generator=generator)
        flat = torch.addcmul(self.loc, noise, self.scale, out=noise)
        if rank:
            flat += self.loc.new_empty(count, rank).normal_(generator=generator) @ self.factor.T
        return flat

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

    def distribution(self, name: str, earlier: Mapping[str, Tensor]) -> Any:
        loc, scale = (self.layout.split(flat)[name] for flat in (self.loc, self.scale))
        support = self.layout.supports[name]
        if self.factor.shape[1] or not (scale > 0).all():
            return None
        if layouts.is_positive(support):
            return dist.LogNormal(loc, scale)
        normal = dist.Normal(loc, scale)
        if layouts.is_real(support):
            return normal
        return dist.TransformedDistribution(normal, layouts.bijection(support))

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
