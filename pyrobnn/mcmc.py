"""`MCMC`: several chains of one of the library's kernels, advanced together in one process."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from pyrobnn import checks
from pyrobnn.diagnostics import ess_and_rhat
from pyrobnn.engine.potential import Potential
from pyrobnn.engine.program import CompileMode, Route, check_mode
from pyrobnn.engine.structure import declared_targets
from pyrobnn.kernels.base import Kernel, Progress, Sampler, summarise
from pyrobnn.kernels.starts import starting_points
from pyrobnn.posterior import Posterior
from pyrobnn.posterior.sources import StoredDraws
from pyrobnn.posterior.storage import Contents
from pyrobnn.randomness import seeded


class MCMC:
    """Runs `warmup_steps` transitions (by default `num_samples`), then keeps `num_samples` draws
    of each chain, `thinning` transitions apart.

    `init` says where chains start, each at a different point: near the network's own weights
    (`None` or "network"), at "prior" draws, near a "map" fit, at draws of a guide or a `Posterior`,
    or at a dict of values with or without a leading axis of chains. `seed` repeats a run and
    leaves the global random state alone. `compile` is as in `SVI`.
    """

    def __init__(
        self,
        kernel: Kernel,
        num_samples: int,
        warmup_steps: int | None = None,
        *,
        num_chains: int = 1,
        thinning: int = 1,
        init: Any = None,
        seed: int | None = None,
        compile: CompileMode = "auto",
        progress: bool = True,
    ) -> None:
        if not isinstance(kernel, Kernel):
            raise TypeError(
                f"pyrobnn.MCMC runs the kernels of pyrobnn.kernels; got {type(kernel).__name__}. "
                "Run Pyro's own in pyro.infer.MCMC, then use Posterior.from_mcmc."
            )
        self.kernel = kernel
        self.num_samples = checks.count("num_samples", num_samples)
        warmup_steps = num_samples if warmup_steps is None else warmup_steps
        self.warmup_steps = checks.count("warmup_steps", warmup_steps, minimum=0)
        self.num_chains = checks.count("num_chains", num_chains)
        self.thinning = checks.count("thinning", thinning)
        self.init, self.seed, self.progress = init, seed, progress
        self.compile = check_mode(compile)
        self._run: _Run | None = None

    def run(self, *args: Any, **kwargs: Any) -> "MCMC":
        """Sample the model at these arguments. After an error, the draws so far are kept."""
        with seeded(self.seed):
            continues = isinstance(self.init, Posterior) and self.init.model is self.kernel.target
            potential = self.kernel.potential(
                args, kwargs, self.init._contents.state if continues else None
            )
            start = starting_points(potential, self.init, self.num_chains, self.compile)
            sampler = self.kernel.sampler(potential, start, self.warmup_steps, self.compile)
            self._run = run = _Run(potential, sampler, self.num_samples)
            thinning = self.thinning * self.kernel.thinning
            transitions = self.num_samples * thinning
            total = (self.warmup_steps + transitions) * self.num_chains
            with tqdm(total=total, disable=not self.progress, unit="step", desc="Warm-up") as bar:
                for progress in sampler.run(self.warmup_steps, 1, transitions):
                    bar.update(progress.transitions)
                bar.set_description("Sampling", refresh=False)
                for progress in sampler.run(self.num_samples, thinning, 0):
                    run.keep(progress)
                    bar.update(progress.transitions)
        return self

    @property
    def route(self) -> Route:
        """How the last step ran: "eager" in Pyro, as a recorded "graph", or as "native" code."""
        return self._started().sampler.program.route

    @property
    def last_state(self) -> dict[str, Tensor]:
        """Each chain's last good value of each site, in the form that `init` takes."""
        run = self._started()
        return run.constrained(run.sampler.position)

    def get_samples(self, group_by_chain: bool = False) -> dict[str, Tensor]:
        """The draws of each site: (chains * draws, ...), or (chains, draws, ...) if grouped."""
        run = self._started()
        draws = run.draws[:, : run.length()]
        return run.constrained(draws if group_by_chain else draws.flatten(0, 1))

    def sample_stats(self) -> dict[str, Tensor]:
        """The kernel's statistics under ArviZ's names, each with shape (chains, draws)."""
        run = self._started()
        return {name: torch.tensor(values[:, : run.length()]) for name, values in run.stats.items()}

    def diagnostics(self) -> dict[str, Any]:
        """`n_eff` and `r_hat` of each site, and each chain's divergences, as in Pyro.

        Weights are not identified, so their R-hat says little: prefer `Posterior.diagnose`.
        """
        report: dict[str, Any] = {}
        for name, draws in self.get_samples(group_by_chain=True).items():
            ess, rhat = ess_and_rhat(draws.double().cpu().numpy())
            report[name] = {"n_eff": torch.tensor(ess), "r_hat": torch.tensor(rhat)}
        stats = self.sample_stats()
        for chain in range(self.num_chains):
            own = {name: values[chain].tolist() for name, values in stats.items()}
            for key, value in {**summarise(own), "sample_stats": own}.items():
                report.setdefault(key, {})[f"chain {chain}"] = value
        return report

    def posterior(self) -> Posterior:
        potential, model = self._started().potential, self.kernel.target
        contents = Contents(
            StoredDraws(self.get_samples(group_by_chain=True)),
            potential.frozen.state,
            declared_targets(model) or tuple(potential.structure.observed),
            "mcmc",
            self.sample_stats(),
            self.kernel.settings,
        )
        return Posterior(model, contents)

    def _started(self) -> "_Run":
        if self._run is None:
            raise RuntimeError("This MCMC has not run; call run first.")
        return self._run


class _Run:
    def __init__(self, potential: Potential, sampler: Sampler, num_samples: int) -> None:
        self.potential, self.sampler = potential, sampler
        chains, size = sampler.position.shape
        self.draws = sampler.position.new_empty(chains, num_samples, size)
        self.stats: dict[str, np.ndarray] = {}
        self._lengths = np.zeros(chains, dtype=int)

    def keep(self, progress: Progress) -> None:
        stop = progress.first + progress.draws.shape[1]
        place = progress.chains, slice(progress.first, stop)
        self.draws[place] = progress.draws
        for name, value in progress.stats.items():
            value = value.cpu().numpy() if isinstance(value, Tensor) else value
            if name not in self.stats:
                self.stats[name] = np.zeros(self.draws.shape[:2], np.asarray(value).dtype)
            self.stats[name][place] = value
        self._lengths[progress.chains] = stop

    def length(self) -> int:
        """The number of draws that every chain has."""
        if not self._lengths.min():
            raise RuntimeError("The run stopped before its first draw; last_state has its state.")
        return int(self._lengths.min())

    def constrained(self, flat: Tensor) -> dict[str, Tensor]:
        layout = self.potential.layout
        values = layout.constrain(layout.split(flat))
        return {n: v.clone(memory_format=torch.contiguous_format) for n, v in values.items()}
