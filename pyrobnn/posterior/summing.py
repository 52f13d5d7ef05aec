"""Predictions and log-likelihoods at one draw, with the discrete latent sites summed out."""

from collections.abc import Callable, Sequence
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch import distributions as td
from torch.nn.functional import logsigmoid

from pyrobnn.distributions.family import Family
from pyrobnn.posterior.families import CLASSES, elementwise
from pyrobnn.posterior.plan import Plan
from pyrobnn.posterior.sources import Draws
from pyrobnn.primitives import masking, sites
from pyrobnn.primitives.sites import Site
from pyrobnn.target.enumeration import Enumerate
from pyrobnn.target.runs import Sites
from pyrobnn.target.subsamples import plate_axes

Run = Callable[..., tuple[Sites, Draws]]  # from the values of some sites, and perhaps a handler


class Summing:
    """A target in the same plates as the discrete sites that it reads is an exact mixture.

    Anything else that reads them is computed at a draw of them, given the other observations.
    """

    def __init__(self, plan: Plan, names: Sequence[str], export: bool) -> None:
        self._plan, self._names, self._export = plan, names, export
        self._mixed: dict[str, Family | None] = {}
        self.most_values = 1  # that a site takes at once
        self.readers: list[str] = []  # the sites with a known value that read a discrete site
        self.coupled: list[list[str]] = []  # those of rows among them, by their common term

    def check(self, run: Run, given: Draws) -> None:
        """Learn which sites read which, and make sure that the program broadcasts."""
        plan = self._plan
        sampled = [n for n in (*plan.fresh, *plan.targets) if not plan.sites[n]["is_observed"]]
        fixed = given | {name: plan.sites[name]["value"] for name in sampled}
        Enumerate(plan.summed).check(lambda values, inner: run(fixed | values, inner)[0])
        found = run(given, enumeration := Enumerate(plan.summed))[0]
        known = (name for name, site in found.items() if site["is_observed"] or name in plan.drawn)
        self.readers = [name for name in known if enumeration.is_read_by(found[name])]
        sizes = (
            found[n]["fn"].shape().numel() // max(s["fn"].shape().numel(), 1)
            for n, s in plan.sites.items()
        )
        self.most_values = max(1, *sizes)
        of_rows = {name for group in plan.rows for name in group.sites}
        for factor in enumeration.marginals((found[name] for name in self.readers), False):
            if names := [name for name in found if name in factor.sites and name in of_rows]:
                self.coupled.append(names)
        for name in self._names:
            site, plain = found[name], plan.sites[name]
            read = [name] if name in enumeration.variables else enumeration.read_by(site).values()
            plates = (plate_axes(plan.sites[other]).keys() for other in read)
            if sites.is_deterministic(site) or any(p != plate_axes(plain).keys() for p in plates):
                continue
            if enumeration.read_by(site) != enumeration.read_by({**site, "mask": None}):
                continue
            base, family = (
                sites.base_distribution(plain["fn"]),
                Family.checked(elementwise(plain["fn"])),
            )
            if isinstance(base, CLASSES):
                is_exact = not plain["fn"].event_dim
            else:
                is_exact = family is not None and name not in enumeration.variables
            if (
                is_exact
                and read
                and not isinstance(sites.entries(plain).distribution, sites.Surrogate)
            ):
                self._mixed[name] = family

    def __call__(self, run: Run, given: Draws) -> tuple[dict[str, Any], Draws, Draws | None]:
        """Mixtures, the terms of `coupled`, and a draw of the discrete sites if one is needed."""
        found = run(given, enumeration := Enumerate(self._plan.summed))[0]
        readers = [found[name] for name in self.readers]
        others = [site for site in readers if site["name"] not in self._names]
        mixtures = {name: self._mixture(enumeration, found[name], others) for name in self._mixed}
        if self._names and len(mixtures) == len(self._names) and not self._export:
            return mixtures, {}, None
        values = enumeration.values(enumeration.choose(readers if self._export else others))
        return mixtures, self._terms(enumeration, readers) if self._export else {}, values

    def _terms(self, enumeration: Enumerate, readers: list[Site]) -> Draws:
        """The density of each set of coupled sites, given the other readers."""
        of_rows = {name for names in self.coupled for name in names}
        joint = enumeration.marginals(readers, False)
        rest = enumeration.marginals((s for s in readers if s["name"] not in of_rows), False)
        terms = {}
        for first, *_ in self.coupled:
            (factor,) = (factor for factor in joint if first in factor.sites)
            given = (part.values for part in rest if part.sites[0] in factor.sites)
            terms[first] = factor.values - sum(v.sum_to_size(factor.values.shape) for v in given)
        return terms

    def _mixture(self, enumeration: Enumerate, site: Site, evidence: list[Site]) -> Any:
        name, family = site["name"], self._mixed[site["name"]]
        batch = self._plan.sites[name]["fn"].batch_shape
        is_variable = name in enumeration.variables
        variables = [name] if is_variable else list(enumeration.read_by(site).values())
        logits = enumeration.shares(variables, evidence).flatten(0, len(variables) - 1)
        shares = logits.log_softmax(0).movedim(0, -1)
        shares = shares.reshape(*shares.shape[-1 - len(batch) :]).expand(*batch, -1)
        base = masking.without_nan_mask(sites.base_distribution(site["fn"]))
        if is_variable:
            return _of_classes(base, shares)
        leading = len(site["fn"].batch_shape) - len(batch)

        def components_last(tensor: Tensor) -> Tensor:
            return tensor.flatten(0, leading - 1).movedim(0, len(batch))

        assert family is not None
        components = family.mapped(base, components_last)
        if isinstance(base, td.Bernoulli):
            each = logsigmoid(torch.stack([-components.logits, components.logits], -1))
        elif isinstance(base, td.Categorical):
            each = components.logits
        else:
            event_dims = site["fn"].event_dim - base.event_dim
            return dist.MixtureSameFamily(
                dist.Categorical(logits=shares), components.to_event(event_dims)
            )
        return _of_classes(base, (shares[..., None] + each).logsumexp(-2))


def _of_classes(like: Any, logits: Tensor) -> Any:
    if isinstance(like, td.Bernoulli):
        return dist.Bernoulli(logits=logits[..., 1] - logits[..., 0])
    return dist.Categorical(logits=logits)
