"""Likelihoods for classes and counts."""

import pyro.distributions as dist
from torch import Tensor
from torch.distributions import Distribution

from pyrobnn.core import checks
from pyrobnn.likelihoods.base import Likelihood, Setting, WithPositiveSettings
from pyrobnn.likelihoods.soft_labels import SoftLabels


class Categorical(Likelihood):
    """Classification into C classes, from a network that gives C logits.

    The targets are labels from 0 to C - 1. They may also be soft labels, which give a probability
    for each class and have the shape of the logits, as in torch's `cross_entropy`.

    Raises:
        ValueError: When the model runs, if the network has only one output.

    Examples:
        >>> import torch, pyrobnn
        >>> model = pyrobnn.BNN(torch.nn.Linear(4, 3), likelihood=pyrobnn.likelihoods.Categorical())
        >>> pyrobnn.prior_predictive(model, torch.randn(5, 4), num_samples=10).probs.shape
        torch.Size([5, 3])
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
    """Binary labels, 0 or 1, from a network that gives one logit for each label.

    With several outputs the labels are independent, as in multi-label classification.

    Args:
        soft_labels: Whether a target may be any probability from 0 to 1. By default it may not.

    Examples:
        >>> import torch, pyrobnn
        >>> model = pyrobnn.BNN(torch.nn.Linear(4, 3), likelihood=pyrobnn.likelihoods.Bernoulli())
        >>> model(torch.randn(5, 4)).shape  # three labels for each row
        torch.Size([5, 3])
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
    """Counts whose variance equals their mean, from a network that gives the log of that mean.

    Examples:
        >>> import torch, pyrobnn
        >>> model = pyrobnn.BNN(torch.nn.Linear(4, 1), likelihood=pyrobnn.likelihoods.Poisson())
        >>> model.likelihood.distribution(torch.zeros(2, 1)).mean
        tensor([1., 1.])
    """

    def distribution(self, output: Tensor, **latents: Tensor) -> Distribution:
        return dist.Poisson(output.squeeze(-1).exp())


class NegativeBinomial(WithPositiveSettings):
    """Counts that vary more than a Poisson distribution allows.

    The mean is m = exp(output), and the variance is m + m² / concentration.

    Args:
        concentration: How close the counts are to Poisson; larger values give less variance. A
            number, or one for each output, fixes it. A Pyro distribution is its prior, and `None`
            means the prior LogNormal(1, 1.5). With a prior, one value is inferred for each
            output, at the site `likelihood.concentration`.

    Raises:
        ValueError: If a number is not positive, or a prior allows negative values.

    Examples:
        >>> import torch, pyrobnn
        >>> counts = pyrobnn.likelihoods.NegativeBinomial(1.0).distribution(torch.zeros(1, 1))
        >>> counts.mean, counts.variance
        (tensor([1.]), tensor([2.]))
    """

    def __init__(self, concentration: Setting = None) -> None:
        super().__init__(concentration=concentration)

    def default_prior(self, name: str, like: Tensor) -> Distribution:
        return dist.LogNormal(like.new_tensor(1.0), 1.5)

    def distribution(self, output: Tensor, **latents: Tensor) -> Distribution:
        concentration = self.setting("concentration", output, latents)
        logits = output.squeeze(-1) - concentration.log()
        return dist.NegativeBinomial(concentration, logits=logits)
