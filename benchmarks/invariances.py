"""The affine ranges that the evidence learns from digits rotated by up to a known angle."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import pyrobnn
from benchmarks.common import header, remembered, row
from benchmarks.training import images
from pyrobnn import evaluation, likelihoods, models, selection
from pyrobnn.likelihoods.invariant import GENERATORS

ROWS, VIEWS, EPOCHS, UPDATES = 2000, 12, 60, 20


def rotated(part: str, degrees: float) -> tuple[Tensor, Tensor]:
    x, y = (values[:ROWS] for values in images("mnist", part))
    angles = degrees * (2 * torch.rand(ROWS) - 1)
    turned = [
        evaluation.shifted(image, "rotation", a)
        for image, a in zip(x, angles.tolist(), strict=True)
    ]
    return F.avg_pool2d(torch.stack(turned), 2), y


def learn(degrees: float, is_invariant: bool) -> dict[str, Any]:
    torch.manual_seed(0)
    train, test = rotated("train", degrees), rotated("test", degrees)
    likelihood = likelihoods.Categorical()
    if is_invariant:
        likelihood = likelihoods.Invariant(likelihood, num_views=VIEWS)
    model = pyrobnn.BNN(nn.Sequential(nn.Flatten(), *models.MLP(196, 100, 10)), None, likelihood)
    found = selection.learn_prior(
        model, *train, epochs=EPOCHS, batch_size=100, num_updates=UPDATES, burn_in=0, progress=False
    )
    scores = evaluation.scores(found.posterior.predict(test[0], num_samples=100), test[1])
    return {"ranges": found.ranges, **scores}


if __name__ == "__main__":
    torch.set_num_threads(1)
    header("True range", "Learned", "Largest other range", "Accuracy")
    for angle in (0, 90, 180):
        plain, learned = (
            remembered(f"invariances/{angle}-{kind}", partial(learn, angle, kind))
            for kind in (False, True)
        )
        other = max(set(GENERATORS) - {"rotation"}, key=learned["ranges"].get)
        row(
            f"{angle}°",
            f"{math.degrees(learned['ranges']['rotation']):.0f}°",
            f"{learned['ranges'][other]:.2f} ({other})",
            f"{learned['accuracy']:.1%} ({plain['accuracy']:.1%})",
        )
