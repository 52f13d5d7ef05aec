"""Deep ensembles (Lakshminarayanan et al. 2017), the bootstrap, SVGD and repulsive ensembles.

Left alone, each member descends to a mode of the model's unconstrained density. The members then
count equally, whatever mass their modes hold.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.calls import Model
from pyrobnn.engine.program import CompileMode
from pyrobnn.ensembles.fitter import MemberFitter, Training, plain_gradient
from pyrobnn.ensembles.function_space import function_gradient
from pyrobnn.ensembles.members import Members
from pyrobnn.ensembles.repulsion import Repulsion, as_repulsion
from pyrobnn.kernels.starts import Init
from pyrobnn.posterior import Posterior
from pyrobnn.run.descent import Gradient
from pyrobnn.run.fitter import Fit
from pyrobnn.target.feed import Batch, Stream
from pyrobnn.target.loaders import holds_loader
from pyrobnn.target.potential import Batching


class Ensemble(MemberFitter):
    """`size` copies of `model`, trained together. One member is the weight-decay (MAP) fit.

    `repulsion` is "svgd"; "kde", "sge" or "ssge"; one of those three after "function_"; or a
    `Repulsion`. With `bootstrap`, each member trains on one fixed resample of the rows.

    Members start as "fresh" networks, and a single one at the "network"'s own weights; `init` also
    takes what `MCMC`'s does. Each has its own running statistics and learned parameters, except
    that members which repel each other learn one set together. `compile` is as in `SVI`.
    Under `torchrun`, `split="members"` spreads the members over the processes, and
    `split="data"` gives each process a part of every batch.
    """

    splits = ("members", "data")

    def __init__(
        self,
        model: Model,
        size: int,
        *,
        repulsion: str | Repulsion | None = None,
        bootstrap: bool = False,
        init: Init = None,
        compile: CompileMode = "auto",
        split: str | None = None,
    ) -> None:
        super().__init__(model, init, compile, split)
        self.size, self.repulsion = checks.count("size", size), as_repulsion(repulsion)
        self.bootstrap = checks.one_of("bootstrap", bootstrap, (False, True))
        if bootstrap and self.repulsion:
            raise ValueError(
                "Repulsion spreads members over one posterior, and the bootstrap gives each a "
                "posterior of its own. Choose one."
            )
        if split == "members" and self.repulsion:
            raise ValueError(
                "Members that repel each other must be in one process; split the data."
            )
        if split and self.repulsion and self.repulsion.space == "function":
            raise ValueError("Repulsion in function space needs the whole batch in one process.")
        self.resamples: Tensor | None = None  # with `bootstrap`, each member's rows

    def posterior(self) -> Posterior:
        """What `fit` returned or, if it stopped early, the members at its last good step."""
        return self._training.posterior()

    def _batching(self, asked: Batching, data: Sequence[Any]) -> Batching:
        if self.bootstrap and holds_loader(data):
            raise ValueError("The bootstrap resamples rows, so it needs arrays, not a DataLoader.")
        return asked.always() if self.bootstrap or self.split == "data" else asked

    def _train(self, fit: Fit, members: Members, steps: int, rate: float) -> None:
        if self.repulsion and not members.site_count:
            raise ValueError("Repulsion acts on latent sites, and this model has none.")
        processes, feed = fit.processes, members.potential.feed
        is_spread = processes.split == "members"
        own = processes.share("size", self.size) if is_spread else slice(None)
        positions, buffers = self._start(fit, members, self.size, bool(self.repulsion))
        start, size = (positions[own], [buffer[own] for buffer in buffers]), len(positions[own])
        with processes.together():
            if feed and self.bootstrap:
                shape, device = (size, feed.count), positions.device
                self.resamples = torch.randint(feed.count, shape, device=device)
            repulsion = self.repulsion
            gradient = _repelled(members, repulsion) if repulsion else plain_gradient(members)
        batches = Stream(feed, None if repulsion else size, rows=self.resamples)
        training = Training(self._name, fit, members, gradient, batches, start, steps, rate)
        driver = fit.attach(training)
        with processes.together() if is_spread else nullcontext():
            driver.run(steps)
        if is_spread:
            training.steps_taken = min(processes.gathered(training.steps_taken))
            training.state = training.named([*map(processes.joined, training.flat(training.state))])
            training.losses = processes.joined(training.losses[: training.steps_taken], 1)
            self.resamples = None if self.resamples is None else processes.joined(self.resamples)


def _repelled(members: Members, repulsion: Repulsion) -> Gradient:
    in_weights = repulsion.space == "weight"
    own = plain_gradient(members, True) if in_weights else function_gradient(members, repulsion)
    count = members.site_count

    def gradient(positions: Tensor, buffers: Sequence[Tensor], batch: Batch) -> Sequence[Tensor]:
        losses, slope, *buffers = own(positions, buffers, batch)
        of_sites, of_learned = slope[:, :count], slope[:, count:]
        if in_weights:
            of_sites = repulsion.direction(positions[:, :count], of_sites)
        if not members.learned:
            return losses, of_sites, *buffers
        return losses, torch.cat([of_sites, of_learned.mean(0).expand_as(of_learned)], 1), *buffers

    return gradient
