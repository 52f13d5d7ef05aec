"""Images, and the training recipe that the benchmarks of the guides share."""

from typing import Any

import pyro
import torch
from torch import Tensor

import pyrobnn
from benchmarks.common import load


def images(name: str, part: str) -> tuple[Tensor, Tensor]:
    """(rows, 1, 28, 28) pixels from 0 to 1, and labels."""
    data = load(f"{name}.npz")
    return torch.tensor(data[f"x_{part}"])[:, None] / 255, torch.tensor(data[f"y_{part}"]).long()


def cosine_adam(rate: float, periods: int) -> Any:
    """Adam, whose rate falls to zero over so many calls of `step()`."""
    settings = {"optimizer": torch.optim.Adam, "optim_args": {"lr": rate}, "T_max": periods}
    return pyro.optim.CosineAnnealingLR(settings)


def train(
    guide: Any,
    data: tuple[Tensor, Tensor],
    epochs: int,
    rate: float,
    **options: Any,
) -> pyrobnn.History:
    optim = cosine_adam(rate, epochs)
    svi = pyrobnn.SVI(guide.model, guide, optim)
    callbacks = [lambda _: optim.step(), *options.pop("callbacks", ())]
    return svi.fit(
        *data, epochs=epochs, batch_size=100, callbacks=callbacks, progress=False, **options
    )
