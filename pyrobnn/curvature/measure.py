"""A model's curvature at one point, summed over its rows: whole, diagonal or Kronecker-factored.

Dense and convolutional layers are tapped. For any other site the model runs once for each row.

Where a row has several views, its gradient is no Kronecker product. The factors then give only a
basis, in which the diagonal is measured exactly (George et al. 2018). A product of the views' means
would be cheaper, but can vanish while the curvature does not.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from pyro import poutine
from torch import Tensor

from pyrobnn.core.calls import Model
from pyrobnn.core.data import map_arrays
from pyrobnn.core.devices import precise, with_float64
from pyrobnn.core.processes import Processes
from pyrobnn.curvature import information, layers
from pyrobnn.curvature.taps import Tap, Taps, has_views
from pyrobnn.engine.batching import Mapper
from pyrobnn.primitives import sites
from pyrobnn.primitives.sites import Site
from pyrobnn.target.enumeration import Enumerate
from pyrobnn.target.feed import Batch
from pyrobnn.target.minibatch import ScaleData
from pyrobnn.target.potential import Potential
from pyrobnn.target.runs import isolated

_MOST_ROWS = 256
_MOST_GRADIENTS = 2**24  # entries, of all the rows of a piece
_DEPENDENT_ROWS = "Laplace needs independent rows, but this model"
EACH_ROW_ONCE = "Laplace needs each row once: use a DataLoader without drop_last or replacement."

Key = tuple[str, str]  # "inputs", its "mass", "outputs", "rotated", "diagonal" or "full"; a site


@dataclass
class Sums:
    """Over rows, in float64."""

    log_likelihood: Any = 0.0
    tensors: dict[Key, Any] = field(default_factory=dict)
    # The targets' count and four sums, by which `selection.rank` refuses evidences of other data.
    target_fingerprint: Any = 0.0

    def add(self, key: Key, value: Tensor) -> None:
        self.tensors[key] = self.tensors[key] + value if key in self.tensors else value

    def merge(self, other: "Sums") -> None:
        self.log_likelihood += precise(torch.as_tensor(other.log_likelihood).detach())
        self.target_fingerprint += other.target_fingerprint
        for key, value in other.tensors.items():
            if key in self.tensors:
                self.tensors[key] += precise(value)
            else:
                self.tensors[key] = precise(value)


class Measure:
    """For the sites `names` of `model`, a variant of the potential's, at unconstrained `free`.

    `kind` is that of the information: "ggn", "sampled" or "empirical".
    """

    def __init__(
        self,
        potential: Potential,
        model: Model,
        free: Mapping[str, Tensor],
        names: Sequence[str],
        curvature: str,
        kind: str,
    ) -> None:
        assert potential.feed is not None
        self.potential, self._feed, self._model = potential, potential.feed, model
        self.free, self.names, self.curvature = dict(free), list(names), curvature
        self._kind, self._mapper = kind, Mapper()
        first, may_repeat = next(self._feed.one_pass()), has_views(potential.frozen.model)
        four = [part[torch.arange(4) % len(part)] for part in first]
        batches = [tuple(part[rows] for part in four) for rows in (slice(4), slice(2), slice(2, 4))]
        # At one size alone, a sequence's length could pass for the number of rows.
        try:
            runs, reached = zip(*(self._probe(b, may_repeat) for b in batches), strict=True)
        except (RuntimeError, IndexError) as error:
            raise ValueError(f"{_DEPENDENT_ROWS} fails on a few of them: {error}") from error
        self.sites: dict[str, Site] = runs[0]
        # Each weight that is tapped, and its sites with the bias.
        self.layers = {name: layer for name, layer in reached[0].items() if name in reached[1]}
        whole, *halves = (_log_likelihood(self._evidence(run)) for run in runs)
        if (
            not torch.isclose(whole, halves[0] + halves[1], 1e-3, 1e-3, True)
            and not potential.is_random
        ):
            raise ValueError(
                f"{_DEPENDENT_ROWS} gives a row another likelihood in another batch. Layers that "
                "mix rows do that, such as graph convolutions, attention over the first axis and "
                "batch normalisation without running statistics. Use a guide or a kernel."
            )
        self.bases: dict[str, tuple[Tensor, Tensor]] = {}  # for outputs and inputs, with views
        self._needs_bases = curvature == "kfac" and may_repeat
        self._tapped = [name for layer in self.layers.values() for name in layer]
        self.others = [name for name in names if name not in self._tapped]
        stored = sum(self.free[n].numel() for n in (names if curvature == "full" else self.others))
        self._rows = max(min(_MOST_ROWS, _MOST_GRADIENTS // max(stored, 1)), 1)

    def _probe(self, batch: Batch, may_repeat: bool) -> tuple[dict[str, Site], dict[str, Any]]:
        bounded = self.potential.layout.bijections
        taps = self._taps([name for name in self.names if name not in bounded], self.free)
        found = self.run(batch, taps)
        slopes = taps.gradients(_log_likelihood(self._evidence(found))).items()
        return found, {
            t.site: t.names for t, at in slopes if may_repeat or len(at) == len(batch[0])
        }

    def _evidence(self, found: Mapping[str, Site]) -> list[Site]:
        observed = self.potential.structure.observed
        return [site for name, site in found.items() if name in observed or sites.is_factor(site)]

    def pieces(self) -> Iterator[Batch]:
        for batch in self._feed.one_pass():
            yield from zip(*(part.split(self._rows) for part in batch), strict=True)

    def total(self, processes: Processes | None = None) -> Sums:
        """Processes that share the work take the pieces in turn."""
        processes = processes or Processes()
        if self._needs_bases and not self.bases:
            factors = self._summed(processes).tensors
            for name in self.layers:
                outputs, inputs = (
                    torch.linalg.eigh(factors[r, name])[1] for r in ("outputs", "inputs")
                )
                self.bases[name] = outputs.to(self.free[name]), inputs.to(self.free[name])
        return self._summed(processes)

    def _summed(self, processes: Processes) -> Sums:
        total, rows = Sums(), 0
        with processes.together():
            for index, piece in enumerate(self.pieces()):
                rows += len(piece[0])
                if index % processes.count == processes.rank:
                    total.merge(self.of(piece))
        if rows != self._feed.count:
            raise ValueError(f"A pass gave {rows} of {self._feed.count} rows. {EACH_ROW_ONCE}")
        if not processes.split:
            return total
        parts, total = processes.gathered(vars(total)), Sums()
        for part in parts:
            total.merge(
                Sums(**map_arrays(lambda t, _: t.to(with_float64(self.potential.device)), part, ""))
            )
        return total

    def run(self, batch: Batch, taps: Taps | None = None) -> dict[str, Site]:
        """The model's sites, with each row counted once."""
        tracer, scale = poutine.trace(), ScaleData(self.potential.plate, 1.0)
        summing = Enumerate(self.potential.structure.summed)
        with (
            torch.enable_grad(),
            isolated(tracer, scale, taps or self._taps((), self.free), summing),
        ):
            self._feed.call(batch)(self._model)
        return dict(sites.sample_sites(tracer.trace))

    @torch.enable_grad()
    def of(self, batch: Batch, differentiable: bool = False) -> Sums:
        if self._kind == "sampled" and (differentiable or self.curvature == "full"):
            raise ValueError(
                "information='sampled' suits neither curvature='full' nor learning invariances."
            )
        rows, taps = len(batch[0]), self._taps(self._tapped, self.free)
        observed = self._evidence(self.run(batch, taps))
        targets = torch.cat([_observations(site) for site in observed])
        sums = Sums(_log_likelihood(observed))
        terms = targets**0, targets**2, targets, targets.abs(), (3 * targets).sin()
        sums.target_fingerprint = torch.stack(terms).sum(1)
        own, by_row = self._each_row(batch)
        inputs: dict[Tap, Tensor] = {}
        moved: dict[Tap, Any] = {}  # at which positions any column has a slope
        options = {"retain_graph": True, "create_graph": differentiable}
        for index, (value, weight) in enumerate(self._columns(observed)):
            gradients = by_row(index, options) if own else {}
            for tap, slope in taps.gradients(value, grad_outputs=weight, **options).items():
                if tap not in inputs:
                    with torch.set_grad_enabled(differentiable):
                        inputs[tap] = self._inputs(tap, rows)
                slopes = tap.by_position(slope).reshape(*inputs[tap].shape[:2], -1)
                moved[tap] = moved.get(tap, False) | (slopes != 0).any(-1)
                gradients |= self._add_layer(sums, tap, inputs[tap], slopes)
            self._add_gradients(sums, gradients)
        for tap, seen in inputs.items() if self.curvature == "kfac" and not self.bases else ():
            weights = information.input_weights(observed, self.potential.plate, moved[tap])
            if weights is not None:
                seen = seen * weights.sqrt().to(seen)[..., None]
            size = seen.shape[1] * self._feed.count
            sums.add(("inputs", tap.site), layers.gram(seen) / size)
            mass = moved[tap].numel() if weights is None else precise(weights).sum()
            sums.add(("mass", tap.site), precise(seen.new_ones(())) * mass / size)
        return sums

    def _inputs(self, tap: Tap, rows: int) -> Tensor:
        """With views as further positions, and in the basis if there is one."""
        patches = tap.patches()
        patches = (patches if torch.is_grad_enabled() else patches.detach()).reshape(
            rows, -1, patches.shape[-1]
        )
        if self.bases:
            return tap.with_ones(patches @ self.bases[tap.site][1])
        return patches if self.curvature == "kfac" else tap.with_ones(patches)

    def _taps(self, names: Collection[str], free: Mapping[str, Tensor]) -> Taps:
        return Taps(names, self.potential.layout.constrain(free), is_quiet=True)

    def _columns(self, observed: list[Site]) -> Iterator[information.Column]:
        found = information.columns(observed, self.potential.plate, self._kind == "empirical")
        return information.projected(found) if self._kind == "sampled" else found

    def _each_row(self, batch: Batch) -> tuple[dict[str, Tensor], Any]:
        """A copy of the other sites for each row, and a function for a column's gradients there."""
        rows = len(batch[0])
        own = {n: self.free[n].expand(rows, *self.free[n].shape).clone() for n in self.others}
        if not own:
            return own, None

        def of_row(arguments: Any) -> tuple[information.Column, ...]:
            free, row = arguments
            return tuple(
                self._columns(self._evidence(self.run(row, self._taps((), self.free | free))))
            )

        leaves = [value.requires_grad_() for value in own.values()]
        found = self._mapper(of_row, (own, tuple(part[:, None] for part in batch)))

        def gradients(index: int, options: Any) -> dict[str, Tensor]:
            value, weight = found[index]
            if not value.requires_grad:
                return {}
            slopes = torch.autograd.grad(value, leaves, weight, allow_unused=True, **options)
            return {name: g for name, g in zip(own, slopes, strict=True) if g is not None}

        return own, gradients

    def _add_layer(self, sums: Sums, tap: Tap, inputs: Tensor, slopes: Tensor) -> dict[str, Tensor]:
        """From (rows, positions, channels). Returns any gradients that are left to add."""
        if self.bases:
            slopes = slopes @ self.bases[tap.site][0]
        elif self.curvature == "kfac":
            sums.add(("outputs", tap.site), layers.gram(slopes))
            return {}
        reduce = layers.per_example_gradients if self.curvature == "full" else layers.summed_squares
        named = tap.by_site(reduce(inputs, slopes))
        if self.curvature == "full":
            return named
        for name, part in named.items():
            sums.add(("rotated" if self.bases else "diagonal", name), part)
        return {}

    def _add_gradients(self, sums: Sums, gradients: Mapping[str, Tensor]) -> None:
        if self.curvature != "full":
            for name, gradient in gradients.items():
                sums.add(("diagonal", name), gradient.square().sum(0))
        elif gradients:
            like = next(iter(gradients.values()))
            zeros = {n: like.new_zeros(len(like), *self.free[n].shape) for n in self.names}
            flat = precise(self.potential.layout.only(self.names).flatten(zeros | dict(gradients)))
            sums.add(("full", ""), flat.mT @ flat)


def _observations(site: Site) -> Tensor:
    found = sites.entries(site)
    return precise(found.value.detach()).nan_to_num(0, 0, 0).flatten()


def _log_likelihood(observed: Sequence[Site]) -> Tensor:
    return torch.stack([sites.log_density(site) for site in observed]).sum()
