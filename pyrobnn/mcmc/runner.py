"""`MCMC`: several chains of one of the library's kernels, advanced together."""

import os
from typing import Any, Self

import torch
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.calls import declared_targets
from pyrobnn.core.processes import Processes
from pyrobnn.core.randomness import RandomState, seeded
from pyrobnn.diagnostics import ess_and_rhat
from pyrobnn.engine.program import CompileMode, Route, check_mode
from pyrobnn.kernels.base import Kernel, summarise
from pyrobnn.kernels.starts import Optimised, learned_state, starting_points
from pyrobnn.kernels.unadjusted import MinibatchKernel
from pyrobnn.mcmc.checkpoint import Checkpoint, locked
from pyrobnn.mcmc.run import Run
from pyrobnn.mcmc.split_data import SplitPotential, split_sampler
from pyrobnn.mcmc.summary import summary
from pyrobnn.posterior import Posterior
from pyrobnn.posterior.conversion import completed
from pyrobnn.posterior.sources import StoredDraws
from pyrobnn.posterior.storage import Contents
from pyrobnn.target import identity
from pyrobnn.target.frozen import keep_output_as_is

_SPLITS = ("chains", "data")


class MCMC:
    """Runs `warmup_steps` transitions (by default `num_samples`), then keeps `num_samples` draws
    of each chain, `thinning` transitions apart.

    `init` says where chains start, each at a different point: near the network's own weights
    (`None` or "network"), at "fresh" networks or "prior" draws, near a "map" fit, at separately
    "optimised" networks, at draws of a guide or a `Posterior`, or at a dict of values with or
    without a leading axis of chains.
    `seed` repeats a run and leaves the global random state alone. `compile` is as in `SVI`.

    With a `checkpoint` folder, draws go to disk as they come, and the chains' state follows every
    `checkpoint_seconds`. A run whose folder already holds a state goes on from there.

    Under `torchrun`, `split="chains"` spreads the chains over the processes, and `split="data"`
    gives each a part of every batch of a stochastic-gradient kernel.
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
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_seconds: float = 30.0,
        split: str | None = None,
    ) -> None:
        checks.instance("kernel", kernel)
        if not isinstance(checkpoint, str | os.PathLike | None):
            raise TypeError(f"checkpoint must be the path of a folder; got {checkpoint!r}.")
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
        self.checkpoint = checkpoint
        self.checkpoint_seconds = checks.positive(
            "checkpoint_seconds", checkpoint_seconds, or_zero=True
        )
        self.split = checks.one_of("split", split, (None, *_SPLITS))
        if split == "data" and not isinstance(kernel, MinibatchKernel):
            raise ValueError(
                f"split='data' needs SGLD, SGHMC, GGMC or ConstantSGD; for {type(kernel).__name__} "
                "use split='chains'."
            )
        self._run: Run | None = None

    def run(self, *args: Any, **kwargs: Any) -> Self:
        """Sample the model at these arguments. After an error, the draws so far are kept."""
        processes = Processes(self.split, _SPLITS)
        with processes.together():
            checkpoint = Checkpoint.of(self.checkpoint, processes)
        with locked(checkpoint, processes):
            self._run = self._begin(args, kwargs, checkpoint, processes)
            self._run.advance(self.num_samples, self.progress, self.checkpoint_seconds)
        return self

    def _begin(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        checkpoint: Checkpoint | None,
        processes: Processes,
    ) -> Run:
        kernel, is_spread = self.kernel, processes.split == "chains"
        own = processes.share("num_chains", self.num_chains) if is_spread else slice(None)
        with seeded(self.seed):
            seed = processes.own_seed() if is_spread else self.seed
        random, init = RandomState(seed), kernel.init if self.init is None else self.init
        names = ("kernel", "warmup_steps", "num_chains", "thinning", "seed")
        settings = {name: getattr(self, name) for name in names}
        settings["init"] = init if isinstance(init, str | Optimised | None) else "given values"
        with random.in_use():
            with processes.together():
                stored = checkpoint.read(settings) if checkpoint else None
                state = stored.model_state if stored else learned_state(kernel.target, init)
                if stored and stored.model_state.takes_output_as_is:
                    keep_output_as_is(kernel.target)
                potential = kernel.potential(args, kwargs, state)
            identity.agree(processes, potential)
            start: Any = None
            with processes.together():
                if checkpoint and stored:
                    start = stored.start.to(potential.device)
                    checkpoint.check(potential, start, stored.model_state)
                elif is_spread or processes.is_first:
                    start = starting_points(potential, init, self.num_chains, self.compile, own)
            timing = self.warmup_steps, self.thinning
            if processes.split == "data":
                assert isinstance(kernel, MinibatchKernel)
                start = processes.of_first(start).to(potential.device)
                random.switch_to(processes.of_first(random.present()))
                sampler = split_sampler(kernel, potential, processes, start, *timing, self.compile)
            else:
                sampler = kernel.sampler(potential, start, *timing, self.compile)
        run = Run(sampler, random, checkpoint, processes)
        with processes.together():
            if stored:
                run.resume(stored.run)
            elif checkpoint:
                checkpoint.begin(settings, potential, start)
                run.save(random.states)
        if processes.split == "data":
            run.follow_first_process()
        return run

    def extend(self, num_samples: int) -> Self:
        """Add draws to each chain, as if the run had been asked for them at first."""
        run = self._started()
        with locked(run.checkpoint, run.processes):
            self.num_samples += checks.count("num_samples", num_samples)
            run.advance(self.num_samples, self.progress, self.checkpoint_seconds)
        return self

    @property
    def route(self) -> Route:
        """How the last step ran: "eager" in Pyro, as a recorded "graph", or as "native" code."""
        sampler = self._started().sampler
        if isinstance(sampler.potential, SplitPotential):
            return sampler.potential.program.route
        return sampler.program.route

    @property
    def last_state(self) -> dict[str, Tensor]:
        """Each chain's last good value of each site, in the form that `init` takes."""
        run = self._started()
        return _copied(run.constrained(run.position))

    def get_samples(self, group_by_chain: bool = False) -> dict[str, Tensor]:
        """The draws of each site: (chains * draws, ...), or (chains, draws, ...) if grouped.

        Of the discrete sites that were summed out, those that rows share are drawn given the data.
        """
        source = self._contents().source
        assert isinstance(source, StoredDraws)
        draws = _copied(source.draws)
        return draws if group_by_chain else {name: v.flatten(0, 1) for name, v in draws.items()}

    def sample_stats(self) -> dict[str, Tensor]:
        """The kernel's statistics under ArviZ's names, each with shape (chains, draws)."""
        return _copied(self._started().kept.statistics())

    def diagnostics(self) -> dict[str, Any]:
        """`n_eff` and `r_hat` of each site, and each chain's divergences, as in Pyro.

        Weights are not identified, so their R-hat says little: prefer `Posterior.diagnose`.
        """
        report: dict[str, Any] = {}
        for name, draws in self.get_samples(group_by_chain=True).items():
            ess, rhat = ess_and_rhat(draws.double().cpu().numpy())
            report[name] = {"n_eff": torch.tensor(ess), "r_hat": torch.tensor(rhat)}
        stats = self.sample_stats()
        for chain in range(len(self._started().position)):
            own = {name: values[chain].tolist() for name, values in stats.items()}
            for key, value in {**summarise(own), "sample_stats": own}.items():
                report.setdefault(key, {})[f"chain {chain}"] = value
        return report

    def posterior(self) -> Posterior:
        """With a checkpoint, it reads the draws from there as it needs them."""
        return Posterior(self.kernel.target, self._contents())

    def summary(self, prob: float = 0.9, *, max_rows: int | None = 20) -> None:
        """Print Pyro's table of the draws, with the predictions for the training rows first.

        Args:
            prob: The mass of the highest-density intervals.
            max_rows: The most entries to show of one site. They are evenly spread, and include
                the one with the worst R-hat. `None` shows all.
        """
        call = self._started().sampler.potential.example_call
        predictions = self.posterior()._predicted_means(call)
        diverging = self.sample_stats().get("diverging")
        print(summary(predictions, self.get_samples(True), diverging, prob, max_rows))

    def _contents(self) -> Contents:
        run, model = self._started(), self.kernel.target
        potential = run.sampler.potential
        outline, unread = potential.structure.outline, potential.structure.summed.unread
        contents = Contents(
            StoredDraws(run.constrained(run.kept.positions())),
            potential.frozen.state,
            declared_targets(model) or tuple(potential.structure.observed),
            "mcmc",
            self.sample_stats(),
            self.kernel.settings,
            row_checksums=outline.row_checksums,
        )
        # Minibatches are for data so large that a draw of each missing value would not fit.
        names = outline.shared_discrete + (unread if unread and not potential.is_noisy else ())
        return completed(model, contents, potential.call, names)

    def _started(self) -> Run:
        if self._run is None:
            raise RuntimeError("This MCMC has not run; call run first.")
        return self._run


def _copied(values: dict[str, Tensor]) -> dict[str, Tensor]:
    return {n: value.clone(memory_format=torch.contiguous_format) for n, value in values.items()}
