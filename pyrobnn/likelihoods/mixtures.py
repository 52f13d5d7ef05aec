"""Likelihoods that mix several distributions: extra zeros, and mixture density networks."""

from collections.abc import Callable
from typing import Any

import pyro.distributions as dist
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import Distribution

from pyrobnn.core import checks
from pyrobnn.distributions import zero_inflated
from pyrobnn.likelihoods.base import Likelihood, Wrapping
from pyrobnn.likelihoods.discrete import Poisson


class ZeroInflated(Wrapping):
    """Counts or amounts that have more zeros than another likelihood can explain.

    A target is an extra zero with some probability, and otherwise a draw from that likelihood. For
    K targets, the network gives the K outputs of the likelihood and then K logits of the
    probability of an extra zero.

    Args:
        likelihood: A likelihood that takes one output for each target. `None` means `Poisson()`.
            With a continuous one, such as `LogNormal()`, every zero is an extra zero.
        constant: Whether the probability of an extra zero is the same for all rows; by default it
            is not. The network then gives only the first K outputs, and the probability is the
            site `likelihood.gate`, with a uniform prior.

    Raises:
        ValueError: When the model runs, if the number of outputs is odd and `constant` is false,
            or if `likelihood` takes several outputs for a target.

    Examples:
        >>> import torch, pyrobnn
        >>> from pyrobnn.likelihoods import NegativeBinomial, ZeroInflated
        >>> counts = ZeroInflated(NegativeBinomial(), constant=True)
        >>> [row.name for row in pyrobnn.BNN(torch.nn.Linear(4, 1), likelihood=counts).summary()]
        ['weight', 'bias', 'likelihood.concentration', 'likelihood.gate']
    """

    def __init__(
        self,
        likelihood: Likelihood | Callable[[Tensor], Any] | None = None,
        *,
        constant: bool = False,
    ) -> None:
        super().__init__(Poisson() if likelihood is None else likelihood)
        self.constant = checks.one_of("constant", constant, (False, True))

    @property
    def saved_label(self) -> str:
        return f"ZeroInflated(constant={self.constant})"

    def latents(self, like: Tensor) -> dict[str, Distribution]:
        one = torch.ones_like(like)
        return self.base.latents(like) | ({"gate": dist.Beta(one, one)} if self.constant else {})

    def num_targets(self, outputs: int) -> int:
        if not self.constant and outputs % 2:
            raise ValueError(
                "ZeroInflated needs two outputs for each target, the second for the probability "
                f"of an extra zero; the network has {outputs}. With constant=True it needs one."
            )
        return outputs if self.constant else outputs // 2

    def distribution(self, output: Tensor, **latents: Tensor) -> Distribution:
        own, gate = (output, latents.pop("gate").logit()) if self.constant else output.chunk(2, -1)
        base = self.base.distribution(own, **latents)
        if base.batch_shape[-1:] == (1,) and base.batch_shape == own.shape:  # as a function gives
            gate = gate.unsqueeze(-1)
        is_class = isinstance(base, torch.distributions.Categorical)
        if base.event_shape or is_class or base.batch_shape.numel() % own.numel():
            raise ValueError(
                "ZeroInflated needs a likelihood with one output for each target, such as "
                f"Poisson; got {self.base!r}."
            )
        return zero_inflated.ZeroInflated(base, gate.squeeze(-1))


class MixtureDensity(Likelihood):
    """Real targets with several modes, as a mixture of Gaussians that depends on the input.

    For M components and K targets, the network gives M (1 + 2K) outputs. The first M are the
    logits of the mixture weights. The flattened (M, K) means follow, and then as many raw values
    whose softplus is a standard deviation.

    Args:
        num_components: The number of Gaussians, M.
        min_scale: A number that is added to every standard deviation, so that no component can
            collapse onto a single row. It is 0.001 by default.

    Raises:
        ValueError: If an argument is out of range or, when the model runs, if the number of
            outputs does not fit this layout.

    Examples:
        >>> import torch, pyrobnn
        >>> net = pyrobnn.models.MLP(4, [8], 9)  # 3 logits, 3 means and 3 raw scales
        >>> model = pyrobnn.BNN(net, likelihood=pyrobnn.likelihoods.MixtureDensity(3))
        >>> model(torch.randn(5, 4)).shape
        torch.Size([5])
    """

    def __init__(self, num_components: int, min_scale: float = 1e-3) -> None:
        super().__init__()
        self.num_components = checks.count("num_components", num_components)
        self.min_scale: Tensor
        floor = checks.positive("min_scale", min_scale, or_zero=True)
        self.register_buffer("min_scale", torch.tensor(floor, dtype=torch.float64))

    @property
    def saved_label(self) -> str:
        return f"MixtureDensity({self.num_components})"

    def extra_repr(self) -> str:
        return str(self.num_components)

    def distribution(self, output: Tensor, **latents: Tensor) -> Distribution:
        count, width = self.num_components, output.shape[-1]
        if width < 3 * count or (width - count) % (2 * count):
            raise ValueError(
                f"MixtureDensity({count}) needs {3 * count} outputs for one target, and "
                f"{2 * count} more for each further one; the network has {width}."
            )
        parts = output[..., count:].unflatten(-1, (2, count, -1)).unbind(-3)
        means, raw = (part.squeeze(-1) for part in parts)
        components = dist.Normal(means, F.softplus(raw) + self.min_scale.to(raw))
        shares = dist.Categorical(logits=output[..., :count])
        return dist.MixtureSameFamily(shares, components.to_event(int(width > 3 * count)))
