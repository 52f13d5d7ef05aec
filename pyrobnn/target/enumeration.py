"""Summing out discrete latent sites by variable elimination in plates.

As in Pyro, each such site takes all its values at once, along an axis of its own to the left of the
plates. Pyro's own handler and contraction run neither under `vmap` nor in a recorded graph.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import count
from typing import Any, NamedTuple

import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyrobnn.primitives import masking, sites
from pyrobnn.primitives.sites import Site

_CHECKS = 3
_NO_TREE = (
    "{!r} cannot be summed out: {}. A discrete site may be read only by sites inside all of its "
    "plates, and those plates must not be subsampled apart from it."
)


@dataclass(frozen=True)
class Summed:
    """The latent sites that inference leaves out, because it can sum over them exactly."""

    discrete: tuple[str, ...] = ()
    unread: tuple[str, ...] = ()  # missing values of `obs_mask` that no other site reads
    nesting: int = 0  # the most batch axes that a site has

    @property
    def names(self) -> tuple[str, ...]:
        return self.discrete + self.unread

    def __bool__(self) -> bool:
        return bool(self.names)


class Factor(NamedTuple):
    """Log densities with an axis for each of `variables`, and then the axes of the plates."""

    values: Tensor
    variables: tuple[str, ...]
    plates: frozenset[Any]
    sites: tuple[str, ...]  # whose densities it holds, apart from the enumerated sites' own

    def aligned(self, variables: Sequence[str]) -> Tensor:
        order = [self.variables.index(name) for name in variables if name in self.variables]
        values = self.values.permute((*order, *range(len(order), self.values.dim())))
        return values[tuple(slice(None) if name in self.variables else None for name in variables)]

    def at(self, choices: Mapping[str, Tensor], first: tuple[str, ...] = ()) -> Tensor:
        """Its values at the chosen index of each variable, but for those that stay `first`."""
        chosen = [name for name in self.variables if name not in first]
        values = self.aligned([*chosen, *first])
        for name in chosen:
            values, index = torch.broadcast_tensors(values, choices[name])
            values = values.gather(0, index[:1])[0]
        return values


class Enumerate(Messenger):
    """Runs a model with the sites of `summed` enumerated, and then sums over them."""

    def __init__(self, summed: Summed) -> None:
        super().__init__()
        self.summed = summed
        self.variables: dict[str, Site] = {}
        self._dims: dict[str, int] = {}
        self._visible: dict[str, dict[int, str]] = {}  # for each site, what its axes enumerate

    def _pyro_sample(self, msg: Site) -> None:
        name, prior = msg["name"], msg["fn"]
        if site_is_subsample(msg):
            return
        if name in self.summed.unread and msg["value"] is None:
            like = next(_parameters(sites.base_distribution(prior)))
            msg["value"] = masking.feasible_value(prior, like).expand(prior.shape())
        self._pyro_post_sample(msg)
        in_scope = [n for n in msg["infer"].get("_markov_scope", ()) if n in self._dims]
        visible = self._visible[name] = {self._dims[n]: n for n in (*self._dims, *in_scope)}
        if name not in self.summed.discrete or msg["value"] is not None:
            return
        # `pyro.markov` promises that a site out of its scope is never read again.
        taken = {
            self._dims[other]
            for other, site in self.variables.items()
            if other in in_scope or not (_is_markov(site) and _is_markov(msg))
        }
        dim = next(dim for dim in count(-1 - self.summed.nesting, -1) if dim not in taken)
        support = prior.enumerate_support(expand=False)
        msg["value"] = support.reshape(len(support), *[1] * (-1 - dim), *prior.event_shape)
        self.variables[name], self._dims[name], visible[dim] = msg, dim, name

    def _pyro_post_sample(self, msg: Site) -> None:
        if self.variables and not site_is_subsample(msg):  # again, as a replay replaces `infer`
            msg["infer"][sites.PLATE_NESTING] = self.summed.nesting

    def is_read_by(self, site: Site) -> bool:
        """Whether the site's density has an axis that enumerates."""
        return bool(self.variables and not _is_idle(site) and self.read_by(site))

    def read_by(self, site: Site) -> dict[int, str]:
        value, distribution = site["value"], site["fn"]
        shapes = [distribution.batch_shape, value.shape[: value.dim() - distribution.event_dim]]
        shapes += [site[key].shape for key in ("mask", "scale") if torch.is_tensor(site[key])]
        shape, visible = torch.broadcast_shapes(*shapes), self._visible[site["name"]]
        return {d: visible[d] for d in sorted(visible) if -d <= len(shape) and shape[d] > 1}

    def factor(self, site: Site, is_weighted: bool) -> Factor:
        is_variable = site["name"] in self.variables
        site = {**site, "mask": None} if is_variable else site  # or it would not sum to one
        terms = sites.log_terms(site, is_weighted)
        axes, nesting = self.read_by(site), self.summed.nesting
        terms = terms[(None,) * (nesting - terms.dim())]
        sizes = [terms.shape[dim] for dim in axes]
        values = terms.reshape((*sizes, *terms.shape[terms.dim() - nesting :]))
        plates = _plates(site)
        if loose := set(range(-nesting, 0)) - {frame.dim for frame in plates}:
            values = values.sum(tuple(loose), keepdim=True)
        return Factor(values, tuple(axes.values()), plates, () if is_variable else (site["name"],))

    def marginals(self, readers: Iterable[Site], is_weighted: bool = True) -> list[Factor]:
        """The log density of `readers`, with all enumerated sites summed out."""
        return [f for f in self._eliminate(readers, is_weighted)[0] if f.sites]

    def log_densities(self, readers: Mapping[str, Site]) -> dict[str, Tensor]:
        """The log density of the latent `readers`, and that of the observed ones given those.

        Each stands under the name of its first site.
        """
        latent = [site for site in readers.values() if not site["is_observed"]]
        terms: dict[str, Tensor] = {}
        prior: Any = 0.0
        if latent:
            prior = terms[latent[0]["name"]] = _total(self.marginals(latent))
        for name in [name for name, site in readers.items() if site["is_observed"]][:1]:
            terms[name] = _total(self.marginals(readers.values())) - prior
        return terms

    def shares(self, variables: Sequence[str], readers: Iterable[Site]) -> Tensor:
        """Log probabilities, up to a constant, of `variables` in the same plates."""
        kept = [f for f in self._eliminate(readers, True, variables)[0] if f.variables]
        return self._joined(kept, variables[0]).aligned(variables)

    def choose(self, readers: Iterable[Site]) -> dict[str, Tensor]:
        """A joint draw of every variable's index, given `readers`."""
        choices: dict[str, Tensor] = {}
        for name, table in reversed(self._eliminate(readers, True)[1].items()):
            if name not in table.variables:  # it has one value
                choices[name] = torch.zeros_like(table.at(choices), dtype=torch.long)
                continue
            logits = table.at(choices, (name,))
            noise = torch.rand(logits.shape, dtype=logits.dtype, device=logits.device)
            choices[name] = (logits - (-noise.log()).log()).argmax(0)
        return choices

    def values(self, choices: Mapping[str, Tensor]) -> dict[str, Tensor]:
        found = {}
        for name, site in self.variables.items():
            depth = max((-frame.dim for frame in _plates(site)), default=0)
            index = choices[name].reshape(choices[name].shape[self.summed.nesting - depth :])
            support = site["value"].reshape(-1, *site["fn"].event_shape)
            chosen = support.index_select(0, index.flatten())
            found[name] = chosen.reshape(index.shape + support.shape[1:])
        return found

    def _eliminate(
        self, readers: Iterable[Site], is_weighted: bool, kept: Collection[str] = ()
    ) -> tuple[list[Factor], dict[str, Factor]]:
        """The factors that remain, and each variable's logits given those summed after it."""
        own = {name: self.factor(site, is_weighted) for name, site in self.variables.items()}
        factors = [*own.values(), *(self.factor(site, is_weighted) for site in readers)]
        tables = {}
        # Inner plates first, and children before their parents.
        for name in sorted(own, key=lambda name: len(own[name].plates))[::-1]:
            if name in kept:
                continue
            involved = [f for f in factors if name in f.variables or f is own[name]]
            factors = [f for f in factors if not any(f is other for other in involved)]
            table = tables[name] = self._joined(involved, name, is_weighted)
            rest = tuple(other for other in table.variables if other != name)
            total = table.aligned([name, *rest]).logsumexp(0)
            scale = self.variables[name]["scale"] if is_weighted else 1.0
            factors.append(table._replace(values=total * scale, variables=rest))
        return factors, tables

    def _joined(self, factors: Sequence[Factor], name: str, is_weighted: bool = True) -> Factor:
        """Their sum, in the plates of the variable `name` and without its scale.

        A scale repeats a row's marginal, so it belongs outside the sum over that row's values.
        """
        site = self.variables[name]
        plates, parts = _plates(site), []
        variables = tuple(dict.fromkeys(other for f in factors for other in f.variables))
        for factor in factors:
            inner = factor.plates - plates
            needed = (_plates(self.variables[other]) & inner for other in factor.variables)
            if any(frame.size > 1 for frame in plates - factor.plates) or any(needed):
                raise ValueError(_NO_TREE.format(name, f"{list(factor.sites)} cross its plates"))
            if any(frame.full_size not in (None, frame.size) for frame in inner):
                raise ValueError(_NO_TREE.format(name, "it is shared by rows that are subsampled"))
            values = factor.aligned(variables)
            parts.append(values.sum([f.dim for f in inner], keepdim=True) if inner else values)
        total = reduce(torch.add, parts) / (site["scale"] if is_weighted else 1.0)
        return Factor(total, variables, plates, tuple(n for f in factors for n in f.sites))

    def check(self, run: Callable[[dict[str, Tensor], Any], Mapping[str, Site]]) -> None:
        """A program that was not written to broadcast might run, and give another density.

        `run(values, handler)` gives its sites, with all that are not summed out held fixed.
        """
        try:
            found = run({}, self)
            for _ in range(_CHECKS):
                choices = self.choose(())
                for name, site in run(self.values(choices), None).items():
                    if name not in self.summed.unread and not sites.is_deterministic(site):
                        self._compare(found[name], site, choices)
        except (ValueError, RuntimeError, IndexError, TypeError) as error:
            raise ValueError(
                f"The discrete sites {list(self.summed.discrete)} cannot be summed out. Each must "
                f"take all its values at once, along a new axis on the left, but then: {error}\n"
                "Index with pyro.ops.indexing.Vindex, count axes from the right, use torch.where "
                "in place of `if`, and put long chains in pyro.markov."
            ) from error

    def _compare(self, site: Site, plain: Site, choices: Mapping[str, Tensor]) -> None:
        name = site["name"]
        if name in self.variables:
            plain = {**plain, "mask": None}
            if plain["fn"].batch_shape.numel() != math.prod(f.size for f in _plates(site)):
                raise ValueError(f"the entries of {name!r} are not all in plates.")
        given = self.factor(site, True).at(choices).sum()
        if not torch.isclose(given, sites.log_density(plain).to(given), 1e-4, 1e-3, True):
            raise ValueError(f"the density of {name!r} is another.")


def _parameters(distribution: Any) -> Iterator[Tensor]:
    for value in vars(distribution).values():
        if isinstance(value, torch.distributions.Distribution):
            yield from _parameters(value)
        elif isinstance(value, Tensor):
            yield value


def _total(factors: Iterable[Factor]) -> Tensor:
    return reduce(torch.add, (factor.values.sum() for factor in factors))


def _plates(site: Site) -> frozenset[Any]:
    return frozenset(frame for frame in site["cond_indep_stack"] if frame.vectorized)


def _is_idle(site: Site) -> bool:
    return site["mask"] is False or vars(site["fn"]).get("_mask") is False


def _is_markov(site: Site) -> bool:
    return "_markov_scope" in site["infer"]
