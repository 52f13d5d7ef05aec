"""One checked run of a model at one draw, which tells how to run it at all the others."""

import math
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple

import torch
from pyro.poutine.do_messenger import DoMessenger
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pyrobnn.core.calls import Call
from pyrobnn.core.data import flattened
from pyrobnn.core.randomness import forked_random_state, seeded
from pyrobnn.errors import warn
from pyrobnn.posterior.pointwise import RowGroup, row_groups
from pyrobnn.primitives import sites
from pyrobnn.primitives.observations import check_observation
from pyrobnn.primitives.sites import Site
from pyrobnn.target import roles
from pyrobnn.target.enumeration import Summed
from pyrobnn.target.frozen import FrozenModel, only_sites
from pyrobnn.target.runs import AtValues, Sites, fits, run_at
from pyrobnn.target.subsamples import ChosenRows, IndexReaders, plate_axes, whole_shape

# Pyro's reparametrisers keep the randomness of a site under these names.
_AUXILIARY = ("_decentered", "_base", "_haar", "_dct")


@dataclass(frozen=True)
class Training:
    """What the fit knew of its data."""

    observed: tuple[str, ...] | None  # `None` where it did not tell
    row_checksums: Mapping[str, str] = field(default_factory=dict)  # as in `Outline`


class Redraw(NamedTuple):
    """The latent sites that are not taken from the draws."""

    patterns: tuple[str, ...] = ()  # the user's: these come from their prior
    inferred: tuple[str, ...] = ()  # these are drawn given the data
    is_prior: bool = False  # whatever the draws lack comes from the prior
    imputes: bool = False  # so do the missing values that no other site reads


def patterns_of(resample: Any) -> tuple[str, ...]:
    given = [resample] if isinstance(resample, str) else resample or ()
    if not isinstance(given, Collection) or not all(isinstance(item, str) for item in given):
        raise TypeError(f"resample must be a list of site names or patterns; got {resample!r}.")
    return tuple(given)


@dataclass(frozen=True)
class Plan:
    sites: Sites
    outputs: dict[str, Tensor]
    targets: tuple[str, ...]  # the data sites, observed in this call or not
    observed: tuple[str, ...]  # those of them that this call observes
    drawn: tuple[str, ...]  # the latent sites that take their values from the draws
    fresh: tuple[str, ...]  # those that are sampled as the model runs
    summed: Summed  # and those that are enumerated
    samples_afresh: bool  # whether some density depends on a fresh site
    rows: list[RowGroup]
    plates: ChosenRows
    placeholders: dict[str, Tensor]  # a value for a final target, which need not be sampled
    largest_per_draw: int  # elements of the largest tensor that depends on the draw
    largest_shared: int  # and of the largest that a chunk of draws computes only once
    largest_activation: int  # and of the largest that depends on an input
    total_per_draw: int  # the elements of all tensors of the first kind
    total_shared: int  # and of the second

    @property
    def result_size(self) -> int:
        """About how many numbers the predictions of the targets hold, for one draw."""
        found = [self.sites[name] for name in self.targets]
        classes = [getattr(sites.base_distribution(s["fn"]), "param_shape", (1,)) for s in found]
        return sum(
            max(whole_shape(site).numel(), math.prod(shape))
            for site, shape in zip(found, classes, strict=True)
        )

    @property
    def per_row_latents(self) -> list[str]:
        local = (n for n in self.drawn if roles.is_local(self.sites[n], self.sites, self.targets))
        return [name for name in local if not sites.observed_half(name, self.sites)]

    def warn_of_training_rows(self) -> None:
        if per_row := self.per_row_latents:
            warn(
                f"The latent sites {per_row} have one value for each training row, so this "
                "prediction is right for those rows only, in their order. For new rows, pass "
                f"resample={per_row}."
            )

    @property
    def is_plain(self) -> bool:
        """Whether the observations' density is simply their prediction's, at their values."""
        given = [self.sites[name] for name in self.observed]
        is_hidden = (sites.entries(s).mask is not None or sites.indirect(s["fn"]) for s in given)
        return not any(is_hidden) and not any(group.factors for group in self.rows)

    def draws_discrete_sites(self, name: str) -> bool:
        """Whether a prediction of `name` draws the discrete sites, and does not sum them."""
        own = plate_axes(self.sites[name]).keys()
        return any(plate_axes(self.sites[other]).keys() != own for other in self.summed.discrete)

    def choose_site(self, site: str | None) -> str:
        """The site that `predict(site=site)` means."""
        withheld = [name for name in self.targets if name not in self.observed]
        if site is None and len(candidates := withheld or self.targets) == 1:
            return candidates[0]
        if f"{site}{sites.OBSERVED}" in withheld:
            return f"{site}{sites.OBSERVED}"
        listed = (*self.targets, *self.fresh, *self.summed.discrete)
        options = [n for n, s in self.sites.items() if n in listed or sites.is_deterministic(s)]
        if not options:
            raise ValueError("The model has no observed or deterministic site to predict.")
        if site not in options:
            raise ValueError(
                f"Say which site to predict: site= must be one of {options}; got {site!r}. "
                "For latent sites, use sample()."
            )
        return site


def make_plan(
    model: FrozenModel,
    call: Call,
    draw: Mapping[str, Tensor],
    training: Training,
    redraw: Redraw,
    handler: Callable[[], Any],
) -> Plan:
    kept = {n: v for n, v in draw.items() if not any(_matches(n, p) for p in redraw.patterns)}
    is_stale = None if redraw.is_prior else partial(_is_of_other_rows, kept, training)
    first = AtValues(kept, is_stale=is_stale)
    with (
        forked_random_state(),
        torch.no_grad(),
        _warning_of_layers(model),
        _LargestTensors(draw.values(), call.flatten().tensors) as sizes,
        IndexReaders(first) as readers,
    ):
        found, outputs = run_at(model, call, first, handler())
    _settle_subsamples(first, readers.read, call)
    _refuse_random_rows(first, lambda again: run_at(model, call, again, handler()))
    unknown = [n for n in only_sites(kept) if n not in found and not n.endswith(sites.UNOBSERVED)]
    if unknown:
        raise ValueError(
            f"The posterior belongs to another model: this one has no site {sorted(unknown)}."
        )
    given = [name for name, site in found.items() if sites.is_data(site)]
    for name in given:
        check_observation(name, found[name])
    latent = [name for name, site in found.items() if not site["is_observed"]]
    _check_patterns(redraw.patterns, latent)
    drawn = [name for name in latent if name in kept and name not in first.stale]
    fresh = [
        name
        for name in latent
        if name not in drawn
        if name in (*redraw.inferred, *first.stale)
        or sites.observed_half(name, found)
        or any(_matches(name, pattern) for pattern in redraw.patterns)
    ]
    undrawn = [name for name in latent if name not in drawn and name not in fresh]
    last = [name for name, site in found.items() if not sites.is_deterministic(site)][-1:]

    def may_be_summed(name: str) -> bool:
        return bool(found[name]["fn"].has_enumerate_support) and [name] != last

    fixed, summable = roles.of(partial(call, model), found, ())
    if redraw.imputes:  # their distribution at each draw is known, however well they were fitted
        fresh += [name for name in drawn if name in summable.unread]
        drawn = [name for name in drawn if name not in summable.unread]
    if training.observed is None:
        given = [name for name in given if name not in fixed]
        # With nothing else to go by, a single site without draws must be the target.
        withheld = [name for name in undrawn if not may_be_summed(name)]
        withheld = withheld if len(withheld) == 1 and not given else []
    else:
        stems = set(map(sites.target_name, training.observed))
        given, withheld = (
            [n for n in ns if sites.target_name(n) in stems] for ns in (given, undrawn)
        )
    targets = tuple(name for name in found if name in given or name in withheld)
    fresh = [name for name in fresh if name not in targets]
    others = [name for name in latent if name not in drawn and name not in targets]
    discrete = tuple(
        name
        for name in others
        if may_be_summed(name) and not redraw.is_prior and name not in summable.unread
        if name in redraw.inferred or roles.is_local(found[name], found, targets)
    )
    if not redraw.is_prior and (missing := [n for n in others if n not in (*fresh, *discrete)]):
        raise ValueError(
            f"The posterior has no draws of {missing}, which would come from the prior; "
            f"resample={missing} asks for that. If some of these are targets, or discrete sites "
            "that the fit summed out, pass the training data when you make the posterior."
        )
    fresh = [name for name in others if name not in discrete]
    final = next(reversed(found), None)
    return Plan(
        found,
        outputs,
        targets,
        tuple(given),
        tuple(drawn),
        tuple(fresh),
        Summed(discrete, (), roles.nesting(found) if discrete else 0),
        bool(set(fresh) - {*summable.unread, *last}),
        row_groups(found, given),
        first,
        {name: found[name]["value"] for name in withheld if name == final},
        sizes.per_draw,
        sizes.shared,
        sizes.activation,
        sizes.total_per_draw,
        sizes.total_shared,
    )


def _matches(name: str, pattern: str) -> bool:
    return any(fnmatchcase(name, pattern + suffix) for suffix in ("", *_AUXILIARY))


def _check_patterns(patterns: Iterable[str], latent: list[str]) -> None:
    for pattern in patterns:
        if not any(_matches(name, pattern) for name in latent):
            raise ValueError(
                f"The pattern {pattern!r} in resample matches no latent site. It can match: "
                f"{', '.join(latent) or 'nothing'}."
            )


def _is_of_other_rows(
    draw: Mapping[str, Tensor], training: Training, site: Site, earlier: Sites
) -> bool:
    """Whether the draws are of missing values in other rows, or of a site that `do` replaces."""
    name, half = site["name"], sites.observed_half(site["name"], earlier)
    if half is None:
        return bool(site["cond_indep_stack"]) and any(
            name in handler.data for handler in sites.enclosing_handlers(DoMessenger)
        )
    if not half["is_observed"] or not fits(draw[name], whole_shape(site)):
        return True
    known = training.row_checksums.get(name)
    return known is not None and known != roles.row_checksums({**earlier, name: site}).get(name)


def _settle_subsamples(first: AtValues, read: set[str], call: Call) -> None:
    lengths = {size for tensor in call.flatten().tensors for size in tensor.shape}
    for name, blocks in list(first.blocks.items()):
        if name not in read and blocks.shape[1] in lengths:  # the caller has cut the batch
            del first.blocks[name]
    for site in first.sites.values():
        for frame in site["cond_indep_stack"]:
            if not frame.vectorized and frame.name in first.blocks:
                raise ValueError(
                    f"A loop over the plate {frame.name!r} with a subsample_size has other sites "
                    "in every run. Make subsample_size an argument of the model, and pass None "
                    "here; or use the plate in a `with` statement."
                )


def _refuse_random_rows(first: AtValues, run: Callable[[AtValues], Any]) -> None:
    if not first.cut_by_hand:
        return
    values = {name: value for name, value in first.values.items() if name not in first.stale}
    for seed in range(2):
        with seeded(seed), torch.no_grad():
            run(again := AtValues(values))
        for name in first.cut_by_hand:
            if not torch.as_tensor(first.indices[name]).equal(torch.as_tensor(again.indices[name])):
                raise ValueError(
                    f"The model gives the plate {name!r} random rows of its own choice, so "
                    "predictions would not line up with the rows. Let the plate draw them, with "
                    "subsample_size=, or pass them as an argument."
                )


class _LargestTensors(TorchFunctionMode):
    per_draw = shared = activation = total_per_draw = total_shared = 1

    def __init__(self, drawn: Iterable[Tensor], inputs: Iterable[Tensor]) -> None:
        super().__init__()
        self._drawn = weakref.WeakValueDictionary({id(tensor): tensor for tensor in drawn})
        self._inputs = weakref.WeakValueDictionary({id(tensor): tensor for tensor in inputs})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        operands = set(map(id, flattened((*args, *(kwargs or {}).values()))))
        is_drawn = "rand" in func.__name__ or any(key in self._drawn for key in operands)
        is_activation = any(key in self._inputs for key in operands)
        for item in filter(torch.is_tensor, flattened((result,))):
            size = item.numel()
            if is_activation:
                self._inputs[id(item)], self.activation = item, max(self.activation, size)
            if is_drawn:
                self._drawn[id(item)], self.per_draw = item, max(self.per_draw, size)
                self.total_per_draw += size * (id(item) not in operands)
            else:
                self.shared = max(self.shared, size)
                self.total_shared += size * (id(item) not in operands)
        return result


@contextmanager
def _warning_of_layers(model: FrozenModel) -> Iterator[None]:
    """Warn of layers that the snapshot does not cover, that mix rows, or that stay random."""
    known = {id(layer) for module in model.modules for layer in module.modules()}
    strangers: set[str] = set()
    coupling: set[str] = set()
    random: set[str] = set()

    thread = threading.get_ident()

    def note(layer: nn.Module, _: Any) -> None:
        if threading.get_ident() != thread:
            return
        has_state = [*layer.parameters(False), *layer.buffers(False)] or "Dropout" in str(
            type(layer)
        )
        if id(layer) not in known and has_state:
            strangers.add(type(layer).__name__)
        if "BatchNorm" in type(layer).__name__ and getattr(layer, "running_mean", 0) is None:
            coupling.add(type(layer).__name__)
        if isinstance(layer, nn.FractionalMaxPool2d | nn.FractionalMaxPool3d):
            random.add(type(layer).__name__)

    with nn.modules.module.register_module_forward_pre_hook(note):
        yield
    if coupling:
        warn(f"{coupling.pop()} keeps no running statistics, so a prediction depends on its batch.")
    if random:
        warn(
            f"{random.pop()} picks its regions at random even in evaluation mode, which a "
            "prediction takes for doubt about the weights. AdaptiveMaxPool2d and 3d do not."
        )
    if strangers:
        warn(
            f"The model runs layers ({', '.join(sorted(strangers))}) that it holds in no variable "
            "or attribute. The posterior neither saves them nor puts them in evaluation mode."
        )
