"""Running statistics that belong to a draw of the weights, and not to the weights it came from."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pyrobnn.ensembles.members import Members
from pyrobnn.target.feed import ArrayFeed, Stream

_KINDS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_SMALLEST_BATCH = 256


def layers_of(members: Members) -> list[Any]:
    """Those that follow their inputs. One in evaluation mode has been fixed on purpose."""
    found = (layer for layer in members.layers if isinstance(layer, _KINDS) and layer.training)
    return [layer for layer in found if layer.track_running_stats and layer.momentum != 0]


@torch.no_grad()
def refreshed(members: Members, positions: Tensor, buffers: Sequence[Tensor]) -> list[Tensor]:
    """The `buffers` of one member for each of `positions`, after a pass over the data.

    Dropout is off, as it will be in prediction.
    """
    feed, layers = members.potential.feed, layers_of(members)
    assert feed is not None
    size = max(feed.size, _SMALLEST_BATCH) if isinstance(feed, ArrayFeed) else feed.size
    count = math.ceil(feed.count / size)
    places = {
        layer: [
            members.buffer_keys.index(members.frozen.key_of[id(buffer)])
            for buffer in (layer.num_batches_tracked, layer.running_mean, layer.running_var)
        ]
        for layer in layers
    }
    zeroed = {index for indices in places.values() for index in indices}
    blank = [buffer * 0 if index in zeroed else buffer for index, buffer in enumerate(buffers)]
    results = [torch.cat([buffer] * len(positions)) for buffer in buffers]
    for number, batch in enumerate(itertools.islice(Stream(feed, 1, size=size), count)):
        for draw, position in enumerate(positions):
            after = members.evaluate(position[None], blank, batch, False, layers).buffers
            for layer, (counter, *statistics) in places.items():
                # From zero, a moving average holds this share of what it has seen.
                share = 1 - (1 - (layer.momentum or 1)) ** int(after[counter])
                for index in statistics if share else ():
                    results[index][draw].lerp_(after[index][0] / share, 1 / (number + 1))
    return results
