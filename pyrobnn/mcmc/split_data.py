"""Chains that all processes advance in step, each computing a part of every gradient."""

import torch
from torch import Tensor

from pyrobnn.core.processes import Processes
from pyrobnn.core.randomness import forked_random_state
from pyrobnn.engine.program import CompileMode
from pyrobnn.kernels.unadjusted import MinibatchKernel
from pyrobnn.preconditioners.kinds import Riemannian
from pyrobnn.run.sharing import SharedRows
from pyrobnn.target.feed import LoaderFeed
from pyrobnn.target.potential import Batching, Potential


class SplitPotential(Potential):
    def __init__(
        self, whole: Potential, kernel: MinibatchKernel, processes: Processes, compile: CompileMode
    ) -> None:
        vars(self).update(vars(whole))
        name, self._whole, self._batched = type(kernel).__name__, whole, whole
        if isinstance(whole.feed, LoaderFeed) and isinstance(kernel.preconditioner, Riemannian):
            raise ValueError("With split='data' a Riemannian preconditioner needs arrays.")
        if whole.feed is None:
            batching = Batching(None, kernel.batch_args, kernel.data_plate).always()
            with forked_random_state():  # so that a seed gives the draws of one process
                self._batched = Potential(
                    kernel.target, whole.call, name, batching, whole.frozen.state
                )
        self.shared = SharedRows(name, self._batched, processes, compile, whole.is_random)

    def value_and_gradient(self, positions: Tensor, *batches: Tensor) -> tuple[Tensor, Tensor]:
        feed = self._batched.feed
        assert feed is not None
        batch = batches or [torch.arange(feed.count, device=self.device).repeat(len(positions), 1)]
        value, gradient = self.shared.mean(self._batched.value_and_gradient, [positions], batch)
        return value, gradient

    def blame(self, positions: Tensor, *batches: Tensor) -> tuple[str, str]:
        """Without a message, since another process may have found its answer sooner."""
        return self._whole.blame(positions, *batches)
