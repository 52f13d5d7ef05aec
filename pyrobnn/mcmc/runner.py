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
    """Sample a model's posterior by Markov chain Monte Carlo.

    All chains advance together, in one process unless you set `split`. Each takes `warmup_steps`
    transitions, in which the kernel tunes itself, and then keeps `num_samples` draws. Call `fit` to
    get the posterior.

    Args:
        kernel: The sampling method, from `pyrobnn.kernels`. It holds the model.
        num_samples: The number of draws that each chain keeps.
        warmup_steps: The number of transitions that are discarded first. Thinning does not apply to
            them. The default, `None`, means `num_samples`.
        num_chains: The number of chains. The default is 1.
        thinning: The number of transitions for each draw that is kept, by default 1. It is
            multiplied by the kernel's own `thinning`.
        init: Where the chains start. The default, `None`, means the kernel's own `init`, whose
            default is `"network"`.

            - `"network"` is the network's weights plus 10% noise. Other sites start at typical
              values of their priors.
            - `"fresh"` shuffles the entries of each weight tensor anew for each chain, so a
              pretrained network loses its training.
            - `"prior"` draws from the prior.
            - `"map"` takes 1,000 Adam steps towards one mode, and starts all chains around the
              result.
            - `"optimised"`, or an `Optimised`, optimises each chain separately from a `"fresh"`
              start.
            - A guide or a `Posterior` gives each chain one of its draws. A posterior of the same
              model also brings its learned parameters and running statistics. If those differ
              between its members, all chains start around the first member.
            - A dict maps site names to values, with or without a leading axis of chains. A value
              that repeats another chain's gets 10% noise.
        seed: Makes the run repeatable, and leaves torch's global random state unchanged. With
            `None`, the default, the run depends on that state.
        compile: How the steps run. `"auto"`, the default, compiles them if the run is long enough
            to repay it. `True` builds native code at once, `"graph"` replays a recording of the
            model and builds no native code, and `False` runs the Pyro program at every step.
        progress: Whether to show a progress bar. The default is `True`.
        callbacks: Functions that receive the `History` after every draw, and may read the draws so
            far. One that returns `True` stops the run. By default there are none.
        checkpoint: A folder in which the draws and the chains' state are saved. If it holds a run
            already, that run is resumed. With `None`, the default, the draws stay in memory.
        checkpoint_seconds: The time between two saves of the state, by default 30. The end of a run
            is always saved.
        split: How processes started by `torchrun` share the work. `"chains"` gives each some of the
            chains. `"data"` gives each a part of every batch, and needs `SGLD`, `SGHMC`, `GGMC`,
            `ConstantSGD` or `Custom`. With `None`, the default, no work is shared.

    Attributes:
        kernel: The kernel that was given.
        num_samples: The number of draws for each chain, including those that `extend` added.

    Raises:
        TypeError: If `kernel` is not an instance of a kernel of `pyrobnn.kernels`.
        ValueError: If a setting is out of its range, or the kernel does not support `split="data"`.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.randn(20, 2), torch.randn(20)
        >>> model = pyrobnn.BNN(torch.nn.Linear(2, 1))
        >>> mcmc = pyrobnn.MCMC(pyrobnn.kernels.MALA(model), 5, num_chains=2, progress=False)
        >>> posterior = mcmc.fit(x, y, seed=0)
        >>> posterior.predict(x[:3]).mean.shape
        torch.Size([3])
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
                "split='data' needs SGLD, SGHMC, GGMC, ConstantSGD or Custom; for "
                f"{type(kernel).__name__} use split='chains'."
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
        """Run the chains on the data, and return the posterior.

        An option that you give here replaces the constructor's for this run, and one that you leave
        out keeps the constructor's value. If the model has an argument with the name of an option,
        the value goes to the model. Each call starts new chains, unless a checkpoint holds the run.

        Args:
            *data: The model's arguments for the whole data set, targets included. `SGLD`, `SGHMC`,
                `ConstantSGD`, `Custom` and `GGMC(metropolis=False)` also take one `DataLoader`.
            seed: Makes the run repeatable, and leaves torch's global random state unchanged.
            progress: Whether to show a progress bar.
            callbacks: Functions that receive the `History` after every draw. One that returns
                `True` stops the run.
            checkpoint: A folder in which the run is saved, and from which it is resumed.
            checkpoint_seconds: The time between two saves of the chains' state.
            compile: `"auto"` compiles the steps if that repays its cost, `True` builds native code
                at once, `"graph"` replays a recording, and `False` always runs the Pyro program.
            **kwargs: The model's keyword arguments.

        Returns:
            A `Posterior` that holds the draws of all chains.

        Raises:
            NonFiniteError: If a chain reaches an infinite or NaN value. The error names the step
                and the site, and the earlier draws are kept.
            TypeError: If a keyword is neither an option nor an argument of the model.
            ValueError: If the kernel needs the exact density, and the model is random or the data
                come in batches. It is also raised if `init` does not fit the model, if warm-up is
                too short to fit a preconditioner that you named, or if the checkpoint belongs to a
                different run.
        """
        values = seed, progress, callbacks, checkpoint, checkpoint_seconds, compile
        self._sample(data, kwargs, dict(zip(_OPTIONS, values, strict=True)))
        return self.posterior()

    def run(self, *args: Any, **kwargs: Any) -> Self:
        """Run the chains on the data as `fit` does, but return this object.

        After an error or Ctrl-C, the draws so far and `last_state` remain available.

        Args:
            *args: The model's arguments for the whole data set, targets included. `SGLD`, `SGHMC`,
                `ConstantSGD`, `Custom` and `GGMC(metropolis=False)` also take one `DataLoader`.
            **kwargs: The model's keyword arguments, and the options `seed`, `progress`,
                `callbacks`, `checkpoint`, `checkpoint_seconds` and `compile`, which replace the
                constructor's. If the model itself takes `**kwargs`, it receives every keyword, so
                use `fit` for the options.

        Returns:
            This `MCMC`, so that calls can be chained.

        Raises:
            NonFiniteError: If a chain reaches an infinite or NaN value.
            TypeError: If a keyword is neither an option nor an argument of the model.
            ValueError: If the kernel, `init` or the checkpoint does not suit the model and the
                data.
        """
        names, takes_any = keyword_parameters(self.kernel.target)
        given = {name: kwargs.pop(name) for name in _OPTIONS if name in kwargs and not takes_any}
        if theirs := [name for name in _OPTIONS if name in kwargs and name not in names]:
            warn(f"run passes {theirs} to the model's **kwargs. For the options, use MCMC.fit.")
        self._sample(args, kwargs, given)
        return self

    @exclusive
    def extend(self, num_samples: int) -> Self:
        """Continue the chains for more draws, without a second warm-up.

        Args:
            num_samples: The number of draws to add to each chain.

        Returns:
            This `MCMC`.

        Raises:
            RuntimeError: If there has been no run, or if an error or Ctrl-C interrupted it.

        Examples:
            >>> import torch, pyrobnn
            >>> x, y = torch.randn(20, 2), torch.randn(20)
            >>> model = pyrobnn.BNN(torch.nn.Linear(2, 1))
            >>> mcmc = pyrobnn.MCMC(pyrobnn.kernels.MALA(model, 1e-3), 3, progress=False).run(x, y)
            >>> len(mcmc.extend(2).get_samples()["weight"])
            5
        """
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
        """How the last step ran: `"eager"` in Pyro, as a recorded `"graph"`, or `"native"`."""
        return self._started().model_program.route

    def explain_route(self) -> str:
        """Explain how the last step ran, and why no faster route was used.

        Returns:
            The explanation, as text to print.
        """
        return self._started().model_program.explain()

    @property
    def last_state(self) -> dict[str, Tensor]:
        """The last finite value of each site, as a dict of tensors of shape (chains, ...).

        Pass it as `init` to start another run where this one ended.
        """
        run = self._started()
        return _copied(run.constrained(run.position))

    def get_samples(self, group_by_chain: bool = False) -> dict[str, Tensor]:
        """Return a copy of the draws of each latent site.

        Discrete sites are summed out while the chains run. Those that all rows share are then drawn
        given the data, and are included here.

        Args:
            group_by_chain: Whether to keep a separate axis of chains. The default is `False`.

        Returns:
            A dict from site names to tensors of shape (chains * draws, ...), or of shape
            (chains, draws, ...) if they are grouped.

        Raises:
            ValueError: If there has been no run.
        """
        source = self._contents().source
        assert isinstance(source, StoredDraws)
        draws = _copied(source.draws)
        return draws if group_by_chain else {name: v.flatten(0, 1) for name, v in draws.items()}

    def sample_stats(self) -> dict[str, Tensor]:
        """Return what the kernel recorded with each draw, such as its step size.

        Returns:
            A dict of tensors of shape (chains, draws). The statistics depend on the kernel, and
            have ArviZ's names where it has one, such as `"step_size"`, `"lp"`, `"acceptance_rate"`
            and `"diverging"`.

        Raises:
            ValueError: If there has been no run.
        """
        return _copied(self._started().kept.statistics())

    def diagnostics(self) -> dict[str, Any]:
        """Return convergence statistics of the latent sites, under the keys that Pyro uses.

        Different weights can give the same function, so the R-hat of a weight says little. For a
        network, prefer `Posterior.diagnose`, which judges the predictions.

        Returns:
            A dict. Under each site's name it has the effective sample size `"n_eff"` and `"r_hat"`,
            each in the site's shape. Under `"divergences"`, `"sample_stats"` and, if the kernel has
            one, `"acceptance rate"`, it has an entry for `"chain 0"`, `"chain 1"` and so on.

        Raises:
            ValueError: If there has been no run.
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
        """Return the draws so far as a posterior, which can predict and be saved.

        Returns:
            A `Posterior`. With a checkpoint, it reads the draws from the disk as it needs them.

        Raises:
            ValueError: If there has been no run.
        """
        return Posterior(self.kernel.target, self._contents())

    def summary(self, prob: float = 0.9, *, max_rows: int | None = 20) -> None:
        """Print Pyro's table of the draws, with the predicted means of the training rows first.

        Args:
            prob: The probability inside the highest-density intervals. The default is 0.9.
            max_rows: The most entries to show of one site, by default 20. They are evenly spaced,
                and include the one with the worst R-hat. `None` shows all.

        Raises:
            ValueError: If there has been no run, or the chains have fewer than 4 draws.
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
