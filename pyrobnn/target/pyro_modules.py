"""Giving the `PyroSample` weights of a `PyroModule` what a `BayesianNet` gives its own."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from pyro import poutine
from pyro.nn import PyroModule
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import nn

from pyrobnn.core.calls import Call, Model
from pyrobnn.primitives import sites
from pyrobnn.primitives.layer_rules import ApplyRules, RuleCoverage
from pyrobnn.primitives.sites import Site

_INPUTS_FIRST = (
    nn.Embedding,
    nn.EmbeddingBag,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)


class MarkWeights(Messenger):
    """Marks the `PyroSample` sites of torch's layers as weights, and their heads as heads."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        super().__init__()
        layers = (layer for module in modules for layer in module.modules())
        self._layers = [layer for layer in layers if _is_random_layer(layer)]
        self._dense: defaultdict[bool, list[Site]] = defaultdict(list)

    def _pyro_sample(self, msg: Site) -> None:
        path, _, attribute = msg["name"].rpartition(".")
        for layer in self._layers:
            if vars(layer)["_pyro_name"] == path and attribute in vars(layer)["_pyro_samples"]:
                axis = 0 if isinstance(layer, _INPUTS_FIRST) else 1
                hints = {sites.IS_WEIGHT: True, sites.IS_PYRO_SAMPLE: True, sites.INPUT_AXIS: axis}
                msg["infer"] = {**msg["infer"], **hints}
                if isinstance(layer, nn.Linear) and attribute == "weight":
                    self._dense[hasattr(layer, "of_random_features")].append(msg["infer"])

    def __exit__(self, *error: Any) -> None:
        """Without an `SNGP`, the last dense layer is the head."""
        for infer in self._dense[True] or self._dense[False][-1:]:
            infer[sites.IS_HEAD] = True
        super().__exit__(*error)


def _is_random_layer(layer: nn.Module) -> bool:
    of_torch = (c for c in type(layer).__mro__ if c.__module__.startswith("torch.nn.modules."))
    return isinstance(layer, PyroModule) and any(kind is not nn.Module for kind in of_torch)


def traced_with_rules(
    model: Model,
    call: Call,
    handlers: Iterable[AbstractContextManager[Any]],
    coverage: RuleCoverage,
) -> Any:
    """The model's trace under `handlers`, with the layer rules that they put on bare weights."""
    handlers = list(handlers)
    while True:
        rows = {len(tensor) for tensor in call.flatten().tensors[:1] if tensor.dim()}
        mode = ApplyRules({}, {}, rows, coverage)
        with poutine.trace() as tracer, ExitStack() as stack:
            for handler in (*handlers, _RulesOfSites(mode), mode):
                stack.enter_context(handler)
            call(model)
        if coverage.accepts(mode):
            coverage.report(mode.unreached())
            return tracer.trace


class _RulesOfSites(Messenger):
    """Innermost, so that it sees a site before a replay replaces what the model said of it."""

    def __init__(self, mode: ApplyRules) -> None:
        super().__init__()
        self._mode = mode
        self._of_bayesian_nets: set[str] = set()

    def _pyro_sample(self, msg: Site) -> None:
        if msg["infer"].get(sites.IS_WEIGHT):
            self._of_bayesian_nets.add(msg["name"])

    def _pyro_post_sample(self, msg: Site) -> None:
        rule = msg["infer"].get(sites.LAYER_RULE)
        if site_is_subsample(msg):
            self._mode.rows.add(len(msg["value"]))
        elif rule is not None and msg["name"] not in self._of_bayesian_nets:
            self._mode.add(msg["name"], msg["value"], rule)
