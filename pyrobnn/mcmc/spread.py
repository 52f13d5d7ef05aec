"""How much of the posterior's spread an approximation has kept, as short chains measure it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.diagnostics import Diagnosis
from pyrobnn.diagnostics.findings import Finding
from pyrobnn.kernels import NUTS
from pyrobnn.kernels.base import Kernel
from pyrobnn.mcmc.runner import MCMC
from pyrobnn.posterior import Posterior, given_predictions, pieces
from pyrobnn.target.loaders import holds_loader

_TREE_DEPTH = 6
_SLIGHT, _LARGEST = 1.3, 2.0


def check_spread(
    posterior: Posterior,
    *data: Any,
    at: Any = None,
    kernel: Kernel | None = None,
    num_chains: int = 8,
    num_steps: int = 160,
    seed: int | None = None,
    progress: bool = True,
    **kwargs: Any,
) -> Diagnosis:
    """Estimate the factor by which an approximate posterior understates its uncertainty.

    Short Markov chains start at draws of the posterior, and move towards the exact one. If the
    approximation is too narrow, their predictions spread out. For each row, the standard deviation
    of the predicted mean over the chains' draws is divided by the posterior's own. The factor is
    the median of these ratios. Short chains do not reach every mode, so the true factor may be
    larger.

    With the defaults, each chain costs about 10,000 gradients on the whole data set.

    Args:
        posterior: The approximation to check, usually `guide.posterior()`.
        *data: All the training data, as the model's arguments with the targets, or as one
            `DataLoader`.
        at: New inputs, or a tuple of the model's arguments, at which to measure the factor too.
            Guides understate their uncertainty most on inputs that are unlike the training rows.
            With `None`, the default, only the training rows are used.
        kernel: The sampler, which must hold the same model as `posterior`. The default, `None`,
            means `NUTS` with `max_tree_depth=6`. For many rows, pass an `SGHMC` with a
            `batch_size`, and some thousands of `num_steps`.
        num_chains: The number of chains, each from its own draw. The default is 8.
        num_steps: The number of transitions of each chain, of which the first half are warm-up. The
            default is 160.
        seed: Makes the chains repeatable. With `None`, the default, they depend on torch's global
            random state.
        progress: Whether to show a progress bar. The default is `True`.
        **kwargs: The model's keyword arguments.

    Returns:
        A `Diagnosis` with the finding `"Spread"`, and with `at` also `"Spread at new inputs"`. The
        `value` of each is the factor. Its status is `"ok"` between 1 / 1.3 and 1.3, `"bad"` above 2
        or below 0.5, and `"note"` otherwise.

    Raises:
        TypeError: If `posterior` is not a `Posterior`.
        ValueError: If `kernel` holds another model, or `num_steps` is below 2.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.randn(20, 2), torch.randn(20)
        >>> model = pyrobnn.BNN(torch.nn.Linear(2, 1))
        >>> guide, kernel = pyrobnn.guides.AutoMeanField(model), pyrobnn.kernels.MALA(model)
        >>> history = pyrobnn.SVI(model, guide).fit(x, y, num_steps=5, progress=False)
        >>> short = {"kernel": kernel, "num_steps": 10, "progress": False}
        >>> pyrobnn.check_spread(guide.posterior(), x, y, **short)["Spread"].name
        'Spread'
    """
    if not isinstance(posterior, Posterior):
        raise TypeError(f"check_spread takes guide.posterior(); got {type(posterior).__name__}.")
    model = posterior._single("check_spread").model
    if kernel is not None and checks.instance("kernel", kernel).target is not model:
        raise ValueError("The kernel must sample the same model as the posterior has.")
    if holds_loader(data):
        whole = pieces.gathered(model, data[0])
        data, kwargs = whole.args, whole.kwargs | kwargs
    posterior.log_likelihood(*data, num_samples=1, seed=0, **kwargs)  # it asks for the targets
    places = {"Spread": posterior._call(data, kwargs)}
    if at is not None:
        inputs = at if isinstance(at, tuple) else (at,)
        settings = given_predictions.settings(model, places["Spread"], len(inputs))
        places["Spread at new inputs"] = posterior._call(inputs, settings)
    own = {name: posterior._predicted_means(call) for name, call in places.items()}
    half = checks.count("num_steps", num_steps, minimum=2) // 2
    thinning = max(half // 100, 1)
    chains = MCMC(
        kernel or NUTS(model, max_tree_depth=_TREE_DEPTH),
        half // thinning,
        half,
        num_chains=num_chains,
        thinning=thinning,
        init=posterior,
        seed=seed,
        progress=progress,
    )
    sampled = chains.run(*data, **kwargs).posterior()
    return Diagnosis(
        tuple(
            _finding(name, _spread(sampled._predicted_means(call)), _spread(own[name]))
            for name, call in places.items()
        )
    )


def _spread(means: Mapping[str, Tensor]) -> Tensor:
    """For each row of each target, from (chains, draws, rows, ...)."""
    variances = (torch.atleast_1d(draws.var((0, 1), correction=0)) for draws in means.values())
    return torch.cat([v.reshape(len(v), -1).sum(1).sqrt() for v in variances])


def _finding(name: str, chains: Tensor, own: Tensor) -> Finding:
    ratios = (chains / own)[chains.isfinite() & (chains > 0)]
    if not len(ratios):
        return Finding(name, "note", None, "The chains' predicted means do not vary here.")
    factor, high = float(ratios.median()), float(ratios.quantile(0.9, interpolation="lower"))
    text = (
        f"Short chains spread {factor:.2f} times as widely as this posterior on the median row, "
        f"and {high:.2f} times or more on a tenth of the rows."
    )
    if 1 / _SLIGHT <= factor <= _SLIGHT:
        return Finding(name, "ok", factor, text)
    advice = "guides.AutoMixture, or a sampler."
    if factor < 1:
        advice = "more num_steps, in case the chains have hardly moved; then a longer fit."
    is_tolerable = 1 / _LARGEST <= factor <= _LARGEST
    return Finding(name, "note" if is_tolerable else "bad", factor, text, advice)
