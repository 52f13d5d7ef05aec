"""From the `prior` argument to one full-shaped distribution for each parameter."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import pyro.distributions as dist
from torch.distributions import Distribution

from pyrobnn.core import checks
from pyrobnn.core.devices import moved
from pyrobnn.priors.base import Parameter, Prior
from pyrobnn.priors.independent import Normal

SinglePrior = Prior | Distribution | Callable[..., Distribution]
PriorLike = SinglePrior | Mapping[str, SinglePrior] | None

# The names of each distinct parameter; a tied one has several, of which the first is its site's.
Aliases = Mapping[str, Sequence[str]]


class _Given(Prior):
    def __init__(self, given: Distribution) -> None:
        self.given = given

    def distribution(self, parameter: Parameter) -> Distribution:
        return self.given

    def __repr__(self) -> str:
        return repr(self.given)


class _Computed(Prior):
    """A function of the `Parameter`, of its name and value, or of nothing."""

    def __init__(self, function: Callable[..., Distribution]) -> None:
        self.function = function
        parameters = inspect.signature(function).parameters.values()
        positional = [p for p in parameters if p.kind <= p.VAR_POSITIONAL]
        required = [p for p in positional if p.default is p.empty]
        self._arity = len(required)
        if self._arity > 2:
            raise TypeError(
                "A prior function takes (parameter) or (name, value); "
                f"{self!r} needs {[p.name for p in required]}."
            )

    def distribution(self, parameter: Parameter) -> Distribution:
        arguments = [(), (parameter,), (parameter.name, parameter.value)][self._arity]
        return self.function(*arguments)

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", None) or repr(self.function)


def as_prior(prior: Any) -> Prior:
    if isinstance(prior, Prior):
        return prior
    checks.instance("prior", prior)
    if isinstance(prior, Distribution):
        if not isinstance(prior, dist.torch_distribution.TorchDistributionMixin):
            raise TypeError(f"{prior!r} is from torch.distributions; use pyro.distributions.")
        return _Given(prior)
    if callable(prior):
        return _Computed(prior)
    raise TypeError(
        "A prior is an object from pyrobnn.priors, a Pyro distribution, a function or a dict of "
        f"these; got {prior!r}."
    )


def select(patterns: Iterable[str], aliases: Aliases, argument: str) -> dict[str, list[str]]:
    """The parameters that each glob pattern matches."""
    matches = {}
    for pattern in patterns:
        matches[pattern] = [
            name for name, names in aliases.items() if any(fnmatchcase(n, pattern) for n in names)
        ]
        if not matches[pattern]:
            raise ValueError(
                f"The pattern {pattern!r} in {argument} matches no parameter. "
                f"It can match: {', '.join(aliases) or 'nothing'}."
            )
    return matches


def assign_priors(prior: PriorLike, aliases: Aliases) -> dict[str, Prior]:
    """Of several matching patterns the one with most literal characters wins, then the first."""
    if not isinstance(prior, Mapping):
        return dict.fromkeys(aliases, Normal() if prior is None else as_prior(prior))
    matches = select(prior, aliases, "prior")
    chosen: dict[str, Prior] = {}
    for pattern in sorted(matches, key=specificity, reverse=True):
        resolved = as_prior(prior[pattern])
        for name in matches[pattern]:
            chosen.setdefault(name, resolved)
    return {name: chosen.get(name) or Normal() for name in aliases}


def specificity(pattern: str) -> tuple[bool, int]:
    literal = re.sub(r"\*|\?|\[[^\]]*\]", "", pattern)
    return literal == pattern, len(literal)


def site_distribution(prior: Prior, parameter: Parameter) -> Any:
    """The prior's distribution with the parameter's shape as its event."""
    distribution: Any = prior.distribution(parameter)
    if not isinstance(distribution, dist.torch_distribution.TorchDistributionMixin):
        raise TypeError(
            f"The prior {prior!r} gave {distribution!r} for {parameter.name!r}; "
            "it must give a distribution from pyro.distributions."
        )
    shape, batch, event = parameter.shape, distribution.batch_shape, distribution.event_shape
    free = shape[: max(len(shape) - len(event), 0)]
    sizes = zip(reversed(batch), reversed(free), strict=False)
    if free + event != shape or any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(
            f"The prior of {parameter.name!r} has shape {tuple(batch + event)}, which does not "
            f"broadcast to the parameter's shape {tuple(shape)}."
        )
    draws = batch[: max(len(batch) - len(free), 0)]
    distribution = moved(distribution, parameter.value.device, parameter.value.dtype)
    return distribution.expand(draws + free).to_event(len(free))
