"""Microcanonical Langevin ensembles (Sommer et al. 2025).

Optimisation finds several modes cheaply, and a short MCLMC chain explores each. The chains are not
expected to mix, and count equally whatever their modes' mass, so this approximates the posterior.
"""

from typing import Any

from pyrobnn.core.calls import Model
from pyrobnn.kernels import MCLMC
from pyrobnn.kernels.starts import Init
from pyrobnn.kernels.stepping import PreconditionerLike
from pyrobnn.mcmc.runner import MCMC


class MILE(MCMC):
    """An `MCMC` of `MCLMC` chains, each started from a separately optimised network.

    `energy_variance`, `preconditioner` and `temperature` go to the kernel, and all else to `MCMC`.
    """

    def __init__(
        self,
        model: Model,
        num_samples: int = 200,
        warmup_steps: int = 5000,
        *,
        num_chains: int = 12,
        thinning: int = 25,
        init: Init = "optimised",
        energy_variance: float | tuple[float, float] = (0.5, 0.1),
        preconditioner: PreconditionerLike = "auto",
        temperature: float = 1.0,
        **options: Any,
    ) -> None:
        kernel = MCLMC(
            model,
            energy_variance=energy_variance,
            preconditioner=preconditioner,
            temperature=temperature,
        )
        options.update(num_chains=num_chains, thinning=thinning, init=init)
        super().__init__(kernel, num_samples, warmup_steps, **options)
