"""Any `nn.Module` with priors on its parameters."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from pyro import poutine
from pyro.nn import PyroModule
from torch import Tensor, nn
from torch.func import functional_call

from pyrobnn.core import checks, data
from pyrobnn.core.devices import allowing_gradients
from pyrobnn.core.randomness import forked_random_state
from pyrobnn.engine.batching import Mapper
from pyrobnn.errors import warn
from pyrobnn.models.copying import (
    MADE_RANDOM,
    check_network,
    computed_weights,
    copy_of,
    has_adapters,
    widen,
)
from pyrobnn.models.ending import Ending
from pyrobnn.models.forward_pass import ForwardPass
from pyrobnn.models.linearisation import linearised
from pyrobnn.models.parameters import Row, Summary, aliases, describe
from pyrobnn.models.sngp import SNGP
from pyrobnn.primitives import sites
from pyrobnn.primitives.layer_rules import ApplyRules, LayerRule, RuleCoverage, Unchanged
from pyrobnn.primitives.ownership import owned_param, take_loaded
from pyrobnn.priors.assignment import Aliases, PriorLike, assign_priors, select, site_distribution
from pyrobnn.target.frozen import evaluating

_TAKE_REAL_INPUTS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


class _Drawn(NamedTuple):
    weights: dict[str, Tensor]
    rules: dict[str, LayerRule]
    centres: dict[str, Tensor]  # of the weights in which the network is linearised
    shape: torch.Size  # of the draws


class BayesianNet(PyroModule):
    """A network with random weights, to use as one part of a Pyro program of your own.

    Each call samples the weights from their prior, and runs the network with them. Each distinct
    random parameter is one site (a named random variable), named as in `net.named_parameters()`.
    Tied weights are one site, under their first name. Call the network outside the data plate.

    A network in float16 or bfloat16 is copied to float32, because half precision would round away
    updates as small as a posterior's standard deviation.

    Args:
        net: Any `torch.nn.Module`. It is copied, and the original is left unchanged.
        prior: The prior of the random parameters. It is an object from `pyrobnn.priors`, a Pyro
            distribution, a function from a `priors.Parameter` to a distribution, or a dict from
            glob patterns to any of these. `None` means `priors.Normal()`, which also applies to
            parameters that no pattern matches.
        name: A prefix for the sites: "f" gives "f.weight" and so on. By default there is none.
            Patterns in `prior` and `only` match the names without this prefix.
        only: A glob pattern, or several, for the parameters that are random; `[]` makes none
            random. `None` selects all that require a gradient, or in an `SNGP` just `head.weight`.
            The others are learned without a prior, or stay frozen if they require no gradient.
        share_frozen: Whether to read the frozen parameters from `net` instead of copying them.
            Saved files then hold only their checksums. `None` shares them if `net` has adapters
            of the `peft` package.

    Raises:
        TypeError: If `net` is not a `torch.nn.Module` or contains a `PyroModule`, or if `prior`
            is of the wrong type.
        ValueError: If a pattern matches no parameter, a parameter is lazy or not finite, all
            parameters are frozen and `only` is `None`, or the network reaches its own layers
            through a closure, which a copy cannot follow.

    Examples:
        >>> import torch, pyrobnn
        >>> f = pyrobnn.BayesianNet(torch.nn.Linear(3, 2), name="f")
        >>> [row.name for row in f.summary()]
        ['f.weight', 'f.bias']
        >>> f(torch.randn(5, 3)).shape
        torch.Size([5, 2])
    """

    def __init__(
        self,
        net: nn.Module,
        prior: PriorLike = None,
        *,
        name: str = "",
        only: str | Iterable[str] | None = None,
        share_frozen: bool | None = None,
    ) -> None:
        super().__init__()
        check_network(net)
        self.name = name
        only = only if only is None or isinstance(only, str) else list(only)
        self._modules["module"] = copy_of(net, _shared_parameters(net, only, share_frozen))
        self.priors = assign_priors(prior, _random_parameters(self.module, only))
        for random in self.priors:
            self.module.get_parameter(random).requires_grad_(False)
        vars(self.module)[MADE_RANDOM] = tuple(self.priors)
        tensors = {**dict(self.module.named_parameters()), **dict(self.module.named_buffers())}
        for chosen in {id(chosen): chosen for chosen in self.priors.values()}.values():
            chosen.check_network(
                {n: t.detach() for n, t in tensors.items() if n not in self.priors}
            )
        self.sngps = _sngps(self.module)
        self._mapper = Mapper()
        self._coverage = RuleCoverage()

    _has_checked_gradients = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_coverage": RuleCoverage(), **state})

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """Also after `half()` or `to(torch.bfloat16)`, inference stays in float32."""
        super()._apply(*args, **kwargs)
        widen(self.module)
        return self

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
        """List the network's parameters, with the role of each.

        Returns:
            A tuple of rows that prints as a table. Each row has a `name`, a `shape`, a `role`
            ("random", "learned" or "frozen") and a `prior`.
        """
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
        """Sample the weights, and run the network with them.

        Args:
            *inputs: The network's positional inputs. Arrays are converted to its dtype and device.
            **keyword_inputs: The network's keyword inputs, which are converted in the same way.

        Returns:
            The network's output. When Pyro runs S draws at once, as a vectorised ELBO does, the
            output has a leading axis for them: (S, rows, ...).
        """
        return self.output_and_draws(inputs, keyword_inputs, Ending())[0]

    def draw(self) -> Callable[..., Any]:
        """Sample the weights once, for a model that applies the same network several times.

        Returns:
            A function that takes the network's inputs, and runs it with the sampled weights.

        Examples:
            >>> import torch, pyrobnn
            >>> g = pyrobnn.BayesianNet(torch.nn.Linear(3, 2)).draw()
            >>> x = torch.randn(5, 3)
            >>> torch.equal(g(x), g(x))
            True
        """
        drawn = self._sample()
        self._report_unreached(ApplyRules(drawn.weights, drawn.rules, set(), self._coverage))
        drawn = drawn._replace(rules={})
        return lambda *inputs, **keywords: self._evaluate(drawn, inputs, keywords, Ending())

    def output_and_draws(
        self, inputs: tuple[Any, ...], keyword_inputs: Mapping[str, Any], ending: Ending
    ) -> tuple[Any, torch.Size]:
        """The output, and the shape of its leading axes of draws. It fills in `ending`."""
        drawn = self._sample()
        output = self._evaluate(drawn, inputs, keyword_inputs, ending)
        sites.record_output(self.site_name("output"), output)
        return output, drawn.shape

    @property
    def tensor_format(self) -> data.TensorFormat:
        return data.TensorFormat.of_modules([self.module]) or data.TensorFormat.default()

    def take_loaded(self) -> None:
        take_loaded(self, lambda: {self.site_name(n): p for n, p in self.module.named_parameters()})

    def _sample(self) -> "_Drawn":
        self.take_loaded()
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
            sites.IS_TRAINED: self.priors[name].is_trained,
            sites.IS_HEAD: any(name == f"{prefix}head.weight" for prefix in self.sngps),
            sites.INPUT_AXIS: parameter.input_axis,
        }
        weight, site = sites.sample_global(parameter.site, prior, infer)
        if sites.STAND_IN in site["infer"]:
            sites.correct_for_stand_in(site)
        return weight, site

    def _evaluate(
        self,
        drawn: "_Drawn",
        inputs: tuple[Any, ...],
        keyword_inputs: Mapping[str, Any],
        ending: Ending,
    ) -> Any:
        weights, rules, centres, draws = drawn
        inputs, keywords = self.tensor_format.convert((inputs, keyword_inputs), "the input")
        run = partial(self._run, rules, self._adapt(inputs), keywords, ending)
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
        rules: Mapping[str, LayerRule],
        inputs: tuple[Any, ...],
        keywords: dict[str, Any],
        ending: Ending,
        weights: dict[str, Tensor],
    ) -> Any:
        if not rules:
            return self._pass(weights, inputs, keywords, ending, nullcontext())
        rows = data.count_rows((inputs, keywords), "the input")
        mode = ApplyRules(weights, rules, {rows}, self._coverage)
        output = self._pass(weights, inputs, keywords, ending, mode)
        if not self._coverage.accepts(
            mode, partial(self._rows_first, weights, (inputs, keywords), rows)
        ):
            return self._run(rules, inputs, keywords, ending, weights)
        self._report_unreached(mode)
        return output

    def _pass(
        self, weights: dict[str, Tensor], inputs: Any, keywords: Any, ending: Ending, rules: Any
    ) -> Any:
        forward = ForwardPass(self.module, weights, ending)
        computed = computed_weights(self.module)
        try:
            with allowing_gradients(self.module.modules()), rules, forward:
                output = functional_call(self.module, weights, inputs, keywords)
        finally:
            for table, key, value in computed:
                table[key] = value
        # A rule may read its guide's parameters in place of the weight.
        if forward.may_stop_gradients and checks.are_immediate() and isinstance(rules, nullcontext):
            self._warn_of_stopped_gradients(output, {n: weights[n] for n in sorted(forward.used)})
        return ending.finish(output)

    def _rows_first(self, weights: dict[str, Tensor], given: Any, rows: int) -> set[str]:
        """The weights whose layers have the rows first when there is one row more."""

        def longer(tensor: Tensor, _: str) -> Tensor:
            return torch.cat([tensor, tensor[:1]]) if tensor.shape[:1] == (rows,) else tensor

        mode = ApplyRules(weights, dict.fromkeys(weights, Unchanged()), {rows + 1}, RuleCoverage())
        with torch.no_grad(), forked_random_state(), evaluating([self.module]), poutine.block():
            try:
                inputs, keywords = data.map_arrays(longer, given, "")
                self._pass(weights, inputs, keywords, Ending(), mode)
            except (RuntimeError, IndexError, ValueError):
                return set(weights)  # its rows cannot be changed, so nothing can be told
        return mode.applied

    def _report_unreached(self, mode: ApplyRules) -> None:
        self._coverage.report(map(self.site_name, mode.unreached()))

    def _warn_of_stopped_gradients(self, output: Any, used: dict[str, Tensor]) -> None:
        used = {n: value for n, value in used.items() if value.requires_grad and n in self.priors}
        if self._has_checked_gradients or not used:
            return
        self._has_checked_gradients = True
        parts = data.named_tensors(getattr(output, "logits", output), "")
        sums = [part.sum() for _, part in parts if part.requires_grad]
        slopes = (
            torch.autograd.grad(sums, [*used.values()], allow_unused=True, retain_graph=True)
            if sums
            else ()
        )
        reached = {name for name, slope in zip(used, slopes, strict=False) if slope is not None}
        if stopped := [self.site_name(name) for name in used if name not in reached]:
            warn(
                f"The network uses {', '.join(stopped)} under no_grad or behind detach(), so the "
                "data cannot inform these random weights, and a fit would leave them at their "
                "prior. Freeze them with requires_grad_(False), or leave them out of only=."
            )


def _sngps(net: nn.Module) -> dict[str, SNGP]:
    """By the prefix of their parameters' names."""
    return {f"{path}.".lstrip("."): m for path, m in net.named_modules() if isinstance(m, SNGP)}


def _shared_parameters(
    net: nn.Module, only: str | Iterable[str] | None, share_frozen: bool | None
) -> list[str]:
    checks.one_of("share_frozen", share_frozen, (None, False, True))
    if not (has_adapters(net) if share_frozen is None else share_frozen):
        return []
    taken = {
        id(layer.get_parameter(name))
        for layer in net.modules()
        for name in vars(layer).get(MADE_RANDOM, ())
    }
    random = () if only is None else _random_parameters(net, only)
    frozen = ((n, p) for n, p in net.named_parameters() if not p.requires_grad)
    return [name for name, p in frozen if name not in random and id(p) not in taken]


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
