"""One run at each of several temperatures, scored on held-out rows (Wenzel et al. 2020)."""

import copy
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from pyrobnn.core import checks
from pyrobnn.diagnostics import ess_and_rhat
from pyrobnn.diagnostics.samplers import sampler_findings
from pyrobnn.errors import warn
from pyrobnn.evaluation.scoring import main_scores, main_terms
from pyrobnn.evaluation.terms import joined
from pyrobnn.mcmc.runner import MCMC
from pyrobnn.models.parameters import table
from pyrobnn.posterior import Posterior, held_out

USUAL_TEMPERATURES = (0.001, 0.01, 0.03, 0.1, 0.3, 1.0)
_WATCHED_PREDICTIONS = 100


@dataclass(frozen=True, repr=False)
class TemperatureSweep:
    """The result of `temperature_sweep`: a posterior and its scores at each temperature.

    Print it to see the scores as a table.

    Attributes:
        temperatures: The temperatures, in increasing order.
        scores: A dict from the name of a score to a list with one value for each temperature.

            - `"log_likelihood"` is the mean over the held-out rows, and `"log_likelihood_error"` is
              its standard error.
            - `"calibration_error"` comes with `"accuracy"` for classification, or with `"rmse"` and
              `"interval_coverage"` for regression.
            - `"ess"` is the median effective sample size of the first 100 predicted means.
            - `"configurational_temperature"` and, for a kernel with momentum,
              `"kinetic_temperature"` are the temperatures that were measured in the chains.
        posteriors: The `Posterior` at each temperature.
    """

    temperatures: list[float]
    scores: dict[str, list[float]]
    posteriors: list[Posterior]

    @property
    def best(self) -> float:
        """The temperature with the highest held-out log-likelihood."""
        return max(zip(self.scores["log_likelihood"], self.temperatures, strict=True))[1]

    def plot(self, score: str = "log_likelihood", ax: Any = None, **style: Any) -> Any:
        """Plot one score against the temperature, on a logarithmic axis. This needs Matplotlib.

        Args:
            score: A key of `scores`. The default is `"log_likelihood"`.
            ax: The Matplotlib axes to draw on. With `None`, the default, a new figure is made.
            **style: Keyword arguments of Matplotlib's `plot`, such as `color`. A `label` also adds
                a legend.

        Returns:
            The axes, which you can pass as `ax` to draw another sweep in the same plot.

        Raises:
            ValueError: If `score` is not a key of `scores`.
        """
        import matplotlib.pyplot as plt

        values = self.scores[checks.one_of("score", score, list(self.scores))]
        ax = ax or plt.subplots(layout="constrained")[1]
        ax.plot(self.temperatures, values, **{"marker": "o", **style})
        ax.set(xscale="log", xlabel="temperature", ylabel=score.replace("_", " "))
        if "label" in style:
            ax.legend()
        return ax

    def __repr__(self) -> str:
        columns = {"temperature": self.temperatures, **self.scores}
        rows = ([f"{value:.4g}" for value in row] for row in zip(*columns.values(), strict=True))
        return table([list(columns), *rows])


def temperature_sweep(
    mcmc: MCMC,
    data: Any,
    validation: Sequence[Any],
    temperatures: Iterable[float] = USUAL_TEMPERATURES,
) -> TemperatureSweep:
    """Sample at several temperatures, and score each posterior on held-out rows.

    Scores that improve as the temperature falls below 1 show the cold-posterior effect (Wenzel et
    al. 2020). A run that fails one of the checks of its sampler gives a warning.

    Args:
        mcmc: The sampler, of which a copy runs at each temperature. If it has a `checkpoint`, each
            run gets a folder of its own inside that one.
        data: The training data, as a tuple of the model's arguments or as a `DataLoader`.
        validation: The held-out data, as a tuple that ends with the targets or as a `DataLoader`.
        temperatures: The positive temperatures to try. The default is 0.001, 0.01, 0.03, 0.1, 0.3
            and 1.

    Returns:
        A `TemperatureSweep` with the posteriors and their scores.

    Raises:
        TypeError: If `mcmc` is not a `pyrobnn.MCMC`, or `validation` lacks inputs or targets.
        ValueError: If `temperatures` is empty, or holds a value that is not positive.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.linspace(-1, 1, 20)[:, None], torch.linspace(-1, 1, 20)
        >>> model = pyrobnn.BNN(torch.nn.Linear(1, 1), likelihood=pyrobnn.likelihoods.Gaussian(1.0))
        >>> mcmc = pyrobnn.MCMC(pyrobnn.kernels.SGLD(model, 0.01), 8, progress=False)
        >>> sweep = pyrobnn.temperature_sweep(mcmc, (x[:15], y[:15]), (x[15:], y[15:]), [1, 0.5])
        >>> sweep.temperatures
        [0.5, 1.0]
    """
    if not isinstance(mcmc, MCMC):
        raise TypeError(f"mcmc must be a pyrobnn.MCMC; got {type(mcmc).__name__}.")
    if isinstance(validation, DataLoader):
        validation = (validation,)
    elif not isinstance(validation, tuple | list) or len(validation) < 2:
        raise TypeError("validation must be a tuple of the inputs and the targets, such as (x, y).")
    ordered = sorted({checks.positive("temperature", value) for value in temperatures})
    if not ordered:
        raise ValueError("temperatures is empty.")
    sweep = TemperatureSweep(ordered, {}, [])
    for temperature in ordered:
        run = copy.copy(mcmc)
        run.kernel = mcmc.kernel.at_temperature(temperature)
        run.checkpoint = mcmc.checkpoint and Path(mcmc.checkpoint) / f"temperature-{temperature}"
        posterior = run.run(*(data if isinstance(data, tuple | list) else [data])).posterior()
        sweep.posteriors.append(posterior)
        found = _scores(run, posterior, validation)
        for name, value in found.items():
            sweep.scores.setdefault(name, []).append(value)
    return sweep


def _scores(run: MCMC, posterior: Posterior, validation: Sequence[Any]) -> dict[str, float]:
    parts = held_out.scored(posterior, validation, "temperature_sweep", seed=run.seed)
    prediction, y = next(parts)
    rows = joined(main_terms, chain([(prediction, y)], parts))
    terms, found = rows["log_likelihood"], main_scores(rows)
    found["log_likelihood_error"] = float(terms.std()) / math.sqrt(terms.numel())
    for name, values in run.sample_stats().items():
        if name.endswith("_temperature") and "." not in name:
            found[name] = float(values.mean())
    means = prediction.means.cpu().double().flatten(1)[:, :_WATCHED_PREDICTIONS]
    found["ess"] = float(
        np.median(ess_and_rhat(means.unflatten(0, (run.num_chains, -1)).numpy())[0])
    )
    stats = {name: values.double().numpy() for name, values in run.sample_stats().items()}
    for finding in sampler_findings(stats, run.kernel.settings):
        if finding.status == "bad":
            warn(
                f"At temperature {run.kernel.temperature:g}, {finding.name.lower()}: {finding.text}"
            )
    return found
