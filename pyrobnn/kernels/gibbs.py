"""Gibbs updates (Geman and Geman 1984) of conjugate blocks, between the steps of another kernel.

    τ ~ Gamma(a + n / 2, b + ½ sum of squares)        w ~ N(Λ⁻¹ Φᵀ y / σ², Λ⁻¹)

and their tempered forms. Each draw passes a Metropolis test, which a conjugate block always does;
so one that is only nearly conjugate still targets exp(-U / T), and shows a lower acceptance rate.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel
from torch import Tensor
from torch import distributions as dist

from pyrobnn.core import checks
from pyrobnn.core.calls import Call, Model
from pyrobnn.core.devices import widened
from pyrobnn.core.randomness import seeded
from pyrobnn.core.snapshot import Names
from pyrobnn.errors import warn
from pyrobnn.kernels.base import Kernel
from pyrobnn.kernels.conjugate import (
    ConjugateBlock,
    Gaussian,
    GaussianBlock,
    PrecisionBlock,
    Precisions,
)
from pyrobnn.kernels.draws import KeptDraws
from pyrobnn.kernels.nuts import NUTS
from pyrobnn.primitives import sites
from pyrobnn.run.method import Block
from pyrobnn.schedules import Schedule
from pyrobnn.target import layout as layouts
from pyrobnn.target.potential import Batching, Potential
from pyrobnn.target.site_choice import last_layer, matching

_LARGEST_GAUSSIAN_BLOCK = 1024
_TRIAL_DRAWS = 5
_ROUNDING = "A conjugate block that is very sharp needs float64 to be seen as one."
_LARGEST_MISFIT = 0.5  # in log density, between two draws of a block that counts as conjugate
_RELATIVE_MISFIT = 0.05


class Gibbs(Kernel):
    """Draw conjugate groups of unknowns directly, and leave the others to another kernel.

    A block is a group of unknowns whose distribution, given all the others, has a known form (Geman
    and Geman 1984). It is either a positive site with a Gamma conditional, or up to 1,024 real
    numbers with a Gaussian one. Each draw also passes a Metropolis test, so a block that is only
    nearly conjugate adds no bias. The temperature, start and thinning are those of `kernel`. The
    data must be arrays, not a `DataLoader`.

    Args:
        kernel: The kernel for the remaining sites, which is any other kernel of `pyrobnn.kernels`.
            A model in its place stands for `NUTS(model)`.
        blocks: A glob pattern of site names, or a list of patterns and lists of patterns. Each
            positive site that matches is a block. The real sites of one pattern, or of one inner
            list, form one block together. With `None`, the default, the candidates are the sites
            with a Gamma prior and the network's last layer, and those that prove conjugate are
            used. Without a network, each site with a Gaussian prior takes the place of the last
            layer.
        every: The number of transitions of `kernel` between two updates of the blocks, by default
            1. An update reads all the data, so choose a large value with minibatches.

    Raises:
        TypeError: If `kernel` is one of Pyro's own kernels.
        ValueError: If `kernel` is itself a `Gibbs`. A run raises it if no conjugate block is found,
            or if a named block is too large or not conjugate.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.randn(20, 2), torch.randn(20)
        >>> model = pyrobnn.BNN(torch.nn.Linear(2, 1))
        >>> kernel = pyrobnn.kernels.Gibbs(pyrobnn.kernels.MALA(model, 1e-3), blocks=["weight"])
        >>> mcmc = pyrobnn.MCMC(kernel, 3, 0, progress=False).run(x, y)
        >>> "gibbs_acceptance_rate.weight" in mcmc.sample_stats()
        True
    """

    saved: Names = ("_inner", "_held", "_acceptance", "_swept_at")

    def __init__(
        self,
        kernel: Kernel | Model,
        blocks: str | Sequence[str | Sequence[str]] | None = None,
        *,
        every: int = 1,
    ) -> None:
        if isinstance(kernel, Gibbs):
            raise ValueError("One Gibbs takes any number of blocks; do not wrap it in another.")
        if isinstance(checks.instance("kernel", kernel), MCMCKernel) and not isinstance(
            kernel, Kernel
        ):
            raise TypeError("Gibbs takes the kernels of pyrobnn.kernels, not Pyro's own.")
        self.kernel = kernel if isinstance(kernel, Kernel) else NUTS(kernel)
        inner = self.kernel
        super().__init__(inner.target, inner.temperature, inner.thinning, inner.init)
        self.blocks = [blocks] if isinstance(blocks, str) else blocks
        self.every = checks.count("every", every)

    def at_temperature(self, temperature: float) -> Self:
        twin = super().at_temperature(temperature)
        twin.kernel = self.kernel.at_temperature(temperature)
        return twin

    @property
    def schedule(self) -> Schedule:
        return self.kernel.schedule

    @property
    def settings(self) -> dict[str, Any]:
        return {**self.kernel.settings, "kernel": f"Gibbs({type(self.kernel).__name__})"}

    def batching(self, call: Call) -> Batching | None:
        return self.kernel.batching(call)

    def begin(self, start: Tensor) -> None:
        self._swept_at = -1
        with seeded(0):  # a resumed run must choose the same
            given = self.blocks
            self._blocks = self._usual_blocks(start) if given is None else self._named(given, start)
        rest = self.potential.holding({n for block in self._blocks for n in block.names}, start)
        self._rest, self._held = rest.layout, list(rest.held.values())
        self._held_names = list(rest.held)
        inner = self.kernel if rest.layout.size else _Resting(self.target, 1.0, 1, None)
        moving = self._moving_part(start)
        self._inner = inner.started(rest, moving, self.plan, self.compile, self._keep_whole)
        self.program = self._inner.program if rest.layout.size else self._helper
        self._acceptance = start.new_ones(len(self._blocks), len(start))

    def _usual_blocks(self, start: Tensor) -> list[ConjugateBlock]:
        potential = self.potential
        latents = potential.structure.latents

        def with_prior(kind: type) -> list[list[str]]:
            return [
                [n]
                for n, s in latents.items()
                if isinstance(sites.base_distribution(s["fn"]), kind)
            ]

        layer = [n for n in last_layer(potential) if layouts.is_real(potential.layout.supports[n])]
        groups = with_prior(dist.Gamma) + ([layer] if layer else with_prior(dist.Normal))
        blocks = [block for names in groups for block in _blocks_of(potential, names)]
        blocks = [block for block in blocks if not _is_too_large(block)]
        if found := [block for block in blocks if self._is_conjugate(block, start)]:
            if blocks[-1].names == layer and blocks[-1] not in found:
                self._warn_if_it_looks_conjugate(blocks[-1])
            return found
        raise ValueError(
            "Gibbs found no conjugate block. It looks for precisions with a Gamma prior, such as "
            "priors.NormalGamma's, and for a last layer whose prior and likelihood are Gaussian; "
            f"name others with blocks=, from {list(potential.layout.shapes)}. {_ROUNDING}"
        )

    def _warn_if_it_looks_conjugate(self, block: ConjugateBlock) -> None:
        structure = self.potential.structure
        involved = [
            *(structure.latents[name] for name in block.names),
            *structure.observed.values(),
        ]
        kinds = (sites.base_distribution(site["fn"]) for site in involved)
        if all(isinstance(kind, dist.Normal) for kind in kinds):
            warn(
                f"Gibbs leaves {block.names} to the other kernel: it is not conjugate. {_ROUNDING}"
            )

    def _named(self, given: Sequence[str | Sequence[str]], start: Tensor) -> list[ConjugateBlock]:
        groups = [matching(group, self.potential.layout, "blocks") for group in given]
        blocks = [block for names in groups for block in _blocks_of(self.potential, names)]
        if not blocks:
            raise ValueError("blocks is empty; leave it out to have the blocks found.")
        for block in blocks:
            if _is_too_large(block):
                raise ValueError(
                    f"The block {block.names} has {len(block.index):,} entries; a Gaussian block "
                    f"may have {_LARGEST_GAUSSIAN_BLOCK:,}."
                )
            if not self._is_conjugate(block, start):
                wanted = "Gaussian" if isinstance(block, GaussianBlock) else "a Gamma precision"
                raise ValueError(
                    f"The block {block.names} is not conjugate: given the other sites, it is not "
                    f"{wanted}. Leave it to the other kernel. {_ROUNDING}"
                )
        return blocks

    def _conditional(self, block: ConjugateBlock, position: Tensor) -> Precisions | Gaussian:
        def gradients(points: Tensor) -> Tensor:
            return widened(self.call(block.gradients, position, points, key=tuple(block.names))[0])

        return block.conditional(gradients, position)

    def _is_conjugate(self, block: ConjugateBlock, position: Tensor) -> bool:
        conditional = self._conditional(block, position)
        draws = [conditional.draw(self.temperature) for _ in range(_TRIAL_DRAWS)]
        points = torch.stack([*draws, widened(position[:, block.index])], 1).to(position)
        misfit = self._misfit(block, conditional, position, points).abs()
        # The start may be far out, so there the fit need only be right in proportion.
        rise = conditional.potential(widened(points[:, -1])) - conditional.potential(draws[0])
        misfit[:, -1] -= _RELATIVE_MISFIT * rise.abs() / self.temperature
        return bool((misfit < _LARGEST_MISFIT).all())

    def _misfit(
        self,
        block: ConjugateBlock,
        conditional: Precisions | Gaussian,
        position: Tensor,
        points: Tensor,
    ) -> Tensor:
        """How much less likely each later point is, beside the first, than the conditional says."""
        (values,) = self.call(block.values, position, points, key=tuple(block.names))
        fitted = torch.stack(
            [conditional.potential(point) for point in widened(points).unbind(1)], 1
        )
        misfit = (values - fitted)[:, 1:] - (values - fitted)[:, :1]
        rounding = 2 * torch.finfo(values.dtype).eps * values[:, :1].abs()
        is_rounding = misfit.isfinite() & (misfit.abs() <= rounding)
        scaled: Tensor = torch.where(is_rounding, 0.0, misfit) / self.temperature
        return scaled

    def _sweep(self) -> None:
        position = self.position
        for block, acceptance in zip(self._blocks, self._acceptance, strict=True):
            conditional, old = self._conditional(block, position), position[:, block.index]
            new = conditional.draw(self.temperature).to(old)
            misfit = self._misfit(block, conditional, position, torch.stack([old, new], 1))[:, 0]
            acceptance.copy_((-misfit).clamp(max=0).exp().nan_to_num(0.0))
            is_accepted = torch.rand_like(acceptance) < acceptance
            position[:, block.index] = torch.where(is_accepted[:, None], new, old)
        self.move_to(position)

    def _moving_part(self, position: Tensor) -> Tensor:
        if not self._rest.size:
            return position[:, :0]
        return self._rest.flatten(self.potential.layout.split(position))

    def _joined(self, moving: Tensor, chains: slice) -> Tensor:
        """Whole positions from (chains, draws, size) of the moving part."""
        held = {
            name: value[chains, None].expand(-1, moving.shape[1], *value.shape[1:])
            for name, value in zip(self._held_names, self._held, strict=True)
        }
        return self.potential.layout.flatten(
            {**held, **(self._rest.split(moving) if self._rest.size else {})}
        )

    @property
    def position(self) -> Tensor:
        return self._joined(self._inner.position[:, None], slice(None))[:, 0]

    @property
    def steps_taken(self) -> int:  # type: ignore[override]
        return self._inner.steps_taken

    @property
    def value(self) -> Tensor:
        return self._inner.value if self._rest.size else super().value

    @property
    def present_step_size(self) -> float:
        return self._inner.present_step_size

    def move_to(self, position: Tensor) -> None:
        parts = self.potential.layout.split(position)
        for name, value in zip(self._held_names, self._held, strict=True):
            value.copy_(parts[name])
        self._inner.move_to(self._moving_part(position))

    def advance(self, goal: int, end: int) -> Iterator[Block]:
        every = self.every
        while (steps := self.steps_taken) < goal:
            if steps % every == 0 and self._swept_at < steps:
                self._sweep()
                if self._swept_at < self.plan.warmup <= steps:
                    self.check_resolution(super().value)
                self._swept_at = steps
            yield from self._inner.advance(min(steps - steps % every + every, goal), end)

    def _keep_whole(self, draws: KeptDraws) -> None:
        rates = zip(self._blocks, self._acceptance[:, draws.chains, None].clone(), strict=True)
        stats = {f"gibbs_acceptance_rate.{block.names[0]}": rate for block, rate in rates}
        positions = self._joined(draws.positions, draws.chains)
        self.keep(draws._replace(positions=positions, stats={**draws.stats, **stats}))


def _blocks_of(potential: Potential, names: Sequence[str]) -> list[ConjugateBlock]:
    supports = potential.layout.supports
    blocks: list[ConjugateBlock] = [
        PrecisionBlock(potential, [name]) for name in names if layouts.is_positive(supports[name])
    ]
    real = [name for name in names if layouts.is_real(supports[name])]
    if len(blocks) + len(real) < len(names):
        raise ValueError(f"A Gibbs block needs real or positive sites; {names} holds another kind.")
    return [*blocks, GaussianBlock(potential, real)] if real else blocks


def _is_too_large(block: ConjugateBlock) -> bool:
    return isinstance(block, GaussianBlock) and len(block.index) > _LARGEST_GAUSSIAN_BLOCK


class _Resting(Kernel):
    """Stands in for the other kernel when every site is in a block."""

    saved: Names = ("steps_taken",)
    present_step_size = 0.0

    def begin(self, start: Tensor) -> None:
        self._position, self.steps_taken = start, 0

    @property
    def position(self) -> Tensor:
        return self._position

    def move_to(self, position: Tensor) -> None:
        return

    def advance(self, goal: int, end: int) -> Iterator[Block]:
        first, stop, self.steps_taken = *map(self.plan.draws, (self.steps_taken, goal)), goal
        if first < stop:
            empty = self._position.new_empty(len(self._position), stop - first, 0)
            self.keep(KeptDraws(slice(None), first, empty, {}))
        yield Block()
