"""The guide of SNGP (Liu et al. 2020) and heteroscedastic SNGP (Fortuin et al. 2022).

Training finds the mode β of the head. One pass over the data then gives output c the Gaussian
N(β_c, (prior precision + Σ_n w_nc φ_n φ_nᵀ)⁻¹), where φ are the head's inputs and w is the
likelihood's curvature. For a Gaussian likelihood that is the exact posterior given the features.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal

import pyro
import torch
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.calls import Call, Model
from pyrobnn.core.randomness import forked_random_state
from pyrobnn.core.threads import exclusive
from pyrobnn.curvature.heads import head_precisions
from pyrobnn.curvature.taps import refuse_views
from pyrobnn.distributions.covariances import inverse_of
from pyrobnn.engine.reachable import reachable_modules
from pyrobnn.errors import warn
from pyrobnn.guides.dropout import PointPart
from pyrobnn.guides.factorised import FactorisedGuide, Part, Read, add_to_loss, parallel_draws
from pyrobnn.models.sngp import SNGP
from pyrobnn.posterior import Posterior
from pyrobnn.posterior.methods.from_guides import are_rows_held_out
from pyrobnn.posterior.methods.layer_sources import RowDraws
from pyrobnn.posterior.sources import Parametric
from pyrobnn.primitives import sites
from pyrobnn.target.initial_values import Start
from pyrobnn.target.loaders import holds_loader, sampling_bias
from pyrobnn.target.minibatch import Rows, check_declared_rows
from pyrobnn.target.structure import Structure, inspect_model, prepare

_ROWS_AT_ONCE = 256
_REGRESSOR_SCALE, _CLASSIFIER_SCALE, _SINGLE_INPUT_SCALE = 0.1, 0.3, 0.5
_NOISE_HEAD_SCALE, _LOADINGS_SCALE = 0.05, 0.005


class AutoHetSNGP(FactorisedGuide):
    """The guide of a `models.SNGP`, which is a Laplace approximation of its output layer.

    Training finds the mode of the output layer, or head. `posterior` then computes its covariance
    in one pass over the training data (Liu et al. 2020; Fortuin et al. 2022). Other latent sites
    get independent Gaussians.

    Args:
        model: The model to fit, usually a `BNN` of a `models.SNGP`. In a `PyroModule` without an
            `SNGP`, the head is the last dense layer with random weights.
        covariance: `"per_output"` (the default) keeps a matrix for each output, and weights each
            row by the curvature of the likelihood. `"shared"` keeps one matrix for all outputs, and
            ignores that curvature. None keeps only the mode.
        backbone_scale: The standard deviation of a zero-mean Gaussian prior on the weight matrices
            and filters that the `SNGP` learns, which limits their overfitting. `"auto"` (the
            default) chooses one for each layer, and a number sets it for all. None means no prior,
            which suits an optimiser that has its own weight decay.
        init_loc_fn: A function from a site of the model to its starting value, such as Pyro's
            `init_to_median`. With None, weights start at the network's present values, and other
            sites at a value that is typical of their prior.
        create_plates: A function of the model's arguments that returns its `pyro.plate`s. The guide
            needs it if the model subsamples a plate with latent sites by indices that you pass in.
            With None, the guide builds the plates itself.

    Raises:
        ValueError: If an argument is out of range, or the likelihood is `Augmented`. The first run
            raises it if the model has no random head.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.randn(20, 3), torch.randn(20)
        >>> backbone = pyrobnn.models.MLP(3, [8], None)
        >>> model = pyrobnn.BNN(pyrobnn.models.SNGP(backbone, 8, 1, num_random_features=16))
        >>> guide = pyrobnn.guides.AutoHetSNGP(model)
        >>> history = pyrobnn.SVI(model, guide).fit(x, y, num_steps=3, progress=False)
        >>> guide.posterior(x, y).stddev["head.weight"].shape
        torch.Size([1, 16])
    """

    backbone_scale: Any = None  # of a guide that was pickled before it had one

    def __init__(
        self,
        model: Model,
        covariance: Literal["per_output", "shared"] | None = "per_output",
        *,
        backbone_scale: float | Literal["auto"] | None = "auto",
        init_loc_fn: Start | None = None,
        create_plates: Callable[..., Any] | None = None,
    ) -> None:
        refuse_views(model, "AutoHetSNGP")
        super().__init__(model, None, init_loc_fn, create_plates)
        self.covariance = checks.one_of("covariance", covariance, ("per_output", "shared", None))
        is_named = backbone_scale in ("auto", None)
        self.backbone_scale = (
            backbone_scale if is_named else checks.positive("backbone_scale", backbone_scale)
        )
        self._heads: dict[str, _HeadPart] = {}

    def initialise(self, structure: Structure) -> None:
        super().initialise(structure)
        targets = structure.observed.values()
        self._learns_noise = not all(site["fn"].support.is_discrete for site in targets)

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        values = super().forward(*args, **kwargs)
        if self.backbone_scale is not None and (terms := [*self._penalties()]):
            add_to_loss(sites.BACKBONE_PRIOR, torch.stack(terms).sum())
        return values

    def _penalties(self) -> Iterator[Tensor]:
        """Minus the log prior of each matrix or filter that an `SNGP` learns."""
        whole = self if self.master is None else self.master()
        modules = (m for root in reachable_modules(whole.model).values() for m in root.modules())
        for network in (module for module in modules if isinstance(module, SNGP)):
            for name, weight in network.named_parameters():
                if weight.requires_grad and weight.dim() > 1 and name != "noise.matrix":
                    scale = self.backbone_scale
                    if scale == "auto":
                        scale = _usual_scale(name, weight, self._learns_noise)
                    yield (weight / scale).square().sum() / 2

    def make_parts(self) -> list[Part]:
        self._heads = {
            name: _HeadPart(site)
            for name, site in self._latents.items()
            if site["infer"].get(sites.IS_HEAD)
        }
        if not self._heads:
            raise ValueError(
                "AutoHetSNGP needs a model whose network is a models.SNGP, with its head among "
                "the random parameters, or a PyroModule with a random nn.Linear; "
                f"the latent sites are {list(self._latents)}."
            )
        return list(self._heads.values())

    @exclusive
    def posterior(self, *data: Any, **kwargs: Any) -> Posterior:
        """Compute the covariance of the head from the training data, and return the posterior.

        The result is a snapshot. After further training, call this again with the data.

        Args:
            *data: All the training data, targets included: the model's arguments, or one
                `DataLoader`. They may be left out if `covariance` is None, or if the head has not
                changed since the last call.
            **kwargs: The model's keyword arguments.

        Returns:
            A `Posterior`, which predicts and can be saved.

        Raises:
            ValueError: If the data or their targets are needed and missing, or if the prior of the
                head is not Gaussian. With `covariance="shared"`, also if the outputs have different
                priors.
        """
        if holds_loader(data):
            self.require_fitted()
            if bias := sampling_bias(data[0]):
                warn(bias)
            self._fit_covariance(Call.of_batch(self.model, batch, kwargs) for batch in data[0])
            return super().posterior()
        return super().posterior(*data, **kwargs)

    def see_training_data(self, call: Call) -> None:
        if not are_rows_held_out():
            self._fit_covariance([call])

    def _fit_covariance(self, calls: Iterable[Call]) -> None:
        if self.covariance is None:
            return
        whole = self if self.master is None else self.master()
        with forked_random_state(), torch.inference_mode(False):
            precisions = head_precisions(
                whole.model,
                self._chunks(whole.model, calls),
                whole.median(),
                list(self._heads),
                shared=self.covariance == "shared",
            )
        for name, head in self._heads.items():
            loc = self.stored_parameter(f"loc.{name}")
            head.laplace = RowDraws(name, loc, inverse_of(precisions[name]).to(loc))

    def _chunks(self, model: Model, calls: Iterable[Call]) -> Iterator[Call]:
        total, frame = 0, None
        for call in calls:
            rows = Rows(prepare(model, call))
            frame = frame or inspect_model(model, rows.take(slice(2))).frame(sites.DATA_PLATE)
            total, size = total + rows.count, _ROWS_AT_ONCE if frame else rows.count
            for start in range(0, rows.count, size):
                yield rows.take(slice(start, start + size))
        if frame:
            check_declared_rows(frame, total)

    def draw_source(self) -> Parametric:
        self.require_fitted()
        is_current = all(head.is_current(self.stored_parameter) for head in self._heads.values())
        if self.covariance and not is_current and not are_rows_held_out():
            raise ValueError(
                "AutoHetSNGP gets its covariance from a pass over the training data, after "
                "training: call guide.posterior(x, y)."
            )
        return super().draw_source()


def _usual_scale(name: str, weight: Tensor, learns_noise: bool) -> float:
    """A layer with few inputs needs larger weights.

    Where the noise is learned, it shrinks with every row that the backbone memorises, and makes
    the next one pay better; that takes a tighter prior than classes do. Loadings are linear in the
    features, so noise that rested on them would vanish wherever they cross zero.
    """
    if name.startswith("noise.") and learns_noise:
        return _LOADINGS_SCALE if name.startswith("noise.loadings") else _NOISE_HEAD_SCALE
    least = _REGRESSOR_SCALE if learns_noise else _CLASSIFIER_SCALE
    return max(least, _SINGLE_INPUT_SCALE / math.sqrt(weight[0].numel()))


class _HeadPart(PointPart):
    laplace: RowDraws | None = None

    def is_current(self, read: Read) -> bool:
        return self.laplace is not None and self.laplace.loc.equal(read(f"loc.{self.names[0]}"))

    def sample(self, read: Read, earlier: Mapping[str, Tensor]) -> Iterator[Tensor]:
        # Outside training, as in Pyro's `Predictive`, the guide draws from its covariance.
        if torch.is_grad_enabled() or self.laplace is None or not self.is_current(read):
            yield from super().sample(read, earlier)
        else:
            distribution = self.laplace.distribution(self.names[0], earlier)
            yield pyro.sample(self.names[0], distribution.expand(parallel_draws()))

    def source(self, read: Read) -> Any:
        return self.laplace if self.is_current(read) else super().source(read)
