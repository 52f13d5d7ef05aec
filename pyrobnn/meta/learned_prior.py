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
    """A prior learned from related tasks, as `PACOH.fit` and `load_prior` return it.

    It is a mixture, with equal weights, of diagonal Gaussians over the network's weights and the
    logarithm of any unknown noise scale. Use `adapt` to fit a new task, or `apply` to get a model
    for any other inference method.

    Attributes:
        locs: The Gaussians' means, as a dict from site name to a tensor with the shape
            (components, *the site's shape).
        scales: The Gaussians' standard deviations, in the same form.
        shared: The learned values of the model's parameters that are not random, by name. They are
            the same for all tasks.

    Examples:
        >>> import torch, pyrobnn
        >>> model = pyrobnn.BNN(torch.nn.Linear(1, 1))
        >>> tasks = [(torch.randn(5, 1), torch.randn(5)) for _ in range(4)]
        >>> prior = pyrobnn.meta.PACOH(model, 2).fit(tasks, num_steps=3, progress=False)
        >>> posterior = prior.adapt(model, *tasks[0], size=3, num_steps=3, progress=False)
        >>> posterior.predict(torch.randn(7, 1)).mean.shape
        torch.Size([7])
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
        """Each Gaussian of the mixture, as a `LearnedPrior` with a single component."""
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
        """Return the learned prior of one of the likelihood's unknowns, such as the noise scale.

        `BNN(net, prior=prior)` uses the learned prior for the weights only. Give this distribution
        to the likelihood to use it for the noise as well.

        Args:
            name: The name of the site, such as "likelihood.scale".

        Returns:
            A log-normal distribution whose logarithm has the mean and variance of the mixture.

        Raises:
            ValueError: If `name` is not a site of the likelihood for which a prior was learned.
        """
        if not name.startswith(OF_LIKELIHOOD):
            raise ValueError(f"site is for the likelihood's unknowns; got {name!r}.")
        locs, scales = self._stored(name)
        variance = scales.square().mean(0) + locs.var(0, correction=0)
        return dist.LogNormal(locs.mean(0), variance.sqrt())

    def apply(self, model: BNN) -> BNN:
        """Return a copy of a model with this prior on its weights and its likelihood's unknowns.

        Args:
            model: A `BNN` with the architecture for which the prior was learned.

        Returns:
            The new `BNN`. Its parameters that are not random are set to their `shared` values and
            frozen. It is in evaluation mode, which is the mode in which `PACOH` ran it.

        Raises:
            TypeError: If `model` is not a `BNN`.
            ValueError: If the model's parameters are not those for which the prior was learned.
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
        """Fit the posterior of a new task under this prior, as Rothfuss et al. (2021) do.

        For each component, `size` networks start at draws from that component and are trained by
        SVGD. The resulting ensembles are pooled with equal weights. SVGD underestimates the
        variance, and more so with few networks.

        Args:
            model: A `BNN` with the architecture for which the prior was learned.
            *data: The new task's data, as `x, y` or one `DataLoader`.
            size: The number of networks for each component, by default 5.
            prior_weight: A factor on the prior's precisions during training, by default 1. A value
                below 1 widens a prior that is too narrow.
            compile: How the training steps run. "auto", the default, compiles them once the run is
                long enough to repay that. True compiles at once, "graph" records the step but never
                compiles it, and False runs every step in Pyro.
            seed: Makes the fit repeatable. None, the default, uses torch's global random state.
            **options: Passed to `Ensemble.fit`, such as `num_steps` (by default 2,000), `epochs`,
                `batch_size`, `learning_rate` (0.01) and `progress`.

        Returns:
            A `Mixture` of one ensemble for each component.

        Raises:
            TypeError: If `model` is not a `BNN`.
            ValueError: If the model's parameters are not those for which the prior was learned.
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
        """Write the prior to a safetensors file, which `load_prior` reads.

        The write is atomic, so an interruption leaves any earlier file intact.

        Args:
            path: The file to write.
        """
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
    """Read a prior from a file that `LearnedPrior.save` wrote.

    Args:
        path: The file to read.

    Returns:
        The `LearnedPrior`.

    Raises:
        FileNotFoundError: If there is no such file.
        ValueError: If the file does not hold a learned prior.

    Examples:
        >>> import torch, pyrobnn
        >>> tasks = [(torch.randn(5, 1), torch.randn(5)) for _ in range(4)]
        >>> pacoh = pyrobnn.meta.PACOH(pyrobnn.BNN(torch.nn.Linear(1, 1)))
        >>> pacoh.fit(tasks, num_steps=3, progress=False).save("prior.safetensors")
        >>> pyrobnn.meta.load_prior("prior.safetensors")
        LearnedPrior(3 components)
    """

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
