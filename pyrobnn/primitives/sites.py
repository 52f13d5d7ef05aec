"""What the library knows about Pyro sites: their kinds, shapes and annotations."""

from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger, block_messengers
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.primitives import masking

Site = Any  # one of Pyro's messages

DATA_PLATE = "data"

# Keys of a site's `infer` dict.
START = "pyrobnn_start"  # set by a model: the value that inference should start from
IS_WEIGHT = "pyrobnn_is_weight"  # of a parameter of a network, to which layer rules can apply
IS_PYRO_SAMPLE = "pyrobnn_is_pyro_sample"  # of such a weight, if no `BayesianNet` holds it
IS_TRAINED = "pyrobnn_is_trained"  # of such a weight, if its `START` is that of a trained network
LAYER_RULE = "pyrobnn_layer_rule"  # set by a guide that samples activations
CENTRE = "pyrobnn_centre"  # set by a posterior: the weight at which to linearise its network
SCORES = "pyrobnn_scores"  # set by a layer of random attention: what its guide is centred on
IS_HEAD = "pyrobnn_is_head"  # set by `BayesianNet` on the output weights of an SNGP
INPUT_AXIS = "pyrobnn_input_axis"  # set by `BayesianNet`: the axis of a weight's inputs
# Set by a guide whose KL is that of another distribution than the one it draws from. It holds
# that distribution and a draw of it; the site itself is a `Delta`.
STAND_IN = "pyrobnn_stand_in"
IS_CORRECTION = "pyrobnn_is_correction"  # of the factor that makes stock losses honour STAND_IN
BACKBONE_PRIOR = "backbone_penalty"  # the name of a factor of a guide that is no entropy
IS_CONDITIONED = "pyrobnn_is_conditioned"  # of a site that `poutine.condition` has observed
IS_READ = "pyrobnn_is_read"  # set by a guide on missing values: whether another site reads them
PLATE_NESTING = "pyrobnn_plate_nesting"  # set by enumeration: batch axes beyond these are its own

# `obs_mask` makes of "y" the site "y_observed", the latent "y_unobserved" and a deterministic "y".
OBSERVED, UNOBSERVED = "_observed", "_unobserved"


def sample_sites(trace: Any) -> Iterator[tuple[str, Site]]:
    for name, site in trace.nodes.items():
        if site["type"] == "sample" and not site_is_subsample(site):
            yield name, site


def is_deterministic(site: Site) -> bool:
    """Whether the site only records a value, as `pyro.deterministic` and reparametrisers do."""
    return site["is_observed"] and isinstance(base_distribution(site["fn"]), dist.Delta)


def is_data(site: Site) -> bool:
    """Whether the site observes data. Factors and deterministic sites only look as if they did."""
    return site["is_observed"] and not isinstance(
        base_distribution(site["fn"]), dist.Delta | dist.Unit
    )


def is_factor(site: Site) -> bool:
    """Whether the site is a `pyro.factor` of the user's."""
    is_unit = isinstance(base_distribution(site["fn"]), dist.Unit)
    return is_unit and not site["infer"].get(IS_CORRECTION)


def observed_half(name: str, found: Mapping[str, Site]) -> Site | None:
    """If `name` holds the missing values of an `obs_mask`, the site that holds the others."""
    half = found.get(name.removesuffix(UNOBSERVED) + OBSERVED)
    return half if name.endswith(UNOBSERVED) and half and half["mask"] is not None else None


def target_name(name: str) -> str:
    """The name that the user gave the site, with or without `obs_mask`."""
    return name.removesuffix(OBSERVED)


def enclosing_handlers(*kinds: type) -> list[Any]:
    """The active handlers of these kinds, from the outermost in."""
    found: list[Any] = []
    with block_messengers(found.append):  # None is false, so this blocks nothing
        return [handler for handler in found if isinstance(handler, kinds)]


def observed(found: Mapping[str, Site]) -> list[Site]:
    return [site for site in found.values() if is_data(site)]


class Surrogate:
    """Marks a likelihood that is not normalised, and predicts with its `base_dist`."""

    base_dist: Any


class Penalised(Surrogate):
    """Marks `base_dist` times a penalty that belongs to training, and to no score."""


class Indirect(Surrogate):
    """Marks observations that tell of a value of `base_dist`, such as its bounds, and are none."""

    def around(self, base_dist: Any) -> Any:
        return type(self)(base_dist)  # type: ignore[call-arg]

    def check(self, value: Tensor, subject: str) -> None:
        """Refuse a `value` that is no such observation."""


def base_distribution(distribution: Any) -> Any:
    """The distribution under any `to_event`, `mask`, weights and `expand`."""
    wrappers = (
        torch.distributions.Independent,
        dist.MaskedDistribution,
        masking.Weighted,
        Surrogate,
        dist.torch_distribution.ExpandedDistribution,
    )
    while isinstance(distribution, wrappers):
        distribution = distribution.base_dist
    return distribution


def indirect(distribution: Any) -> Indirect | None:
    while not isinstance(distribution, Indirect):
        if distribution is base_distribution(distribution):
            return None
        distribution = distribution.base_dist
    return distribution


def plain_shape(site: Site) -> torch.Size:
    """The shape of the site's distribution, without any axes that enumerate other sites."""
    batch = site["fn"].batch_shape
    if len(batch) > site["infer"].get(PLATE_NESTING, len(batch)):
        plates = (-frame.dim for frame in site["cond_indep_stack"] if frame.vectorized)
        batch = batch[len(batch) - max(plates, default=0) :]
    return torch.Size(batch + site["fn"].event_shape)


def batch_depth(site: Site) -> int:
    """The number of axes of the site's log density."""
    return max(len(site["fn"].batch_shape), site["value"].dim() - int(site["fn"].event_dim))


def plate_frame(site: Site, plate: str) -> Any:
    return next((frame for frame in site["cond_indep_stack"] if frame.name == plate), None)


def plate_factor(site: Site, plate: str) -> float:
    """The factor by which the plate scales its subsample up."""
    frame = plate_frame(site, plate)
    return (frame.full_size or frame.size) / frame.size if frame else 1.0


def weighted_sum(site: Site, terms: Tensor) -> Tensor:
    """The sum of `terms` under the site's scale and mask."""
    return dist.util.scale_and_mask(terms, site["scale"], site["mask"]).sum()


def entries(site: Site) -> masking.Entries:
    return masking.entries(site["fn"], site["value"], site["mask"])


def log_terms(site: Site, is_weighted: bool = True) -> Tensor:
    """The masked log density, in the site's batch shape.

    Without `is_weighted` it has no scale, no weights and no penalty: it is a score.
    """
    found = entries(site)
    if not is_weighted:
        if isinstance(found.distribution, Penalised):
            found = found._replace(distribution=found.distribution.base_dist)
        return found.summed(found.log_prob())
    terms = found.log_prob() if found.weights is None else found.weights * found.log_prob()
    scaled: Tensor = dist.util.scale_and_mask(found.summed(terms), site["scale"])
    return scaled


def log_density(site: Site) -> Tensor:
    return log_terms(site).sum()


def stand_in_correction(prior: Any, value: Tensor, stand_in: Any, draw: Tensor) -> Tensor:
    """What turns -log p(value), which a stock loss adds for a `Delta`, into the stand-in's KL."""
    try:
        divergence = torch.distributions.kl_divergence(stand_in, prior)
    except NotImplementedError:
        divergence = stand_in.log_prob(draw) - prior.log_prob(draw)
    correction: Tensor = divergence + prior.log_prob(value)
    return correction


def correct_for_stand_in(site: Site) -> None:
    unit = dist.Unit(-stand_in_correction(site["fn"], site["value"], *site["infer"][STAND_IN]))
    infer: Any = {"is_auxiliary": True, IS_CORRECTION: True}
    pyro.sample(f"{site['name']}_kl", unit, obs=unit.sample(), infer=infer)


# Whether the guide is run by one of the library's losses, which read the keys above.
in_own_loss: ContextVar[bool] = ContextVar("in_own_loss", default=False)


class _LastSample(Messenger):
    site: Site

    def _pyro_post_sample(self, msg: Site) -> None:
        self.site = msg


def sample_global(
    name: str, distribution: Any, infer: Mapping[str, Any] | None = None
) -> tuple[Tensor, Site]:
    """Sample a variable that all rows share, and return it with its finished site.

    A parallel `Predictive` supplies draws without the axes of the enclosing plates; they are put
    back, so that the draws of every site line up.
    """
    try:
        with _LastSample() as last:
            value = pyro.sample(name, distribution, infer=dict(infer or {}))
    except RuntimeError as error:
        if "Multiple sample sites" in str(error):
            error.args = (
                f"{error}. Give each network its own name=; to apply one twice, use g = f.draw().",
            )
        raise
    site, event_shape = last.site, distribution.event_shape
    if plate_frame(site, DATA_PLATE):
        raise ValueError(
            f"Site {name!r} is inside the plate {DATA_PLATE!r}, which would give every row "
            "weights of its own. Call the network before you enter the plate, or draw it there "
            "with g = f.draw() and call g inside."
        )
    if value.shape[max(value.dim() - len(event_shape), 0) :] != event_shape:
        raise ValueError(
            f"Site {name!r} has shape {tuple(event_shape)}, but was given a value of shape "
            f"{tuple(value.shape)}."
        )
    in_plates = site["fn"].batch_shape + event_shape
    if len(in_plates) > value.dim() and in_plates.numel() == value.numel():
        value = value.reshape(in_plates)
    return value, site


def draw_shape(value: Tensor, event_dim: int) -> torch.Size:
    """The axes of `value` that count draws, less the last if it only makes room for rows."""
    batch = value.shape[: value.dim() - event_dim]
    return batch[:-1] if len(batch) > 1 and batch[-1] == 1 else batch


# Set for a posterior whose file is from before `BNN` knew of channels first and final softmaxes.
output_as_is: ContextVar[bool] = ContextVar("output_as_is", default=False)
_outputs: ContextVar[dict[str, Tensor] | None] = ContextVar("outputs", default=None)


def recorded_outputs() -> Any:
    """A context that gathers the networks' outputs in a dict.

    They are not `pyro.deterministic` sites, which `az.from_pyro` would take for observations.
    """
    return checks.assigned(_outputs, {})


def record_output(name: str, value: Any) -> None:
    outputs = _outputs.get()
    if outputs is not None and isinstance(value, Tensor):
        outputs[name] = value
