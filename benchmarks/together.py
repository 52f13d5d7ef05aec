"""Fitting one guide to each split of a data set, all in one graph."""

from collections.abc import Sequence
from typing import Any

import pyro
import torch
from pyro import poutine
from torch import Tensor
from torch.func import functional_call

import pyrobnn
from benchmarks.training import cosine_adam
from pyrobnn.core import checks
from pyrobnn.core.calls import Call
from pyrobnn.engine.batching import PerMemberNoise

PERIODS = 100  # of the learning rate's schedule


def fit_together(
    guides: Sequence[Any], x: Tensor, y: Tensor, steps: int, batch_size: int, rate: float
) -> None:
    """`x` and `y` have a leading axis of splits, and the models take a batch for all their data.

    The loss is the sum of the splits' own, and Adam treats every number alone, so each guide moves
    as it would by itself.
    """
    for guide, *data in zip(guides, x, y, strict=True):
        guide(*data)
    template, elbo = guides[0], pyrobnn.ELBO()
    # Weighting the KL down, instead of the batch up, lets data sets share their native code.
    share = torch.tensor(batch_size / y.shape[1])
    stacked = {
        name: torch.stack([guide.get_parameter(name).detach() for guide in guides])
        for name, _ in template.named_parameters()
    }

    def loss_of_split(parameters: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        def guide(*data: Tensor) -> None:
            functional_call(template, parameters, data)

        with poutine.block(), checks.skipped(), PerMemberNoise(x):
            return sum(
                elbo.terms(template.model, guide, Call((x, y), {}, ()), share, None).values()
            )

    def all_splits(x: Tensor, y: Tensor) -> None:
        parameters = {name: pyro.param(name, start) for name, start in stacked.items()}
        losses = torch.vmap(loss_of_split, randomness="different")(parameters, x, y)
        pyro.factor("splits", -losses.sum())

    with pyro.get_param_store().scope():
        optim = cosine_adam(rate, PERIODS)
        svi = pyrobnn.SVI(all_splits, lambda x, y: None, optim, compile=True)
        for _ in range(PERIODS):
            for _ in range(steps // PERIODS):
                rows = torch.randint(y.shape[1], (batch_size,))
                svi.step(x[:, rows], y[:, rows])
            optim.step()
        fitted = {name: pyro.param(name).detach() for name in stacked}
    for index, guide in enumerate(guides):
        guide.load_state_dict({name: value[index] for name, value in fitted.items()})
