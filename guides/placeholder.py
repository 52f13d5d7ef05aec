"""Letting an optimiser be built before a guide has run, and so before it has any parameters.

Until then the guide has one empty parameter. When the real ones exist, they take its place in every
list that holds it, such as an optimiser's group. Torch's own lazy parameters cannot do this, since
not even the number of a guide's parameters is known before the model has run.
"""

import gc
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from pyrobnn.errors import warn

NAME = "placeholder"


def add_to(guide: nn.Module) -> None:
    vars(guide)["_parameters"][NAME] = nn.Parameter(torch.empty(0))


@contextmanager
def replaced_in(guide: nn.Module) -> Iterator[None]:
    """A context in which the guide makes its parameters. The placeholder stays if it makes none."""
    table = vars(guide)["_parameters"]
    found = table.pop(NAME, None)
    try:
        yield
    except BaseException:
        table |= {} if found is None else {NAME: found}
        raise
    if found is None:
        return
    if not table:
        table[NAME] = found
        return
    held = weakref.ref(found)
    del found
    if (placeholder := held()) is not None:  # only then is the search worth its time
        _hand_over(placeholder, list(guide.parameters()))


def _hand_over(placeholder: nn.Parameter, parameters: list[nn.Parameter]) -> None:
    holders = gc.get_referrers(placeholder)
    lists = [holder for holder in holders if type(holder) is list]
    for holder in lists:
        place = next(index for index, item in enumerate(holder) if item is placeholder)
        holder[place : place + 1] = parameters
    if lists and torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
        warn(
            "The guide has only now made its parameters, so DistributedDataParallel does not know "
            "them, and each process would train its own. Call guide(x, y) before you wrap it."
        )
