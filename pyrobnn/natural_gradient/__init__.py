"""Natural-gradient variational inference. See docs/explanation/natural-gradients.md."""

from pyrobnn.natural_gradient.diagonal import IVON, VOGN
from pyrobnn.natural_gradient.noisy_kfac import NoisyKFAC

__all__ = ["IVON", "VOGN", "NoisyKFAC"]
