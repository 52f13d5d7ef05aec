"""A layer's weights, drawn from Bayesian linear regressions on pseudo data.

Unit j has the Gaussian N(0, diag(s_j²)) and sees the rows A, with targets r_j and precisions D_j.
Its weights then have the precision P_j = diag(1 / s_j²) + Aᵀ D_j A and the mean P_j⁻¹ Aᵀ D_j r_j.
Both functions return a draw, as (units, inputs), and its log density. They work in float64,
because thousands of nearly noiseless rows give P_j a condition number beyond float32.
"""

import math

import torch
from torch import Tensor
from torch.linalg import cholesky, solve_triangular

from pyrobnn.core.devices import widened
from pyrobnn.distributions.matrix_normal import noise_like

_HALF_LOG_TWO_PI = math.log(2 * math.pi) / 2


def draw_each_unit(
    rows: Tensor, targets: Tensor, log_precision: Tensor, log_scale: Tensor
) -> tuple[Tensor, Tensor]:
    """One factorisation of P_j for each unit.

    The shapes are (points, positions, inputs), (points, positions, units), (units, points) and
    (units, inputs). All positions of a point, such as the patches of an image, share a precision.
    """
    like, size = rows, rows.shape[-1]
    rows, targets = widened(rows), widened(targets)
    precision, scale = widened(log_precision).exp(), widened(log_scale).exp()
    # A product of single rows is far slower as a batch of matrices.
    products = rows.mT * rows if rows.shape[1] == 1 else rows.mT @ rows
    information = (precision @ products.flatten(1)).unflatten(1, (size, size))
    whitened = information * (scale[:, :, None] * scale[:, None])
    factor = cholesky(whitened + torch.eye(size, dtype=rows.dtype, device=rows.device))
    pull = scale * ((precision.mT[:, None] * targets).flatten(0, 1).mT @ rows.flatten(0, 1))
    noise = noise_like(like)(scale.shape)
    shifted = solve_triangular(factor, pull[..., None], upper=False) + noise[..., None]
    draw = scale * solve_triangular(factor.mT, shifted, upper=True)[..., 0]
    log_density = _log_diagonal(factor).to(like) + _standard_log_density(noise) - log_scale.sum()
    return draw.to(like), log_density


def draw_all_units(
    rows: Tensor, targets: Tensor, log_precision: Tensor, log_outputs: Tensor, log_inputs: Tensor
) -> tuple[Tensor, Tensor]:
    """One factorisation for the layer, of a matrix as large as the rows (Matheron's rule).

    Here s_j = c_j s and D_j = D / c_j². The shapes are (rows, inputs), (rows, units), then
    (rows,) for log D, (units,) for log c and (inputs,) for log s.
    """
    like, root = rows, (log_precision / 2).exp()[:, None]
    outputs, inputs = log_outputs.exp(), log_inputs.exp()
    rows, targets = widened(root * rows * inputs), widened(root * targets / outputs)
    factor = cholesky(rows @ rows.mT + torch.eye(len(rows), dtype=rows.dtype, device=rows.device))
    free, error = (widened(noise_like(like)((len(v), len(outputs)))) for v in (inputs, rows))
    misfit = solve_triangular(factor, targets - rows @ free - error, upper=False)
    weights = solve_triangular(factor.mT, misfit, upper=True)
    draw = free + rows.mT @ weights
    # Bayes' rule: log q = log prior + log likelihood - log evidence of the pseudo data.
    residual, surprise = error + weights, solve_triangular(factor, targets, upper=False)
    log_ratio = (surprise.square().sum() - residual.square().sum()) / 2
    log_density = _standard_log_density(draw) + log_ratio + len(outputs) * _log_diagonal(factor)
    log_scales = len(inputs) * log_outputs.sum() + len(outputs) * log_inputs.sum()
    return outputs[:, None] * draw.mT.to(like) * inputs, log_density.to(like) - log_scales


def _log_diagonal(factor: Tensor) -> Tensor:
    return factor.diagonal(dim1=-2, dim2=-1).log().sum()


def _standard_log_density(values: Tensor) -> Tensor:
    return -values.square().sum() / 2 - values.numel() * _HALF_LOG_TWO_PI
