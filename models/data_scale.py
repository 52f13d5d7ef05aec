"""A warning for data that are far from the scale which the default priors assume."""

from typing import Any

import torch
from torch import Tensor

from pyrobnn import likelihoods
from pyrobnn.core import data
from pyrobnn.errors import warn
from pyrobnn.likelihoods import Likelihood

_LARGEST_USUAL_SIZE = 20.0
_SMALLEST_USUAL_SPREAD = 0.01


def warn_of_unusual_scale(
    x: Any, y: Tensor, likelihood: Likelihood, has_default_prior: bool
) -> None:
    findings = []
    if has_default_prior:
        for name, tensor in data.named_tensors(x, "x"):
            is_dense = tensor.layout is torch.strided
            if is_dense and tensor.is_floating_point() and tensor.numel() and tensor.dim():
                size = float(tensor.detach().square().mean(0).max().sqrt())
                if size > _LARGEST_USUAL_SIZE:
                    findings.append(f"{name} has a feature of typical size {size:.3g}")
    has_default_noise = "scale" in likelihood.starts()
    if isinstance(getattr(likelihood, "base", likelihood), likelihoods.LogNormal):
        y = y.clamp(min=0).log1p()
    is_real = isinstance(
        likelihood,
        likelihoods.Gaussian
        | likelihoods.StudentT
        | likelihoods.HeteroscedasticGaussian
        | likelihoods.Evidential,
    )
    if has_default_noise or (has_default_prior and is_real):
        targets = y.detach().float()
        size = float(targets.square().mean(0).max().sqrt())
        if size > _LARGEST_USUAL_SIZE:
            findings.append(f"y has typical size {size:.3g}")
        elif len(y) >= 10 and 0 < (sd := float(targets.std(0).min())) < _SMALLEST_USUAL_SPREAD:
            findings.append(f"y has standard deviation {sd:.3g}")
    if findings:
        warn(
            f"{' and '.join(findings)}, but the default priors assume a scale near 1. "
            "Standardise the data with the training rows' mean and standard deviation."
        )
