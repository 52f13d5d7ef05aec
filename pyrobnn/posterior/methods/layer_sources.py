"""Sources for the structured guides: each covers one tensor or one layer."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from pyrobnn.core.data import copies
from pyrobnn.distributions.covariances import Covariance
from pyrobnn.distributions.matrix_normal import LayerGaussian, noise_like
from pyrobnn.distributions.pseudo_data import Conditioned, PseudoData
from pyrobnn.distributions.symmetric import Family
from pyrobnn.posterior.sources import Draws, Parametric, block_sizes, grouped, ungrouped

_DRAWS_FOR_MOMENTS = 1000


class MatrixDraws(Parametric):
    """A layer's matrix normal, conditioned on its pseudo data if it has any."""

    kind = "matrix_normal"

    def __init__(self, names: Sequence[str], tensors: Mapping[str, Tensor]) -> None:
        self._names, self._tensors = list(names), copies(tensors)
        outputs, inputs, pseudo = (
            ungrouped(self._tensors, group) for group in ("outputs", "inputs", "pseudo")
        )
        self.layer = LayerGaussian(
            self._tensors["weight"],
            self._tensors.get("bias"),
            Covariance.from_state(outputs),
            Covariance.from_state(inputs),
        )
        self._pseudo = PseudoData(**pseudo) if pseudo else None

    @classmethod
    def of(
        cls, names: Sequence[str], layer: LayerGaussian, pseudo: PseudoData | None = None
    ) -> "MatrixDraws":
        groups = {"outputs": layer.outputs.state(), "inputs": layer.inputs.state()}
        groups["pseudo"] = vars(pseudo) if pseudo else {}
        bias = {} if layer.bias is None else {"bias": layer.bias}
        return cls(names, {"weight": layer.weight, **bias, **grouped(groups)})

    def _named(self, matrix: Tensor) -> Draws:
        parts = [part for part in self.layer.split(matrix) if part is not None]
        return {name: part.contiguous() for name, part in zip(self._names, parts, strict=True)}

    def draw(self, count: int, generator: torch.Generator) -> Draws:
        noise = noise_like(self.layer.weight, generator)
        matrix = self.layer.draw(noise, (count,))
        if self._pseudo:
            conditioned = Conditioned(self.layer, *self._pseudo.noisy(noise, (count,)))
            matrix = conditioned.move(matrix, noise)
        return self._named(matrix)

    def example(self) -> Draws:
        if self._pseudo is None:
            return self._named(self.layer.matrix.clone())
        return self._named(
            Conditioned(self.layer, self._pseudo.inputs, self._pseudo.outputs).mean()
        )

    def moments(self) -> tuple[Draws, Draws]:
        """Exact, but for an average over a fixed set of draws of the pseudo data's noise."""
        layer = self.layer
        mean, outputs, inputs = layer.matrix, layer.outputs.diagonal(), layer.inputs.diagonal()
        if self._pseudo is None:
            return self._named(mean.clone()), self._named((outputs[:, None] * inputs).sqrt())
        noise = noise_like(mean, torch.Generator(mean.device).manual_seed(0))
        centre = Conditioned(layer, self._pseudo.inputs, self._pseudo.outputs).mean()
        shift, square = torch.zeros_like(mean), torch.zeros_like(mean)
        for size in block_sizes(_DRAWS_FOR_MOMENTS, mean.numel()):
            given = Conditioned(layer, *self._pseudo.noisy(noise, (size,)))
            left = (inputs - given.explained_variance()).clamp(min=0).sum(0)
            shifts = given.mean() - centre
            shift += shifts.sum(0) / _DRAWS_FOR_MOMENTS
            square += (shifts.square().sum(0) + outputs[:, None] * left) / _DRAWS_FOR_MOMENTS
        return self._named(centre + shift), self._named((square - shift**2).clamp(min=0).sqrt())

    def distribution(self, name: str, earlier: Mapping[str, Tensor]) -> Any:
        if self._pseudo is not None:
            return None
        if name == self._names[0]:
            return self.layer.weight_distribution()
        weight = earlier.get(self._names[0])
        return None if weight is None else self.layer.bias_distribution(weight)

    def state(self) -> tuple[dict[str, Tensor], Any]:
        return self._tensors, self._names

    @classmethod
    def from_state(cls, tensors: Mapping[str, Tensor], description: Any) -> "MatrixDraws":
        return cls(description, tensors)


class RowDraws(Parametric):
    """Independent Gaussian rows. `root` holds the Cholesky factor of each, or one for all."""

    kind = "gaussian_rows"

    def __init__(self, name: str, loc: Tensor, root: Tensor) -> None:
        self._name, self.loc, self.root = name, loc.detach().clone(), root.detach().clone()

    def draw(self, count: int, generator: torch.Generator) -> Draws:
        noise = noise_like(self.loc, generator)((len(self.loc), count, self.loc.shape[1]))
        return {self._name: self.loc + (noise @ self.root.mT).transpose(0, 1)}

    def example(self) -> Draws:
        return {self._name: self.loc.clone()}

    def moments(self) -> tuple[Draws, Draws]:
        return self.example(), {self._name: self.root.norm(dim=-1).expand_as(self.loc).clone()}

    def distribution(self, name: str, earlier: Mapping[str, Tensor]) -> Any:
        return dist.MultivariateNormal(self.loc, scale_tril=self.root).to_event(1)

    def state(self) -> tuple[dict[str, Tensor], Any]:
        return {"loc": self.loc, "root": self.root}, self._name

    @classmethod
    def from_state(cls, tensors: Mapping[str, Tensor], description: Any) -> "RowDraws":
        return cls(description, tensors["loc"], tensors["root"])


class MaskedDraws(Parametric):
    """`loc` times a Bernoulli mask of mean one. `keep` has the mask's shape."""

    kind = "masked"

    def __init__(self, name: str, loc: Tensor, keep: Tensor) -> None:
        self._name, self._loc, self._keep = name, loc.detach().clone(), keep.detach().clone()

    def draw(self, count: int, generator: torch.Generator) -> Draws:
        levels = self._keep.new_empty(count, *self._keep.shape).uniform_(generator=generator)
        return {self._name: self._loc * ((levels < self._keep) / self._keep)}

    def example(self) -> Draws:
        return {self._name: self._loc.clone()}

    def moments(self) -> tuple[Draws, Draws]:
        return self.example(), {self._name: self._loc.abs() * (1 / self._keep - 1).sqrt()}

    def state(self) -> tuple[dict[str, Tensor], Any]:
        return {"loc": self._loc, "keep": self._keep}, self._name

    @classmethod
    def from_state(cls, tensors: Mapping[str, Tensor], description: Any) -> "MaskedDraws":
        return cls(description, tensors["loc"], tensors["keep"])


class FamilyDraws(Parametric):
    """Independent entries from a location-scale family."""

    kind = "family"

    def __init__(self, name: str, family: Family, loc: Tensor, scale: Tensor) -> None:
        self._name, self._family = name, family
        self._loc, self._scale = loc.detach().clone(), scale.detach().clone()

    def draw(self, count: int, generator: torch.Generator) -> Draws:
        noise = self._family.standard(self._loc, count, generator)
        return {self._name: self._loc + self._scale * noise}

    def example(self) -> Draws:
        return {self._name: self._loc.clone()}

    def moments(self) -> tuple[Draws, Draws]:
        """NaN or infinite where the family has no such moment."""
        distribution = self.distribution(self._name, {})
        return {self._name: distribution.mean.clone()}, {self._name: distribution.stddev}

    def distribution(self, name: str, earlier: Mapping[str, Tensor]) -> Any:
        return self._family(self._loc, self._scale)

    def state(self) -> tuple[dict[str, Tensor], Any]:
        description = {"site": self._name, "family": asdict(self._family)}
        return {"loc": self._loc, "scale": self._scale}, description

    @classmethod
    def from_state(cls, tensors: Mapping[str, Tensor], description: Any) -> "FamilyDraws":
        family = Family(**description["family"])
        return cls(description["site"], family, tensors["loc"], tensors["scale"])
