"""A network's output, averaged over affine changes of its input (Immer et al. 2022).

    f̂(x) = mean over views of f(warp(x, expm(Σ η_i ε_i G_i))),   ε uniform on [-1, 1]⁶

The ε of a row are a Latin hypercube: random in training, and fixed otherwise.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.likelihoods.augmented import Augmented
from pyrobnn.likelihoods.base import Likelihood

# The first two rows of each G.
GENERATORS = {
    "translation_x": [[0, 0, 1], [0, 0, 0]],
    "translation_y": [[0, 0, 0], [0, 0, 1]],
    "rotation": [[0, -1, 0], [1, 0, 0]],
    "scale_x": [[1, 0, 0], [0, 0, 0]],
    "scale_y": [[0, 0, 0], [0, 1, 0]],
    "shear": [[0, 1, 0], [1, 0, 0]],
}
_USUAL_RANGE = 0.1


class Invariant(Augmented):
    """A likelihood that makes a network roughly invariant to rotations, shifts and the like.

    It averages the network's output over affine transformations (views) of each input, and passes
    the average to another likelihood (Immer et al. 2022). `selection.learn_prior` can learn how
    far the transformations go. The views are random in training mode, and fixed in evaluation mode.

    The inputs are images of shape (rows, height, width) or (rows, channels, height, width), on a
    background of zero, or points of shape (rows, 2).

    Args:
        likelihood: The likelihood of the averaged output: an object from `pyrobnn.likelihoods`, or
            a function from that output to a Pyro distribution.
        ranges: A dict from each transformation to use to its range r. A view's amount is uniform
            between -r and r. "rotation" is in radians, up to π. "translation_x" and
            "translation_y" are in halves of an image's width, or in the points' own units.
            "scale_x" and "scale_y" are logarithms of a stretch, and "shear" is a symmetric shear.
            `None` uses all six, each with the range 0.1.
        num_views: The number of views of each row: at least 2, and 16 by default. The cost grows
            in proportion to it.

    Raises:
        ValueError: If `ranges` is empty or has an unknown key, a number is out of range or, when
            the model runs, if the inputs are neither images nor points.

    Examples:
        >>> import torch, pyrobnn
        >>> from pyrobnn.likelihoods import Categorical, Invariant
        >>> turning = Invariant(Categorical(), {"rotation": 0.5}, num_views=4)
        >>> net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 3))
        >>> pyrobnn.BNN(net, likelihood=turning)(torch.rand(5, 1, 8, 8)).shape
        torch.Size([5])
    """

    has_training_mode = True
    half_widths: Tensor
    generators: Tensor
    fixed_levels: Tensor

    def __init__(
        self,
        likelihood: Likelihood | Callable[[Tensor], Any],
        ranges: Mapping[str, float] | None = None,
        *,
        num_views: int = 16,
    ) -> None:
        super().__init__(likelihood, average="logits")
        given = dict.fromkeys(GENERATORS, _USUAL_RANGE) if ranges is None else ranges
        if not isinstance(given, Mapping) or not given or set(given) - set(GENERATORS):
            raise ValueError(f"ranges must be a dict with keys of {list(GENERATORS)}; got {given}.")
        self.names = [name for name in GENERATORS if name in given]
        widths = [checks.positive(name, given[name], or_zero=True) for name in self.names]
        if given.get("rotation", 0) > math.pi + 1e-6:
            raise ValueError(f"rotation is in radians, at most π; got {given['rotation']}.")
        views = checks.count("num_views", num_views, minimum=2)
        order = torch.rand(len(widths), views, generator=torch.Generator().manual_seed(0)).argsort()
        matrices = F.pad(torch.tensor([GENERATORS[name] for name in self.names]), (0, 0, 0, 1))
        self.register_buffer("half_widths", torch.tensor(widths))
        self.register_buffer("generators", matrices.float())
        self.register_buffer("fixed_levels", (2 * order + 1) / views - 1)

    @property
    def ranges(self) -> dict[str, float]:
        return dict(zip(self.names, self.half_widths.tolist(), strict=True))

    @property
    def saved_label(self) -> str:
        return f"Invariant({self.names})"

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value:.3g}" for name, value in self.ranges.items())

    def inputs(self, x: Any) -> tuple[Any, int]:
        if not isinstance(x, Tensor) or not (x.dim() in (3, 4) or x.shape[1:] == (2,)):
            raise ValueError(
                "Invariant needs one array of images, (rows, [channels,] height, width), or of "
                f"points, (rows, 2); got {getattr(x, 'shape', type(x).__name__)}. Let the network "
                "flatten the images itself."
            )
        x = x if x.is_floating_point() else x.to(self.half_widths.dtype)
        maps = self._maps(x)
        if x.dim() == 2:
            moved = (maps @ F.pad(x, (0, 1), value=1.0)[:, None, :, None])[..., 0]
        else:
            moved = _warped(x, maps)
        return moved.flatten(0, 1), moved.shape[1]

    def _maps(self, x: Tensor) -> Tensor:
        """(rows or 1, views, 2, 3)."""
        levels = self.fixed_levels[None].to(x)
        if self.training:
            keys, within = torch.rand(2, len(x), *levels.shape[1:], dtype=x.dtype, device=x.device)
            levels = 2 * (keys.argsort() + within) / levels.shape[-1] - 1
        scaled = self.half_widths[:, None, None].to(x) * self.generators.to(x)
        maps: Tensor = torch.linalg.matrix_exp(
            torch.einsum("rgv,gij->rvij", levels, scaled).contiguous()
        )
        return maps[..., :2, :]


def _warped(images: Tensor, maps: Tensor) -> Tensor:
    rows, (height, width), views = len(images), images.shape[-2:], maps.shape[1]
    down, right = (
        (2 * torch.arange(n, device=images.device) + 1 - n).to(images) / width
        for n in (height, width)
    )
    places = torch.stack(torch.broadcast_tensors(right, down[:, None], right.new_ones(())), -1)
    # Both axes count in halves of the width, so that a rotation of an oblong image is rigid.
    maps = torch.cat([maps[..., :1, :], maps[..., 1:, :] * (width / height)], -2)
    grid = (places.flatten(0, 1) @ maps.mT).expand(rows, -1, -1, -1)
    moved = F.grid_sample(images.reshape(rows, -1, height, width), grid, align_corners=False)
    return moved.transpose(1, 2).reshape(rows, views, *images.shape[1:])
