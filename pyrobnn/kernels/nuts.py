"""The No-U-Turn Sampler (Hoffman and Gelman 2014), with multinomial draws (Betancourt 2017).

Leapfrog steps double a trajectory until it turns back, and the next draw is one of its points,
weighted by exp(-energy). It targets exp(-U / temperature) exactly.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pyrobnn import checks, data
from pyrobnn.calls import Model
from pyrobnn.engine.potential import Potential
from pyrobnn.engine.program import CompileMode, Program
from pyrobnn.kernels import trajectory
from pyrobnn.kernels.adaptation import WindowedAdaptation
from pyrobnn.kernels.base import Kernel, Progress, Sampler
from pyrobnn.randomness import spawn_generator

_DEEPEST_TREE = 20
_MOST_STEP_SIZE_TRIALS = 60
_LONGEST_BURST = 64  # leapfrog steps between two looks at whether compiling pays


class NUTS(Kernel):
    """NUTS on the whole data set, with a step size and a diagonal mass tuned in warm-up.

    `step_size` is only the first guess, unless `adapt_step_size` is off. `thinning` keeps every
    so-many-th draw, also in `pyro.infer.MCMC`.
    """

    def __init__(
        self,
        model: Model,
        *,
        step_size: float | None = None,
        adapt_step_size: bool = True,
        adapt_mass_matrix: bool = True,
        target_accept_prob: float = 0.8,
        max_tree_depth: int = 10,
        temperature: float = 1.0,
        thinning: int = 1,
    ) -> None:
        super().__init__(model, temperature, thinning, None)
        self.step_size = None if step_size is None else checks.positive("step_size", step_size)
        self.adapt_step_size = adapt_step_size
        self.adapt_mass_matrix = adapt_mass_matrix
        self.target_accept_prob = checks.fraction("target_accept_prob", target_accept_prob)
        self.max_tree_depth = checks.count("max_tree_depth", max_tree_depth)
        if max_tree_depth > _DEEPEST_TREE:
            raise ValueError(
                f"max_tree_depth must be at most {_DEEPEST_TREE}; got {max_tree_depth}."
            )

    @property
    def settings(self) -> dict[str, Any]:
        return {**super().settings, "max_tree_depth": self.max_tree_depth}

    def sampler(
        self, potential: Potential, start: Tensor, warmup_steps: int, compile: CompileMode
    ) -> Sampler:
        return _NUTSSampler(self, potential, start, warmup_steps, compile)


class _NUTSSampler(Sampler):
    def __init__(
        self,
        kernel: NUTS,
        potential: Potential,
        start: Tensor,
        warmup_steps: int,
        compile: CompileMode,
    ) -> None:
        self._potential, self._temperature = potential, kernel.temperature
        self._max_depth = kernel.max_tree_depth
        self.program = Program("NUTS", potential.roots, compile)
        self._tree = trajectory.empty_tree(start, *self._target(start), self._max_depth)
        self._refuse_random_potential()
        self.position = self._tree.draw.position
        chains = len(start)
        self._generators = [spawn_generator(start.device) for _ in range(chains)]
        self._controls = trajectory.Controls(
            start.new_zeros(chains),
            torch.ones_like(start),
            torch.zeros_like(start),
            start.new_zeros(chains, 2 * self._max_depth + 2**self._max_depth),
        )
        sizes = [kernel.step_size] * chains if kernel.step_size else self._first_step_sizes()
        target = kernel.target_accept_prob if kernel.adapt_step_size else None
        self._adaptations = [
            WindowedAdaptation(size, scale, warmup_steps, target, kernel.adapt_mass_matrix)
            for size, scale in zip(sizes, self._controls.scale, strict=True)
        ]
        self._steps_per_tree = 1.0

    def _refuse_random_potential(self) -> None:
        draw = self._tree.draw
        if not torch.allclose(self._target(draw.position)[0], draw.potential, rtol=1e-6, atol=1e-6):
            raise ValueError(
                "NUTS needs a density that is the same each time it is computed, but this model "
                "draws random numbers outside its sample sites (a random batch, or dropout)."
            )

    def move_to(self, position: Tensor) -> None:
        potential, gradient = self._target(position)
        for old, new in zip(self._tree.draw, (position, gradient, potential), strict=False):
            old.copy_(new)

    def _target(self, position: Tensor) -> tuple[Tensor, Tensor]:
        value, gradient = self._potential.value_and_gradient(position)
        if self._temperature == 1:
            return value, gradient
        return value / self._temperature, gradient / self._temperature

    def _tolerant_target(self, position: Tensor) -> tuple[Tensor, Tensor]:
        """A chain at which a factorisation fails gets NaN, and so diverges."""
        results = []
        for row in position.split(1):
            try:
                results.append(self._target(row))
            except torch.linalg.LinAlgError:
                results.append((row.new_full((1,), math.nan), torch.zeros_like(row)))
        values, gradients = zip(*results, strict=True)
        return torch.cat(values), torch.cat(gradients)

    def _first_step_sizes(self) -> list[float]:
        """Halve from 1 until a single step is accepted about as often as not."""
        draw = self._tree.draw
        for momentum, generator in zip(self._controls.momentum, self._generators, strict=True):
            momentum.normal_(generator=generator)
        start = trajectory.End(draw.position, self._controls.momentum, draw.gradient)
        energy = draw.potential + trajectory.kinetic_energy(start.momentum)
        sizes = torch.ones_like(energy)
        for _ in range(_MOST_STEP_SIZE_TRIALS):
            end, potential = trajectory.leapfrog(start, sizes[:, None], self._tolerant_target)
            error = potential + trajectory.kinetic_energy(end.momentum) - energy
            if (error < math.log(2)).all():
                break
            sizes = torch.where(error < math.log(2), sizes, sizes / 4)
        return sizes.tolist()

    def _grow(self, target: Any = None) -> tuple[Tensor, Tensor]:
        """One leapfrog step, in place. Says whether a running chain has finished its tree."""
        grown = trajectory.grow(self._tree, self._controls, target or self._target, self._max_depth)
        pairs = zip(data.named_tensors(self._tree, ""), data.named_tensors(grown, ""), strict=True)
        for (_, old), (_, new) in pairs:
            old.copy_(new)
        return (grown.finished & (self._controls.step_size > 0)).any(), grown.near.gradient

    def run(self, draws: int, thinning: int, upcoming: int) -> Iterator[Progress]:
        total, chains = draws * thinning, len(self.position)
        done, has_diverged = [0] * chains, [False] * chains
        for chain in range(chains):
            self._begin_tree(chain)
        while min(done) < total:
            self._grow_until_a_tree_ends(total - min(done) + upcoming)
            for chain, finished in enumerate(self._tree.finished.tolist()):
                if not finished or done[chain] == total:
                    continue
                stats = self._end_tree(chain)
                stats["diverging"] = has_diverged[chain] = has_diverged[chain] or stats["diverging"]
                done[chain] += 1
                if done[chain] < total:
                    self._begin_tree(chain)
                else:  # with no step to take, the chain stays where it is
                    self._controls.step_size[chain] = 0
                if done[chain] % thinning == 0:
                    has_diverged[chain] = False
                    rows = slice(chain, chain + 1)
                    index = done[chain] // thinning - 1
                    yield Progress(thinning, rows, index, self.position[rows, None], stats)

    def _grow_until_a_tree_ends(self, trees_to_come: int) -> None:
        while True:
            upcoming = trees_to_come * self._steps_per_tree
            step = self.program.prepare(self._grow, (), calls=0, upcoming=upcoming) or self._grow
            for count in range(1, _LONGEST_BURST + 1):
                try:
                    has_ended = step()[0]
                except torch.linalg.LinAlgError:
                    has_ended = self._grow(self._tolerant_target)[0]
                if has_ended:
                    self.program.count(count)
                    return
            self.program.count(_LONGEST_BURST)

    def _begin_tree(self, chain: int) -> None:
        controls, generator = self._controls, self._generators[chain]
        controls.step_size[chain] = self._adaptations[chain].step_size
        controls.momentum[chain].normal_(generator=generator)
        controls.uniforms[chain].uniform_(generator=generator)

    def _end_tree(self, chain: int) -> dict[str, Any]:
        tree, adaptation = self._tree, self._adaptations[chain]
        steps = tree.tally.steps.tolist()[chain]
        stats = {
            "n_steps": steps,
            "tree_depth": steps.bit_length(),
            "diverging": tree.diverging.tolist()[chain],
            "acceptance_rate": tree.tally.acceptance_sum.tolist()[chain] / steps,
            "energy": tree.draw.energy.tolist()[chain],
            "lp": -tree.draw.potential.tolist()[chain],
            "step_size": adaptation.step_size,
        }
        adaptation.update(self.position[chain], stats["acceptance_rate"])
        self._steps_per_tree += 0.02 * (steps - self._steps_per_tree)
        return stats
