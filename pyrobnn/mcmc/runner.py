"""`MCMC`: several chains of one of the library's kernels, advanced together."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.calls import ABSENT, keyword_parameters
from pyrobnn.core.processes import Processes
from pyrobnn.core.randomness import RandomState, seeded
from pyrobnn.core.threads import exclusive
from pyrobnn.diagnostics import ess_and_rhat
from pyrobnn.engine.program import CompileMode
from pyrobnn.engine.variant import Route
from pyrobnn.errors import NotFittedError, warn
from pyrobnn.kernels.base import Kernel
from pyrobnn.kernels.in_pyro import summarise
from pyrobnn.kernels.starts import Init, described, learned_state, starting_points
from pyrobnn.kernels.unadjusted import MinibatchKernel
from pyrobnn.mcmc.run import Sampling
from pyrobnn.mcmc.split_data import SplitPotential
from pyrobnn.mcmc.summary import summary
from pyrobnn.posterior import Posterior
from pyrobnn.posterior.conversion import completed
from pyrobnn.posterior.sources import StoredDraws
from pyrobnn.posterior.storage import Contents
from pyrobnn.run.checkpoint import Checkpoint, locked
from pyrobnn.run.fitter import Fit
from pyrobnn.run.options import Callback, Options, PathLike, separated
from pyrobnn.target.frozen import keep_output_as_is

_SPLITS = ("chains", "data")
_OPTIONS = ("seed", "progress", "callbacks", "checkpoint", "checkpoint_seconds", "compile")


class MCMC:
    """Runs `warmup_steps` transitions (by default `num_samples`), then keeps `num_samples` draws
    of each chain, `thinning` transitions apart.

    `init` says where chains start, each at a different point: near the network's own weights
    (`None` or "network"), at "fresh" networks or "prior" draws, near a "map" fit, at separately
    "optimised" networks, at draws of a guide or a `Posterior`, or at a dict of values with or
    without a leading axis of chains.
    `seed` repeats a run and leaves the global random state alone. `compile` is as in `SVI`.
    Each of the `callbacks` gets a `History` after every draw, and may return `True` to stop.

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
        init: Init = None,
        seed: int | None = None,
        compile: CompileMode = "auto",
        progress: bool = True,
        callbacks: Iterable[Callback] = (),
        checkpoint: PathLike | None = None,
        checkpoint_seconds: float = 30.0,
        split: str | None = None,
    ) -> None:
        checks.instance("kernel", kernel)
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
        self.init, self.seed, self.progress, self.compile = init, seed, progress, compile
        self.checkpoint, self.checkpoint_seconds = checkpoint, checkpoint_seconds
        self.callbacks = callbacks
        self.callbacks = self._options({}).callbacks
        self.split = checks.one_of("split", split, (None, *_SPLITS))
        if split == "data" and not isinstance(kernel, MinibatchKernel):
            raise ValueError(
                f"split='data' needs SGLD, SGHMC, GGMC or ConstantSGD; for {type(kernel).__name__} "
                "use split='chains'."
            )
        self._run: Sampling | None = None

    def fit(
        self,
        *data: Any,
        seed: int | None = ABSENT,
        progress: bool = ABSENT,
        callbacks: Iterable[Callback] = ABSENT,
        checkpoint: PathLike | None = ABSENT,
        checkpoint_seconds: float = ABSENT,
        compile: CompileMode = ABSENT,
        **kwargs: Any,
    ) -> Posterior:
        """Sample the model at these arguments, or from one `DataLoader`, and return the posterior.

        An option that is given here replaces the constructor's for this run.
        """
        values = seed, progress, callbacks, checkpoint, checkpoint_seconds, compile
        self._sample(data, kwargs, dict(zip(_OPTIONS, values, strict=True)))
        return self.posterior()

    def run(self, *args: Any, **kwargs: Any) -> Self:
        """As `fit`, but it returns this object. After an error, the draws so far are kept."""
        names, takes_any = keyword_parameters(self.kernel.target)
        given = {name: kwargs.pop(name) for name in _OPTIONS if name in kwargs and not takes_any}
        if theirs := [name for name in _OPTIONS if name in kwargs and name not in names]:
            warn(f"run passes {theirs} to the model's **kwargs. For the options, use MCMC.fit.")
        self._sample(args, kwargs, given)
        return self

    @exclusive
    def extend(self, num_samples: int) -> Self:
        """Add draws to each chain, as if the run had been asked for them at first."""
        run = self._started()
        with locked(run.checkpoint, run.processes):
            done = min(*run.record.lengths, self.num_samples)  # a callback may have stopped it
            run.sample(total := done + checks.count("num_samples", num_samples))
            self.num_samples = total
        return self

    @exclusive
    def _run_again(self) -> None:
        """New draws in place of the old, from where the chains are, for one of our own models.

        The data may have changed in place.
        """
        run = self._started()
        run.begin_again()
        run.sample(self.num_samples)

    def _options(self, given: Mapping[str, Any]) -> Options:
        return Options(**{**{name: getattr(self, name) for name in _OPTIONS}, **given})

    @exclusive
    def _sample(self, args: tuple[Any, ...], kwargs: dict[str, Any], given: dict[str, Any]) -> None:
        given, kwargs = separated(self, self.kernel.target, kwargs, **given)
        options, processes = self._options(given), Processes(self.split, _SPLITS)
        checkpoint = Checkpoint.of(options.checkpoint, processes)
        kernel, is_spread, compile = self.kernel, processes.split == "chains", options.compile
        own = processes.share("num_chains", self.num_chains) if is_spread else slice(None)
        with seeded(options.seed):
            seed = processes.own_seed() if is_spread else options.seed
        random, init = RandomState(seed), kernel.init if self.init is None else self.init
        names = ("kernel", "warmup_steps", "num_chains", "thinning")
        settings = {name: getattr(self, name) for name in names} | {"init": described(init)}
        with locked(checkpoint, processes):
            with random.in_use():
                fit = Fit(settings, options, processes, checkpoint)
                with processes.together():
                    if fit.model_state and fit.model_state.takes_output_as_is:
                        keep_output_as_is(kernel.target)
                    state = fit.model_state or learned_state(kernel.target, init)
                    potential = kernel.potential_on(args, kwargs, state)
                choose = partial(starting_points, potential, init, self.num_chains, compile, own)
                start = fit.start(potential, choose)
                if processes.split == "data":
                    assert isinstance(kernel, MinibatchKernel)
                    potential, compile = (
                        SplitPotential(potential, kernel, processes, compile),
                        False,
                    )
                plan = kernel.draw_plan(self.warmup_steps, self.thinning)
                started = partial(kernel.started, potential, start, plan, compile)
                run = Sampling(started, start, random, checkpoint, processes)
                run.driver = fit.attach(run)
            run.share_resumed_draws()
            self._run = run
            run.sample(self.num_samples)

    @property
    def route(self) -> Route:
        """How the last step ran: "eager" in Pyro, as a recorded "graph", or as "native" code."""
        return self._started().model_program.route

    def explain_route(self) -> str:
        """Says what ran the last step, and why nothing faster did."""
        return self._started().model_program.explain()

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
            ess, rhat = ess_and_rhat(draws.cpu().double().numpy())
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
        call = self._started().kernel.potential.example_call
        predictions = self.posterior()._predicted_means(call)
        diverging = self.sample_stats().get("diverging")
        print(summary(predictions, self.get_samples(True), diverging, prob, max_rows))

    @exclusive
    def _contents(self) -> Contents:
        run, model = self._started(), self.kernel.target
        potential = run.kernel.potential
        outline, unread = potential.structure.outline, potential.structure.summed.unread
        source = StoredDraws(run.constrained(run.kept.positions()))
        contents = Contents.of(model, outline, potential.frozen.state, source, "mcmc")
        contents = replace(
            contents, sample_stats=self.sample_stats(), settings=self.kernel.settings
        )
        # Minibatches are for data so large that a draw of each missing value would not fit.
        names = outline.shared_discrete + (unread if unread and not potential.is_noisy else ())
        return completed(model, contents, potential.call, names)

    def _started(self) -> Sampling:
        if self._run is None:
            raise NotFittedError("This MCMC has not run; call run first.")
        return self._run


def _copied(values: dict[str, Tensor]) -> dict[str, Tensor]:
    return {n: value.clone(memory_format=torch.contiguous_format) for n, value in values.items()}
