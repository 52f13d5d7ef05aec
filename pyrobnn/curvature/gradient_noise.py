"""The noise of a batch's gradient, from the gradient of every row."""

import torch
from torch import Tensor

from pyrobnn.core.devices import widened
from pyrobnn.target.potential import Potential

_GRADIENT_ELEMENTS = 2**22  # at once


def gradient_covariance(potential: Potential, position: Tensor, is_full: bool) -> Tensor:
    """At each chain's position: the whole matrix, or its diagonal."""
    feed, at_once = potential.feed, max(_GRADIENT_ELEMENTS // position.numel(), 1)
    assert feed is not None
    count, total, squares = 0, torch.tensor(0.0), torch.tensor(0.0)
    for piece in feed.one_pass():
        for rows in zip(*(part.split(at_once) for part in piece), strict=True):
            singles = (torch.cat([part[:, None]] * len(position)) for part in rows)
            points = position.repeat_interleave(len(rows[0]), 0)
            flat = potential.value_and_gradient(points, *singles)[1]
            gradients = widened(flat).unflatten(0, (len(position), -1))
            count, total = count + gradients.shape[1], total + gradients.sum(1)
            squares = squares + (gradients.mT @ gradients if is_full else gradients.square().sum(1))
    mean = total / count
    outer = mean[:, :, None] * mean[:, None] if is_full else mean.square()
    return (squares / count - outer) / feed.size
