"""IVON (Shen et al. 2024) and VOGN (Khan et al. 2018): natural gradients of a mean-field Gaussian.

Both move each precision P towards an estimate P̂ of the curvature of minus the log joint, and then
the mean by lr · gradient / P. The papers divide P by the number of rows: their h + δ is P / N.

IVON takes P̂ = ĝ (θ - μ) P + prior precision. That is unbiased, so it finds the mean-field optimum.
VOGN takes the summed squares of per-example gradients in place of the first term, which is less
noisy, and right only where residuals match the noise.
"""

from collections.abc import Hashable, Iterable
from typing import Any

from pyro.optim import PyroOptim
from torch import Tensor

from pyrobnn.core.calls import Model
from pyrobnn.curvature.layers import summed_squares
from pyrobnn.curvature.taps import refuse_views
from pyrobnn.engine.program import CompileMode
from pyrobnn.guides import AutoMeanField
from pyrobnn.guides.factorised import takes_rule
from pyrobnn.natural_gradient.stepper import NaturalGradient, Settings, TappedRun
from pyrobnn.primitives import sites
from pyrobnn.svi.elbo import Scheduled
from pyrobnn.svi.stepper import Statistics, Update

_SAMPLED_RATE = 0.003  # IVON's estimate is noisy, and needs a long average
_UNREAD_RATE = 0.03  # for missing values that the data add no noise to


def diagonal_updates(
    stepper: NaturalGradient,
    statistics: Statistics,
    settings: Settings,
    sampled_rate: Tensor,
) -> list[Update]:
    """For all mean-field sites: VOGN's rule for those with "squares", and IVON's for the rest."""
    updates: list[Update] = []
    for name in stepper.guide._layout.shapes:
        loc, rho = (stepper.guide.stored_parameter(f"{role}.{name}") for role in ("loc", "rho"))
        # The loss's gradient in the log scale is P̂ / P - 1.
        of_kl = statistics["kl", f"rho.{name}"]
        if (squares := statistics.get(("squares", name))) is not None:
            change = settings.curvature_rate * (squares * (2 * rho).exp() + of_kl)
            growth = change.clamp(min=-0.5)  # a heavy-tailed prior's curvature can be negative
        else:
            is_unread = stepper.guide._latents[name]["infer"].get(sites.IS_READ) is False
            rate = _UNREAD_RATE if is_unread else sampled_rate
            change = rate * (statistics["data", f"rho.{name}"] + of_kl)
            growth = change + change.square() / 2
        new_rho = rho - growth.log1p() / 2
        scale, gradient = (
            new_rho.exp(),
            stepper.smoothed_gradient(name, statistics, settings, updates),
        )
        limit = settings.max_step
        move = (settings.lr * gradient * scale).clamp(-limit, limit) * scale
        updates += [Update(name, loc, loc - move), Update(name, rho, new_rho)]
    return updates


class IVON(NaturalGradient):
    """Improved variational online Newton, for any model that `AutoMeanField` takes.

    It has `SVI`'s `step` and `fit`, and `posterior()`. `lr` is the share of the Newton step, and
    `curvature_rate` the paper's 1 - β₂. No mean moves by more than `max_step` of its standard
    deviations at once. `lr` and `kl_weight` may be functions of the step. `optim` trains the
    parameters that are not random, by default with Adam at 0.001. `compile` and `split` are as
    in `SVI`.
    """

    def __init__(
        self,
        model: Model,
        lr: Scheduled = 0.1,
        *,
        curvature_rate: float = _SAMPLED_RATE,
        momentum: float = 0.9,
        max_step: float | None = 1.0,
        kl_weight: Scheduled = 1.0,
        init_scale: float | None = 0.01,
        optim: PyroOptim | None = None,
        compile: CompileMode = "auto",
        split: str | None = None,
    ) -> None:
        guide = AutoMeanField(model, init_scale=init_scale)
        shared = lr, curvature_rate, momentum, max_step, kl_weight, optim, compile, split
        super().__init__(model, guide, *shared)

    def updates(self, statistics: Statistics, controls: Tensor) -> list[Update]:
        settings = Settings(*controls)
        return diagonal_updates(self, statistics, settings, settings.curvature_rate)


class VOGN(IVON):
    """Variational online Gauss-Newton, with the arguments of `IVON`.

    Dense and convolutional layers use per-example gradients; other sites follow IVON's rule.
    Steps are short while residuals are far above the noise, so it defaults to larger rates.
    """

    def __init__(
        self,
        model: Model,
        lr: Scheduled = 0.3,
        *,
        curvature_rate: float = 0.03,
        max_step: float | None = 10.0,
        **options: Any,
    ) -> None:
        refuse_views(model, "VOGN")
        super().__init__(model, lr, curvature_rate=curvature_rate, max_step=max_step, **options)

    def tapped_sites(self, phase: Hashable) -> Iterable[str]:
        return [name for name, site in self.guide._latents.items() if takes_rule(site)]

    def curvature(self, run: TappedRun, phase: Hashable) -> Statistics:
        squares: Statistics = {}
        for tap, gradient in run.taps.gradients(run.root_loss()).items():
            _check_rows(tap.site, len(gradient), run)
            by_site = tap.by_site(summed_squares(tap.inputs(), tap.by_position(gradient)))
            squares |= {("squares", name): part for name, part in by_site.items()}
        return squares

    def updates(self, statistics: Statistics, controls: Tensor) -> list[Update]:
        settings = Settings(*controls)
        sampled_rate = settings.curvature_rate.clamp(max=_SAMPLED_RATE)
        return diagonal_updates(self, statistics, settings, sampled_rate)


def _check_rows(name: str, rows: int, run: TappedRun) -> None:
    frames = [sites.plate_frame(site, sites.DATA_PLATE) for site in run.evidence]
    if sizes := {frame.size for frame in frames if frame} - {rows}:
        raise ValueError(
            f"VOGN needs one row of the layer {name!r} for each observation, but it has {rows} "
            f"rows for {sizes.pop()}. Use IVON or NoisyKFAC."
        )
