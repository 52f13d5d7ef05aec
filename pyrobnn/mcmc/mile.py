"""Microcanonical Langevin ensembles (Sommer et al. 2025).

Optimisation finds several modes cheaply, and a short MCLMC chain explores each. The chains are not
expected to mix, and count equally whatever their modes' mass, so this approximates the posterior.
"""

from typing import Any

from pyrobnn.calls import Model
from pyrobnn.kernels import MCLMC
from pyrobnn.mcmc.runner import MCMC


class MILE(MCMC):
    """An `MCMC` of `MCLMC` chains, each started from a separately optimised network.

    `energy_variance` and `temperature` go to the kernel, and all else to `MCMC`.
    """

    def __init__(
        self,
        model: Model,
        num_samples: int = 100,
        warmup_steps: int = 3000,
        *,
        num_chains: int = 12,
        thinning: int = 20,
        init: Any = "optimised",
        energy_variance: float | tuple[float, float] = (0.5, 0.1),
        temperature: float = 1.0,
        **options: Any,
    ) -> None:
        kernel = MCLMC(model, energy_variance=energy_variance, temperature=temperature)
        options.update(num_chains=num_chains, thinning=thinning, init=init)
        super().__init__(kernel, num_samples, warmup_steps, **options)
