"""Refusing observations that do not fit their distribution."""

import pyro.distributions as dist
import torch
from pyro.poutine.enum_messenger import EnumMessenger
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import Distribution

from pyrobnn.core import checks
from pyrobnn.primitives import sites
from pyrobnn.primitives.sites import Site

HOW_TO_LEAVE_OUT = (
    "Missing targets can be left out with BNN(..., ignore=float('nan')) or ignore=-100, or in your "
    "own program by a mask on their site."
)


def check_observation(name: str, site: Site) -> None:
    """Refuse observations that would broadcast by accident or lie outside the support."""
    distribution, value = site["fn"], site["value"]
    if not isinstance(value, Tensor):
        raise TypeError(f"Site {name!r} observes a {type(value).__name__}; it needs a tensor.")
    expected, given = tuple(distribution.batch_shape + distribution.event_shape), tuple(value.shape)
    if not _broadcasts_soundly(site, expected, given) and not sites.enclosing_handlers(
        EnumMessenger
    ):
        raise ValueError(
            f"Site {name!r} observes shape {given}, but its distribution has shape {expected}. "
            "Give both one entry per row, for example with .squeeze(-1)."
        )
    found = sites.entries(site)
    if found.mask is not False and not isinstance(
        found.distribution, dist.NanMaskedMultivariateNormal
    ):
        check_support(found.distribution, found.value, f"Site {name!r}")


def _broadcasts_soundly(site: Site, expected: tuple[int, ...], given: tuple[int, ...]) -> bool:
    """Observations may be repeated along a plate of particles or groups, but not elsewhere."""
    event_dim = len(site["fn"].event_shape)
    plates = {f.dim - event_dim: f.name for f in site["cond_indep_stack"] if f.dim is not None}
    depth = min(len(expected), site["infer"].get(sites.PLATE_NESTING, len(expected)) + event_dim)
    for axis in range(-depth, 0):
        size, is_given = expected[axis], -axis <= len(given)
        if size == 1 or (is_given and given[axis] == size):
            continue
        if is_given and (
            given[axis] != 1 or plates.get(axis, sites.DATA_PLATE) == sites.DATA_PLATE
        ):
            return False
        if not is_given and size in given and axis not in plates:
            return False
    return True


def check_support(distribution: Distribution, value: Tensor, subject: str) -> None:
    if observed := sites.indirect(distribution):
        observed.check(value, subject)
        return
    base = sites.base_distribution(distribution)
    support = base.support
    if support is None or support is dist.constraints.real:
        return
    if not support.is_discrete and any(map(torch.is_tensor, vars(support).values())):
        return  # the bounds may be latent; a value outside them has a non-finite density

    def message(invalid: Tensor) -> str:
        index = checks.first_index(invalid)
        found = value[index].tolist() if value.shape[: len(index)] == invalid.shape else "a value"
        if isinstance(base, torch.distributions.Categorical):
            allowed = f"labels must be whole numbers in the range 0 to {base.param_shape[-1] - 1}"
        elif isinstance(base, torch.distributions.Bernoulli):
            allowed = "labels must be 0 or 1"
        elif support is dist.constraints.nonnegative_integer:
            allowed = "counts must be non-negative whole numbers"
        else:
            allowed = f"values must satisfy {support}"
        return (
            f"{subject} has {found} at index {list(index)}, outside the support of "
            f"{type(base).__name__}: {allowed}."
        )

    checks.require(lambda: support.check(value), message)


class CheckObservations(Messenger):
    def _pyro_post_sample(self, msg: Site) -> None:
        if sites.is_data(msg):
            check_observation(msg["name"], msg)
