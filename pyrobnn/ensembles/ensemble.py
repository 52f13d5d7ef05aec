"""Deep ensembles (Lakshminarayanan et al. 2017), the bootstrap, SVGD and repulsive ensembles.

Left alone, each member descends to a mode of the model's unconstrained density. The members then
count equally, whatever mass their modes hold.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.calls import Model
from pyrobnn.core.processes import Processes
from pyrobnn.core.randomness import seeded
from pyrobnn.engine.program import CompileMode
from pyrobnn.ensembles.batches import epochs_of, resamples
from pyrobnn.ensembles.descent import Descent, Fitter, Gradient, plain_gradient
from pyrobnn.ensembles.function_space import function_gradient
from pyrobnn.ensembles.members import Members
from pyrobnn.ensembles.repulsion import Repulsion, as_repulsion
from pyrobnn.posterior import Posterior
from pyrobnn.target import identity
from pyrobnn.target.feed import Batch
from pyrobnn.target.potential import Batching


class Ensemble(Fitter):
    """`size` copies of `model`, trained together. One member is the weight-decay (MAP) fit.

    `repulsion` is "svgd"; "kde", "sge" or "ssge"; one of those three after "function_"; or a
    `Repulsion`. With `bootstrap`, each member trains on one fixed resample of the rows.

    Members start as "fresh" networks, and a single one at the "network"'s own weights; `init` also
    takes what `MCMC`'s does. Each has its own running statistics and learned parameters, except
    that members which repel each other learn one set together. `compile` is as in `SVI`.
    Under `torchrun`, `split="members"` spreads the members over the processes.
    """

    def __init__(
        self,
        model: Model,
        size: int,
        *,
        repulsion: str | Repulsion | None = None,
        bootstrap: bool = False,
        init: Any = None,
        compile: CompileMode = "auto",
        split: str | None = None,
    ) -> None:
        super().__init__(model, init, compile)
        self.size, self.repulsion = checks.count("size", size), as_repulsion(repulsion)
        self.bootstrap = checks.one_of("bootstrap", bootstrap, (False, True))
        if bootstrap and self.repulsion:
            raise ValueError(
                "Repulsion spreads members over one posterior, and the bootstrap gives each a "
                "posterior of its own. Choose one."
            )
        self.split = checks.one_of("split", split, (None, "members"))
        if split and self.repulsion:
            raise ValueError("Members that repel each other must be in one process; drop split.")
        self.resamples: Tensor | None = None  # with `bootstrap`, each member's rows

    def posterior(self) -> Posterior:
        """What `fit` returned or, if it stopped early, the members at its last good step."""
        descent = self._started()
        values = descent.members.values(descent.positions, descent.buffers)
        return descent.members.posterior(values, "ensemble")

    def _batching(self, asked: Batching, has_loader: bool) -> Batching:
        if not self.bootstrap:
            return asked
        if has_loader:
            raise ValueError("The bootstrap resamples rows, so it needs arrays, not a DataLoader.")
        return asked.always()

    def _train(self, members: Members, steps: int, rate: float, progress: bool) -> Posterior:
        if self.repulsion and not members.site_count:
            raise ValueError("Repulsion acts on latent sites, and this model has none.")
        processes = Processes(self.split, ["members"])
        own = processes.share("size", self.size)
        identity.agree(processes, members.potential)
        with seeded(processes.own_seed()), processes.together():
            first, buffers = members.start(self.init, self.size, bool(self.repulsion), self.compile)
            start = first[own], tuple(buffer[own] for buffer in buffers)
            self._descend(members, start, steps, rate, progress and processes.is_first)
        if processes.split:
            self._started().join(processes)
            self.resamples = None if self.resamples is None else processes.joined(self.resamples)
        return self.posterior()

    def _descend(
        self, members: Members, start: Any, steps: int, rate: float, progress: bool
    ) -> None:
        source, size = members.potential.batches, len(start[0])
        batches: Iterator[Batch]
        if self.repulsion:
            gradient = _repelled(members, self.repulsion)
            batches = (tuple(part[0] for part in batch) for batch in epochs_of(source, 1))
        else:
            self.resamples = resamples(source, size) if source and self.bootstrap else None
            gradient = plain_gradient(members)
            batches = epochs_of(source, size, self.resamples)
        self._descent = Descent(self, members, start, gradient, progress)
        self._descent.adam(batches, steps, rate)


def _repelled(members: Members, repulsion: Repulsion) -> Gradient:
    in_weights = repulsion.space == "weight"
    own = plain_gradient(members, True) if in_weights else function_gradient(members, repulsion)
    count = members.site_count

    def gradient(positions: Tensor, buffers: Sequence[Tensor], batch: Batch) -> Any:
        losses, slope, buffers = own(positions, buffers, batch)
        of_sites, of_learned = slope[:, :count], slope[:, count:]
        if in_weights:
            of_sites = repulsion.direction(positions[:, :count], of_sites)
        if not members.learned:
            return losses, of_sites, buffers
        return losses, torch.cat([of_sites, of_learned.mean(0).expand_as(of_learned)], 1), buffers

    return gradient
