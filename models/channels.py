"""Which axis of a network's output holds its channels: torch's images have them first."""

from typing import Any

from torch import Tensor
from torch import distributions as td

from pyrobnn import sites
from pyrobnn.distributions.family import FAILURES, Family
from pyrobnn.models.forward_pass import Ending


def has_lost_its_channel(shape: tuple[int, ...], ending: Ending) -> bool:
    """Whether the only channel of a convolution has been squeezed away."""
    return ending.is_convolution and ending.shape == (shape[0], 1, *shape[1:])


def are_first(shape: tuple[int, ...], ending: Ending) -> tuple[bool, bool]:
    """Whether an output of `shape` has its channels first, and whether that is a guess."""
    is_square = shape[1] == shape[-1] > 1
    if ending.shape is None or len(ending.shape) != len(shape):
        return False, is_square and ending.shape is None
    width = ending.shape[1 if ending.is_convolution else -1]
    if not ending.has_moved_axes:
        is_first = ending.is_convolution and (shape[1] == width or shape[-1] != width)
        return is_first, is_first and is_square
    return shape[1] == width != shape[-1], is_square


def moved_first(distribution: Any, draw_dims: int, dims: int) -> Any:
    """For a distribution of an output with `dims` axes whose channels were moved to the end."""
    if isinstance(sites.base_distribution(distribution), td.Categorical):
        return distribution  # labels have no channel
    is_single = len(distribution.batch_shape) == draw_dims + dims - 1

    def moved(tensor: Tensor) -> Tensor:
        if is_single:
            return tensor.unsqueeze(draw_dims + 1)
        return tensor.movedim(draw_dims + dims - 1, draw_dims + 1)

    try:
        if not distribution.event_shape:
            return Family.of(distribution).mapped(distribution, moved)
    except FAILURES:
        pass
    raise ValueError(
        f"The network's output has its channels first, and {type(distribution).__name__} cannot be "
        "laid out so. Move the channels of the output and of y to the last axis."
    )
