"""Global inducing points (Ober and Aitchison 2021).

Learned pseudo inputs pass through the network as its weights are drawn, layer by layer. Each unit
draws from a Gaussian N(m, diag(s²)), conditioned on pseudo targets for its pre-activations at the
inputs that have reached it. The targets are those of the network of means m, plus learned offsets,
so a layer makes up for the noise of the layers below it. The density of a draw is known exactly,
and the loss is a true bound on the evidence.
"""

import math
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyrobnn import checks, data, sites
from pyrobnn.calls import Call, Model
from pyrobnn.distributions.regression import draw_all_units, draw_each_unit
from pyrobnn.engine.batching import Mapper
from pyrobnn.engine.initial_values import Start
from pyrobnn.engine.minibatch import Rows
from pyrobnn.engine.structure import Structure
from pyrobnn.errors import warn
from pyrobnn.guides.factorised import (
    FactorisedGuide,
    Part,
    Read,
    add_to_loss,
    is_free,
    parallel_draws,
)
from pyrobnn.guides.pseudo_pass import PseudoPass
from pyrobnn.layer_rules import Layer
from pyrobnn.guides.dropout import PointPart
from pyrobnn.posterior.sources import Product, Source, StoredDraws
from pyrobnn.randomness import spawn_generator
from pyrobnn.sites import Site

def K(name, default):
    return float(os.environ.get(name, default))

_POINTS, _IMAGES = 64, 32
_MOST_OPERATIONS = 3e7  # of a layer's draw, up to which each unit has precisions of its own
_DRAWS_AT_ONCE = 64
_JITTER = 0.02  # of an input's range


class AutoGlobalInducing(FactorisedGuide):
    """DOC"""

    def __init__(
        self,
        model: Model,
        num_inducing: int | None = None,
        *,
        init_scale: float | None = None,
        init_loc_fn: Start | None = None,
        create_plates: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(model, init_scale, init_loc_fn, create_plates)
        self._count = None if num_inducing is None else checks.count("num_inducing", num_inducing)

    def initialise(self, structure: Structure) -> None:
        starts = {name: site["value"] for name, site in self._latents.items()}
        call, matrices = structure.call, list(self.matrices())
        is_dense = all(starts[name].dim() == 2 for name in matrices)
        count = self._count or (_POINTS if is_dense else _IMAGES)
        try:
            inputs = _PseudoInputs(call, count)
            layers = _survey(self.model, inputs, count, self._latents, matrices)
        except (RuntimeError, IndexError, ValueError):
            # Its rows cannot be taken apart, as the nodes of a graph cannot, so all are used.
            inputs = _PseudoInputs(call, None)
            layers = _survey(self.model, inputs, count, self._latents, matrices)
        self._report_unreached([name for name in matrices if name not in layers], bool(layers))
        self._network = _NetworkPart(self, inputs, count, layers)
        if layers:
            self._latents = _with_layers_together(self._latents, self._network.names)
        super().initialise(structure)

    def _report_unreached(self, names: list[str], has_layers: bool) -> None:
        if not has_layers and self.master is None:
            raise ValueError(
                f"AutoGlobalInducing found no dense or convolutional layer whose weight is one of "
                f"{names}. It follows nn.Linear, nn.Conv1d to nn.Conv3d without groups, and their "
                "forms in torch.nn.functional. Use AutoMatrixNormal."
            )
        if names := [n for n in names if self._latents[n]["infer"].get(sites.INPUT_AXIS, 1) == 1]:
            warn(
                f"AutoGlobalInducing cannot reach {', '.join(names)}: it follows dense layers and "
                "convolutions without groups. These weights get independent Gaussians."
            )

    def make_parts(self) -> list[Part]:
        return [self._network] if self._network.names else []

    @property
    def structure(self) -> dict[str, str]:
        """For each layer's weight, whether its precisions are "per unit" or "shared"."""
        self.require_fitted()
        layers = self._network.layers.items()
        return {name: "shared" if layer.is_shared else "per unit" for name, layer in layers}

    def centre(self, read: Read) -> dict[str, Tensor]:
        """As `median`, but with gradients."""
        free = {name: read(f"loc.{name}") for name in self._layout.shapes}
        return self._layout.constrain(free) | {n: read(f"loc.{n}") for n in self._network.names}

    def source_for(self, call: Call, count: int) -> Source:
        """A draw needs the model, which a saved posterior does not hold, so draws are stored."""
        self.require_fitted()
        with torch.no_grad():
            like, others = self.stored_parameter(f"loc.{next(iter(self._latents))}"), {}
            if self._layout.shapes:
                others = self.gaussian_source().draw(count, spawn_generator(like.device))
            draws = self._network.draw_many(self.stored_parameter, others, count)[0]
        return StoredDraws({n: (others | draws)[n][None] for n in self._latents})


class _PseudoInputs:
    """The model's arguments, with `count` rows from all over its first call. Without `count`, all.

    Real numbers that reach a layer are learned. Whatever is fixed is a parameter too, though one
    without a gradient, so that every way of saving a guide keeps it.
    """

    def __init__(self, call: Call, count: int | None) -> None:
        self._call, self.starts, self.learned = call, {}, set()
        if count is None:
            return
        rows, whole = Rows(call), _tensors(call)
        self._call = rows.take(torch.arange(count) * rows.count // count)
        for path, value in _tensors(self._call).items():
            if rows.lengths.get(path) != rows.count:
                continue
            if not value.is_floating_point():
                self.starts[f"pseudo_inputs.{path}"] = value.double()
                continue
            low, high = whole[path].detach().aminmax(dim=0)
            # Rows that repeat would get equal gradients, and never part.
            jitter = _JITTER * (count > rows.count) * (high - low) * torch.randn_like(value)
            self.starts[f"pseudo_inputs.{path}"] = (value.detach() + jitter).clamp(low, high)
            self.starts[f"input_range.{path}"] = torch.stack([low, high])
            self.learned.add(path)

    def keep_only(self, paths: Collection[str]) -> None:
        for path in self.learned - set(paths):
            del self.starts[f"pseudo_inputs.{path}"], self.starts[f"input_range.{path}"]
        self.learned = set(paths)

    def call(self, read: Read) -> Call:
        def value(tensor: Tensor, path: str) -> Tensor:
            if f"pseudo_inputs.{path}" not in self.starts:
                return tensor
            stored = read(f"pseudo_inputs.{path}")
            if path not in self.learned:
                return stored.detach().to(tensor.dtype)
            # Beyond the range of the data, a model's log or root of an input may not exist.
            return stored.clamp(*read(f"input_range.{path}").detach()) if K("CLAMP", 1) else stored

        return self._call.map(lambda argument, name: data.map_arrays(value, argument, name))


def _tensors(call: Call) -> dict[str, Tensor]:
    return {path: t for name, value in call.items() for path, t in data.named_tensors(value, name)}


@dataclass(frozen=True)
class _Regression:
    """One layer: the sites of its weight and bias, and the sizes of its pseudo data."""

    names: tuple[str, ...]
    points: int
    positions: int
    inputs: int
    units: int
    first_log_prior: Tensor

    @property
    def is_shared(self) -> bool:
        each_unit = self.points * self.positions + self.units * (self.points + self.inputs)
        return self.inputs**2 * each_unit > K("OPS", _MOST_OPERATIONS)

    def starts(self, log_scale: float) -> dict[str, Tensor]:
        site, rho = self.names[0], log_scale - self.first_log_prior
        first = K("D0", 2) - math.log(self.positions)
        if not self.is_shared:
            return {
                f"rho.{site}": rho,
                f"log_precision.{site}": rho.new_full((self.units, self.points), first),
                f"offsets.{site}": rho.new_zeros(self.points, self.positions, self.units),
            }
        outputs, inputs = _two_factors(rho)
        return {
            f"output_rho.{site}": outputs,
            f"input_rho.{site}": inputs,
            f"log_precision.{site}": rho.new_full((self.points,), K("D0", 2)),
            f"offsets.{site}": rho.new_zeros(self.points, self.units),
        }

    def draw(
        self, read: Read, layer: Layer, misfit: Tensor, priors: Mapping[str, Any]
    ) -> tuple[dict[str, Tensor], Tensor]:
        """`misfit` is what the layer's output at the means lacks to be the centre's."""
        site, locs = self.names[0], [read(f"loc.{name}") for name in self.names]
        rows = _rows(layer, self.points, has_bias=len(locs) > 1)
        targets = _by_point(misfit.movedim(layer.channel_axis, -1), self.points)
        offsets, log_precision = K("DELTA", 1) * read(f"offsets.{site}"), read(f"log_precision.{site}")
        log_prior = _log_prior_scale([priors[name] for name in self.names], locs)
        if self.is_shared:
            outputs, inputs = _two_factors(log_prior)
            point = torch.arange(self.points, device=rows.device)
            chosen = point, point * _GOLDEN % self.positions
            shift, log_density = draw_all_units(
                rows[chosen],
                targets[chosen] + offsets,
                log_precision,
                outputs + read(f"output_rho.{site}"),
                inputs + read(f"input_rho.{site}"),
            )
        else:
            log_scale = log_prior + read(f"rho.{site}")
            shift, log_density = draw_each_unit(rows, targets + offsets, log_precision, log_scale)
        shifts = shift.split([loc.numel() // self.units for loc in locs], dim=1)
        draws = (loc + part.reshape(loc.shape) for loc, part in zip(locs, shifts, strict=True))
        return dict(zip(self.names, draws, strict=True)), log_density


_GOLDEN = 7919


def _by_point(values: Tensor, points: int) -> Tensor:
    """(points, positions, channels), from channels last."""
    values = torch.atleast_2d(values)[:points]
    return values.reshape(len(values), -1, values.shape[-1])


def _rows(layer: Layer, points: int, has_bias: bool) -> Tensor:
    rows = _by_point(layer.patches(), points)
    return torch.cat([rows, torch.ones_like(rows[..., :1])], -1) if has_bias else rows


def _log_prior_scale(priors: list[Any], locs: list[Tensor]) -> Tensor:
    """As (units, inputs). The guide's scales are multiples of it, so they follow a hyperprior."""
    columns = []
    for prior, loc in zip(priors, locs, strict=True):
        scale = getattr(sites.base_distribution(prior), "scale", None)
        fits = isinstance(scale, Tensor) and scale.shape in (loc.shape, ())
        log_scale = scale.log().to(loc).expand_as(loc) if fits else torch.zeros_like(loc)
        columns.append(log_scale.reshape(len(loc), -1))
    return torch.cat(columns, 1)


def _two_factors(logs: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest sum of a term for each unit and one for each input."""
    return logs.mean(1) - logs.mean(), logs.mean(0)


def _survey(
    model: Model, inputs: _PseudoInputs, count: int, latents: Mapping[str, Site], matrices: list[str]
) -> dict[str, _Regression]:
    """The layers that the pseudo inputs reach. Only inputs that reach one are learned."""
    values = {name: site["value"] for name, site in latents.items()}
    leaves = {name: value.clone().requires_grad_() for name, value in inputs.starts.items()}
    run, layers, reached = PseudoPass(values, count), {}, []

    def visit(layer: Layer, weight: str, bias: str | None) -> Tensor:
        taken = {name for known in layers.values() for name in known.names}
        if weight not in taken and layer.groups == 1:
            fits = bias and bias not in taken and is_free(latents[bias])
            fits = fits and values[bias].shape == values[weight].shape[:1]
            names = (weight, bias) if fits else (weight,)
            rows = _rows(layer, count, len(names) > 1)
            log_prior = _log_prior_scale([run.priors[n] for n in names], [values[n] for n in names])
            layers[weight] = _Regression(names, *rows.shape, len(log_prior), log_prior.detach())
            reached.append(rows.sum())
        return layer(layer.input, layer.weight, layer.bias)

    with torch.inference_mode(False), torch.enable_grad():
        run.run(model, inputs.call(leaves.__getitem__), matrices, visit)
        for total in (total for total in reached if total.requires_grad and leaves):
            torch.autograd.backward(total, inputs=[*leaves.values()], retain_graph=True)
    inputs.keep_only([p for p in inputs.learned if leaves[f"pseudo_inputs.{p}"].grad is not None])
    return layers


def _with_layers_together(latents: dict[str, Site], names: tuple[str, ...]) -> dict[str, Site]:
    """All layers are drawn at once, after the sites that their priors may depend on."""
    order = list(latents)
    last = max(map(order.index, names))
    before = [name for name in order[:last] if name not in names]
    return {name: latents[name] for name in (*before, *names, *order[last + 1 :])}


class _NetworkPart(Part):
    def __init__(
        self, guide: AutoGlobalInducing, inputs: _PseudoInputs, count: int, layers: dict[str, _Regression]
    ) -> None:
        self._guide, self._inputs, self._count, self.layers = guide, inputs, count, layers
        own = {name for layer in layers.values() for name in layer.names}
        self.names = tuple(name for name in guide._latents if name in own)
        self._mapper = Mapper()

    def starts(self) -> dict[str, Tensor]:
        latents, starts = self._guide._latents, dict(self._inputs.starts)
        for name, layer in self.layers.items():
            starts |= layer.starts(self._guide.initial_log_scale(latents[name]))
        return starts | {f"loc.{name}": latents[name]["value"] for name in self.names}

    def sample(self, read: Read, earlier: Mapping[str, Tensor]) -> Iterator[Tensor]:
        if shape := parallel_draws():
            latents = self._guide._latents
            others = {
                name: value.reshape(-1, *latents[name]["value"].shape)
                for name, value in earlier.items()
                if value.numel() == math.prod(shape) * latents[name]["value"].numel()
            }
            known = {name: read(name) for name in self._guide._named_parameters()}
            draws, log_density = self.draw_many(known.__getitem__, others, math.prod(shape))
            draws = {name: value.unflatten(0, shape) for name, value in draws.items()}
            log_density = log_density.reshape(shape)
        else:
            draws, log_density = self.draw(read, earlier)
        add_to_loss(f"{self.names[0]}_log_density", log_density)
        for name in self.names:
            event_dim = draws[name].dim() - len(shape)
            yield pyro.sample(name, dist.Delta(draws[name], event_dim=event_dim))

    def draw(self, read: Read, others: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], Tensor]:
        """Its sites given the `others`, and their log density."""
        known = {name: read(name) for name in self._guide._named_parameters()}
        read = known.__getitem__
        model, call, count = self._guide.model, self._inputs.call(read), self._count
        centre, targets = self._guide.centre(read), {}

        def at_centre(layer: Layer, weight: str, bias: str | None) -> Tensor:
            output = layer(layer.input, layer.weight, layer.bias)
            targets.setdefault(weight, output)
            return output

        PseudoPass(centre, count).run(model, call, self.layers, at_centre)
        run, draws, log_densities = PseudoPass(centre | others, count), {}, []

        def drawn(layer: Layer, weight: str, bias: str | None) -> Tensor:
            if weight not in draws:
                misfit = targets[weight] - layer(layer.input, layer.weight, layer.bias)
                values, log_density = self.layers[weight].draw(read, layer, misfit, run.priors)
                draws.update(values)
                log_densities.append(log_density)
            return layer(layer.input, draws[weight], draws.get(bias, layer.bias))

        run.run(model, call, self.layers, drawn)
        return draws, sum(log_densities[1:], log_densities[0])

    def draw_many(
        self, read: Read, others: Mapping[str, Tensor], count: int
    ) -> tuple[dict[str, Tensor], Tensor]:
        blocks = []
        for index in torch.arange(count).split(_DRAWS_AT_ONCE):
            given = {name: value[index] for name, value in others.items()}
            blocks.append(self._mapper(lambda pair: self.draw(read, pair[1]), (index, given)))
        return data.join(torch.cat, blocks)

    def source(self, read: Read) -> Any:
        """The network of means, which is only the guide's `median`."""
        return Product([PointPart(self._guide._latents[n]).source(read) for n in self.names])
