"""A model's negative log density as a function of one flat, unconstrained vector."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import pyro
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyrobnn import checks, data, sites
from pyrobnn.calls import Call, Model
from pyrobnn.distributions.log_uniform import LogUniform
from pyrobnn.engine.batching import Mapper
from pyrobnn.engine.frozen import FrozenModel, ModelState
from pyrobnn.engine.minibatch import Rows, ScaleData, check_declared_rows
from pyrobnn.engine.structure import declared_targets, inspect_model, prepare
from pyrobnn.sites import Site


@dataclass(frozen=True)
class Batching:
    size: int
    args: Sequence[str | int] | None = None
    plate: str = sites.DATA_PLATE


class _LogDensities(Messenger):
    def __init__(self, values: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._values = values
        self.terms: dict[str, Tensor] = {}

    def _pyro_sample(self, msg: Site) -> None:
        if msg["value"] is None and not site_is_subsample(msg):
            if msg["name"] not in self._values:
                raise ValueError(
                    f"The site {msg['name']!r} appears in some runs of the model only; a sampler "
                    "needs the same latent sites every time."
                )
            msg["value"] = self._values[msg["name"]]

    def _pyro_post_sample(self, msg: Site) -> None:
        if not site_is_subsample(msg) and msg["mask"] is not False:
            self.terms[msg["name"]] = sites.log_density(msg)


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
    ) -> None:
        self.call = prepare(model, call).map(_detached)
        self.rows = Rows(self.call, batching.args) if batching else None
        if batching and self.rows and batching.size < self.rows.count:
            self.structure = self.rows.inspect(model, batching.size, batching.plate)
            check_declared_rows(self.structure.frame(batching.plate), self.rows.count)
            self._check_rest_of_data(model, self.rows, batching)
            self.batching: Batching | None = batching
        else:
            self.structure = inspect_model(model, self.call)
            self.batching = None
        if missing := set(declared_targets(model)) - set(self.structure.observed):
            raise ValueError(f"{method} was given no observations for {sorted(missing)}.")
        self.structure.require_continuous(method)
        for name, site in self.structure.latents.items():
            if isinstance(sites.base_distribution(site["fn"]), LogUniform):
                raise ValueError(
                    f"{method} cannot use the log-uniform prior of {name!r}: the posterior has "
                    "infinite mass at zero. Use priors.Horseshoe, or AutoVariationalDropout."
                )
        self.layout = self.structure.layout()
        self.frozen = FrozenModel(
            model, state or ModelState.capture(model, self.structure.param_names)
        )
        self.device = next(iter(self.structure.starts().values())).device
        self.roots = [model, *self.call.flatten().objects]
        self._mapper = Mapper()

    def _check_rest_of_data(self, model: Model, rows: Rows, batching: Batching) -> None:
        for name, site in self.structure.latents.items():
            if sites.plate_frame(site, batching.plate):
                raise ValueError(
                    f"The latent site {name!r} has one value per row, so this model cannot be "
                    "sampled in minibatches. Leave batch_size out."
                )
        step = max(batching.size, 1024)
        for start in range(0, rows.count, step):
            try:
                inspect_model(model, rows.take(slice(start, start + step)))
            except ValueError as error:
                raise ValueError(f"In the rows from {start} on: {error}") from error

    @property
    def is_noisy(self) -> bool:
        """Whether gradients are estimated from batches, the kernel's or the model's own."""
        structure = self.structure
        return bool(self.batching) or any(map(structure.draws_own_subsample, structure.subsamples))

    @property
    def example_call(self) -> Call:
        return (
            self.rows.take(slice(self.batching.size)) if self.rows and self.batching else self.call
        )

    def site_terms(self, position: Tensor, batch: Tensor | None = None) -> dict[str, Tensor]:
        """Each site's log density at one position, its Jacobian included."""
        free = self.layout.split(position)
        values = self.layout.constrain(free)
        call, scale = self.call, nullcontext()
        if self.rows and self.batching and batch is not None:
            call = self.rows.take(batch)
            scale = ScaleData(self.batching.plate, self.rows.count / len(batch))
        with (
            poutine.block(),
            checks.skipped(),
            pyro.validation_enabled(False),
            _LogDensities(values) as densities,
            scale,
        ):
            call(self.frozen)
        terms = densities.terms
        if absent := values.keys() - terms.keys():
            raise ValueError(f"The sites {sorted(absent)} appear in some runs of the model only.")
        for name, bijection in self.layout.bijections.items():
            terms[name] = (
                terms[name] + bijection.log_abs_det_jacobian(free[name], values[name]).sum()
            )
        return terms

    def value_and_gradient(
        self, positions: Tensor, batches: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """U and its gradient for each chain; `batches` holds each chain's row numbers."""

        def potential(arguments: tuple[Tensor, ...]) -> Tensor:
            first, *rest = self.site_terms(*arguments).values()
            return -sum(rest, first)

        with torch.enable_grad():
            positions = positions.detach().requires_grad_()
            value = self._mapper(
                potential, (positions,) if batches is None else (positions, batches)
            )
            (gradient,) = torch.autograd.grad(value.sum(), positions)
        return value.detach().to(positions.dtype), gradient

    def draw_batches(
        self, shape: tuple[int, ...], generator: torch.Generator | None = None
    ) -> tuple[Tensor, ...]:
        """Row numbers, drawn with replacement, for `value_and_gradient`; none without batches."""
        if self.rows is None or self.batching is None:
            return ()
        size = (*shape, self.batching.size)
        return (torch.randint(self.rows.count, size, generator=generator, device=self.device),)

    def blame(self, positions: Tensor, batches: Tensor | None = None) -> tuple[str, str]:
        """The first site at which some chain is non-finite, and what is non-finite there."""
        if name := self.layout.first_non_finite(positions):
            return name, "value"
        for chain, position in enumerate(positions):
            terms = self.site_terms(position, None if batches is None else batches[chain])
            for name, term in terms.items():
                if not term.isfinite():
                    return name, "log density"
        _, gradients = self.value_and_gradient(positions, batches)
        largest = {
            n: g.abs().nan_to_num(math.inf).max() for n, g in self.layout.split(gradients).items()
        }
        return max(largest, key=lambda name: float(largest[name])), "gradient"


def _detached(value: object, name: str) -> object:
    return data.map_arrays(lambda tensor, _: tensor.detach(), value, name)
