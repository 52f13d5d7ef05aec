"""A Langevin step size from the local curvature and the gradient noise."""

import torch
from torch import Tensor

from pyrobnn.engine.potential import Potential
from pyrobnn.randomness import forked_random_state

_POWER_ITERATIONS = 8
_NOISE_BATCHES = 8
_RELATIVE_PROBE = 1e-2
_BIAS = 0.05
_STABLE_SHARE = 0.25  # of 1 / λ; beyond 2 a chain diverges


class StepSizeTuner:
    """Finds, for each chain, the step that inflates no direction's variance by more than 5%.

    With curvature λ and gradient noise of variance V along a direction, a step h inflates its
    variance by about h (λ + V / T) / 2. The largest λ and V are estimated at the present point.
    """

    def __init__(self, potential: Potential, temperature: float, generator: torch.Generator):
        self._potential, self._temperature, self._generator = potential, temperature, generator
        self._direction: Tensor | None = None

    def __call__(self, position: Tensor, previous: Tensor | None, descends: bool) -> Tensor:
        """While a chain `descends` to the posterior's bulk, the step need only be stable."""
        potential, chains = self._potential, len(position)
        count = _NOISE_BATCHES if potential.is_noisy and not descends else 1
        batches = [potential.draw_batches((chains,), self._generator) for _ in range(count)]
        gradients = torch.stack([potential.value_and_gradient(position, *b)[1] for b in batches], 1)
        centred = (gradients - gradients.mean(1, keepdim=True)).double().nan_to_num(0, 0, 0)
        noise = torch.linalg.eigvalsh(centred @ centred.mT)[:, -1] / max(count - 1, 1)
        stiffness = self._curvature(position, batches[0], previous) + noise / self._temperature
        size = (_STABLE_SHARE if descends else 2 * _BIAS) / stiffness.clamp(min=1e-7).to(position)
        # On a straight slope any step is stable; this keeps it from leaping off the slope.
        size = size.minimum(1 / gradients[:, 0].abs().amax(-1))
        if previous is None:
            return size.nan_to_num(1e-8)
        return size.minimum(4 * previous).where(size > 0, previous / 4)

    def _curvature(
        self, position: Tensor, batch: tuple[Tensor, ...], previous: Tensor | None
    ) -> Tensor:
        """The Hessian's largest eigenvalue, by power iteration on differences of gradients."""

        def gradient(at: Tensor) -> Tensor:
            with forked_random_state():  # a model that subsamples must see the same rows
                return self._potential.value_and_gradient(at, *batch)[1]

        fresh = torch.empty_like(position).normal_(generator=self._generator)
        direction = fresh if self._direction is None else self._direction + 0.1 * _unit(fresh)
        # A probe as long as a step of noise averages over a ReLU's kinks as the chain does.
        probe = (
            _RELATIVE_PROBE
            if previous is None
            else (2 * self._temperature * previous).sqrt()[:, None]
        )
        probe = torch.as_tensor(probe).to(position).maximum(1e-4 * position.abs().amax(-1, True))
        centre = gradient(position)
        for _ in range(_POWER_ITERATIONS):
            direction = (gradient(position + probe * _unit(direction)) - centre) / probe
            curvature = direction.norm(dim=-1)
            direction = torch.where((curvature > 0)[:, None], direction, fresh)
        self._direction = _unit(direction)
        return curvature


def _unit(vectors: Tensor) -> Tensor:
    return (vectors / vectors.norm(dim=-1, keepdim=True)).nan_to_num(0.0)
