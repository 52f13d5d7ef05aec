"""Classes with an order: the cumulative logit model."""

from typing import Any

import pyro.distributions as dist
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import Distribution

from pyrobnn.core import checks, data
from pyrobnn.core.devices import precise
from pyrobnn.likelihoods.base import Likelihood

_PRIOR_SCALE = 3.0
_SMALLEST_GAP = 1e-6


class Ordinal(Likelihood):
    """Classes that have an order, such as ratings, in the cumulative logit model.

    The labels run from 0 to C - 1, and the network gives one score for each row. With increasing
    cutpoints c₀, c₁ and so on, the probability of a label up to k is sigmoid(c_k - score).

    Args:
        num_classes: The number of classes, C, which is at least 2.
        cutpoints: C - 1 increasing numbers fix the cutpoints. A scalar Pyro distribution is their
            prior, and `None` means the prior Normal(0, 3). With a prior, the cutpoints are the
            sorted values of the site `likelihood.cutpoints`.

    Raises:
        ValueError: If there are fewer than two classes, if fixed cutpoints are not C - 1
            increasing numbers or, when the model runs, if the network has several outputs.

    Examples:
        >>> import torch, pyrobnn
        >>> model = pyrobnn.BNN(torch.nn.Linear(4, 1), likelihood=pyrobnn.likelihoods.Ordinal(5))
        >>> pyrobnn.prior_predictive(model, torch.randn(3, 4), num_samples=10).probs.shape
        torch.Size([3, 5])
    """

    def __init__(self, num_classes: int, cutpoints: Any = None) -> None:
        super().__init__()
        self.num_classes = checks.count("num_classes", num_classes, minimum=2)
        self.is_inferred = cutpoints is None or isinstance(cutpoints, Distribution)
        self.prior = cutpoints if self.is_inferred else None
        if not self.is_inferred:
            fixed = precise(data.as_tensor(cutpoints, "cutpoints").detach()).clone()
            if fixed.shape != (num_classes - 1,) or not (
                fixed.isfinite().all() and (fixed.diff() > 0).all()
            ):
                raise ValueError(
                    f"cutpoints must be {num_classes - 1} increasing numbers; got {fixed.tolist()}."
                )
            self.cutpoints: Tensor
            self.register_buffer("cutpoints", fixed)

    @property
    def saved_label(self) -> str:
        return f"Ordinal({self.num_classes})"

    def extra_repr(self) -> str:
        return str(self.num_classes)

    def latents(self, like: Tensor) -> dict[str, Distribution]:
        default = dist.Normal(like, _PRIOR_SCALE)
        return {"cutpoints": self.prior or default} if self.is_inferred else {}

    def num_targets(self, outputs: int) -> int:
        return self.num_classes - 1

    def starts(self) -> dict[str, Any]:
        """Where an output of zero makes all classes equally likely."""
        shares = torch.arange(1, self.num_classes) / self.num_classes
        return {"cutpoints": shares.logit().squeeze()} if self.is_inferred else {}

    def distribution(self, output: Tensor, **latents: Tensor) -> Distribution:
        if output.shape[-1] != 1:
            raise ValueError(
                f"Ordinal needs a network with one output, and this has {output.shape[-1]}. For "
                "one logit for each class, use Categorical."
            )
        cutpoints = latents["cutpoints"].sort(-1).values if latents else self.cutpoints.to(output)
        # σ(b) - σ(a) = σ(b) σ(-a) (1 - exp(a - b)), which loses nothing in the tails.
        gaps = (-(-cutpoints.diff().clamp(min=_SMALLEST_GAP)).expm1()).log()
        below, above = (F.logsigmoid(sign * (cutpoints - output)) for sign in (1, -1))
        return dist.Categorical(
            logits=F.pad(below, (0, 1)) + F.pad(above, (1, 0)) + F.pad(gaps, (1, 1))
        )
