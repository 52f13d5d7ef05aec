"""Variational inference by natural gradients: methods that bring their own guide and update."""

from pyrobnn.natural_gradient.diagonal import IVON, VOGN
from pyrobnn.natural_gradient.noisy_kfac import NoisyKFAC

__all__ = ["IVON", "VOGN", "NoisyKFAC"]
