"""Which sites make up the log-likelihood of a row."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from pyrobnn.primitives import sites
from pyrobnn.primitives.sites import Site
from pyrobnn.target.roles import row_axis, row_plate
from pyrobnn.target.subsamples import whole_shape

JOINT = "joint"


class RowGroup(NamedTuple):
    """Sites that speak of the same rows."""

    observed: tuple[str, ...]
    factors: tuple[str, ...]
    is_data: bool  # or else a constraint that is written as an observation of zero

    @property
    def sites(self) -> tuple[str, ...]:
        return self.observed + self.factors


def row_groups(found: Mapping[str, Site], observed: Collection[str]) -> list[RowGroup]:
    """The `observed` sites by their rows, with the factors that belong to rows.

    A factor does if it shares its rows with an observed site, or lies in the plate "data". In a
    model without that plate, so does one in a plate that holds no latent site.
    """
    members = {n: s for n, s in found.items() if n in observed or sites.is_factor(s)}
    members = {n: s for n, s in members.items() if sites.entries(s).mask is not False}
    plates = {name: row_plate(site) for name, site in members.items()}
    # A site in no plate may speak of the rows of one; but all of the data plate's are inside it.
    by_length = {_length(members[n]): p for n, p in plates.items() if p and p != sites.DATA_PLATE}
    keyed: dict[Hashable, list[str]] = {}
    for name, site in members.items():
        length = _length(site)
        loops = tuple((f.name, f.counter) for f in site["cond_indep_stack"] if not f.vectorized)
        bare = by_length.get(length, length) if length > 1 else name
        keyed.setdefault(plates[name] or loops or bare, []).append(name)
    named = {frame.name for site in members.values() for frame in site["cond_indep_stack"]}
    latent = (site for site in found.values() if not site["is_observed"])
    of_priors = {frame.name for site in latent for frame in site["cond_indep_stack"]}
    groups = []
    for key, names in keyed.items():
        own = tuple(name for name in names if name in observed)
        is_in_data = any(sites.plate_frame(members[name], sites.DATA_PLATE) for name in names)
        is_apart = sites.DATA_PLATE in named and not is_in_data
        if own or is_in_data or (key in named - of_priors and not is_apart):
            is_constraint = is_apart and all(_observes_zero(members[name]) for name in own)
            groups.append(RowGroup(own, tuple(n for n in names if n not in own), not is_constraint))
    return groups


def _length(site: Site) -> int:
    if site["cond_indep_stack"]:
        shape = whole_shape(site)[: len(site["fn"].batch_shape)]
    else:
        shape = sites.log_terms(site).shape
    return shape[row_axis(site)] if row_axis(site) < len(shape) else 1


def _observes_zero(site: Site) -> bool:
    return not site["fn"].support.is_discrete and not site["value"].any()


def by_site(
    terms: Mapping[str, Tensor], groups: Sequence[RowGroup], coupled: Sequence[Sequence[str]]
) -> dict[str, Tensor]:
    """`terms` for the user: an only observed site takes in the factors of its rows.

    Sites that are `coupled` through a discrete latent have one term, under the first one's name.
    """
    joined = {names[0]: "+".join(names) for names in coupled}
    named = {}
    for group in groups:
        if len(group.observed) <= 1:
            named[group.sites[0]] = of_group(terms, group)
        else:
            named |= {joined.get(name, name): terms[name] for name in group.sites if name in terms}
    return named


def of_group(terms: Mapping[str, Tensor], group: RowGroup) -> Tensor:
    return reduce(torch.add, (terms[name] for name in group.sites if name in terms))
