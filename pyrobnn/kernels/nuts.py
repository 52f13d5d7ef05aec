"""The No-U-Turn Sampler (Hoffman and Gelman 2014), with multinomial draws (Betancourt 2017).

Leapfrog steps double a trajectory until it turns back, and the next draw is one of its points,
weighted by exp(-energy). It targets exp(-U / temperature) exactly.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyrobnn.core import checks, data
from pyrobnn.core.calls import Model
from pyrobnn.core.randomness import spawn_generator
from pyrobnn.core.snapshot import Names
from pyrobnn.kernels import trajectory
from pyrobnn.kernels.adaptation import WindowedAdaptation
from pyrobnn.kernels.base import Kernel
from pyrobnn.kernels.draws import KeptDraws, temperatures
from pyrobnn.kernels.integrators import End, leapfrog
from pyrobnn.kernels.native_trees import Grow, NativeTrees
from pyrobnn.kernels.starts import Init
from pyrobnn.run.method import Block

_DEEPEST_TREE = 20
_MOST_STEP_SIZE_TRIALS = 60
_LONGEST_BURST = 64  # leapfrog steps between two looks at whether compiling pays
_LONGEST_NATIVE_BURST = 4096


class NUTS(Kernel):
    """The No-U-Turn Sampler, an exact method that chooses the length of its own trajectories.

    Each transition doubles a trajectory of leapfrog steps until it turns back (Hoffman and Gelman
    2014). It then picks one of the points, with weights given by their densities (Betancourt 2017).
    Every step reads the whole data set. Warm-up tunes a step size and a diagonal mass matrix for
    each chain.

    Args:
        model: The Pyro model, such as a `BNN`.
        step_size: The first guess at the leapfrog step size, or the step size of the whole run if
            `adapt_step_size` is false. With `None`, the default, a search finds one at the starting
            point.
        adapt_step_size: Whether warm-up tunes the step size, by dual averaging. The default is
            `True`.
        adapt_mass_matrix: Whether warm-up fits the mass matrix, in windows of doubling length. This
            needs at least 20 warm-up steps. The default is `True`.
        target_accept_prob: The acceptance rate that tuning aims at, between 0 and 1. A higher rate
            gives shorter steps. The default is 0.8.
        max_tree_depth: The largest number of doublings, at most 20. The default of 10 allows 1,023
            gradients in a transition. A lower value gives cheaper and more correlated draws.
        temperature: The temperature T. The chains sample the posterior density raised to the power
            1 / T. The default is 1.
        init: Where chains start, unless `MCMC` has an `init` of its own. It is `"network"`,
            `"fresh"`, `"prior"`, `"map"`, `"optimised"`, an `Optimised`, a guide, a `Posterior` or
            a dict of values. The default, `None`, means `"network"`, which is near the network's
            own weights.
        thinning: The number of transitions for each draw that is kept, by default 1. It multiplies
            the `thinning` of `pyrobnn.MCMC`, and also works in `pyro.infer.MCMC`.

    Raises:
        TypeError: If `model` is not a Pyro program.
        ValueError: If a setting is out of its range.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.randn(20, 2), torch.randn(20)
        >>> model = pyrobnn.BNN(torch.nn.Linear(2, 1))
        >>> kernel = pyrobnn.kernels.NUTS(model, max_tree_depth=2)
        >>> mcmc = pyrobnn.MCMC(kernel, 5, 5, progress=False).run(x, y)
        >>> mcmc.sample_stats()["tree_depth"].shape
        torch.Size([1, 5])
    """

    saved: Names = (
        *("_tree", "_controls", "_generators", "_adaptations"),
        *("_steps", "steps_taken", "_has_diverged", "_steps_per_tree"),
    )
    _native: NativeTrees | None = None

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
        init: Init = None,
        thinning: int = 1,
    ) -> None:
        super().__init__(model, temperature, thinning, init)
        self.step_size = None if step_size is None else checks.positive("step_size", step_size)
        self.adapt_step_size = adapt_step_size
        self.adapt_mass_matrix = adapt_mass_matrix
        self.target_accept_prob = checks.fraction("target_accept_prob", target_accept_prob)
        self.max_tree_depth = checks.count("max_tree_depth", max_tree_depth)
        if max_tree_depth > _DEEPEST_TREE:
            raise ValueError(
                f"max_tree_depth must be at most {_DEEPEST_TREE}; got {max_tree_depth}."
            )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_native"}

    @property
    def settings(self) -> dict[str, Any]:
        return {**super().settings, "max_tree_depth": self.max_tree_depth}

    def begin(self, start: Tensor) -> None:
        # As a tensor, one piece of native code serves every temperature but the usual one.
        self._inverse_temperature = start.new_tensor(1 / self.temperature)
        start = start.contiguous()
        self._tree = trajectory.empty_tree(start, *self._target(start), self.max_tree_depth)
        chains = len(start)
        self._generators = [spawn_generator(start.device) for _ in range(chains)]
        self._controls = trajectory.Controls(
            start.new_zeros(chains),
            torch.ones_like(start),
            torch.zeros_like(start),
            start.new_zeros(chains, 2 * self.max_tree_depth + 2**self.max_tree_depth),
        )
        sizes = [self.step_size] * chains if self.step_size else self._first_step_sizes()
        target = self.target_accept_prob if self.adapt_step_size else None
        self._adaptations = [
            WindowedAdaptation(size, scale, self.plan.warmup, target, self.adapt_mass_matrix)
            for size, scale in zip(sizes, self._controls.scale, strict=True)
        ]
        self._steps, self._has_diverged = [0] * chains, [False] * chains
        self.steps_taken, self._steps_per_tree = 0, 1.0

    @property
    def position(self) -> Tensor:
        return self._tree.draw.position

    @property
    def value(self) -> Tensor:
        return self.temperature * self._tree.draw.potential

    @property
    def present_step_size(self) -> float:
        return self._adaptations[0].step_size

    def move_to(self, position: Tensor) -> None:
        potential, gradient = self._tempered(*self.evaluate(position))
        for old, new in zip(self._tree.draw, (position, gradient, potential), strict=False):
            old.copy_(new)

    def _target(self, position: Tensor) -> tuple[Tensor, Tensor]:
        return self._tempered(*self.potential.value_and_gradient(position))

    def _tempered(self, value: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        if self.temperature == 1:
            return value, gradient
        return value * self._inverse_temperature, gradient * self._inverse_temperature

    def _first_step_sizes(self) -> list[float]:
        """Halve from 1 until a single step is accepted about as often as not."""
        draw = self._tree.draw
        for momentum, generator in zip(self._controls.momentum, self._generators, strict=True):
            momentum.normal_(generator=generator)
        start = End(draw.position, self._controls.momentum, draw.gradient)
        energy = draw.potential + trajectory.kinetic_energy(start.momentum)
        sizes = torch.ones_like(energy)
        for _ in range(_MOST_STEP_SIZE_TRIALS):
            with self.potential.tolerating_failures():
                end, potential = leapfrog(start, sizes[:, None], self._target)
            error = potential + trajectory.kinetic_energy(end.momentum) - energy
            if (error < math.log(2)).all():
                break
            sizes = torch.where(error < math.log(2), sizes, sizes / 4)
        return sizes.tolist()

    def _grow(self) -> tuple[Tensor, Tensor]:
        """One leapfrog step, in place. Says whether a running chain has finished its tree."""
        grown = trajectory.grow(self._tree, self._controls, self._target, self.max_tree_depth)
        pairs = zip(data.named_tensors(self._tree, ""), data.named_tensors(grown, ""), strict=True)
        for (_, old), (_, new) in pairs:
            old.copy_(new)
        return (grown.finished & (self._controls.step_size > 0)).any(), grown.near.gradient

    def advance(self, goal: int, end: int) -> Iterator[Block]:
        """A chain at its goal has no step size, and so stays put until the others arrive."""
        for chain, size in enumerate(self._controls.step_size.tolist()):
            if not size and self._steps[chain] < goal:
                self._begin_tree(chain)
        while self.steps_taken < goal:
            ended: list[list[_Ended]] = [[] for _ in self._steps]
            try:
                if trees := self._native_trees(end):
                    self._grow_natively(trees, goal, ended)
                else:
                    self._grow_until_a_tree_ends(end - self.steps_taken)
                    finished = (self._tree.finished & (self._controls.step_size > 0)).tolist()
                    for chain in itertools.compress(itertools.count(), finished):
                        ended[chain].append(self._next_tree(chain, goal))
            finally:
                for chain, own in enumerate(ended):
                    self._keep_draws(chain, own)
                self.steps_taken = min(self._steps)
            yield Block()

    def _native_trees(self, end: int) -> NativeTrees | None:
        upcoming = end * max(self._steps_per_tree, 3)  # the estimate starts at one
        backend = self.program.in_c(self._target, [self.position], key="target", upcoming=upcoming)
        if backend is None or not NativeTrees.can_use(backend, len(self._steps)):
            return None
        if self._native is None or self._native.backend.call is not backend.call:
            self._native = NativeTrees(backend, self._tree, self._controls, self.max_tree_depth)
        return self._native

    def _grow_natively(self, trees: NativeTrees, goal: int, ended: list[list["_Ended"]]) -> None:
        """Every chain takes equally many leapfrog steps, unless it reaches the goal."""
        budget = min(trees.backend.executable.steps_between_interrupts, _LONGEST_NATIVE_BURST)
        left = [budget] * len(ended)

        def of_chain(chain: int, grow: Grow) -> None:
            while left[chain] and self._steps[chain] < goal:
                left[chain] -= grow(left[chain])
                if self._tree.finished.tolist()[chain]:
                    ended[chain].append(self._next_tree(chain, goal))

        trees.run(of_chain, self._steps_per_tree)
        self.program.count(budget - min(left))

    def _grow_until_a_tree_ends(self, trees_to_come: int) -> None:
        while True:
            upcoming = trees_to_come * self._steps_per_tree
            grow = self.program.backend(
                self._grow, (), calls=0, upcoming=upcoming, smooth=slice(1, 2)
            )
            for count in range(1, _LONGEST_BURST + 1):
                if grow()[0]:
                    self.program.count(count)
                    return
            self.program.count(_LONGEST_BURST)

    def _begin_tree(self, chain: int) -> None:
        controls, generator = self._controls, self._generators[chain]
        controls.step_size[chain] = self._adaptations[chain].step_size
        controls.momentum[chain].normal_(generator=generator)
        controls.uniforms[chain].uniform_(generator=generator)

    def _next_tree(self, chain: int, goal: int) -> "_Ended":
        """Ends a finished tree, and begins another unless the chain is at its goal."""
        (position, gradient, potential, energy), tally = self._tree.draw, self._tree.tally
        numbers = tally.steps, tally.acceptance_sum, self._tree.diverging, energy, potential
        steps, total, diverging, *energies = (tensor.tolist()[chain] for tensor in numbers)
        adaptation, before = self._adaptations[chain], self._steps[chain]
        adaptation.update(position := position[chain], total / steps)
        self._has_diverged[chain] |= before >= self.plan.warmup and diverging
        ended = _Ended(
            steps, total / steps, self._has_diverged[chain], adaptation.step_size, *energies
        )
        if self.plan.draws(before + 1) > self.plan.draws(before):
            ended = ended._replace(draw=torch.stack([position, gradient[chain]]))
            self._has_diverged[chain] = False
        self._steps[chain] += 1
        if self._steps[chain] < goal:
            self._begin_tree(chain)
        else:
            self._controls.step_size[chain] = 0
        return ended

    def _keep_draws(self, chain: int, ended: list["_Ended"]) -> None:
        for tree in ended:
            self._steps_per_tree += 0.02 * (tree.steps - self._steps_per_tree)
        if not (kept := [tree for tree in ended if tree.draw is not None]):
            return
        *columns, draws = zip(*kept, strict=True)
        steps, acceptance, diverging, step_size, energy, potential = map(np.array, columns)
        position, gradient = torch.stack(draws, 1)[:, None]
        layout, temperature = self.potential.layout, self.temperature
        own = {
            "n_steps": steps,
            "tree_depth": np.array([tree.steps.bit_length() for tree in kept]),
            "diverging": diverging,
            "acceptance_rate": acceptance,
            "energy": energy,
            "lp": -potential,
            "step_size": step_size,
            "kinetic_temperature": 2 * temperature * (energy - potential) / layout.size,
        }
        stats = {name: torch.from_numpy(values)[None] for name, values in own.items()}
        stats |= temperatures("configurational", layout, temperature * position * gradient)
        first = self.plan.draws(self._steps[chain]) - len(kept)
        self.keep(KeptDraws(slice(chain, chain + 1), first, position, stats))


class _Ended(NamedTuple):
    """What a finished tree leaves."""

    steps: int
    acceptance: float
    has_diverged: bool  # it, or any tree since the last draw
    step_size: float
    energy: float
    potential: float
    draw: Tensor | None = None  # the position and the gradient, if it is kept
