"""Deep ensembles (Lakshminarayanan et al. 2017), the bootstrap, SVGD and repulsive ensembles.

Without repulsion, each member descends to a mode of the model's density over the unconstrained
values. The members then have equal weights, whatever probability their modes hold.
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
    """Train several copies of a model, and use their disagreement as uncertainty.

    By default this is a deep ensemble (Lakshminarayanan et al. 2017), in which each member
    minimises the negative log posterior from a different start. A single member is an ordinary fit
    with weight decay, the maximum a posteriori (MAP) estimate. The options give the bootstrap
    (Efron 1979), SVGD (Liu and Wang 2016) and repulsive ensembles (D'Angelo and Fortuin 2021).

    Each member has its own minibatches, running statistics and non-random parameters. Members that
    repel each other share the minibatches and the non-random parameters. The model trains in the
    mode that it is in, training or evaluation, and is left unchanged.

    Args:
        model: A `BNN`, or any other Pyro model.
        size: The number of members.
        repulsion: How the members push each other apart. None, the default, trains them
            independently. "svgd" is Stein variational gradient descent. "kde", "sge" and "ssge"
            repel the weights, and "function_kde", "function_sge" and "function_ssge" repel the
            networks' outputs. Pass a `Repulsion` to change the settings of any of these.
        bootstrap: Whether each member trains on its own fixed resample of the rows. This needs
            arrays, not a `DataLoader`. It is False by default.
        init: Where the members start. "fresh" shuffles the entries of each weight tensor anew for
            each member, which erases any earlier training. "network" starts at the network's own
            weights, plus 10% noise if there are several members. None, the default, means
            "network" for one member or under a prior made from trained weights, and "fresh"
            otherwise. "prior" draws from the prior. "map" starts around one mode found by 1,000
            steps of Adam, and "optimised" or an `Optimised` takes such steps for each member from
            a fresh start. A guide or a `Posterior` starts at its draws, so an earlier ensemble
            continues its fit. A dict from site name to tensor gives the values, with or without a
            leading axis of members.
        compile: How the training steps run. "auto", the default, records the step and compiles it
            once the run is long enough to repay that. True compiles at once, "graph" records the
            step but never compiles it, and False runs every step in Pyro.
        split: How to share the work among the processes of `torchrun`. "members" gives each
            process some of the members, and "data" gives each a part of every batch. None, the
            default, does not share it.

    Attributes:
        resamples: After a fit with `bootstrap`, the indices of each member's rows, with the shape
            (size, rows). Otherwise None.

    Raises:
        ValueError: If `repulsion` is combined with `bootstrap` or with `split="members"`, or if
            repulsion between outputs is combined with any `split`.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.randn(20, 2), torch.randn(20)
        >>> ensemble = pyrobnn.Ensemble(pyrobnn.BNN(pyrobnn.models.MLP(2, [4], 1)), size=3)
        >>> posterior = ensemble.fit(x, y, num_steps=10, progress=False)
        >>> posterior.predict(x[:5]).epistemic.shape, ensemble.losses.shape
        (torch.Size([5]), torch.Size([10, 3]))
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
        """Return the members of the last fit as a posterior.

        A callback may call it during the fit. After Ctrl-C or a `NonFiniteError`, it gives the
        members as they were at the last good step.

        Returns:
            A `Posterior` with one draw for each member.

        Raises:
            RuntimeError: If `fit` has not been called.
        """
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
