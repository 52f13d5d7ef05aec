"""A model's negative log density as a function of one flat, unconstrained vector."""

import copy
import math
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from pyro.distributions.util import sum_rightmost
from pyro.poutine.condition_messenger import ConditionMessenger
from pyro.poutine.do_messenger import DoMessenger
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyrobnn.core import checks, data
from pyrobnn.core.calls import Call, Model, declared_targets
from pyrobnn.core.randomness import forked_random_state
from pyrobnn.distributions.log_uniform import LogUniform
from pyrobnn.engine.batching import Mapper, select
from pyrobnn.engine.program import CompileMode, Program
from pyrobnn.errors import warn
from pyrobnn.primitives import sites
from pyrobnn.primitives.sites import Site
from pyrobnn.target.enumeration import Enumerate
from pyrobnn.target.feed import ArrayFeed, Batch, Feed, LoaderFeed
from pyrobnn.target.frozen import FrozenModel, ModelState
from pyrobnn.target.loaders import holds_loader
from pyrobnn.target.minibatch import Rows, ScaleData, check_declared_rows
from pyrobnn.target.runs import isolated
from pyrobnn.target.structure import data_format, inspect_model, prepare
from pyrobnn.target.trial_runs import check_data, check_enumeration

Values = Mapping[str, Tensor]  # unconstrained, by site


@dataclass(frozen=True)
class Batching:
    size: int | None  # `None` takes whole arrays, or the batches of a DataLoader
    args: Sequence[str | int] | None = None
    plate: str = sites.DATA_PLATE
    even_if_whole: bool = False  # index the rows although a batch is as large as the data

    def check(self, data: Sequence[Any]) -> None:
        if self.size is not None and checks.count("batch_size", self.size) and holds_loader(data):
            raise ValueError("A DataLoader makes its own batches; leave batch_size out.")

    def always(self, size: int = sys.maxsize) -> "Batching":
        """Batches even where none were asked for: of `size`, which is by default every row."""
        return replace(self, size=self.size or size, even_if_whole=True)


class _FixedSites(Messenger):
    def __init__(self, values: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._values = values
        self.sites: dict[str, Site] = {}

    def _pyro_sample(self, msg: Site) -> None:
        if msg["value"] is None and not site_is_subsample(msg):
            if msg["name"] not in self._values:
                raise ValueError(
                    f"The site {msg['name']!r} appears in some runs of the model only; a sampler "
                    "needs the same latent sites every time."
                )
            msg["value"] = self._values[msg["name"]]

    def _pyro_post_sample(self, msg: Site) -> None:
        if not site_is_subsample(msg):
            self.sites[msg["name"]] = msg


class Potential:
    """U(z) = -log p(data, constrain(z)) - log |Jacobian|, or its estimate from a batch.

    The model is held in evaluation mode, with the parameters of `state` or its present ones.
    """

    def __init__(
        self,
        model: Model,
        call: Call,
        method: str,
        batching: Batching | None,
        state: ModelState | None = None,
        *,
        needs_latents: bool = True,
    ) -> None:
        self.feed: Feed | None = None
        self.plate = batching.plate if batching else sites.DATA_PLATE
        if batching and holds_loader(call.args):
            self.feed = LoaderFeed(model, call.args[0], call.kwargs)
            self.call = self.feed.rows.call
        else:
            tensor_format = data_format(model, call)
            self.call = prepare(model, call, tensor_format).map(_detached)
            if batching and batching.size:
                rows = Rows(self.call, batching.args)
                if batching.size < rows.count or batching.even_if_whole:
                    size = min(batching.size, rows.count)
                    self.feed = ArrayFeed(rows, size, tensor_format.device)
        if self.feed:
            self.structure = self.feed.rows.inspect(model, self.feed.size, self.plate)
            check_declared_rows(self.structure.frame(self.plate), self.feed.count)
            self._check_rest_of_data(model, self.feed)
        else:
            self.structure = inspect_model(model, self.call)
        if missing := set(declared_targets(model)) - set(self.structure.observed):
            raise ValueError(f"{method} was given no observations for {sorted(missing)}.")
        if needs_latents or self.structure.latents or self.structure.attention:
            self.structure.require_continuous(method)
        for name, site in self.structure.latents.items():
            if isinstance(sites.base_distribution(site["fn"]), LogUniform):
                raise ValueError(
                    f"{method} cannot use the log-uniform prior of {name!r}: the posterior has "
                    "infinite mass at zero. Use priors.Horseshoe, or AutoVariationalDropout."
                )
        check_enumeration(model, self.example_call, self.structure.summed)
        if sites.enclosing_handlers(ConditionMessenger, DoMessenger):
            warn(
                f"{method} ignores a poutine.condition or poutine.do around its call. Wrap the "
                "model instead, as in poutine.condition(model, values)."
            )
        self.layout = self._all_sites = self.structure.layout()
        self.held: Values = {}  # for each chain, the sites that `layout` leaves out
        self.frozen = FrozenModel(
            model, state or ModelState.capture(model, self.structure.param_names)
        )
        tensors = [*self.structure.starts().values(), *self.frozen.tensors.values()]
        self.device = tensors[0].device if tensors else torch.get_default_device()
        self.roots = [model, *self.call.flatten().objects]
        self._mapper: Callable[[Any, Any], Any] = Mapper()

    def _check_rest_of_data(self, model: Model, batches: Feed) -> None:
        self.structure.require_local_sums(self.plate)
        for name, site in self.structure.latents.items():
            if sites.plate_frame(site, self.plate):
                raise ValueError(
                    f"The latent site {name!r} has one value per row, so this model's rows cannot "
                    "be taken in minibatches or resampled. Leave batch_size out."
                )
        start = 0
        for batch in batches.one_pass():
            try:
                call = batches.call(batch)
                check_data(model, call)
                inspect_model(model, call)
            except ValueError as error:
                raise ValueError(f"In the rows from {start} on: {error}") from error
            start += len(batch[0])

    def holding(self, names: Collection[str], positions: Tensor) -> "Potential":
        """U as a function of the other sites. Change the values in its `held` in place."""
        rest, layout = copy.copy(self), self.layout
        moving = [name for name in layout.shapes if name not in names]
        rest.layout = layout.only(moving)
        rest.held = {n: v.clone() for n, v in layout.split(positions).items() if n in names}
        return rest

    @cached_property
    def is_random(self) -> bool:
        """Whether the model draws random numbers outside its sample sites."""
        structure = self.structure
        if any(map(structure.draws_own_subsample, structure.subsamples)):
            return True
        start = self._all_sites.unconstrain(structure.starts())
        with forked_random_state(), torch.no_grad(), suppress(torch.linalg.LinAlgError):
            batch = next(self.feed.one_pass()) if self.feed else ()
            batch = tuple(part[:64] for part in batch)
            # A layer that starts at zero hides whatever comes before it.
            for free in (start, {n: v + 0.1 * torch.randn_like(v) for n, v in start.items()}):
                first, second = (self.value_at(free, batch) for _ in range(2))
                if not torch.allclose(first, second, 1e-6, 1e-6, equal_nan=True):
                    return True
        return False

    @property
    def is_noisy(self) -> bool:
        """Whether gradients are estimates: from batches, or from a model that is random."""
        return self.feed is not None or self.is_random

    @property
    def example_call(self) -> Call:
        return self.feed.rows.take(slice(self.feed.size)) if self.feed else self.call

    def site_terms(
        self, free: Values, batch: Batch, model: Model | None = None
    ) -> dict[str, Tensor]:
        """Each site's log density at one point, its Jacobian included; `model` is a variant."""
        values = self._all_sites.constrain(free)
        call, scale = self.call, None
        if self.feed:
            call = self.feed.call(batch)
            scale = ScaleData(self.plate, self.feed.count / len(batch[0]))
        run, enumeration = _FixedSites(values), Enumerate(self.structure.summed)
        with isolated(run, scale, enumeration):
            call(model or self.frozen)
            if absent := values.keys() - run.sites.keys():
                raise ValueError(
                    f"The sites {sorted(absent)} appear in some runs of the model only."
                )
            left_out = {*enumeration.variables, *enumeration.summed.unread}
            found = {name: site for name, site in run.sites.items() if name not in left_out}
            readers = {n: site for n, site in found.items() if enumeration.is_read_by(site)}
            terms = {n: sites.log_density(s) for n, s in found.items() if n not in readers}
            terms |= enumeration.log_densities(readers)
        for name in values:
            term = self._change_of_variables(name, free[name], values[name], run.sites)
            if term is not None:
                terms[name] = terms.get(name, 0) + term
        return terms

    def _change_of_variables(
        self, name: str, free: Tensor, value: Tensor, found: Mapping[str, Site]
    ) -> Tensor | None:
        bijection, half = self._all_sites.bijections.get(name), sites.observed_half(name, found)
        jacobian = bijection and bijection.log_abs_det_jacobian(free, value)
        if half is None:
            return None if jacobian is None else jacobian.sum()
        # Where `obs_mask` has an observation its latent is idle. Flat, it would drift for ever.
        batch_dims = value.dim() - found[name]["fn"].event_dim
        idle, used = (
            sum_rightmost(terms, terms.dim() - batch_dims)
            for terms in (-free.square() / 2, 0 * free if jacobian is None else jacobian)
        )
        return torch.where(half["mask"], idle, used).sum()

    def value_at(self, free: Values, batch: Batch = ()) -> Tensor:
        """U at one point: estimated from `batch` or, without one, from all the data."""
        if self.feed and not batch:
            count = self.feed.count
            first, *rest = (
                len(b[0]) / count * self.value_at(free, b) for b in self.feed.one_pass()
            )
            return sum(rest, first)
        first, *rest = self.site_terms(free, batch).values()
        return -sum(rest, first)

    def value(self, positions: Tensor, *batches: Tensor) -> Tensor:
        """U for each chain. Several positions in a row may belong to one chain."""

        def at_point(arguments: Any) -> Tensor:
            position, held, batch = arguments
            return self.value_at({**self.layout.split(position), **held}, batch)

        held = {n: v.repeat_interleave(len(positions) // len(v), 0) for n, v in self.held.items()}
        value: Tensor = self._mapper(at_point, (positions, held, batches))
        return value.to(positions.dtype)

    def value_and_gradient(self, positions: Tensor, *batches: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            positions = positions.detach().requires_grad_()
            value = self.value(positions, *batches)
            (gradient,) = torch.autograd.grad(value.sum(), positions)
        return value.detach(), gradient

    def program(self, name: str | None, compile: CompileMode, *roots: Any) -> Program:
        """For functions of this potential that also read `roots`."""
        tolerating = self.tolerating_failures
        return Program(
            name, [*self.roots, *roots], compile, blocks_handlers=True, tolerating=tolerating
        )

    @contextmanager
    def tolerating_failures(self) -> Iterator[None]:
        """A chain at which a factorisation fails gets NaN, as it does in a recorded graph."""
        mapper, self._mapper = self._mapper, _each_or_nan
        try:
            yield
        finally:
            self._mapper = mapper

    def draw_batches(
        self, shape: tuple[int, ...], generator: torch.Generator | None = None
    ) -> Batch:
        """The arguments that follow the positions in `value`; none without batches."""
        return self.feed.draw(shape, generator) if self.feed else ()

    def blame(self, positions: Tensor, *batches: Tensor) -> tuple[str, str]:
        """The first site at which some chain is non-finite, and what is non-finite there."""
        if name := self.layout.first_non_finite(positions):
            return name, "value"
        points = {**self.layout.split(positions), **self.held}, batches
        for chain in range(len(positions)):
            for name, term in self.site_terms(*select(points, chain)).items():
                if not term.isfinite():
                    return name, "log density"
        _, gradients = self.value_and_gradient(positions, *batches)
        largest = {
            n: g.abs().nan_to_num(math.inf).max() for n, g in self.layout.split(gradients).items()
        }
        return max(largest, key=lambda name: float(largest[name])), "gradient"


def _each_or_nan(function: Callable[[Any], Tensor], points: Any) -> Tensor:
    values = []
    for index, position in enumerate(points[0]):
        try:
            values.append(function(select(points, index)))
        except torch.linalg.LinAlgError:
            values.append(position.sum() * math.nan)
    return torch.stack(values)


def _detached(value: object, name: str) -> object:
    return data.map_arrays(lambda tensor, _: tensor.detach(), value, name)
