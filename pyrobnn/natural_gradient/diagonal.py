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
    """Fits independent Gaussian weights by natural gradients, for about the cost of Adam.

    This is improved variational online Newton (Shen et al. 2024). It estimates the curvature of the
    loss from the noise in the sampled weights, so it needs no special layers. It creates its own
    guide, and is trained with `step` or `fit`. The prior is the model's, so there is no weight
    decay to set.

    Args:
        model: The model to fit: a `BNN`, or any Pyro program that `AutoMeanField` can guide.
        lr: The learning rate, as a fraction of the Newton step, by default 0.1. It may be a
            function of the step number; a falling rate gives a more precise fit.
        curvature_rate: The weight of each new estimate in the moving average of the curvature (the
            paper's 1 - β₂), between 0 and 1 and by default 0.003. Use less for long runs with small
            batches.
        momentum: The momentum on the gradient of the likelihood, at least 0 and below 1. The
            default is 0.9.
        max_step: The furthest that a mean may move in one step, in its own posterior standard
            deviations, by default 1. None gives the paper's update, with no limit.
        kl_weight: The factor on the KL divergence from the prior, by default 1. With 0.2, each row
            counts five times. It must be above 0, and may be a function of the step number.
        init_scale: The starting standard deviation of every weight, by default 0.01. The paper's
            starting curvature h₀ and weight decay δ correspond to 1 / √(N (h₀ + δ)) for N rows.
            None means 0.01, or 1% of the root mean square of a weight tensor if that is less.
        optim: The Pyro optimiser of those parameters of the model that are learned but not random.
            None means Adam with a learning rate of 0.001.
        compile: How the steps run. `False` always runs the Pyro program. `"graph"` records the
            tensor operations and replays them from the second step. `True` builds native code at
            the second step. `"auto"` (the default) moves on to a recording, and then to native
            code, when the run is long enough to repay the cost.
        split: With `"data"`, each process that `torchrun` started computes a part of every batch.
            With None (the default), the processes do not cooperate.

    Attributes:
        guide: The guide that is being fitted. Its `state_dict()` holds the distribution, but not
            the moving averages of the method; `save` writes both.
        steps_taken: The number of steps taken so far.

    Raises:
        ValueError: If a setting is out of range.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.randn(20, 3), torch.randn(20)
        >>> model = pyrobnn.BNN(pyrobnn.models.MLP(3, [4], 1))
        >>> ivon = pyrobnn.IVON(model)
        >>> history = ivon.fit(x, y, num_steps=5, progress=False)  # a real fit takes thousands
        >>> ivon.posterior().stddev["0.weight"].shape
        torch.Size([4, 3])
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
    """Fits independent Gaussian weights by natural gradients, using per-example gradients.

    This is variational online Gauss-Newton (Khan et al. 2018). In dense and ungrouped convolutional
    layers that are used once, it estimates the curvature by the sum of squared per-example
    gradients. Other sites follow the rule of `IVON`, and a warning names any weight matrices among
    them. While the residuals are far larger than the noise, it moves slowly and is overconfident,
    so wait for the loss to settle or start from trained weights.

    Args:
        model: The model to fit: a `BNN`, or any Pyro program that `AutoMeanField` can guide.
        lr: The learning rate, as a fraction of the Newton step, by default 0.3. It may be a
            function of the step number; a falling rate gives a more precise fit.
        curvature_rate: The weight of each new estimate in the moving average of the curvature (the
            paper's 1 - β₂), between 0 and 1 and by default 0.03. Sites that follow IVON's rule use
            at most 0.003. Use less for long runs with small batches.
        max_step: The furthest that a mean may move in one step, in its own posterior standard
            deviations, by default 10. None gives the paper's update, with no limit.
        **options: `momentum` (0.9) is the momentum on the gradient of the likelihood. `kl_weight`
            (1) is the factor on the KL divergence, above 0 or a function of the step number.
            `init_scale` (0.01) is the starting standard deviation. `optim` (Adam at 0.001) is the
            Pyro optimiser of parameters that are not random. `compile` (`"auto"`, or else
            `"graph"`, `True` or `False`) sets how the steps run. `split="data"` shares each batch
            among the processes that `torchrun` started.

    Attributes:
        guide: The guide that is being fitted. Its `state_dict()` holds the distribution, but not
            the moving averages of the method; `save` writes both.
        steps_taken: The number of steps taken so far.

    Raises:
        ValueError: If a setting is out of range, or the likelihood is `Augmented`. A step raises it
            if a layer's input does not have one row for each observation.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.randn(20, 3), torch.randn(20)
        >>> model = pyrobnn.BNN(pyrobnn.models.MLP(3, [4], 1))
        >>> vogn = pyrobnn.VOGN(model, kl_weight=0.5)
        >>> history = vogn.fit(x, y, num_steps=5, progress=False)  # a real fit takes thousands
        >>> vogn.posterior().stddev["0.weight"].shape
        torch.Size([4, 3])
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
