"""Any `nn.Module` with priors on its parameters."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from pyro.nn import PyroModule
from torch import Tensor, nn
from torch.func import functional_call

from pyrobnn import data, sites
from pyrobnn.engine.batching import Mapper
from pyrobnn.engine.reach import reachable_slots
from pyrobnn.errors import warn
from pyrobnn.layer_rules import ApplyRules, LayerRule
from pyrobnn.models.linearisation import linearised
from pyrobnn.models.parameters import Row, Summary, aliases, describe
from pyrobnn.models.sngp import SNGP
from pyrobnn.ownership import owned_param
from pyrobnn.priors.assignment import Aliases, PriorLike, assign_priors, select, site_distribution

_MADE_RANDOM = "_pyrobnn_random"  # on a copy: the parameters that were frozen only to be sampled
_TAKE_REAL_INPUTS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


class _Drawn(NamedTuple):
    weights: dict[str, Tensor]
    rules: dict[str, LayerRule]
    centres: dict[str, Tensor]  # of the weights in which the network is linearised
    shape: torch.Size  # of the draws


class BayesianNet(PyroModule):
    """A copy of `net` that samples its parameters each time it is called in a Pyro model.

    There is one site for each distinct parameter, named as in `named_parameters()` and prefixed
    by `name`. `only` lists glob patterns for the random parameters; the rest are learned by SVI,
    or frozen if they need no gradient. Without `only`, all that need a gradient are random (of
    an `SNGP`, its head alone). When Pyro runs S draws at once, outputs gain a leading axis:
    (S, rows, ...).
    """

    def __init__(
        self,
        net: nn.Module,
        prior: PriorLike = None,
        *,
        name: str = "",
        only: str | Iterable[str] | None = None,
    ) -> None:
        super().__init__()
        _check_network(net)
        self.name = name
        self._modules["module"] = _copy_of(net)
        self.priors = assign_priors(prior, _random_parameters(self.module, only))
        for random in self.priors:
            self.module.get_parameter(random).requires_grad_(False)
        vars(self.module)[_MADE_RANDOM] = tuple(self.priors)
        tensors = {**dict(self.module.named_parameters()), **dict(self.module.named_buffers())}
        for chosen in {id(chosen): chosen for chosen in self.priors.values()}.values():
            chosen.check_network(
                {n: t.detach() for n, t in tensors.items() if n not in self.priors}
            )
        self.sngps = _sngps(self.module)
        self._mapper = Mapper()
        self._shared: set[str] = set()
        self._reported: set[str] = set()

    @property
    def module(self) -> nn.Module:
        """The copy of the network. Its random parameters hold the starting values."""
        # Read as an attribute, a PyroModule would register it under a name that others share.
        module = self._modules["module"]
        assert module is not None
        return module

    @property
    def saved_label(self) -> str:
        """What a saved posterior compares, to tell this network from others."""
        return f"random in {self.random_sites}"

    @property
    def random_sites(self) -> list[str]:
        return [self.site_name(name) for name in self.priors]

    def site_name(self, parameter_name: str) -> str:
        return f"{self.name}.{parameter_name}" if self.name else parameter_name

    def summary(self) -> Summary:
        """Each parameter's name, shape, role (random, learned or frozen) and prior."""
        return Summary(
            Row(self.site_name(name), tuple(value.shape), "random", repr(self.priors[name]))
            if name in self.priors
            else Row(
                self.site_name(name),
                tuple(value.shape),
                "learned" if value.requires_grad else "frozen",
                "",
            )
            for name, value in self.module.named_parameters()
        )

    def forward(self, *inputs: Any, **keyword_inputs: Any) -> Any:
        return self.output_and_draws(inputs, keyword_inputs)[0]

    def draw(self) -> Callable[..., Any]:
        """Sample the weights once, for a model that applies the network several times."""
        drawn = self._sample()
        self._report_unreached(drawn.rules)
        drawn = drawn._replace(rules={})
        return lambda *inputs, **keywords: self._evaluate(drawn, inputs, keywords)

    def output_and_draws(
        self, inputs: tuple[Any, ...], keyword_inputs: Mapping[str, Any]
    ) -> tuple[Any, torch.Size]:
        """The output, and the shape of its leading axes of draws."""
        drawn = self._sample()
        output = self._evaluate(drawn, inputs, keyword_inputs)
        sites.record_output(self.site_name("output"), output)
        return output, drawn.shape

    @property
    def tensor_format(self) -> data.TensorFormat:
        return data.TensorFormat.of_modules([self.module]) or data.TensorFormat.default()

    def _sample(self) -> "_Drawn":
        weights, rules, centres, draws = {}, {}, {}, {}
        earlier: dict[str, Tensor] = {}
        for name, value in self.module.named_parameters():
            if name not in self.priors:
                weights[name] = owned_param(self, self.site_name(name), value)
                continue
            weight, site = self._sample_parameter(name, value, earlier)
            earlier[site["name"]] = weight
            draws[name] = sites.draw_shape(weight, value.dim())
            weights[name] = weight.reshape(draws[name] + value.shape).to(value)
            if sites.LAYER_RULE in site["infer"]:
                rules[name] = site["infer"][sites.LAYER_RULE]
            if sites.CENTRE in site["infer"]:
                centres[name] = site["infer"][sites.CENTRE].to(value)
        if not any(draws.values()):
            return _Drawn(weights, rules, centres, torch.Size())
        common = torch.broadcast_shapes(*draws.values())
        for name, weight in weights.items():
            shape = weight.shape[len(draws.get(name, ())) :]
            weights[name] = weight.expand(common + shape).reshape(-1, *shape)
        return _Drawn(weights, rules, centres, common)

    def _sample_parameter(
        self, name: str, value: Tensor, earlier: Mapping[str, Tensor]
    ) -> tuple[Tensor, sites.Site]:
        parameter = describe(self.module, name, self.site_name(name), value)
        parameter = replace(parameter, earlier=earlier)
        prior = site_distribution(self.priors[name], parameter)
        infer = {
            sites.START: self.priors[name].start(parameter),
            sites.IS_WEIGHT: True,
            sites.IS_HEAD: any(name == f"{prefix}head.weight" for prefix in self.sngps),
            sites.INPUT_AXIS: parameter.input_axis,
        }
        weight, site = sites.sample_global(parameter.site, prior, infer)
        if sites.STAND_IN in site["infer"]:
            sites.correct_for_stand_in(site)
        return weight, site

    def _evaluate(
        self, drawn: "_Drawn", inputs: tuple[Any, ...], keyword_inputs: Mapping[str, Any]
    ) -> Any:
        weights, rules, centres, draws = drawn
        inputs, keywords = self.tensor_format.convert((inputs, keyword_inputs), "the input")
        run = partial(self._run, rules, self._adapt(inputs), keywords)
        if centres:
            run = partial(linearised, self.module, run, centres)
        if not draws:
            return run(weights)
        output = self._mapper(run, weights)
        return data.map_arrays(lambda tensor, _: tensor.unflatten(0, draws), output, "the output")

    def _adapt(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """Integers, or a single feature as a vector, for a first layer that plainly wants more."""
        first: Any = self.module
        while type(first).forward is nn.Sequential.forward and len(first):
            first = next((m for m in first if not isinstance(m, nn.Flatten)), first[0])
        if type(first) not in _TAKE_REAL_INPUTS or len(inputs) != 1:
            return inputs
        x = inputs[0]
        if isinstance(x, Tensor):
            x = x.to(self.tensor_format.dtype)
            if x.dim() == 1 and isinstance(first, nn.Linear) and first.in_features == 1:
                x = x.unsqueeze(-1)
        return (x,)

    def _run(
        self,
        rules: dict[str, LayerRule],
        inputs: tuple[Any, ...],
        keywords: dict[str, Any],
        weights: dict[str, Tensor],
    ) -> Any:
        if not rules:
            return functional_call(self.module, weights, inputs, keywords)
        usable = {name: rule for name, rule in rules.items() if name not in self._shared}
        with ApplyRules(weights, usable, data.count_rows((inputs, keywords), "the input")) as mode:
            output = functional_call(self.module, weights, inputs, keywords)
        if mode.reused:
            self._shared |= mode.reused
            return self._run(rules, inputs, keywords, weights)
        self._report_unreached({n: rule for n, rule in rules.items() if n not in mode.applied})
        return output

    def _report_unreached(self, rules: Mapping[str, LayerRule]) -> None:
        fresh = {name for name, rule in rules.items() if not rule.is_quiet} - self._reported
        self._reported |= fresh
        matrices = [
            self.site_name(name)
            for name, value in self.module.named_parameters()
            if name in fresh and value.dim() >= 2
        ]
        if matrices:
            warn(
                f"The guide's estimator cannot reach {', '.join(matrices)}: it needs a weight "
                "that one dense or convolutional layer uses once, with rows first. These weights "
                "are sampled directly, which gives the same objective with noisier gradients."
            )


def _copy_of(net: nn.Module) -> nn.Module:
    twin = copy.deepcopy(net)
    originals = {id(p) for p in net.parameters()} | {id(m) for m in net.modules()}
    for slot in reachable_slots([twin]):
        if id(slot.value) in originals:
            raise ValueError(
                f"The network reaches its own layers through the variable `{slot.path}` of a "
                "function or lambda, which a copy cannot follow: the sampled weights would go "
                "unused. Make that function a method."
            )
    for layer in twin.modules():
        for name in vars(layer).pop(_MADE_RANDOM, ()):
            layer.get_parameter(name).requires_grad_(True)
    return twin


def _sngps(net: nn.Module) -> dict[str, SNGP]:
    """By the prefix of their parameters' names."""
    return {f"{path}.".lstrip("."): m for path, m in net.named_modules() if isinstance(m, SNGP)}


def _random_parameters(net: nn.Module, only: str | Iterable[str] | None) -> Aliases:
    names = aliases(net)
    if only is None:
        chosen = {name for name in names if net.get_parameter(name).requires_grad}
        for prefix in _sngps(net):
            chosen = {n for n in chosen if not n.startswith(prefix) or n == f"{prefix}head.weight"}
        if names and not chosen:
            raise ValueError(
                "No parameter of the network needs a gradient, so all would stay frozen. Name the "
                "random ones with only=, for example only=['*']."
            )
    else:
        matches = select([only] if isinstance(only, str) else only, names, "only")
        chosen = {name for group in matches.values() for name in group}
    return {name: group for name, group in names.items() if name in chosen}


def _check_network(net: Any) -> None:
    if not isinstance(net, nn.Module):
        raise TypeError(f"net must be a torch.nn.Module; got {type(net).__name__}.")
    if any(isinstance(module, PyroModule) for module in net.modules()):
        raise TypeError(
            "net holds a PyroModule, which declares its own priors. Use it in a model as it is, "
            "or wrap a plain torch.nn.Module."
        )
    for name, value in net.named_parameters():
        if nn.parameter.is_lazy(value):
            raise ValueError(
                f"{name!r} has no shape yet. Call the network once before wrapping it."
            )
        if not value.isfinite().all():
            raise ValueError(f"The network's parameter {name!r} holds NaN or infinite values.")
