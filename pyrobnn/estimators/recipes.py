"""Each method's settings, which follow from the size of the training table and nothing else."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pyro
from torch import Tensor

from pyrobnn import guides, kernels
from pyrobnn.engine.program import CompileMode
from pyrobnn.ensembles import Ensemble
from pyrobnn.kernels.adaptation import FEWEST_STEPS_TO_FIT
from pyrobnn.laplace import Laplace
from pyrobnn.mcmc import MCMC
from pyrobnn.models import BNN
from pyrobnn.posterior import Posterior
from pyrobnn.svi import ELBO, SVI, linear_warmup

Method = str | Callable[[BNN, Tensor, Tensor], Posterior]

SAMPLERS = ("mclmc", "nuts")
_SMALL, _HUGE = 3000, 100_000  # rows
_COLUMNS_THAT_DOUBLE_THE_COST = 200
_DRAWS = 50  # of each chain


@dataclass(frozen=True)
class Recipe:
    rows: int
    columns: int
    effort: float
    progress: bool
    compile: CompileMode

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

    def fit(self, method: Method, model: BNN, x: Tensor, y: Tensor) -> Posterior:
        posterior = (method if callable(method) else getattr(self, method))(model, x, y)
        if not isinstance(posterior, Posterior):
            raise TypeError(f"method must return a Posterior; it returned {posterior!r}.")
        return posterior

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

    def _sampled(self, kernel: Any, warmup: float, steps: float, x: Tensor, y: Tensor) -> Posterior:
        draws = min(_DRAWS, self._steps(steps))
        mcmc = MCMC(
            kernel,
            draws,
            self._steps(warmup, FEWEST_STEPS_TO_FIT),
            num_chains=self._chains,
            thinning=self._steps(steps) // draws,
            init=self.ensemble(kernel.target, x, y),
            progress=self.progress,
            compile=self.compile,
        )
        return mcmc.fit(x, y)

    def ensemble(self, model: BNN, x: Tensor, y: Tensor) -> Posterior:
        return Ensemble(model, self._chains).fit(x, y, **self._descent)

    def mclmc(self, model: BNN, x: Tensor, y: Tensor) -> Posterior:
        steps = min(max(3e6 / self._cost, 400), 2000)
        warmup = max(steps / 4, 200)
        kernel = kernels.MCLMC(model, energy_variance=(0.5, 0.1))
        return self._sampled(kernel, warmup, steps - warmup, x, y)

    def nuts(self, model: BNN, x: Tensor, y: Tensor) -> Posterior:
        return self._sampled(kernels.NUTS(model, max_tree_depth=6), 100, 100, x, y)

    def laplace(self, model: BNN, x: Tensor, y: Tensor) -> Posterior:
        return Laplace(model).fit(x, y, **self._descent)

    def mean_field(self, model: BNN, x: Tensor, y: Tensor) -> Posterior:
        guide, steps = guides.AutoMeanField(model, "local"), self._steps(max(6000, self.rows))
        optim = pyro.optim.ClippedAdam({"lr": 0.01, "lrd": 0.05 ** (1 / steps), "clip_norm": 1e9})
        svi = SVI(
            model, guide, optim, ELBO(kl_weight=linear_warmup(steps // 2 + 1)), compile=self.compile
        )
        svi.fit(x, y, batch_size=256, num_steps=steps, progress=self.progress)
        return guide.posterior()
