"""The Laplace approximation (MacKay 1992; Ritter et al. 2018; Immer et al. 2021).

    z ~ N(mode, H⁻¹),   H = Σ Jᵀ L J + the prior's precision

L is the likelihood's Fisher information, or the outer product of its gradient. H is exact for the
network linearised at the mode, so that is the one which predicts.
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
    """A Gaussian around the mode of `model`. The posterior that `fit` returns has `log_evidence`.

    `information` is the generalised Gauss-Newton matrix ("ggn"), an unbiased estimate of it that
    takes one backward pass however many classes there are ("sampled"), or the "empirical" Fisher.
    `subset` is "last_layer" or glob patterns, and leaves all other weights at the mode. `fit`,
    `init`, `compile` and `split="data"` are as in `Ensemble`; `fit(..., num_steps=0)` keeps a
    trained network's weights.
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
        self.linearised = checks.one_of("linearised", linearised, (False, True))
        self.subset = subset
        self._result: LaplacePosterior | None = None

    def fit(self, *data: Any, **options: Any) -> LaplacePosterior:
        """Find the mode, with the options of `Ensemble.fit`, and measure the curvature there."""
        if 0 in (options.get("num_steps"), options.get("epochs")) and not holds_loader(data):
            # With no training, nothing needs all the rows at once.
            options["batch_size"] = options.get("batch_size") or _ROWS_TO_CHECK
        return cast(LaplacePosterior, super().fit(*data, **options))

    def posterior(self) -> LaplacePosterior:
        """What `fit` returned last."""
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
