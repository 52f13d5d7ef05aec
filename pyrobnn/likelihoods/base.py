"""The base classes of likelihoods."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from pyrobnn.core import checks, data
from pyrobnn.core.devices import precise, widest

Setting = float | Sequence[float] | Tensor | Distribution | None


class Likelihood(nn.Module):
    """The base class of likelihoods, which turn a network's output into a distribution of targets.

    To write a likelihood, subclass this and define `distribution`. Define `latents` too if it has
    unknowns to infer, such as a noise scale. A likelihood is a `torch.nn.Module`: SVI learns its
    `nn.Parameter`s, and a saved posterior includes them and its buffers.

    Examples:
        >>> import pyro.distributions as dist, torch, pyrobnn
        >>> class Waiting(pyrobnn.likelihoods.Likelihood):
        ...     def distribution(self, output):
        ...         return dist.Exponential(output.squeeze(-1).exp())
        >>> pyrobnn.BNN(torch.nn.Linear(2, 1), likelihood=Waiting())(torch.randn(5, 2)).shape
        torch.Size([5])
    """

    takes_logits = False  # so that a network's own final softmax or sigmoid would be a second one
    takes_infinite_targets = False

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Fixed settings are in float64, so they stay behind on a move to a device without it."""

        def if_possible(tensor: Tensor) -> Tensor:
            is_setting = tensor.dtype is torch.float64 and not isinstance(tensor, nn.Parameter)
            is_held = not is_setting or widest(fn(torch.zeros(())).device) is torch.float64
            return fn(tensor) if is_held else tensor

        return super()._apply(if_possible, recurse)

    def latents(self, like: Tensor) -> dict[str, Distribution]:
        """Give the priors of the likelihood's unknowns. By default there are none.

        Each unknown becomes the site `likelihood.{name}`, with one entry for each target.

        Args:
            like: A scalar zero with the dtype and device of the network's output.

        Returns:
            A dict from each unknown's name to its prior. A prior is a Pyro distribution that is
            scalar, or has one entry for each target.
        """
        return {}

    def num_targets(self, outputs: int) -> int:
        """Give the number of entries of each unknown. Override it if a target has several outputs.

        Args:
            outputs: The number of the network's outputs.

        Returns:
            The number of targets; by default `outputs`.
        """
        return outputs

    def starts(self) -> dict[str, Any]:
        """Where inference should start, for those unknowns where it matters."""
        return {}

    def distribution(self, output: Tensor, **latents: Tensor) -> Distribution:
        """Build the distribution of the targets. Every subclass defines this.

        Args:
            output: The network's output, of shape (..., rows, outputs).
            **latents: The sampled value of each unknown that `latents` names. Its last axis counts
                the targets, and its other axes broadcast against those of `output`.

        Returns:
            A Pyro distribution with a batch entry for each row. It needs no `to_event`.
        """
        raise TypeError(f"{type(self).__name__} must define distribution(output).")

    def of_targets(self, distribution: Distribution) -> Distribution:
        """What is observed, where the targets are not values of the predicted `distribution`."""
        return distribution


class Wrapping(Likelihood):
    """A likelihood that changes another, its `base`, and has the unknowns of that one."""

    def __init__(self, likelihood: Likelihood | Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.base = as_likelihood(likelihood)

    def latents(self, like: Tensor) -> dict[str, Distribution]:
        return self.base.latents(like)

    def num_targets(self, outputs: int) -> int:
        return self.base.num_targets(outputs)

    def starts(self) -> dict[str, Any]:
        return self.base.starts()

    def of_targets(self, distribution: Distribution) -> Distribution:
        return self.base.of_targets(distribution)


class WithPositiveSettings(Likelihood):
    """A likelihood whose settings are each fixed by numbers, or inferred under a prior."""

    def __init__(self, **settings: Setting) -> None:
        super().__init__()
        self.priors: dict[str, Distribution | None] = {}
        for name, setting in settings.items():
            if setting is None or isinstance(setting, Distribution):
                if setting is not None:
                    checks.positive_support(name, setting)
                self.priors[name] = setting
                continue
            fixed = precise(data.as_tensor(setting, name).detach()).clone()
            if fixed.dim() > 1 or not (fixed.isfinite() & (fixed > 0)).all():
                raise ValueError(
                    f"{name} must be a positive number, or one for each output; got {setting!r}."
                )
            self.register_buffer(name, fixed)

    def default_prior(self, name: str, like: Tensor) -> Distribution:
        raise TypeError(f"{type(self).__name__} has no default prior for {name}.")

    def latents(self, like: Tensor) -> dict[str, Distribution]:
        return {
            name: self.default_prior(name, like) if prior is None else prior
            for name, prior in self.priors.items()
        }

    def setting(self, name: str, output: Tensor, latents: dict[str, Tensor]) -> Tensor:
        """The sampled or fixed value, without the axis of outputs if there is only one."""
        value = latents[name] if name in self.priors else getattr(self, name)
        if value.dim() and value.shape[-1] not in (1, output.shape[-1]):
            raise ValueError(
                f"The likelihood's {name} has {value.shape[-1]} entries, but the network has "
                f"{output.shape[-1]} output(s)."
            )
        value = value.to(output)
        return value.squeeze(-1) if output.shape[-1] == 1 else value

    def extra_repr(self) -> str:
        fixed = [f"{name}={value.tolist()}" for name, value in self.named_buffers()]
        return ", ".join(fixed + [f"{name}={prior!r}" for name, prior in self.priors.items()])


class _Function(Likelihood):
    def __init__(self, function: Callable[[Tensor], Distribution]) -> None:
        super().__init__()
        self.function = function

    def distribution(self, output: Tensor, **latents: Tensor) -> Distribution:
        return self.function(output)


def as_likelihood(likelihood: Any) -> Likelihood:
    if isinstance(likelihood, Likelihood):
        return likelihood
    if isinstance(likelihood, type):
        name = likelihood.__name__
        raise TypeError(f"likelihood is the class {name}; call it: likelihoods.{name}().")
    if callable(likelihood) and not isinstance(likelihood, Distribution):
        return _Function(likelihood)
    raise TypeError(
        "A likelihood is an object from pyrobnn.likelihoods, or a function from the network's "
        f"output to a Pyro distribution; got {likelihood!r}."
    )
