"""An earlier posterior as the prior of a new fit, for learning from data sets in turn."""

from collections.abc import Mapping
from typing import Any

import pyro.distributions as dist
from torch import Tensor
from torch.distributions import Distribution

from pyrobnn.errors import warn
from pyrobnn.priors.base import Parameter, Prior


class FromPosterior(Prior):
    """The posterior of an earlier fit as the prior of the next, for continual learning.

    Each random parameter takes the distribution of the site with the same name, and inference
    starts at its mean (Nguyen et al. 2018). Mean-field, matrix-normal and SNGP posteriors carry
    over exactly. Others, such as those made of stored draws, need `approximate=True`.

    Only the network's random parameters carry over automatically; use `site` for other sites. If
    the network also has learned parameters or buffers, wrap the old model's `net.module`. A
    warning tells you when they differ from those of the earlier fit.

    Args:
        posterior: The `Posterior` of the earlier fit.
        approximate: Whether to use independent Gaussians with the posterior's means and standard
            deviations, which discards its correlations. By default the posterior is used exactly.

    Raises:
        TypeError: If `posterior` is not a `Posterior`.
        ValueError: If it is a mixture of several fits, such as that of an `AutoMixture`. When the
            model runs, also if a site is missing or differs in shape, dtype or device, if it has
            no exact density and `approximate` is false, or if its standard deviation is zero.

    Examples:
        >>> import torch, pyrobnn
        >>> model = pyrobnn.BNN(torch.nn.Linear(3, 1))
        >>> guide, x, y = pyrobnn.guides.AutoMeanField(model), torch.randn(20, 3), torch.randn(20)
        >>> history = pyrobnn.SVI(model, guide).fit(x, y, num_steps=5, progress=False)
        >>> later = pyrobnn.BNN(model.net.module, pyrobnn.priors.FromPosterior(guide.posterior()))
        >>> later.summary()[0].prior
        'FromPosterior(approximate=False)'
    """

    is_trained = True

    def __init__(self, posterior: Any, *, approximate: bool = False) -> None:
        if not hasattr(posterior, "_single"):
            raise TypeError(
                f"FromPosterior needs a Posterior, such as guide.posterior(); got {posterior!r}."
            )
        self._source = posterior._single("FromPosterior")._source
        if posterior._contents.settings.get("components", 1) > 1:
            raise ValueError(
                "The components of an AutoMixture lie in different modes, and the mean of their "
                "weights is no fitted network. Carry over a single guide, such as AutoMatrixNormal."
            )
        self._centres = self._source.example()
        self._moments = (posterior.mean, posterior.stddev) if approximate else None
        self._fitted_with = [module.tensors for module in posterior._contents.state.modules]
        self.approximate = approximate

    def site(self, name: str) -> Distribution:
        """Get the earlier posterior of a site that is not a weight, to use as its new prior.

        For example, `likelihoods.Gaussian(prior.site("likelihood.scale"))` carries over the noise.

        Args:
            name: The name of the site.

        Returns:
            The site's exact distribution where the posterior has one. Otherwise, with
            `approximate=True`, a Gaussian with the same mean and standard deviation.

        Raises:
            ValueError: If there is no such site, or neither distribution is available.
        """
        return self._distribution(name, {}, prefers_exact=True)

    def check_network(self, fixed: Mapping[str, Tensor]) -> None:
        changed = []
        for name, value in fixed.items():
            old = [
                tensor.to(value)
                for tensors in self._fitted_with
                for path, tensor in tensors.items()
                if f".{path}".endswith(f".module.{name}")
            ]
            if old and not any(map(value.equal, old)):
                changed.append(name)
        if changed:
            warn(
                f"The posterior was fitted with other values of {', '.join(changed)}, so as a "
                "prior it describes another function here. Wrap the old model's `net.module` "
                "instead of a new network."
            )

    def start(self, parameter: Parameter) -> Tensor:
        centres = self._moments[0] if self._moments else self._centres
        return parameter.constant(centres[parameter.site])

    def distribution(self, parameter: Parameter) -> Distribution:
        centre = self._centres.get(parameter.site)
        if centre is not None and centre.shape != parameter.shape:
            raise ValueError(
                f"The posterior has shape {tuple(centre.shape)} at {parameter.site!r}, where this "
                f"network has {tuple(parameter.shape)}. Give that parameter another prior."
            )
        if centre is not None and (centre.dtype, centre.device) != (
            parameter.value.dtype,
            parameter.value.device,
        ):
            raise ValueError(
                f"The posterior is {centre.dtype} on {centre.device}, and this network is not. "
                "Save the posterior, and load it with a model like this one."
            )
        return self._distribution(parameter.site, parameter.earlier, not self.approximate)

    def _distribution(self, name: str, earlier: Mapping[str, Tensor], prefers_exact: bool) -> Any:
        if name not in self._centres:
            raise ValueError(f"The posterior has no site {name!r}; it has {list(self._centres)}.")
        if prefers_exact and (exact := self._source.distribution(name, earlier)) is not None:
            return exact
        if self._moments is None:
            raise ValueError(
                f"This posterior has no density of its own for {name!r}. With approximate=True, "
                "independent Gaussians with its means and standard deviations stand in."
            )
        mean, deviation = (moment[name] for moment in self._moments)
        if not (deviation > 0).all():
            raise ValueError(
                f"The posterior has no spread at {name!r}, so as a prior it would rule out every "
                "other value. Give that parameter priors.Pretrained."
            )
        return dist.Normal(mean, deviation)
