"""The matrix P = W_L ⋯ W_1 that a deep network applies (Farquhar et al. 2020).

Independent weights give it correlated entries, which is why depth can stand in for a structured
posterior. Weights are (outputs, inputs), as torch stores them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyrobnn.core import checks, data
from pyrobnn.core.devices import precise
from pyrobnn.core.randomness import seeded
from pyrobnn.core.threads import exclusive
from pyrobnn.engine.batching import Mapper
from pyrobnn.posterior import Posterior
from pyrobnn.target.runs import run_at

Index = Sequence[int] | None

_MOST_ELEMENTS = 2**27


@dataclass(frozen=True)
class ProductMatrix:
    """`mean` is (outputs, inputs), and `covariance` (outputs, inputs, outputs, inputs)."""

    mean: Tensor
    covariance: Tensor

    @property
    def correlation(self) -> Tensor:
        """Between the entries in row-major order; zero for an entry that does not vary."""
        flat = self.covariance.reshape(self.mean.numel(), -1)
        spread = flat.diagonal().sqrt()
        return (flat / spread / spread[:, None]).nan_to_num(0.0, 0.0, 0.0)

    def plot(self, ax: Any = None, *, limit: float | None = None) -> Any:
        """Draw `correlation`, saturating at ±`limit`, and return the axes. Needs matplotlib."""
        from matplotlib import pyplot

        ax = ax or pyplot.subplots()[1]
        correlation = self.correlation.cpu()
        limit = limit or float(correlation.tril(-1).abs().max()) or 1.0
        image = ax.imshow(correlation.numpy(), cmap="RdBu_r", vmin=-limit, vmax=limit)
        ax.figure.colorbar(image, ax=ax, label="correlation", shrink=0.8)
        ax.set(xlabel="entry of the product matrix", xticks=[], yticks=[])
        return ax


def product_matrix(
    means: Sequence[Any], stddevs: Sequence[Any], *, outputs: Index = None, inputs: Index = None
) -> ProductMatrix:
    """The exact moments of the product of matrices with independent entries, first layer first.

    `outputs` and `inputs` select rows and columns. For a bias b, pass [[W, b], [0, 1]].
    """
    layers = _checked_layers(means, stddevs)
    width = layers[0][0].shape[1]
    mean = torch.eye(width).to(layers[0][0])[:, _selection("inputs", inputs, width)]
    rows = _selection("outputs", outputs, len(layers[-1][0]))
    layers[-1] = layers[-1][0][rows], layers[-1][1][rows]
    _check_size(max(len(loc) for loc, _ in layers) * mean.shape[1])
    covariance = None
    for loc, variance in layers:
        # The covariance itself is carried: a difference of second moments would cancel.
        own = torch.einsum("ai,ib,id->abd", variance, mean, mean)
        if covariance is not None:
            own += torch.einsum("ai,ibid->abd", variance, covariance)
            covariance = torch.einsum("ai,ibjd,cj->abcd", loc, covariance, loc)
        own = torch.diag_embed(own.movedim(0, -1), dim1=0, dim2=2)
        mean, covariance = loc @ mean, own if covariance is None else covariance + own
    assert covariance is not None
    return ProductMatrix(mean, covariance)


@exclusive
def local_product_matrix(
    posterior: Posterior,
    x: Any,
    *,
    num_samples: int = 1000,
    outputs: Index = None,
    inputs: Index = None,
    seed: int | None = None,
) -> ProductMatrix:
    """The sampled moments of a network's Jacobian at one row `x`, with a leading axis of one.

    For a piecewise-linear network that is W_L D_(L-1) ⋯ D_1 W_1, where each D holds the slopes that
    are active at `x` under that draw. Inputs and outputs are counted flattened.
    """
    count = checks.count("num_samples", num_samples, minimum=2)
    call = posterior._single("local_product_matrix")._call((x,), {})
    row = call.args[0]
    if not isinstance(row, Tensor) or not row.is_floating_point() or row.shape[:1] != (1,):
        raise ValueError("x must be one real-valued row with a leading axis of one, such as x[:1].")
    columns = _selection("inputs", inputs, row.numel())

    def network(point: Tensor, draw: dict[str, Tensor]) -> Tensor:
        _, found = run_at(posterior._frozen, call.with_tensors([point]), draw | placeholders)
        if len(found) != 1:
            raise ValueError(f"The model must run one BayesianNet; it ran {len(found)}.")
        (output,) = found.values()
        return output.flatten()[_selection("outputs", outputs, output.numel())]

    def jacobian(draw: dict[str, Tensor]) -> Tensor:
        matrix: Tensor = torch.func.jacrev(network)(row, draw).flatten(1)[:, columns]
        return matrix

    placeholders, mapper = posterior._evaluator.plan(call).placeholders, Mapper()
    with seeded(seed):
        blocks = [mapper(jacobian, block) for block in posterior._source.blocks(count)]
    draws = precise(torch.cat(blocks).detach())
    _check_size(draws[0].numel())
    covariance = draws.flatten(1).T.cov().reshape(*draws.shape[1:], *draws.shape[1:])
    return ProductMatrix(draws.mean(0), covariance)


def _checked_layers(means: Sequence[Any], stddevs: Sequence[Any]) -> list[tuple[Tensor, Tensor]]:
    if len(means) != len(stddevs) or not len(means):
        raise ValueError(f"There are {len(means)} means and {len(stddevs)} standard deviations.")
    layers: list[tuple[Tensor, Tensor]] = []
    for index, pair in enumerate(zip(means, stddevs, strict=True)):
        loc, scale = (precise(data.as_tensor(value, f"layer {index}").detach()) for value in pair)
        data.check_values((loc, scale), f"layer {index}")
        follows = loc.dim() == 2 and (not layers or loc.shape[1] == len(layers[-1][0]))
        if not follows or scale.shape != loc.shape:
            raise ValueError(
                f"Layer {index} has the shapes {tuple(loc.shape)} and {tuple(scale.shape)}; both "
                "must be (outputs, inputs), with the inputs that the layer before it gives."
            )
        layers.append((loc, scale.square()))
    return layers


def _selection(name: str, index: Index, size: int) -> list[int]:
    chosen = list(range(size) if index is None else map(int, index))
    if not chosen or not all(-size <= position < size for position in chosen):
        raise ValueError(f"{name} must list positions below {size}; got {index!r}.")
    return chosen


def _check_size(entries: int) -> None:
    if entries**2 > _MOST_ELEMENTS:
        raise ValueError(
            f"The covariance of {entries:,} entries is too large. Select some with inputs=."
        )
