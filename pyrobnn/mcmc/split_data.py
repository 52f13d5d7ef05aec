"""Chains that all processes advance in step, each computing a part of every gradient."""

import torch
from torch import Tensor

from pyrobnn.core.processes import Processes
from pyrobnn.core.randomness import forked_random_state, seeded
from pyrobnn.engine.program import CompileMode, Program
from pyrobnn.kernels.sampler import Sampler
from pyrobnn.kernels.unadjusted import MinibatchKernel
from pyrobnn.preconditioners.kinds import Riemannian
from pyrobnn.target.feed import LoaderBatches
from pyrobnn.target.loaders import require_whole_set
from pyrobnn.target.potential import Batching, Potential


class SplitPotential(Potential):
    """Each process estimates all of U from its rows, so the prior counts once in their mean."""

    def __init__(
        self, whole: Potential, batched: Potential, processes: Processes, program: Program
    ) -> None:
        vars(self).update(vars(whole))
        self._whole, self._batched = whole, batched
        self.program, self._processes = program, processes

    def value_and_gradient(self, positions: Tensor, *batches: Tensor) -> tuple[Tensor, Tensor]:
        source, processes = self._batched.batches, self._processes
        assert source is not None
        if not batches:
            batches = (torch.arange(source.count, device=self.device).repeat(len(positions), 1),)
        if not isinstance(source, LoaderBatches):
            batches = (processes.rows(batches[0]),)
        arguments = [tensor.contiguous() for tensor in (positions, *batches)]
        own = self._batched.value_and_gradient
        # Augmenting other rows uses up other random numbers, and the processes must stay in step.
        with seeded(processes.own_seed() if self.is_random else None):
            try:
                found = (self.program.prepare(own, arguments) or own)(*arguments)
            except torch.linalg.LinAlgError:  # the others are waiting, so they get NaN
                with self._batched.tolerating_failures():
                    found = own(*arguments)
        value, gradient = processes.averaged(found, batches[0].shape[1])
        return value, gradient

    def blame(self, positions: Tensor, *batches: Tensor) -> tuple[str, str]:
        """Without a message, since another process may have found its answer sooner."""
        return self._whole.blame(positions, *batches)


def split_sampler(
    kernel: MinibatchKernel,
    whole: Potential,
    processes: Processes,
    start: Tensor,
    warmup_steps: int,
    thinning: int,
    compile: CompileMode,
) -> Sampler:
    """A message cannot be compiled, so the gradient is, and the step around it runs in Python."""
    name, batched = type(kernel).__name__, whole
    if isinstance(whole.batches, LoaderBatches):
        require_whole_set(processes, whole.batches.loader)
        if isinstance(kernel.preconditioner, Riemannian):
            raise ValueError("With split='data' a Riemannian preconditioner needs arrays.")
    elif whole.batches is None:
        batching = Batching(None, kernel.batch_args, kernel.data_plate).always()
        with forked_random_state():  # so that a seed gives the draws of one process
            batched = Potential(kernel.target, whole.call, name, batching, whole.frozen.state)
    program = Program(name, batched.roots, compile, blocks_handlers=True)
    potential = SplitPotential(whole, batched, processes, program)
    return kernel.sampler(potential, start, warmup_steps, thinning, False)
