"""What a classifier says as images are rotated, translated or scaled."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader

from pyrobnn.core import checks, data
from pyrobnn.core.devices import precise
from pyrobnn.evaluation import calibration, terms
from pyrobnn.models.parameters import table
from pyrobnn.posterior import Posterior, pieces

Shift = Literal["rotation", "translation", "scaling"]

UNCHANGED = {"rotation": 0.0, "translation": 0.0, "scaling": 1.0}
_MOST_CHANNELS = 4


@dataclass(frozen=True, repr=False)
class ShiftResponse:
    """Tensors have shape (amounts, rows), and `probs` an axis of classes too. Print it."""

    shift: str
    amounts: Tensor
    images: Tensor  # as they were given
    fill: float
    probs: Tensor
    entropy: Tensor
    epistemic: Tensor
    accuracy: Tensor | None = None  # with labels: 1 where the likeliest class is right, else 0
    log_likelihood: Tensor | None = None

    @property
    def confidence(self) -> Tensor:
        """The probability of the likeliest class."""
        return self.probs.amax(-1)

    @property
    def curves(self) -> dict[str, Tensor]:
        """The mean over rows of each quantity, for each amount."""
        names = ("entropy", "epistemic", "confidence", "accuracy", "log_likelihood")
        return {n: getattr(self, n).mean(1) for n in names if getattr(self, n) is not None}

    def __repr__(self) -> str:
        columns = {self.shift: self.amounts, **self.curves}
        rows = ([f"{value:.3g}" for value in row] for row in zip(*columns.values(), strict=True))
        return table([list(columns), *rows])


def shift_response(
    posterior: Posterior,
    images: Any,
    labels: Any = None,
    *,
    shift: Shift = "rotation",
    amounts: Any = None,
    fill: float = 0.0,
    preprocess: Callable[[Tensor], Any] | None = None,
    seed: int = 0,
    **kwargs: Any,
) -> ShiftResponse:
    """Predict `images` at each of the `amounts` of a shift, with the same draws each time.

    `images`, an amount and `fill` are as in `shifted`. By default the amounts go up to half a
    turn, up to the images' width, or from a quarter to four times their size. `preprocess` turns
    shifted images into the model's input, and other keywords go to `predict`.
    """
    calibration.require_posterior(posterior)
    if isinstance(images, DataLoader):  # the result holds every image anyway
        batches = (b if isinstance(b, tuple | list) else [b] for b in pieces.batches(images))
        images, *rest = pieces.joined([*batches])
        labels = rest[0] if rest else labels
    images = _as_images(images)
    usual = {
        "rotation": torch.linspace(0, 180, 13),
        "translation": torch.linspace(0, images.shape[-1], 15),
        "scaling": 2 ** (torch.arange(-6, 7) / 3),
    }[checks.one_of("shift", shift, list(UNCHANGED))]
    amounts = precise(data.as_tensor(usual if amounts is None else amounts, "amounts")).flatten()
    data.check_values(amounts, "amounts")
    found = []
    for amount in amounts.tolist():
        moved = shifted(images, shift, amount, fill=fill)
        x = preprocess(moved) if preprocess else moved
        prediction = posterior.predict(x, seed=checks.count("seed", seed, minimum=0), **kwargs)
        if not prediction.is_classification:
            raise ValueError(f"shift_response is for classifiers; this one gives {prediction!r}.")
        found.append([prediction.probs, prediction.entropy, prediction.epistemic])
        if labels is not None:
            found[-1] += [terms.hits(prediction, labels), prediction.log_prob(labels)]
    return ShiftResponse(shift, amounts, images, fill, *data.join(torch.stack, found))


def shifted(images: Any, shift: Shift, amount: float, *, fill: float = 0.0) -> Tensor:
    """Images of shape (rows, height, width) or (rows, channels, height, width), moved bilinearly.

    `amount` is degrees anticlockwise, pixels to the right, or the factor by which things grow,
    about the centre. What comes in from outside has the value `fill`.
    """
    images = _as_images(images)
    if amount == UNCHANGED[checks.one_of("shift", shift, list(UNCHANGED))]:
        return images.clone()
    height, width = images.shape[-2:]
    # A pixel that covers several is their mean; one sample could miss a stroke.
    fine = math.ceil(1 / checks.positive("A scaling", amount)) if shift == "scaling" else 1
    fine = min(fine, max(height, width))
    # Where each sample comes from, counted from the centre, with rows running down.
    down, right = torch.meshgrid(
        *((torch.arange(n * fine).double() + 0.5) / fine - n / 2 for n in (height, width)),
        indexing="ij",
    )
    if shift == "rotation":
        cos, sin = math.cos(math.radians(amount)), math.sin(math.radians(amount))
        right, down = cos * right - sin * down, sin * right + cos * down
    elif shift == "translation":
        right = right - amount
    else:
        right, down = right / amount, down / amount
    grid = torch.stack([2 * right / width, 2 * down / height], -1).to(images)
    planes = (images - fill).reshape(1, -1, height, width)
    samples = F.grid_sample(planes, grid[None], align_corners=False)
    return F.avg_pool2d(samples, fine).reshape(images.shape) + fill


def _as_images(given: Any) -> Tensor:
    images = data.as_tensor(given, "images").detach()
    has_channels_last = images.dim() == 4 and images.shape[-1] <= _MOST_CHANNELS < images.shape[1]
    if images.dim() not in (3, 4) or has_channels_last:
        raise ValueError(
            "images needs the shape (rows, height, width) or (rows, channels, height, width); got "
            f"{tuple(images.shape)}. If the model wants another, let preprocess= make it."
        )
    data.check_values(images, "images")
    return images if images.is_floating_point() else images.to(torch.get_default_dtype())
