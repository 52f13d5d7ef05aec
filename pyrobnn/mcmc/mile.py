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
    """Microcanonical Langevin ensembles: short `MCLMC` chains from many optimised networks.

    Optimisation finds several modes cheaply, and one chain explores each (Sommer et al. 2025). The
    result is an approximation, because the long steps bias each chain, and because the chains count
    equally whatever the probability of their modes. This class is an `MCMC`, and has all its
    methods.

    Args:
        model: The Pyro model, such as a `BNN`.
        num_samples: The number of draws that each chain keeps. The default is 200.
        warmup_steps: The number of steps in which each chain is tuned. The default is 5,000.
        num_chains: The number of chains. The default is 12.
        thinning: The number of steps for each draw that is kept. The default is 25.
        init: Where the chains start. The default, `"optimised"`, gives each chain 1,000 Adam steps
            of its own, and an `Optimised` changes that number. The other choices are `"network"`,
            `"fresh"`, `"prior"`, `"map"`, a guide, a `Posterior` and a dict of values.
        energy_variance: What the tuning of the step size aims at: the variance of one step's energy
            error, divided by the number of unknowns. A larger value gives longer steps and more
            bias. With a pair, the target moves from the first value to the second during warm-up.
            The default is `(0.5, 0.1)`.
        preconditioner: Gives each direction a step size of its own. It is `None`, `"diagonal"`,
            `"low_rank"`, `"kronecker"`, `"last_layer"`, or an object from `pyrobnn.preconditioners`
            other than `Riemannian`. The default, `"auto"`, is diagonal if warm-up has at least 100
            steps, and otherwise `None`.
        temperature: The temperature T. The chains sample the posterior density raised to the power
            1 / T. The default is 1.
        **options: The remaining arguments of `MCMC`: `seed`, `compile`, `progress`, `callbacks`,
            `checkpoint`, `checkpoint_seconds` and `split`, which can be `"chains"`.

    Raises:
        TypeError: If `model` is not a Pyro program.
        ValueError: If a setting is out of its range.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.randn(20, 2), torch.randn(20)
        >>> model = pyrobnn.BNN(torch.nn.Linear(2, 1))
        >>> mile = pyrobnn.MILE(model, 3, 5, num_chains=2, thinning=1, init=pyrobnn.Optimised(5))
        >>> mile.fit(x, y, progress=False).predict(x[:3]).mean.shape
        torch.Size([3])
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
