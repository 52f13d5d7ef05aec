"""Sites that are not what they seem: fixed rather than observed, or summed rather than inferred."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from pyro.poutine.condition_messenger import ConditionMessenger
from pyro.poutine.messenger import Messenger

from pyrobnn.core.processes import checksum
from pyrobnn.primitives import sites
from pyrobnn.primitives.sites import Site
from pyrobnn.target.dependence import parents
from pyrobnn.target.enumeration import Summed
from pyrobnn.target.subsamples import plate_axes, subsampled_frames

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
    other_data = [s for n, s in found.items() if n not in conditioned and sites.is_data(s)]
    fixed = {
        name
        for name in read.intersection(conditioned)
        if (other_data and not _plates(found[name]))
        or reads[name].isdisjoint(latent)
        or all(_plates(found[name]) != _plates(peer) for peer in (*leaves, *other_data))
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
    return sites.DATA_PLATE in plates or any(
        plates == _plates(other) != set()
        or (row_plate(other) in plates and plates < _plates(other))
        for other in rows
    )


def row_axis(site: Site) -> int:
    """The axis of the site's value that the data plate indexes, or else the first."""
    return plate_axes(site).get(sites.DATA_PLATE, 0)


def row_plate(site: Site) -> str | None:
    if sites.plate_frame(site, sites.DATA_PLATE) and sites.DATA_PLATE not in plate_axes(site):
        return None  # a loop over rows
    return next((name for name, axis in plate_axes(site).items() if axis == row_axis(site)), None)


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
