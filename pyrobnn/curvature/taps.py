"""Listening to dense and convolutional layers: their inputs, and the gradients at their outputs."""

from collections.abc import Iterable, Mapping
from typing import Any

import pyro
import torch
import torch.nn.functional as F
from pyro import poutine
from pyro.poutine.messenger import Messenger
from torch import Tensor

from pyrobnn.core.calls import Call, Model
from pyrobnn.engine.reachable import reachable_modules
from pyrobnn.likelihoods import Augmented
from pyrobnn.primitives import sites
from pyrobnn.primitives.layer_rules import Layer, LayerRule, RuleCoverage
from pyrobnn.primitives.observations import CheckObservations
from pyrobnn.primitives.sites import Site
from pyrobnn.target.frozen import evaluating
from pyrobnn.target.pyro_modules import traced_with_rules


class Tap(LayerRule):
    """A layer rule that changes nothing. The gradient at `probe` is that at the layer's output."""

    layer: Layer
    probe: Tensor | None = None

    def __init__(self, site: str, is_quiet: bool = False) -> None:
        self.site, self.is_quiet = site, is_quiet

    def accepts(self, layer: Layer) -> bool:
        return layer.groups == 1

    def __call__(self, layer: Layer) -> Tensor:
        output = layer(layer.input, layer.weight, layer.bias)
        # The output itself may be overwritten by an in-place activation.
        self.layer, self.probe = layer, torch.zeros_like(output).requires_grad_()
        return output + self.probe

    @property
    def names(self) -> tuple[str, ...]:
        """The weight's site, and the bias's if that is tapped too."""
        bias = self.layer.bias_rule
        return (self.site, bias.site) if isinstance(bias, Tap) else (self.site,)

    def inputs(self) -> Tensor:
        """(rows, positions, inputs): each patch flattened, and then a one for a tapped bias."""
        return self.with_ones(self.patches().detach())

    def patches(self) -> Tensor:
        layer = self.layer
        if layer.weight.dim() == 2:
            return self.by_position(layer.input)
        is_plain = len(layer.options) == 4 and not isinstance(layer.options[1], str)
        if layer.function is F.conv2d and is_plain:
            stride, padding, dilation, _ = layer.options
            return F.unfold(layer.input, layer.weight.shape[2:], dilation, padding, stride).mT
        size, like = layer.weight[0].numel(), layer.input
        identity = torch.eye(size, dtype=like.dtype, device=like.device)
        return self.by_position(layer(like, identity.reshape(size, *layer.weight.shape[1:])))

    def with_ones(self, patches: Tensor) -> Tensor:
        if len(self.names) == 1:
            return patches
        return torch.cat([patches, torch.ones_like(patches[..., :1])], dim=-1)

    def by_site(self, matrix: Tensor) -> dict[str, Tensor]:
        """From (..., outputs, inputs), the entries of the weight and of a tapped bias."""
        shape = self.layer.weight.shape[1:]
        parts = matrix[..., : shape.numel()].unflatten(-1, shape), matrix[..., -1]
        return dict(zip(self.names, parts, strict=False))

    def by_position(self, values: Tensor) -> Tensor:
        """Activations, or their gradients, as (rows, positions, channels)."""
        channels_last = values.movedim(self.layer.channel_axis, -1)
        return channels_last.reshape(len(values), -1, channels_last.shape[-1])


class Taps(Messenger):
    """Taps the named sites of a guide; or those of a model, if it is also given their values."""

    def __init__(
        self,
        names: Iterable[str],
        values: Mapping[str, Tensor] | None = None,
        is_quiet: bool = False,
    ) -> None:
        super().__init__()
        self._taps, self._values = {name: Tap(name, is_quiet) for name in names}, values or {}

    def _pyro_sample(self, msg: Site) -> None:
        name = msg["name"]
        if name in self._values:
            msg["value"] = self._values[name]
        if name in self._taps:
            msg["infer"] = {**msg["infer"], sites.LAYER_RULE: self._taps[name]}

    def gradients(self, loss: Tensor, **options: Any) -> dict[Tap, Tensor]:
        """The gradient at each layer that was reached. A weight used twice is not."""
        probes = {tap: tap.probe for tap in self._taps.values() if tap.probe is not None}
        if not probes or not loss.requires_grad:
            return {}
        found = torch.autograd.grad(loss, list(probes.values()), allow_unused=True, **options)
        return {tap: g for tap, g in zip(probes, found, strict=True) if g is not None}


def has_views(model: Model) -> bool:
    parts = (part for module in reachable_modules(model).values() for part in module.modules())
    return any(isinstance(part, Augmented) for part in parts)


def refuse_views(model: Model, method: str) -> None:
    """A tap would take each view for an observation of its own."""
    if has_views(model):
        raise ValueError(
            f"{method} needs each row's own gradient, which an Augmented likelihood spreads over "
            "its views. Augment in the DataLoader instead, or use IVON or another guide."
        )


def tapped_run(model: Model, call: Call, taps: Taps) -> dict[str, Site]:
    """The model's sites from one run in evaluation mode, hidden from other handlers."""
    with (
        poutine.block(),
        evaluating(reachable_modules(model).values()),
        torch.enable_grad(),
        pyro.validation_enabled(False),
    ):
        trace = traced_with_rules(model, call, [CheckObservations(), taps], RuleCoverage())
    return dict(sites.sample_sites(trace))
