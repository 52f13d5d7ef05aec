"""A kernel as Pyro's `MCMC` drives it: one chain, a draw at a time."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pyrobnn.kernels.draws import Keep, KeptDraws

if TYPE_CHECKING:
    from pyrobnn.kernels.base import Kernel


class PyroChain:
    """Pyro never says when warm-up ends, so this counts."""

    def __init__(self, started: Callable[[Keep], "Kernel"]) -> None:
        self.kernel = started(self._keep)
        self._layout = self.kernel.potential.layout
        self.start = self._layout.split(self.kernel.position[0].clone())
        self.stats: dict[str, list[Any]] = {}

    def sample(self, params: Mapping[str, Tensor]) -> dict[str, Tensor]:
        kernel, plan, steps = self.kernel, self.kernel.plan, self.kernel.steps_taken
        position = self._layout.flatten(params).detach()[None]
        if not torch.equal(position, kernel.position):
            kernel.move_to(position)
        goal = steps + 1 if steps < plan.warmup else plan.steps(plan.draws(steps) + 1)
        for _ in kernel.advance(goal, max(goal, plan.warmup)):
            pass
        return self._layout.split(kernel.position[0].clone())

    def _keep(self, draws: KeptDraws) -> None:
        for name, value in draws.stats.items():
            self.stats.setdefault(name, []).append(torch.as_tensor(value).item())


def summarise(stats: Mapping[str, list[Any]]) -> dict[str, Any]:
    """One chain's statistics under the keys that Pyro's kernels use."""
    summary: dict[str, Any] = {
        "divergences": [index for index, flag in enumerate(stats.get("diverging", ())) if flag]
    }
    if rates := stats.get("acceptance_rate"):
        summary["acceptance rate"] = sum(rates) / len(rates)
    return summary
