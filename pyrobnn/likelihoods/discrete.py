"""Likelihoods for classes and counts."""

import pyro.distributions as dist
from torch import Tensor
from torch.distributions import Distribution

from pyrobnn.core import checks
from pyrobnn.likelihoods.base import Likelihood, Setting, WithPositiveSettings
from pyrobnn.likelihoods.soft_labels import SoftLabels


class Categorical(Likelihood):
    """Labels 0 to C - 1, from a network that gives C logits.

    Targets with a probability for each class, as `cross_entropy` takes them, are soft labels.
    """

    takes_logits = True

    def distribution(self, output: Tensor, **latents: Tensor) -> Distribution:
        if output.shape[-1] < 2:
            raise ValueError(
                "Categorical needs one output for each class, but the network has only one. "
                "For two classes and one output, use likelihoods.Bernoulli()."
            )
        return dist.Categorical(logits=output)


class Bernoulli(Likelihood):
    """Labels 0 or 1, from one logit each; several outputs are independent labels.

    Args:
        soft_labels: Whether a target may be any probability between 0 and 1.
    """

    takes_logits = True
    soft_labels = False

    def __init__(self, *, soft_labels: bool = False) -> None:
        super().__init__()
        self.soft_labels = checks.one_of("soft_labels", soft_labels, (False, True))

    def of_targets(self, distribution: Distribution) -> Distribution:
        return SoftLabels(distribution) if self.soft_labels else distribution

    def distribution(self, output: Tensor, **latents: Tensor) -> Distribution:
        return dist.Bernoulli(logits=output.squeeze(-1))


class Poisson(Likelihood):
    """Counts with mean exp(output)."""

    def distribution(self, output: Tensor, **latents: Tensor) -> Distribution:
        return dist.Poisson(output.squeeze(-1).exp())


class NegativeBinomial(WithPositiveSettings):
    """Counts with mean m = exp(output) and variance m + m² / concentration.

    `concentration=None` infers one for each output under LogNormal(1, 1.5), a number fixes it,
    and a distribution is its prior.
    """

    def __init__(self, concentration: Setting = None) -> None:
        super().__init__(concentration=concentration)

    def default_prior(self, name: str, like: Tensor) -> Distribution:
        return dist.LogNormal(like.new_tensor(1.0), 1.5)

    def distribution(self, output: Tensor, **latents: Tensor) -> Distribution:
        concentration = self.setting("concentration", output, latents)
        logits = output.squeeze(-1) - concentration.log()
        return dist.NegativeBinomial(concentration, logits=logits)
