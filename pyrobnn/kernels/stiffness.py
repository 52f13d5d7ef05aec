"""What limits a step at a point: the curvature, the gradient noise and the slope."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pyrobnn.core.devices import precise, widest
from pyrobnn.core.randomness import forked_random_state, spawn_generator
from pyrobnn.core.snapshot import Names, Resumable
from pyrobnn.preconditioners.metrics import Frame
from pyrobnn.target.potential import Potential

_POWER_ITERATIONS = 8
_NOISE_BATCHES = 8
_SIGN_PROBES = 8
_RELATIVE_PROBE = 1e-2
_STABLE_SHARE = 0.25  # of 1 / λ; beyond 2 a chain diverges


class Stiffness(NamedTuple):
    """For each chain, in whitened coordinates and along the worst direction."""

    curvature: Tensor
    noise: Tensor  # the gradient's variance
    slope: Tensor  # the largest move that a Langevin step of one would make
    mean_noise: Tensor  # over all directions
    force: Tensor  # the root mean square of the gradient's length

    def limited(self, step: Tensor) -> Tensor:
        """On a straight slope any step is stable; this keeps it from leaping off the slope."""
        return step.minimum(1 / self.slope).to(self.slope).nan_to_num(0.0)

    @property
    def stable_step(self) -> Tensor:
        """A Langevin step that descends safely, whatever its bias."""
        return self.limited(_STABLE_SHARE / self.curvature).clamp(min=1e-30)


class StiffnessProbe(Resumable):
    saved: Names = ("generator", "_direction")

    def __init__(
        self, potential: Potential, evaluate: Callable[..., Sequence[Tensor]], like: Tensor
    ) -> None:
        self._potential, self._evaluate = potential, evaluate
        self.generator = spawn_generator(like.device)
        self._direction = torch.zeros_like(like)

    def __call__(self, position: Tensor, frame: Frame, probe_length: Tensor | None) -> Stiffness:
        """`probe_length` is the length of a step's noise along one direction, if that is known."""
        potential, chains = self._potential, len(position)
        count = _NOISE_BATCHES if potential.is_noisy else 1
        batches = [potential.draw_batches((chains,), self.generator) for _ in range(count)]
        forces = torch.stack([frame.force(self._evaluate(position, *b)[1]) for b in batches], 1)
        centred = precise(forces - forces.mean(1, keepdim=True)).nan_to_num(0, 0, 0)
        noise = torch.linalg.eigvalsh(centred @ centred.mT)[:, -1] / max(count - 1, 1)
        noise = noise.to(position.device, widest(position.device))
        curvature = self._curvature(position, frame, batches[0], probe_length).clamp(min=1e-7)
        mean_noise = centred.square().sum(1).mean(-1).to(position) / max(count - 1, 1)
        slope, force = frame.move(forces[:, 0]).abs().amax(-1), forces.norm(dim=(1, 2)) / count**0.5
        return Stiffness(curvature, noise, slope, mean_noise, force)

    def mean_curvature(self, position: Tensor, frame: Frame, probe_length: Tensor | None) -> Tensor:
        """The mean of the Hessian's eigenvalues, from directions of random signs."""
        batch = self._potential.draw_batches((len(position),), self.generator)
        times_hessian = self._hessian(position, frame, batch, probe_length)
        signs = position.new_empty(_SIGN_PROBES, *position.shape).normal_(generator=self.generator)
        along = [(_unit(s) * times_hessian(s)).sum(-1).abs() for s in signs.sign()]
        return torch.stack(along).mean(0).nan_to_num(0.0)

    def _curvature(
        self, position: Tensor, frame: Frame, batch: tuple[Tensor, ...], probe_length: Tensor | None
    ) -> Tensor:
        """The Hessian's largest eigenvalue, by power iteration."""
        fresh = torch.empty_like(position).normal_(generator=self.generator)
        direction = self._direction + 0.1 * _unit(fresh)
        times_hessian = self._hessian(position, frame, batch, probe_length)
        for _ in range(_POWER_ITERATIONS):
            direction = times_hessian(direction)
            curvature = direction.norm(dim=-1)
            direction = torch.where((curvature > 0)[:, None], direction, fresh)
        self._direction = _unit(direction)
        return curvature

    def _hessian(
        self, position: Tensor, frame: Frame, batch: tuple[Tensor, ...], probe_length: Tensor | None
    ) -> Callable[[Tensor], Tensor]:
        """Its product with a direction's unit vector, from a difference of gradients."""

        def force(at: Tensor) -> Tensor:
            with forked_random_state():  # a model that subsamples must see the same rows
                return frame.force(self._evaluate(at, *batch)[1])

        # A probe as long as a step of noise averages over a ReLU's kinks as the chain does.
        probe = (
            position.new_tensor(_RELATIVE_PROBE) if probe_length is None else probe_length[:, None]
        )
        shortest = 1e-4 * position.abs().amax(-1, True)  # that rounding leaves intact
        centre = force(position)

        def product(direction: Tensor) -> Tensor:
            move = frame.move(_unit(direction))
            length = probe.maximum(shortest / move.norm(dim=-1, keepdim=True))
            return (force(position + length * move) - centre) / length

        return product


def _unit(vectors: Tensor) -> Tensor:
    return (vectors / vectors.norm(dim=-1, keepdim=True)).nan_to_num(0.0)
