"""The Laplace evidence as a function of the priors' precisions and the noise, at fixed weights."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyrobnn.core.devices import precise
from pyrobnn.curvature.measure import Measure
from pyrobnn.laplace import expansion
from pyrobnn.laplace.precision import Precision, Priors
from pyrobnn.primitives import sites


class Change(NamedTuple):
    """Logarithms of the factors by which things differ from where they were measured."""

    precisions: Tensor  # one for each weight tensor
    noise: Tensor  # one for each output's standard deviation, if that is learned


class Surface:
    def __init__(
        self, measure: Measure, weights: Sequence[str], noise_site: str | None, is_empirical: bool
    ) -> None:
        self.measure, self.sums, self._weights = measure, measure.total(), weights
        self.precision = Precision(measure, self.sums.tensors)
        self._log_prior, self._priors = expansion.prior_terms(measure, measure.names)
        self._power = 4 if is_empirical else 2  # the curvature falls as this power of the noise
        given = [measure.sites[name] for name in weights]
        self._squares = torch.stack([_standardised(site).square().sum() for site in given])
        self._sizes = self._squares.new_tensor([site["value"].numel() for site in given])
        self._residuals = self._squares[:0]
        if noise_site:
            outputs = measure.free[noise_site].numel()
            runs = (measure.run(piece)["y"] for piece in measure.pieces())
            parts = [_standardised(y).reshape(-1, outputs).square().sum(0) for y in runs]
            self._residuals = torch.stack(parts).sum(0)

    def priors(self, change: Change) -> Priors:
        factors = dict(zip(self._weights, change.precisions.exp(), strict=True))
        return {name: value * factors.get(name, 1.0) for name, value in self._priors.items()}

    def gain(self, change: Change) -> Any:
        """On the curvature. With several outputs each is taken to contribute alike."""
        return (-self._power * change.noise).exp().mean() if len(change.noise) else 1.0

    def log_evidence(self, change: Change) -> Tensor:
        count = self.sums.target_fingerprint[0] / max(len(change.noise), 1)
        fit = -count * change.noise - self._residuals * (-2 * change.noise).expm1() / 2
        prior = (self._sizes * change.precisions - self._squares * change.precisions.expm1()) / 2
        joint = self.sums.log_likelihood + self._log_prior + fit.sum() + prior.sum()
        determinant = self.precision.log_determinant(self.priors(change), self.gain(change))
        return expansion.log_evidence(self.measure, joint, determinant)

    def best(self, limit: float) -> Change:
        """Among the changes of at most `limit` in any log precision."""
        from scipy.optimize import minimize

        sizes = [len(self._squares), len(self._residuals)]

        def loss(values: Any) -> tuple[float, Any]:
            flat = self._squares.new_tensor(values).requires_grad_()
            with torch.enable_grad():
                value = -self.log_evidence(Change(*flat.split(sizes)))
                (slope,) = torch.autograd.grad(value, flat)
            return float(value.detach()), slope.cpu().numpy()

        bounds = [(-limit, limit)] * sizes[0] + [(-limit / 2, limit / 2)] * sizes[1]
        found = minimize(loss, [0.0] * sum(sizes), jac=True, bounds=bounds, method="L-BFGS-B")
        return Change(*self._squares.new_tensor(found.x).split(sizes))

    def slope(self, change: Change, differentiable: Measure, leaf: Tensor) -> Tensor:
        """The evidence's gradient in a `leaf` of the model that `differentiable` measures.

        log |H| depends on it through sums over rows. Their own gradients are found first, so that
        the second pass holds the graph of one piece at a time.
        """
        sums = {key: value.clone().requires_grad_() for key, value in self.sums.tensors.items()}
        gain, differentiable.bases = self.gain(change), self.measure.bases
        with torch.enable_grad():
            value = Precision(self.measure, sums).log_determinant(self.priors(change), gain)
            by_sum = dict(zip(sums, torch.autograd.grad(value, [*sums.values()]), strict=True))
            total = torch.zeros_like(leaf)
            for piece in differentiable.pieces():
                part = differentiable.of(piece, differentiable=True)
                terms = ((by_sum[key].to(own) * own).sum() for key, own in part.tensors.items())
                fit = part.log_likelihood * gain ** (2 / self._power)
                total += torch.autograd.grad(fit - sum(terms) / 2, leaf)[0]
        return total


def _standardised(site: sites.Site) -> Tensor:
    normal = sites.base_distribution(site["fn"])
    gaps: Tensor = (site["value"] - normal.loc) / normal.scale
    return precise(gaps.detach())
