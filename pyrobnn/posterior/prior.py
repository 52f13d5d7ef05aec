"""Running a model at draws from its prior."""

from collections.abc import Iterator, Sequence

import torch

from pyrobnn.core.calls import Call
from pyrobnn.core.data import join
from pyrobnn.distributions.log_uniform import LogUniform
from pyrobnn.posterior.sources import Draws, block_sizes
from pyrobnn.primitives.sites import base_distribution
from pyrobnn.target.frozen import FrozenModel
from pyrobnn.target.runs import run_at
from pyrobnn.target.subsamples import subsampled_frames


class ImproperPriorError(ValueError):
    pass


def prior_draw(model: FrozenModel, call: Call, targets: Sequence[str]) -> Draws:
    try:
        with torch.no_grad():
            found, _ = run_at(model, call, {})
    except NotImplementedError as error:
        raise ImproperPriorError("The model has an improper prior, which has no draws.") from error
    latents = {n: s for n, s in found.items() if not s["is_observed"] and n not in targets}
    for name, site in latents.items():
        if isinstance(base_distribution(site["fn"]), LogUniform):
            raise ImproperPriorError(f"The log-uniform prior of {name!r} is improper.")
        if site["mask"] is False or vars(site["fn"]).get("_mask") is False:
            raise ImproperPriorError(f"The prior of {name!r} is masked out, so it has no draws.")
    # What is left out here is drawn as the model runs through all its rows.
    return {name: site["value"] for name, site in latents.items() if not subsampled_frames(site)}


def prior_blocks(
    model: FrozenModel, call: Call, targets: Sequence[str], example: Draws, count: int
) -> Iterator[Draws]:
    for size in block_sizes(count, sum(value.numel() for value in example.values())):
        yield join(torch.stack, [prior_draw(model, call, targets) for _ in range(size)])
        if not example:  # an empty block stands for all the draws
            return
