"""The Laplace approximation (MacKay 1992; Ritter et al. 2018; Immer et al. 2021).

    z ~ N(mode, H⁻¹),   H = Σ Jᵀ L J + the prior's precision

z holds the unconstrained latent values, and the sum is over the rows. J is the Jacobian of a row's
outputs with respect to z. L is the likelihood's Fisher information, or the outer product of its
gradient. This curvature belongs to the network linearised at the mode, so predictions use that.
"""

from collections.abc import Sequence
from typing import Any, Literal, cast, get_args

import torch

from pyrobnn.core import checks
from pyrobnn.core.calls import Model
from pyrobnn.curvature.measure import EACH_ROW_ONCE, Measure
from pyrobnn.curvature.taps import has_views
from pyrobnn.engine.program import CompileMode
from pyrobnn.ensembles.fitter import MemberFitter, Training, plain_gradient
from pyrobnn.ensembles.members import Members
from pyrobnn.errors import NotFittedError, warn
from pyrobnn.kernels.starts import Init
from pyrobnn.laplace import expansion
from pyrobnn.laplace.precision import Precision
from pyrobnn.posterior.methods.laplace import LaplaceDraws, LaplacePosterior
from pyrobnn.posterior.sources import Draws
from pyrobnn.run.fitter import Fit
from pyrobnn.target import site_choice
from pyrobnn.target.feed import Stream
from pyrobnn.target.frozen import is_state
from pyrobnn.target.loaders import gives_each_row_once, holds_loader
from pyrobnn.target.potential import Batching, Potential

Curvature = Literal["kfac", "full", "diagonal"]
Information = Literal["ggn", "sampled", "empirical"]

_LARGEST_FULL = 20_000
_ROWS_TO_CHECK = 32


class Laplace(MemberFitter):
    """Approximate the posterior by a Gaussian around its mode.

    `fit` trains the model as usual, and then measures the curvature of the loss, whose inverse
    becomes the covariance (MacKay 1992; Ritter et al. 2018; Immer et al. 2021). For a network that
    is already trained, `fit(..., num_steps=0)` keeps the weights. The posterior also has an
    estimate of the evidence, `log_evidence`.

    Args:
        model: A `BNN`, or any other Pyro model with independent rows, continuous latent sites and
            smooth priors that are not hierarchical.
        curvature: Which correlations to keep. "kfac", the default, keeps two Kronecker factors
            for each dense or convolutional layer. "full" keeps all correlations, for up to 20,000
            random numbers. "diagonal" keeps none.
        information: How to measure the curvature. "ggn", the default, is the generalised
            Gauss-Newton matrix, which takes one backward pass for each output. "sampled" is an
            unbiased estimate of it from a single pass, which suits many classes, and cannot be
            combined with "full". "empirical" is the empirical Fisher information, which works
            with any likelihood.
        subset: Which weights are random. "last_layer" is the random layer that runs last. A glob
            pattern, or a list of them, selects weights by name. The other weights are trained, and
            then held at the mode. None, the default, selects all.
        linearised: Whether predictions use the network linearised at the mode, which is the
            default. With False the draws go through the network itself, which usually underfits.
        init: Where training starts. None, the default, and "network" start at the network's own
            weights. "fresh" shuffles the entries of each weight tensor, and "prior" draws from the
            prior. "map" first takes 1,000 steps of Adam, and "optimised" or an `Optimised` takes
            such steps from a fresh start. A guide or a `Posterior` starts at one of its draws, and
            a dict from site name to tensor starts at those values.
        compile: How the training steps run. "auto", the default, records the step and compiles it
            once the run is long enough to repay that. True compiles at once, "graph" records the
            step but never compiles it, and False runs every step in Pyro.
        split: "data" gives each process of `torchrun` a part of every batch, and needs arrays, not
            a `DataLoader`. None, the default, does not share the work.

    Examples:
        >>> import torch, pyrobnn
        >>> net = pyrobnn.models.MLP(2, [4], 3)  # stands for a trained classifier
        >>> model = pyrobnn.BNN(net, likelihood=pyrobnn.likelihoods.Categorical())
        >>> x, y = torch.randn(20, 2), torch.randint(3, (20,))
        >>> laplace = pyrobnn.Laplace(model, subset="last_layer")
        >>> posterior = laplace.fit(x, y, num_steps=0, progress=False)
        >>> posterior.predict(x[:5]).probs.shape, posterior.log_evidence < 0
        (torch.Size([5, 3]), True)
    """

    def __init__(
        self,
        model: Model,
        curvature: Curvature = "kfac",
        *,
        information: Information = "ggn",
        subset: str | Sequence[str] | None = None,
        linearised: bool = True,
        init: Init = None,
        compile: CompileMode = "auto",
        split: str | None = None,
    ) -> None:
        super().__init__(model, init, compile, split)
        self.curvature = checks.one_of("curvature", curvature, ("kfac", "full", "diagonal"))
        self.information = checks.one_of("information", information, get_args(Information))
        if (curvature, information) == ("full", "sampled"):
            raise ValueError("information='sampled' does not suit curvature='full'; use 'ggn'.")
        self.linearised = checks.one_of("linearised", linearised, (False, True))
        self.subset = subset
        self._result: LaplacePosterior | None = None

    def fit(self, *data: Any, **options: Any) -> LaplacePosterior:
        """Find the mode with Adam, measure the curvature there, and return the posterior.

        Nothing checks that Adam has converged, so see that `losses` has levelled off. With
        `num_steps=0` the weights stay as they are, and only the other latent sites, such as a noise
        scale, are fitted.

        Args:
            *data: The model's arguments, such as `x, y`, or one `DataLoader` that yields each row
                exactly once in a pass.
            **options: The options of the search for the mode. `epochs` or `num_steps` is its
                length, by default 2,000 steps. `learning_rate` starts at 0.01 by default, and falls
                to zero along a cosine. `batch_size` is by default all rows, or 32 if there are no
                steps. The others are `batch_args`, `data_plate`, `progress`, `seed`, `validation`,
                `patience`, `callbacks`, `checkpoint` (a folder), `checkpoint_seconds` and
                `compile`, which `Ensemble.fit` describes. Any other keyword goes to the model.

        Returns:
            A `Posterior` with two more members, which `pyrobnn.load` also restores. `log_evidence`
            is the estimate of log p(targets | inputs) for the whole training set, as a float.
            `output_moments(*inputs, **kwargs)` takes inputs as `predict` does. It returns the exact
            mean and covariance of the linearised network's outputs, with the shapes (rows, outputs)
            and (rows, outputs, outputs).

        Raises:
            ValueError: If the model has a prior, a likelihood or a latent site that the method
                does not support, if `subset` selects no weight, if "full" would hold more than
                20,000 numbers, or if the curvature at the mode is not finite and positive.
            TypeError: If neither this method nor the model takes one of the keyword arguments.
            NonFiniteError: If a loss or a gradient becomes NaN or infinite.
        """
        if 0 in (options.get("num_steps"), options.get("epochs")) and not holds_loader(data):
            # With no training, nothing needs all the rows at once.
            options["batch_size"] = options.get("batch_size") or _ROWS_TO_CHECK
        return cast(LaplacePosterior, super().fit(*data, **options))

    def posterior(self) -> LaplacePosterior:
        """Return the result of the last call of `fit`.

        Returns:
            The `Posterior`, with its `log_evidence` and `output_moments`.

        Raises:
            RuntimeError: If `fit` has not been called, or did not reach its end.
        """
        if self._result is None:
            raise NotFittedError("This Laplace has not been fitted to its end; call fit first.")
        return self._result

    def _batching(self, asked: Batching, data: Sequence[Any]) -> Batching:
        if holds_loader(data) and not gives_each_row_once(data[0]):
            raise ValueError(EACH_ROW_ONCE)
        if holds_loader(data) and self.split:
            raise ValueError("With split='data' Laplace needs arrays, to count each row once.")
        return asked.always()

    @torch.enable_grad()
    def _train(self, fit: Fit, members: Members, steps: int, rate: float) -> None:
        names, self._result = self._random_sites(members.potential), None
        descent = self._descent(fit, members, names, steps, rate)
        fit.attach(descent).run(steps)
        _settle_all_but_weights(descent)
        measure = self._measure(descent, names)
        sums = measure.total(fit.processes)
        precision = Precision(measure, sums.tensors)
        log_prior, priors = expansion.prior_terms(measure, names)
        if is_floored := not precision.is_safely_positive(priors):
            _, priors = expansion.prior_terms(measure, names, floored=True)
        evidence = expansion.log_evidence(
            measure, sums.log_likelihood + log_prior, precision.log_determinant(priors)
        )
        mode = members.potential.layout.constrain(measure.free)
        constants = {name: value for name, value in mode.items() if name not in names}
        source = LaplaceDraws(precision.gaussian(priors), constants, self.linearised)
        settings = self._settings(members, float(evidence))
        settings["prior_curvature"] = "floored" if is_floored else "exact"
        contents = expansion.contents(descent, source, sums, settings)
        self._result = LaplacePosterior(self.model, contents)

    def _descent(
        self, fit: Fit, members: Members, names: Sequence[str], steps: int, rate: float
    ) -> Training:
        start, batches = self._start(fit, members, 1, False), Stream(members.potential.feed, 1)
        gradient = plain_gradient(members)
        descent = Training(self._name, fit, members, gradient, batches, start, steps, rate)
        self._check(descent, names)
        return descent

    def _settings(self, members: Members, evidence: float) -> dict[str, Any]:
        is_rotated = self.curvature == "kfac" and has_views(self.model)
        return {
            "log_evidence": evidence,
            "curvature": "kfac with views" if is_rotated else self.curvature,
            "information": self.information,
            "subset": str(self.subset),
            "learned_parameters": members.layout.size - members.site_count,
        }

    def _random_sites(self, potential: Potential) -> list[str]:
        potential.structure.require_continuous("Laplace")
        names, weights = list(potential.layout.shapes), potential.structure.weights
        if self.subset is not None:
            chosen = (
                site_choice.output_layer(potential)
                if self.subset == "last_layer"
                else site_choice.matching(self.subset, potential.layout, "subset")
            )
            if not set(chosen) & set(weights):
                raise ValueError(f"subset={self.subset!r} names no weight of a BNN or BayesianNet.")
            names = [name for name in names if name in chosen or name not in weights]
        site_choice.warn_of_spectral_norms(potential, names, "Laplace")
        expansion.check_model(potential, names, self.information == "empirical")
        if self.curvature == "full" and (size := potential.layout.only(names).size) > _LARGEST_FULL:
            raise ValueError(
                f"The full curvature of {size:,} numbers would take {size**2 / 2**27:.0f} GiB. Use "
                "curvature='kfac', or subset='last_layer'."
            )
        shapes = potential.layout.free_shapes
        matrices = [name for name in names if name not in weights and len(shapes[name]) > 1]
        if self.linearised and matrices and not weights:
            warn(
                f"Laplace linearises only a BNN or a BayesianNet, so the draws of {matrices} go "
                "through the model as it is, which underfits if it is a deep one. Pass "
                "linearised=False if that is what you want."
            )
        return names

    def _measure(
        self, descent: Training, names: Sequence[str], own: Draws | None = None
    ) -> Measure:
        members = descent.members
        free = members.potential.layout.split(descent.state.position[0, : members.site_count])
        model = _model_of(descent, own)
        return Measure(members.potential, model, free, names, self.curvature, self.information)

    def _check(self, descent: Training, names: Sequence[str]) -> None:
        if self.curvature != "kfac":
            return
        measure = self._measure(descent, names)
        expansion.prior_terms(measure, names)
        # Beside Kronecker factors, a diagonal suits gains, offsets and noise scales.
        missed = [n for n in measure.others if measure.free[n].dim() > 1 or not measure.layers]
        if missed and measure.potential.layout.size > 1:
            warn(
                f"KFAC needs a weight that one dense or convolutional layer of a BayesianNet uses "
                f"once, with rows first, so the curvature of {', '.join(missed)} is diagonal."
            )


def _settle_all_but_weights(descent: Training) -> None:
    """A trained network comes without a noise scale, and Adam is slow to find one."""
    members, potential = descent.members, descent.members.potential
    weights, feed = potential.structure.weights, potential.feed
    others = [name for name in potential.layout.shapes if name not in weights]
    if not others:
        return
    assert feed is not None
    model = _model_of(descent)
    free = members.layout.split(descent.state.position[0].clone())
    own = {name: free[name].clone().requires_grad_() for name in others}
    at = {name: own.get(name, free[name]) for name in potential.layout.shapes}
    search = torch.optim.LBFGS(own.values(), max_iter=50, line_search_fn="strong_wolfe")

    def loss_of_a_row() -> float:
        search.zero_grad()
        total = 0.0
        for batch in feed.one_pass():
            terms: Any = sum(potential.site_terms(at, batch, model).values())
            share = -terms * (len(batch[0]) / feed.count**2)
            share.backward()
            total += float(share.detach())
        return total

    search.step(loss_of_a_row)
    descent.state = descent.state._replace(
        position=members.layout.flatten(free | own).detach()[None]
    )


def _model_of(descent: Training, own: Draws | None = None) -> Model:
    """With the learned parameters and running statistics that training has reached."""
    values = descent.values()
    reached = {name: value[0] for name, value in values.items() if is_state(name)}
    return descent.members.frozen.with_own(reached | (own or {}))
