"""The moments of the product of a network's weight matrices (Farquhar et al. 2020).

Even when all the weights are independent, the entries of their product are correlated. A deep
mean-field network can therefore represent correlations that a single layer cannot.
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
    """The moments of a product of weight matrices, or of a network's Jacobian.

    `product_matrix` and `local_product_matrix` return it.

    Attributes:
        mean: The mean of the matrix, with shape (outputs, inputs).
        covariance: The covariance of its entries, with shape (outputs, inputs, outputs, inputs).
    """

    mean: Tensor
    covariance: Tensor

    @property
    def correlation(self) -> Tensor:
        """The correlations between the matrix's entries, which are taken in row-major order.

        The shape is (outputs × inputs, outputs × inputs). An entry that does not vary has a
        correlation of zero.
        """
        flat = self.covariance.reshape(self.mean.numel(), -1)
        spread = flat.diagonal().sqrt()
        return (flat / spread / spread[:, None]).nan_to_num(0.0, 0.0, 0.0)

    def plot(self, ax: Any = None, *, limit: float | None = None) -> Any:
        """Draw `correlation` as an image with a colour bar. This needs matplotlib.

        Args:
            ax: The matplotlib axes to draw on. By default a new figure is made.
            limit: The colours run from -limit to limit. The default is the largest absolute
                correlation between two different entries.

        Returns:
            The axes.
        """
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
    """Compute the exact mean and covariance of a product of matrices with independent entries.

    A linear network with the weight matrices W_1 to W_L applies the product W_L ⋯ W_1. Its entries
    are correlated even under a mean-field posterior (Farquhar et al. 2020), and this function shows
    how much. To include a layer's bias b, pass the block matrix with the rows (W, b) and (0, 1).

    Args:
        means: The mean of each weight matrix, first layer first. Each has shape (outputs, inputs),
            as torch stores it.
        stddevs: The standard deviations of the weights, in the same order and shapes.
        outputs: The positions of the product's rows to keep. By default all are kept.
        inputs: The positions of the product's columns to keep. By default all are kept.

    Returns:
        A `ProductMatrix`, with `mean`, `covariance` and `correlation`.

    Raises:
        ValueError: If the shapes do not fit together, a position is out of range, or a covariance
            would have more than 2²⁷ entries. In the last case, select fewer `inputs`.

    Examples:
        >>> import torch, pyrobnn
        >>> means = [torch.ones(3, 2), torch.ones(1, 3)]
        >>> product = pyrobnn.evaluation.product_matrix(means, [0.1 * mean for mean in means])
        >>> product.mean.tolist(), bool(product.correlation[0, 1] > 0)
        ([[3.0, 3.0]], True)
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
    """Estimate the posterior mean and covariance of a network's Jacobian at one row.

    This extends `product_matrix` to networks with activations (Farquhar et al. 2020). For a
    piecewise-linear network the Jacobian is W_L D_(L-1) ⋯ D_1 W_1. Each W is a layer's weight
    matrix, and each D is the diagonal matrix of the activations' slopes at `x` under that draw.

    Args:
        posterior: The posterior of a model that runs one network.
        x: One real-valued row with a leading axis of length one, such as `x[:1]`.
        num_samples: How many draws to use, at least 2. The default is 1,000.
        outputs: The positions to keep in the flattened output. By default all are kept.
        inputs: The positions to keep in the flattened input. By default all are kept.
        seed: A non-negative integer that makes the result repeatable. With None, the default,
            torch's global generator is used.

    Returns:
        A `ProductMatrix`, with `mean`, `covariance` and `correlation`.

    Raises:
        TypeError: If `posterior` is a `Mixture`.
        ValueError: If `x` is not one row, the model does not run exactly one network, a position is
            out of range, or the covariance would have more than 2²⁷ entries.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.randn(40, 3), torch.randn(40)
        >>> ensemble = pyrobnn.Ensemble(pyrobnn.BNN(torch.nn.Linear(3, 1)), 4)
        >>> posterior = ensemble.fit(x[:20], y[:20], num_steps=10, progress=False)
        >>> jacobian = pyrobnn.evaluation.local_product_matrix(posterior, x[:1], num_samples=4)
        >>> jacobian.covariance.shape
        torch.Size([1, 3, 1, 3])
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
