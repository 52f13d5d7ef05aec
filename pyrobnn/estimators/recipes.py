"""Each method's settings, which follow from the size of the training table and nothing else."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pyro
from torch import Tensor

from pyrobnn import guides, kernels
from pyrobnn.engine.program import CompileMode
from pyrobnn.ensembles import Ensemble
from pyrobnn.estimators.sghmc import AdaptiveSGHMC
from pyrobnn.estimators.table_network import TableNetwork
from pyrobnn.kernels.adaptation import FEWEST_STEPS_TO_FIT
from pyrobnn.laplace import Laplace
from pyrobnn.mcmc import MCMC
from pyrobnn.models import BNN
from pyrobnn.posterior import Posterior
from pyrobnn.svi import ELBO, SVI, linear_warmup

Method = str | Callable[..., Posterior]

SAMPLERS = ("mclmc", "nuts")
CONTINUABLE = ("auto", *SAMPLERS, "ensemble", "laplace")
_SMALL, _HUGE = 3000, 100_000  # rows
_COLUMNS_THAT_DOUBLE_THE_COST = 200
_DRAWS = 50  # of each chain
_DRAWS_TO_JUDGE = 5
_WORK = 6.5e10  # multiplications in the default's forward passes, for a thousand rows
_COST_OF_A_STEP, _COST_OF_A_ROW = 100, 1500  # in rows, and in multiplications
_FEWEST_STEPS = 3000
_CHAINS = 4


@dataclass(frozen=True)
class Recipe:
    rows: int
    columns: int
    effort: float
    progress: bool
    compile: CompileMode
    start: Posterior | None = None  # an earlier fit, to go on from
    # Whether the first draws show that the model will be given up, so that no more are needed.
    is_misfit: Callable[[Posterior], bool] | None = None

    @property
    def hidden_widths(self) -> list[int]:
        return [32 if self.rows <= _SMALL else 48] * 3

    def resolved(self, method: Method) -> Method:
        names = ["auto", *SAMPLERS, "ensemble", "laplace", "mean_field"]
        if not callable(method) and method not in names:
            raise ValueError(
                f"method must be one of {names}, or a function (model, x, y) -> Posterior; got "
                f"{method!r}."
            )
        # With so many rows to so few weights, sampling adds little to the members.
        return ("mclmc" if self.rows <= _HUGE else "ensemble") if method == "auto" else method

    def fit(self, method: Method, model: BNN, *data: Tensor) -> Posterior:
        """`data` are the inputs, the targets and perhaps the rows' weights."""
        if isinstance(model.net.module, TableNetwork):
            return self._sghmc(model, model.net.module.cost, data)
        if not callable(method):
            posterior: Posterior = getattr(self, method)(model, *data)
            return posterior
        posterior = method(model, *data[:2], **{"sample_weight": own for own in data[2:]})  # noqa: B035
        if not isinstance(posterior, Posterior):
            raise TypeError(f"method must return a Posterior; it returned {posterior!r}.")
        return posterior

    def _sghmc(self, model: BNN, cost: int, data: Sequence[Tensor]) -> Posterior:
        batch, thousands = min(self.rows, 192 if self.rows <= _SMALL else 384), self.rows / 1000
        work = _WORK * thousands ** (0.75 if thousands > 1 else 0.25)
        step = _CHAINS * (batch + _COST_OF_A_STEP) * (cost + _COST_OF_A_ROW)
        half = self._steps(max(work / step, _FEWEST_STEPS) / 2)
        draws = min(_DRAWS, half)
        mcmc = MCMC(
            AdaptiveSGHMC(model, batch),
            draws if self.is_misfit is None else min(draws, _DRAWS_TO_JUDGE),
            half,
            num_chains=_CHAINS,
            thinning=half // draws,
            init=self._shared_with_start(model) or "fresh",
            progress=self.progress,
            compile=self.compile,
        )
        posterior = mcmc.fit(*data)
        if self.is_misfit is None or mcmc.num_samples == draws or self.is_misfit(posterior):
            return posterior
        return mcmc.extend(draws - mcmc.num_samples).posterior()

    def _shared_with_start(self, model: BNN) -> dict[str, Tensor]:
        """Another noise has other outputs, but can keep the layers below them."""
        draws = self.start._chain_starts(_CHAINS) if self.start else {}
        shapes = {name: own.shape for name, own in model.net.module.named_parameters()}
        if all(draws[name].shape[1:] == shapes[name] for name in draws.keys() & shapes.keys()):
            return draws
        fresh = {name: own.detach() for name, own in model.net.module.named_parameters()}
        return fresh | {n: own for n, own in draws.items() if own.shape[1:] == shapes.get(n)}

    @property
    def _cost(self) -> float:
        """Of a gradient on the whole table, in rows of a narrow one."""
        return self.rows * (1 + self.columns / _COLUMNS_THAT_DOUBLE_THE_COST)

    @property
    def _chains(self) -> int:
        return 8 if self._cost <= 1200 else 4

    def _steps(self, usual: float, least: int = 1) -> int:
        return max(math.ceil(self.effort * usual), least)

    @property
    def _descent(self) -> dict[str, Any]:
        is_small = self.rows <= _SMALL
        return {
            "num_steps": self._steps(1500 if is_small else max(12_000, self.rows / 2)),
            "batch_size": 256 if is_small else 128,
            "learning_rate": 0.02 if is_small else 0.01,
            "progress": self.progress,
            "compile": self.compile,
        }

    def _sampled(self, kernel: Any, warmup: float, steps: float, *data: Tensor) -> Posterior:
        draws = min(_DRAWS, self._steps(steps))
        mcmc = MCMC(
            kernel,
            draws,
            self._steps(warmup, FEWEST_STEPS_TO_FIT),
            num_chains=self._chains,
            thinning=self._steps(steps) // draws,
            init=self.start or self.ensemble(kernel.target, *data),
            progress=self.progress,
            compile=self.compile,
        )
        return mcmc.fit(*data)

    def ensemble(self, model: BNN, *data: Tensor) -> Posterior:
        return Ensemble(model, self._chains, init=self.start).fit(*data, **self._descent)

    def mclmc(self, model: BNN, *data: Tensor) -> Posterior:
        steps = min(max(3e6 / self._cost, 400), 2000)
        warmup = max(steps / 4, 200)
        kernel = kernels.MCLMC(model, energy_variance=(0.5, 0.1))
        return self._sampled(kernel, warmup, steps - warmup, *data)

    def nuts(self, model: BNN, *data: Tensor) -> Posterior:
        return self._sampled(kernels.NUTS(model, max_tree_depth=6), 100, 100, *data)

    def laplace(self, model: BNN, *data: Tensor) -> Posterior:
        start = self.start and self.start.mean  # its draws predict well only when linearised
        return Laplace(model, init=start).fit(*data, **self._descent)

    def mean_field(self, model: BNN, *data: Tensor) -> Posterior:
        guide, steps = guides.AutoMeanField(model, "local"), self._steps(max(6000, self.rows))
        optim = pyro.optim.ClippedAdam({"lr": 0.01, "lrd": 0.05 ** (1 / steps), "clip_norm": 1e9})
        svi = SVI(
            model, guide, optim, ELBO(kl_weight=linear_warmup(steps // 2 + 1)), compile=self.compile
        )
        svi.fit(*data, batch_size=256, num_steps=steps, progress=self.progress)
        return guide.posterior()
