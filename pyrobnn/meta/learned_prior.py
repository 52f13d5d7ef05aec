"""An equal mixture of diagonal Gaussians over a network's weights, and the log of its noise."""

import copy
import os
from collections.abc import Mapping, Sequence
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.data import copies
from pyrobnn.core.randomness import seeded
from pyrobnn.distributions.gaussian_mixture import GaussianMixture, component_log_probs
from pyrobnn.engine.batching import select
from pyrobnn.engine.program import CompileMode
from pyrobnn.ensembles import Ensemble
from pyrobnn.likelihoods.augmented import of_one_view
from pyrobnn.likelihoods.base import WithPositiveSettings
from pyrobnn.models import BNN
from pyrobnn.posterior import Mixture, storage
from pyrobnn.posterior.sources import grouped, ungrouped
from pyrobnn.priors import Parameter, Prior

FORMAT, FORMAT_VERSION = "pyrobnn.prior", 1
OF_LIKELIHOOD = "likelihood."


class LearnedPrior(Prior):
    """What `PACOH.fit` returns. `locs` and `scales` map each site to (components, *shape).

    `shared` has the model's parameters that are not random, which belong to the prior too.
    """

    is_trained = True

    def __init__(
        self,
        locs: Mapping[str, Tensor],
        scales: Mapping[str, Tensor],
        shared: Mapping[str, Tensor] | None = None,
    ) -> None:
        self.locs, self.scales, self.shared = map(copies, (locs, scales, shared or {}))
        self._count = len(next(iter(locs.values())))

    def __repr__(self) -> str:
        return f"LearnedPrior({self._count} component{'s' * (self._count > 1)})"

    @property
    def components(self) -> list["LearnedPrior"]:
        """Each a plain Gaussian prior."""
        return [
            LearnedPrior(select(self.locs, part), select(self.scales, part), self.shared)
            for part in (slice(index, index + 1) for index in range(self._count))
        ]

    def check_network(self, fixed: Mapping[str, Tensor]) -> None:
        learned = {name: self.shared.get(f"net.module.{name}") for name in fixed}
        if other := [
            n for n, v in learned.items() if v is not None and not v.to(fixed[n]).equal(fixed[n])
        ]:
            raise ValueError(
                f"The prior was learned together with {', '.join(other)}, which this network "
                "lacks. Use prior.apply(model)."
            )

    def start(self, parameter: Parameter) -> Tensor:
        return self._of(parameter.site, parameter)[0][0]

    def distribution(self, parameter: Parameter) -> Any:
        if (found := tuple(self._stored(parameter.site)[0].shape[1:])) != parameter.shape:
            raise ValueError(
                f"The prior was learned for shape {found} at {parameter.site!r}, where this "
                f"network has {tuple(parameter.shape)}."
            )
        locs, scales = self._of(parameter.site, parameter)
        if self._count == 1:
            return dist.Normal(locs[0], scales[0])
        # One component holds for the whole network, so earlier tensors tell which it is.
        logits = locs.new_zeros(self._count)
        for site, value in parameter.earlier.items():
            if site in self.locs:
                logits = logits + component_log_probs(value, *self._of(site, parameter))
        return GaussianMixture(logits, locs, scales)

    def site(self, name: str) -> Any:
        """For a site such as "likelihood.scale": the log-normal with the mixture's log moments."""
        if not name.startswith(OF_LIKELIHOOD):
            raise ValueError(f"site is for the likelihood's unknowns; got {name!r}.")
        locs, scales = self._stored(name)
        variance = scales.square().mean(0) + locs.var(0, correction=0)
        return dist.LogNormal(locs.mean(0), variance.sqrt())

    def apply(self, model: BNN) -> BNN:
        """A copy of `model` with this prior on its weights and on its likelihood's unknowns.

        The `shared` parameters are set and frozen, and it is in evaluation mode, as PACOH ran it.
        """
        twin = copy.deepcopy(require_bnn(model)).eval()
        for site in twin.net.random_sites:
            self._stored(site)
        present = dict(twin.named_parameters())
        for name, value in self.shared.items():
            if name not in present or present[name].shape != value.shape:
                raise ValueError(
                    f"The prior holds {name!r}, {tuple(value.shape)}; this model does not."
                )
            present[name].requires_grad_(False).copy_(value)
        twin.net.priors = dict.fromkeys(twin.net.priors, self)
        own = of_one_view(twin.likelihood)
        for name in own.latents(torch.zeros(())):
            assert isinstance(own, WithPositiveSettings)
            own.priors[name] = self.site(OF_LIKELIHOOD + name)
        return twin

    def adapt(
        self,
        model: BNN,
        *data: Any,
        size: int = 5,
        prior_weight: float = 1.0,
        compile: CompileMode = "auto",
        seed: int | None = None,
        **options: Any,
    ) -> Mixture:
        """A new task's posterior: `size` networks by SVGD under each component, pooled equally.

        They start at draws of it, and `prior_weight` then multiplies its precisions. `options` go
        to `Ensemble.fit`.
        """
        widening, fits = checks.positive("prior_weight", prior_weight) ** -0.5, []
        weights = require_bnn(model).net.random_sites
        with seeded(seed):
            for part in self.components:
                wider = LearnedPrior(
                    part.locs, {n: widening * s for n, s in part.scales.items()}, part.shared
                )
                starts = part._draws(weights, checks.count("size", size))
                ensemble = Ensemble(
                    wider.apply(model), size, repulsion="svgd", init=starts, compile=compile
                )
                fits.append(ensemble.fit(*data, **options))
        return Mixture(fits)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file, atomically, for `load_prior`."""
        tensors = grouped({"loc": self.locs, "scale": self.scales, "shared": self.shared})
        storage.write_file(path, FORMAT, FORMAT_VERSION, tensors, {"sites": list(self.locs)})

    def _draws(self, sites: Sequence[str], count: int) -> dict[str, Tensor]:
        """From the first component."""
        normals = {name: dist.Normal(*(t[0] for t in self._stored(name))) for name in sites}
        return {name: normal.sample((count,)) for name, normal in normals.items()}

    def _stored(self, site: str) -> tuple[Tensor, Tensor]:
        if site not in self.locs:
            raise ValueError(f"The prior has no site {site!r}; it was learned for {[*self.locs]}.")
        return self.locs[site], self.scales[site]

    def _of(self, site: str, like: Parameter) -> tuple[Tensor, ...]:
        return tuple(map(like.constant, self._stored(site)))


def load_prior(path: str | os.PathLike[str]) -> LearnedPrior:
    """Open what `LearnedPrior.save` wrote."""

    def build(header: Any, tensors: Mapping[str, Tensor]) -> LearnedPrior:
        tables = (ungrouped(tensors, role) for role in ("loc", "scale"))
        locs, scales = ({name: table[name] for name in header["sites"]} for table in tables)
        return LearnedPrior(locs, scales, ungrouped(tensors, "shared"))

    return storage.read_file(path, FORMAT, FORMAT_VERSION, build)


def require_bnn(model: Any) -> BNN:
    if not isinstance(model, BNN):
        raise TypeError(f"A prior is learned for a pyrobnn.BNN; got {type(model).__name__}.")
    own = of_one_view(model.likelihood)
    if own.latents(torch.zeros(())) and not isinstance(own, WithPositiveSettings):
        raise ValueError(
            f"No prior can be learned for the unknowns of {type(own).__name__}; fix them, or use a "
            "likelihood from pyrobnn.likelihoods."
        )
    return model
