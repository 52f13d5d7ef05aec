"""`MCMC`: several chains of one of the library's kernels, advanced together in one process."""

import os
import time
from typing import Any, Self

import torch
from torch import Tensor
from tqdm.auto import tqdm

from pyrobnn import checks
from pyrobnn.diagnostics import ess_and_rhat
from pyrobnn.engine.program import CompileMode, Route, check_mode
from pyrobnn.engine.snapshot import capture, restore
from pyrobnn.engine.structure import declared_targets
from pyrobnn.errors import warn
from pyrobnn.kernels.base import Kernel, summarise
from pyrobnn.kernels.sampler import Sampler
from pyrobnn.kernels.starts import Optimised, learned_state, starting_points
from pyrobnn.mcmc.checkpoint import Checkpoint
from pyrobnn.mcmc.record import FileRecord, Record
from pyrobnn.posterior import Posterior
from pyrobnn.posterior.sources import StoredDraws
from pyrobnn.posterior.storage import Contents
from pyrobnn.randomness import RandomState

_DRAWS_TO_CALL_STUCK = 20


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
        self._run: _Run | None = None

    def run(self, *args: Any, **kwargs: Any) -> Self:
        """Sample the model at these arguments. After an error, the draws so far are kept."""
        kernel, random = self.kernel, RandomState(self.seed)
        init = kernel.init if self.init is None else self.init
        names = ("kernel", "warmup_steps", "num_chains", "thinning", "seed")
        settings = {name: getattr(self, name) for name in names}
        settings["init"] = init if isinstance(init, str | Optimised | None) else "given values"
        checkpoint = None if self.checkpoint is None else Checkpoint(self.checkpoint)
        stored = checkpoint.read(settings) if checkpoint else None
        with random.in_use():
            if checkpoint and stored:
                potential = kernel.potential(args, kwargs, stored.model_state)
                start = stored.start.to(potential.device)
                checkpoint.check(potential, start)
            else:
                potential = kernel.potential(args, kwargs, learned_state(kernel.target, init))
                start = starting_points(potential, init, self.num_chains, self.compile)
            sampler = kernel.sampler(
                potential, start, self.warmup_steps, self.thinning, self.compile
            )
        run = _Run(sampler, random, checkpoint)
        if stored:
            run.resume(stored.run)
        elif checkpoint:
            checkpoint.begin(settings, potential, start)
            run.save(random.states)
        self._run = run
        run.advance(self.num_samples, self.progress, self.checkpoint_seconds)
        return self

    def extend(self, num_samples: int) -> Self:
        """Add draws to each chain, as if the run had been asked for them at first."""
        run = self._started()
        self.num_samples += checks.count("num_samples", num_samples)
        run.advance(self.num_samples, self.progress, self.checkpoint_seconds)
        return self

    @property
    def route(self) -> Route:
        """How the last step ran: "eager" in Pyro, as a recorded "graph", or as "native" code."""
        return self._started().sampler.program.route

    @property
    def last_state(self) -> dict[str, Tensor]:
        """Each chain's last good value of each site, in the form that `init` takes."""
        run = self._started()
        return _copied(run.constrained(run.sampler.position))

    def get_samples(self, group_by_chain: bool = False) -> dict[str, Tensor]:
        """The draws of each site: (chains * draws, ...), or (chains, draws, ...) if grouped."""
        run = self._started()
        draws = _copied(run.constrained(run.record.positions()))
        return draws if group_by_chain else {name: v.flatten(0, 1) for name, v in draws.items()}

    def sample_stats(self) -> dict[str, Tensor]:
        """The kernel's statistics under ArviZ's names, each with shape (chains, draws)."""
        record = self._started().record
        return _copied({name: values[:, : record.length] for name, values in record.stats.items()})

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
        """With a checkpoint, it reads the draws from there as it needs them."""
        run, model = self._started(), self.kernel.target
        potential = run.sampler.potential
        contents = Contents(
            StoredDraws(run.constrained(run.record.positions())),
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
    def __init__(
        self, sampler: Sampler, random: RandomState, checkpoint: Checkpoint | None
    ) -> None:
        self.sampler, self._random, self._checkpoint = sampler, random, checkpoint
        like = sampler.position
        self.record = FileRecord(like, checkpoint.draws_path) if checkpoint else Record(like)
        self._is_whole = True

    def advance(self, num_samples: int, progress: bool, checkpoint_seconds: float) -> None:
        if not self._is_whole:
            raise RuntimeError(
                "This run was interrupted, so it cannot be extended; its draws so far are kept. "
                "Call run to resume from a checkpoint, or start anew with init=mcmc.last_state."
            )
        sampler, warmup, saved_at = self.sampler, self.sampler.timetable.warmup, time.monotonic()
        goal, steps = sampler.timetable.steps(num_samples), sampler.steps_taken
        self.record.reserve(num_samples)
        counts = {"total": goal * len(steps), "initial": sum(min(step, goal) for step in steps)}
        bar = tqdm(disable=not progress, unit="step", desc="Warm-up", **counts)  # type: ignore[call-overload]
        self._is_whole = False
        with self._random.in_use(), bar:
            for report in sampler.advance(goal, goal):
                for draws in report.draws:
                    self.record.keep(draws)
                if min(sampler.steps_taken) >= warmup:
                    bar.set_description("Sampling", refresh=False)
                bar.update(report.transitions)
                if self._checkpoint and time.monotonic() - saved_at >= checkpoint_seconds:
                    self.save(self._random.present())
                    saved_at = time.monotonic()
        self._is_whole = True
        self.save(self._random.states)
        kept = self.record.positions()
        if kept.shape[1] >= _DRAWS_TO_CALL_STUCK and (kept[:, 0] == kept[:, -1]).all(1).any():
            warn(
                f"A chain of {sampler.name} never moved. Try another step_size, or let it be tuned."
            )

    def save(self, random_states: dict[str, Tensor]) -> None:
        if self._checkpoint:
            self.record.flush()  # a state must never count draws that the disk lacks
            parts = {"sampler": self.sampler, "record": self.record, "random": random_states}
            self._checkpoint.write(capture(parts))

    def resume(self, captured: dict[str, Any]) -> None:
        self._random.states = captured["random"]
        restore(self.sampler, captured["sampler"])
        restore(self.record, captured["record"])

    def constrained(self, flat: Tensor) -> dict[str, Tensor]:
        layout = self.sampler.potential.layout
        return layout.constrain(layout.split(flat))


def _copied(values: dict[str, Tensor]) -> dict[str, Tensor]:
    return {n: value.clone(memory_format=torch.contiguous_format) for n, value in values.items()}
