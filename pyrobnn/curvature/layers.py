"""Statistics of one layer, from its inputs a and the gradients g of each row's own loss.

Both have the shape (rows, positions, channels). Matrices have a row for each output.
"""

import torch
from torch import Tensor

from pyrobnn.core.devices import widened
from pyrobnn.distributions.covariances import inverse_of

_TINY = 1e-30


def per_example_gradients(inputs: Tensor, gradients: Tensor) -> Tensor:
    return gradients.mT @ inputs


def summed_squares(inputs: Tensor, gradients: Tensor) -> Tensor:
    """The sum over rows of the squared per-example gradients; a dense layer never forms them."""
    if inputs.shape[1] == 1:
        return gradients[:, 0].square().mT @ inputs[:, 0].square()
    return per_example_gradients(inputs, gradients).square().sum(0)


def gram(values: Tensor) -> Tensor:
    """Over rows and positions. With few channels, a product for each row saves a large copy."""
    if values.shape[2] <= values.shape[1]:
        return (values.mT @ values).sum(0)
    flat = values.flatten(0, 1)
    return flat.mT @ flat


def kronecker_factors(inputs: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor]:
    """A and S, with S ⊗ A near one row's Fisher information (Grosse and Martens 2016)."""
    return gram(inputs) / len(inputs), gram(gradients) / gradients.shape[:2].numel()


def damped_inverse_roots(a: Tensor, s: Tensor, damping: Tensor) -> tuple[Tensor, Tensor]:
    """Cholesky factors of (A + π √γ I)⁻¹ and (S + √γ / π I)⁻¹ (Martens and Grosse 2015)."""
    a, s = widened(a), widened(s)
    balance = ((a.diagonal().mean() + _TINY) / (s.diagonal().mean() + _TINY)).sqrt()
    roots = []
    for factor, share in ((a, balance), (s, 1 / balance)):
        # Single-precision sums leave a singular factor slightly indefinite.
        ridge = share * damping.sqrt() + 1e-6 * factor.diagonal()
        roots.append(inverse_of(factor + torch.diag(ridge)))
    return roots[0], roots[1]
