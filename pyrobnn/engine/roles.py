"""Sites that are not what they seem: fixed rather than observed, or summed rather than inferred."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from pyro.poutine.condition_messenger import ConditionMessenger
from pyro.poutine.messenger import Messenger

from pyrobnn import sites
from pyrobnn.engine.dependence import parents
from pyrobnn.engine.enumeration import Summed
from pyrobnn.engine.subsamples import subsampled_frames
from pyrobnn.processes import checksum
from pyrobnn.sites import Site

Sites = Mapping[str, Site]


class MarkConditioned(Messenger):
    def _pyro_sample(self, msg: Site) -> None:
        handlers = sites.enclosing_handlers(ConditionMessenger) if msg["is_observed"] else ()
        if any(msg["name"] in handler.data for handler in handlers):
            msg["infer"] = {**msg["infer"], sites.IS_CONDITIONED: True}


def of(run: Callable[[], Any], found: Sites, targets: Collection[str]) -> tuple[set[str], Summed]:
    """The latent sites that `poutine.condition` has fixed, and those that can be summed out.

    `run` runs the model again, and `found` are the sites of a run under `MarkConditioned`.
    """
    names = [name for name, site in found.items() if not sites.is_deterministic(site)]
    latent = [name for name in names if not found[name]["is_observed"] and name not in targets]
    conditioned = [n for n in names if found[n]["infer"].get(sites.IS_CONDITIONED)]
    conditioned = [name for name in conditioned if name not in targets]
    missing = [name for name in latent if sites.observed_half(name, found)]
    reads: dict[str, set[str]] = {}
    if {*conditioned, *missing} - set(names[-1:]):
        reads = parents(run, {name: found[name]["value"] for name in (*latent, *conditioned)})
    read = set().union(*reads.values())
    unread = tuple(name for name in missing if name not in read)

    # `condition` is also how Pyro's tutorials give a model its data.
    leaves = [found[name] for name in conditioned if name not in read]
    has_other_data = any(sites.is_data(s) for n, s in found.items() if n not in conditioned)
    fixed = {
        name
        for name in read.intersection(conditioned)
        if has_other_data
        or reads[name].isdisjoint(latent)
        or all(_plates(found[name]) != _plates(leaf) for leaf in leaves)
    }

    evidence = [i for i, n in enumerate(names) if found[n]["is_observed"] and n not in fixed]
    discrete = tuple(
        name
        for name in latent
        if name not in unread and evidence and found[name]["fn"].has_enumerate_support
        # One that comes after all the data is more likely a target that was not passed.
        if names.index(name) < evidence[-1] or found[name]["infer"].get("enumerate")
    )
    return fixed, Summed(discrete, unread, nesting(found) if discrete else 0)


def nesting(found: Sites) -> int:
    return max(map(sites.batch_depth, found.values()))


def is_local(site: Site, found: Sites, targets: Collection[str] = ()) -> bool:
    """Whether each row has a value of its own, so that no other row says anything about it."""
    plates = _plates(site)
    rows = (s for name, s in found.items() if name in targets or sites.is_data(s))
    return sites.DATA_PLATE in plates or (bool(plates) and plates in map(_plates, rows))


def row_checksums(found: Sites) -> dict[str, str]:
    """For each latent site of `obs_mask`, a checksum of the observations around its values."""
    halves = {name: sites.observed_half(name, found) for name in found}
    return {
        name: checksum(sites.entries(half).value.detach().float())
        for name, half in halves.items()
        if half and half["is_observed"] and not subsampled_frames(half)
    }


def _plates(site: Site) -> set[str]:
    return {frame.name for frame in site["cond_indep_stack"] if frame.vectorized}
