"""How a classifier's predictions change as images are rotated, translated or scaled."""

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
    """A classifier's predictions of shifted images, as `shift_response` returns them.

    Printing it gives a table of `curves`.

    Attributes:
        shift: "rotation", "translation" or "scaling".
        amounts: The amounts of the shift, with shape (amounts,).
        images: The images before any shift.
        fill: The value of the background.
        probs: The class probabilities, with shape (amounts, rows, classes).
        entropy: The predictive entropy in nats, with shape (amounts, rows).
        epistemic: The mutual information in nats, with shape (amounts, rows).
        accuracy: 1 where the most probable class is right and 0 elsewhere, with shape
            (amounts, rows). It is None without labels.
        log_likelihood: The log probability of the label, with shape (amounts, rows). It is None
            without labels.
    """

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
        """The probability of the most probable class, with shape (amounts, rows)."""
        return self.probs.amax(-1)

    @property
    def curves(self) -> dict[str, Tensor]:
        """A dict of each quantity's mean over the rows, with shape (amounts,).

        Its keys are "entropy", "epistemic" and "confidence", and with labels also "accuracy" and
        "log_likelihood".
        """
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
    """Measure how a classifier responds as images are rotated, translated or scaled.

    A good classifier becomes less confident as the shift makes it less accurate. The same images
    are predicted at each amount of the shift, with the same draws.

    Args:
        posterior: The posterior of a classifier.
        images: An array of shape (rows, height, width) or (rows, channels, height, width), or a
            `DataLoader` of images and, if it has them, labels.
        labels: The class labels, with shape (rows,). With None, the default, the result has no
            accuracy or log-likelihood.
        shift: "rotation" (the default), "translation" or "scaling".
        amounts: The amounts to try, in degrees anticlockwise, pixels to the right, or factors of
            size. The defaults are 13 angles from 0 to 180, 15 distances from 0 to the images'
            width, or 13 factors from ¼ to 4.
        fill: The value of the background, for pixels that come from outside the image. The default
            is 0.
        preprocess: A function from the shifted images to the model's input, such as
            `torch.nn.Flatten()`. By default the model takes the images as they are.
        seed: The seed that fixes the draws. The default is 0.
        **kwargs: The options of `Posterior.predict` (`num_samples`, `site`, `resample`,
            `chunk_size` and `compile`), and the model's keyword arguments.

    Returns:
        A `ShiftResponse`, with the predictions at every amount.

    Raises:
        TypeError: If `posterior` is not a `Posterior`.
        ValueError: If the model is not a classifier, the images have another shape, or `shift` is
            unknown.

    Examples:
        >>> import torch, pyrobnn
        >>> net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 3))
        >>> model = pyrobnn.BNN(net, likelihood=pyrobnn.likelihoods.Categorical(), only=[])
        >>> posterior, images = pyrobnn.Posterior.from_model(model), torch.rand(5, 8, 8)
        >>> pyrobnn.evaluation.shift_response(posterior, images, amounts=[0, 90]).probs.shape
        torch.Size([2, 5, 3])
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
    """Rotate, translate or scale images, with bilinear interpolation.

    Rotation and scaling are about the centre. When an image shrinks, each new pixel is the mean of
    those that it covers.

    Args:
        images: An array of shape (rows, height, width) or (rows, channels, height, width).
        shift: "rotation", "translation" or "scaling".
        amount: Degrees anticlockwise, pixels to the right, or the positive factor by which the
            contents grow.
        fill: The value of the background, for pixels that come from outside the image. The default
            is 0.

    Returns:
        A floating-point tensor in the shape of `images`.

    Raises:
        ValueError: If the images have another shape or are not finite, `shift` is unknown, or a
            factor is not positive.

    Examples:
        >>> import torch, pyrobnn
        >>> images = torch.tensor([[[1.0, 2.0, 3.0, 4.0]]])
        >>> pyrobnn.evaluation.shifted(images, "translation", 1)
        tensor([[[0., 1., 2., 3.]]])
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
