"""The NUTS tree, grown one leapfrog step at a time for all chains, with no branch on a value.

Each doubling adds a *branch* at one end of the trajectory. A chain whose tree has finished starts
its next tree in the following step, so no chain waits for another. Momenta are whitened: they are
standard normal, and a position moves by `step_size * scale * momentum`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyrobnn.kernels.draws import DIVERGENCE
from pyrobnn.kernels.integrators import End, ValueAndGradient, choose, leapfrog


class Leaf(NamedTuple):
    position: Tensor
    gradient: Tensor
    potential: Tensor
    energy: Tensor


class Tally(NamedTuple):
    """One number for each chain."""

    start_energy: Tensor
    log_weight: Tensor  # of the trajectory without its growing branch
    branch_log_weight: Tensor
    acceptance_sum: Tensor
    steps: Tensor
    depth: Tensor
    branch_size: Tensor


class Tree(NamedTuple):
    near: End  # the end that grows
    far: End
    draw: Leaf  # the choice among the finished branches
    candidate: Leaf  # the choice within the growing branch
    tally: Tally
    # The first leaf of the unfinished sub-branch of each size 2, 4, 8, ...: (chains, sizes, size)
    first_position: Tensor
    first_momentum: Tensor
    diverging: Tensor
    finished: Tensor


class Controls(NamedTuple):
    """What a chain is given at the start of each tree."""

    step_size: Tensor
    scale: Tensor
    momentum: Tensor
    uniforms: Tensor  # two for each depth, then one for each leaf


def empty_tree(position: Tensor, potential: Tensor, gradient: Tensor, max_depth: int) -> Tree:
    chains, size = position.shape

    def vectors(count: int) -> list[Tensor]:
        return [torch.zeros_like(position) for _ in range(count)]

    def numbers(count: int, dtype: torch.dtype = position.dtype) -> list[Tensor]:
        return [position.new_zeros(chains, dtype=dtype) for _ in range(count)]

    return Tree(
        End(*vectors(3)),
        End(*vectors(3)),
        Leaf(position.clone(), gradient.contiguous().clone(), potential.clone(), *numbers(1)),
        Leaf(*vectors(2), *numbers(2)),
        Tally(*numbers(4), *numbers(3, torch.int64)),
        position.new_zeros(chains, max(max_depth - 1, 1), size),
        position.new_zeros(chains, max(max_depth - 1, 1), size),
        position.new_zeros(chains, dtype=torch.bool),
        position.new_ones(chains, dtype=torch.bool),
    )


def kinetic_energy(momentum: Tensor) -> Tensor:
    return 0.5 * momentum.square().sum(-1)


def grow(tree: Tree, controls: Controls, target: ValueAndGradient, max_depth: int) -> Tree:
    near, far, draw, tally = _restart_finished(tree, controls)
    leaf = tally.steps + 1 - tally.branch_size  # its number within the branch
    places = torch.stack([2 * tally.depth, 2 * tally.depth + 1, 2 * max_depth + tally.steps], 1)
    side, merge, pick = controls.uniforms.gather(1, places).unbind(1)
    turns_round = (leaf == 0) & (side < 0.5)
    near, far = choose(turns_round, far, near), choose(turns_round, near, far)

    near, potential = leapfrog(near, controls.step_size[:, None] * controls.scale, target)
    energy = potential + kinetic_energy(near.momentum)
    log_weight = torch.where(energy.isfinite(), tally.start_energy - energy, -torch.inf)
    diverging = log_weight < -DIVERGENCE

    so_far = torch.where(leaf == 0, -torch.inf, tally.branch_log_weight)
    branch_log_weight = torch.logaddexp(so_far, log_weight)
    point = Leaf(near.position, near.gradient, potential, energy)
    candidate = choose(pick < (log_weight - branch_log_weight).exp(), point, tree.candidate)

    sizes = leaf.new_tensor([2 << level for level in range(tree.first_position.shape[1])])
    begins, ends = ((index[:, None] & (sizes - 1)) == 0 for index in (leaf, leaf + 1))
    # A sub-branch that ends here began at an earlier leaf, so the old records serve.
    spans = (near.position[:, None] - tree.first_position) / controls.scale[:, None]
    turned = _has_turned(spans, tree.first_momentum, near.momentum[:, None])
    failed = diverging | (ends & turned).any(1)

    complete = (leaf + 1 == tally.branch_size) & ~failed
    # Favouring the new branch, as Betancourt (2017) describes, moves the chain further.
    moves = complete & (merge < (branch_log_weight - tally.log_weight).exp())
    span = (near.position - far.position) / controls.scale
    is_whole = _has_turned(span, -far.momentum, near.momentum) | (tally.depth + 1 == max_depth)
    merged_log_weight = torch.logaddexp(tally.log_weight, branch_log_weight)
    return Tree(
        near,
        far,
        choose(moves, candidate, draw),
        candidate,
        Tally(
            tally.start_energy,
            torch.where(complete, merged_log_weight, tally.log_weight),
            branch_log_weight,
            tally.acceptance_sum + log_weight.clamp(max=0).exp(),
            tally.steps + 1,
            tally.depth + complete,
            torch.where(complete, 2 * tally.branch_size, tally.branch_size),
        ),
        torch.where(begins[..., None], near.position[:, None], tree.first_position),
        torch.where(begins[..., None], near.momentum[:, None], tree.first_momentum),
        diverging,
        failed | (complete & is_whole),
    )


def _restart_finished(tree: Tree, controls: Controls) -> tuple[End, End, Leaf, Tally]:
    draw, fresh = tree.draw, tree.finished
    energy = draw.potential + kinetic_energy(controls.momentum)
    starts: Any = (energy, 0.0, 0.0, 0.0, 0, 0, 1)
    return (
        choose(fresh, End(draw.position, controls.momentum, draw.gradient), tree.near),
        choose(fresh, End(draw.position, -controls.momentum, draw.gradient), tree.far),
        draw._replace(energy=torch.where(fresh, energy, draw.energy)),
        Tally(*(torch.where(fresh, new, old) for new, old in zip(starts, tree.tally, strict=True))),
    )


def _has_turned(span: Tensor, first_momentum: Tensor, last_momentum: Tensor) -> Tensor:
    return ((span * first_momentum).sum(-1) <= 0) | ((span * last_momentum).sum(-1) <= 0)
