"""Which axis of a network's output holds its channels: torch's images have them first."""

from typing import Any

import torch
from torch import Tensor
from torch import distributions as td

from pyrobnn import likelihoods
from pyrobnn.distributions.family import FAILURES, Family
from pyrobnn.likelihoods import Likelihood
from pyrobnn.models.ending import Ending, Layer
from pyrobnn.primitives import sites


def has_lost_its_channel(shape: tuple[int, ...], ending: Ending) -> bool:
    """Whether the only channel of a convolution has been squeezed away."""
    last = _last_layer(shape, ending)
    if last is None or not last.is_convolution or last.width != 1:
        return False
    return len(last.shape) == len(shape) + 1 and last.shape[0] == shape[0]


def are_first(shape: tuple[int, ...], ending: Ending) -> tuple[bool, bool]:
    """Whether an output of `shape` has its channels first, and whether that is a guess."""
    is_square, last = shape[1] == shape[-1] > 1, _last_layer(shape, ending)
    moves = ending.moves - last.earlier_moves if last else 0
    if last and not moves and len(last.shape) == len(shape):
        is_first = last.is_convolution and (shape[1] == last.width or shape[-1] != last.width)
        return is_first, is_first and is_square
    if last is None or last.width not in (shape[1], shape[-1]):
        return False, is_square or len(shape) > 3
    if is_square:
        return last.is_convolution != bool(moves % 2), True
    return shape[1] == last.width != shape[-1], False


def are_left_to_find(shape: tuple[int, ...], likelihood: Likelihood) -> bool:
    """Not if the likelihood is the user's own, or has a setting for each entry of the last axis."""
    parts = [part for part in likelihood.modules() if isinstance(part, Likelihood)]
    if any(type(part) not in vars(likelihoods).values() for part in parts):
        return False
    priors = likelihood.latents(torch.zeros(())).values()
    sizes = {b.shape for b in likelihood.buffers()} | {
        p.batch_shape + p.event_shape for p in priors
    }
    return shape[-1] in (1, shape[1]) or (shape[-1],) not in sizes


def targets_fit_only_last(shape: tuple[int, ...], targets: tuple[int, ...], ending: Ending) -> bool:
    """Whether the targets contradict a last layer that has put the channels first."""
    fit_last = targets[: len(shape) - 1] == shape[:-1] and targets[2 - len(shape) :] != shape[2:]
    return fit_last and (are_first(shape, ending)[0] or has_lost_its_channel(shape, ending))


def _last_layer(shape: tuple[int, ...], ending: Ending) -> Layer | None:
    """Dense layers without positions may only gate or shift an earlier output, as FiLM does."""
    if ending.layers and len(ending.layers[-1].shape) > 2:
        return ending.layers[-1]
    earlier = next((layer for layer in ending.layers[::-1] if len(layer.shape) > 2), None)
    return earlier if earlier and earlier.shape == shape else None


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
