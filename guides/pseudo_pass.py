"""Running a model on pseudo inputs inside its guide, with a say in each layer that they reach."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pyrobnn.core import checks
from pyrobnn.core.calls import Call, Model
from pyrobnn.engine.reachable import reachable_modules
from pyrobnn.primitives.layer_rules import LAYER_FUNCTIONS, Layer
from pyrobnn.primitives.sites import Site
from pyrobnn.target import layout
from pyrobnn.target.frozen import depends_on_mode, evaluating

# From a layer, the site of its weight and that of its bias, to the layer's output.
Visitor = Callable[[Layer, str, str | None], Tensor]

_KEEP_THE_WEIGHT = (Tensor.reshape, Tensor.to)  # on its way from a site into a `BayesianNet`


class _FinishedError(Exception):
    """The rest of the model, its likelihood above all, has no layer left to visit."""


class PseudoPass(Messenger):
    """One hidden run of a model at given `values`, in evaluation mode.

    It keeps the `priors` that those values give each site, and leaves the model as it was.
    """

    def __init__(self, values: Mapping[str, Tensor], points: int) -> None:
        super().__init__()
        self._values, self._points = values, points
        self.priors: dict[str, Any] = {}

    def run(
        self, model: Model, call: Call, weights: Collection[str], visit: Visitor, stop: bool = True
    ) -> None:
        """Hand `visit` every layer of these `weights`; with `stop`, end when each has had one."""
        self._layers = _Layers(weights, visit, stop)
        modules = reachable_modules(model).values()
        with (
            _own_buffers(modules),
            evaluating(modules),
            poutine.block(),
            checks.skipped(),
            pyro.validation_enabled(False),
            suppress(_FinishedError),
            self,
            self._layers,
        ):
            call(model)

    def _pyro_sample(self, msg: Site) -> None:
        if msg["value"] is not None:
            return
        name, prior = msg["name"], msg["fn"]
        if site_is_subsample(msg):
            if prior.subsample_size is not None:
                msg["value"] = torch.arange(prior.subsample_size) % min(self._points, prior.size)
        elif name in self._values and self._values[name].shape == prior.shape():
            msg["value"], self.priors[name] = self._values[name], prior
            self._layers.follow(self._values[name], name)
        elif prior.support.is_discrete:
            msg["value"] = prior.enumerate_support()[0] if prior.has_enumerate_support else None
        else:  # it belongs to real rows, which these are not
            bijection = layout.bijection(prior.support)
            like = next(iter(self._values.values()))
            msg["value"] = bijection(like.new_zeros(bijection.inverse_shape(prior.shape())))


@contextmanager
def _own_buffers(modules: Iterable[nn.Module]) -> Iterator[None]:
    """The model's own run comes next, and may overwrite a buffer that our gradient needs."""
    with ExitStack() as stack:
        for layer in (layer for module in modules for layer in module.modules()):
            if layer.training and depends_on_mode(layer):
                table = vars(layer)["_buffers"]
                stack.callback(table.update, dict(table))
                table.update({k: v.clone() for k, v in table.items() if v is not None})
        yield


class _Layers(TorchFunctionMode):
    def __init__(self, weights: Collection[str], visit: Visitor, stop: bool) -> None:
        super().__init__()
        self._weights, self._visit, self._stop = weights, visit, stop
        self._left = set(weights)
        self._sites: dict[int, tuple[str, Tensor]] = {}  # the tensor keeps its id taken

    def follow(self, value: Tensor, name: str) -> None:
        self._sites[id(value)] = name, value

    def _site_of(self, value: Any) -> str | None:
        return self._sites.get(id(value), (None,))[0]

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in LAYER_FUNCTIONS:
            layer = Layer.of(func, args, kwargs)
            if (name := self._site_of(layer.weight)) and name in self._weights:
                output = self._visit(layer, name, self._site_of(layer.bias))
                self._left.discard(name)
                if self._stop and not self._left:
                    raise _FinishedError
                return output
        result = func(*args, **kwargs)
        is_kept = func in _KEEP_THE_WEIGHT and result.shape == args[0].shape
        if is_kept and (name := self._site_of(args[0])):
            self.follow(result, name)
        return result
