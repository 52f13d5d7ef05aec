"""The posterior precision H = gain × curvature + prior, block by block.

Under KFAC a weight's curvature is S ⊗ A and its bias's is S, so H has the eigenvalues s a + δ.
Where the prior's precision δ differs between entries, only its diagonal in that eigenbasis is kept.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from pyrobnn.core.devices import precise
from pyrobnn.curvature.measure import Key, Measure
from pyrobnn.curvature.priors import block_precisions
from pyrobnn.posterior.methods.laplace import KroneckerDraws
from pyrobnn.posterior.sources import GaussianDraws, Parametric, Product

Priors = Mapping[str, Tensor]  # each site's prior precision: a number, or one for each entry


class Precision:
    def __init__(self, measure: Measure, sums: Mapping[Key, Tensor]) -> None:
        self._free, self._layout = measure.free, measure.potential.layout
        self._sites = measure.sites
        for (_, name), value in sums.items():
            if not value.isfinite().all():
                raise ValueError(
                    f"The curvature of {name or 'the model'!r} is non-finite. Standardise the "
                    "data, or use float64."
                )
        self._matrix = sums.get(("full", ""))
        self._spectra: dict[str, Tensor] = {}
        self._bases: dict[str, tuple[Tensor, Tensor]] = {}
        for weight, names in measure.layers.items() if measure.curvature == "kfac" else ():
            if measure.bases:
                outputs, inputs = measure.bases[weight]
                spectra = [sums["rotated", name].reshape(len(outputs), -1) for name in names]
            else:
                (s, outputs), (a, inputs) = (_eigen(sums[r, weight]) for r in ("outputs", "inputs"))
                spectra = [s.outer(a / sums["mass", weight].clamp(min=1e-30)), s[:, None]]
            for name, spectrum, side in zip(
                names, spectra, (inputs, inputs.new_ones(1, 1)), strict=False
            ):
                self._spectra[name], self._bases[name] = spectrum, (outputs, side)
        self._rest = self._layout.only([n for n in measure.names if n not in self._bases])
        for name in self._rest.shapes if self._matrix is None else ():
            zeros = precise(torch.zeros_like(self._free[name]))
            self._spectra[name] = sums.get(("diagonal", name), zeros)

    def log_determinant(self, priors: Priors, gain: Tensor | float = 1.0) -> Tensor:
        if self._matrix is not None:
            return 2 * self._cholesky(priors, gain).diagonal().log().sum()
        terms = (self._eigenvalues(name, priors, gain).log().sum() for name in self._spectra)
        return torch.stack(list(terms)).sum()

    def is_safely_positive(self, priors: Priors) -> bool:
        """Whether H would be positive definite even if the prior's negative parts were doubled."""
        if all((prior >= 0).all() for prior in priors.values()):
            return True
        try:
            self.log_determinant({name: p + p.clamp(max=0) for name, p in priors.items()})
        except _NotConcaveError:
            return False
        return True

    def gaussian(self, priors: Priors, gain: Tensor | float = 1.0) -> Product:
        scales = {name: self._eigenvalues(name, priors, gain).rsqrt() for name in self._spectra}
        parts: list[Parametric] = [
            KroneckerDraws(name, self._free[name], *bases, scales[name])
            for name, bases in self._bases.items()
        ]
        if self._rest.size:
            loc = self._rest.flatten(self._free)
            if self._matrix is None:
                scale, factor = self._rest.flatten(scales).to(loc), None
            else:
                root = self._cholesky(priors, gain)
                identity = torch.eye(len(root), dtype=root.dtype, device=root.device)
                scale = torch.zeros_like(loc)
                factor = torch.linalg.solve_triangular(root.T, identity, upper=True).to(loc)
            parts.append(GaussianDraws(self._rest, loc, scale, factor))
        return Product(parts)

    def _eigenvalues(self, name: str, priors: Priors, gain: Tensor | float) -> Tensor:
        prior = priors[name]
        if prior.dim() and name in self._bases:
            outputs, inputs = (basis.to(prior).square() for basis in self._bases[name])
            prior = outputs.T @ prior.reshape(len(outputs), -1) @ inputs
        values: Tensor = gain * self._spectra[name] + prior
        if not (values > 0).all():
            raise _NotConcaveError(name)
        return values

    def _cholesky(self, priors: Priors, gain: Tensor | float) -> Tensor:
        assert self._matrix is not None
        diagonal = {n: priors[n].expand(shape) for n, shape in self._rest.free_shapes.items()}
        matrix = gain * self._matrix + torch.diag(self._rest.flatten(diagonal))
        for name in diagonal:
            if (blocks := block_precisions(self._sites[name])) is not None:
                at = self._rest.positions([name], matrix.device).reshape(len(blocks), -1, 1)
                matrix[at, at.mT] += blocks - torch.diag_embed(blocks.diagonal(0, 1, 2))
        root, failed = torch.linalg.cholesky_ex(matrix)
        if failed:
            places = self._rest.split(torch.arange(1, len(root) + 1))
            raise _NotConcaveError(next(n for n, at in places.items() if int(failed) in at))
        return root


def _eigen(matrix: Tensor) -> tuple[Tensor, Tensor]:
    values, vectors = torch.linalg.eigh(matrix)
    return values.clamp(min=0), vectors


class _NotConcaveError(ValueError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"The posterior has no positive curvature at {name!r}, so no Gaussian fits there. Give "
            "it a narrower prior, or use float64."
        )
