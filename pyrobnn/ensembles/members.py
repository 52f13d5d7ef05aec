"""Copies of one model side by side, each with its own sites, learned parameters and buffers."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import pyro
import torch
from pyro.distributions import constraints
from torch import Tensor, nn

from pyrobnn.core.calls import Call, Model
from pyrobnn.engine.batching import Mapper
from pyrobnn.engine.program import CompileMode
from pyrobnn.kernels import starts
from pyrobnn.models import BayesianNet
from pyrobnn.posterior import Posterior
from pyrobnn.posterior.conversion import completed
from pyrobnn.posterior.sources import Draws, NoSites, Source, StoredDraws
from pyrobnn.posterior.storage import Contents
from pyrobnn.primitives import sites
from pyrobnn.target.feed import Batch
from pyrobnn.target.frozen import (
    ModelState,
    depends_on_mode,
    has_power_iteration,
    is_state,
    only_sites,
    param_key,
)
from pyrobnn.target.initial_values import shuffled
from pyrobnn.target.layout import Layout
from pyrobnn.target.potential import Batching, Potential


class Evaluation(NamedTuple):
    """Everything has a leading axis of members."""

    terms: dict[str, Tensor]  # each site's log density
    outputs: dict[str, Tensor]  # of the networks
    buffers: tuple[Tensor, ...]  # as the run has left them

    @property
    def losses(self) -> Tensor:
        first, *rest = self.terms.values()
        return -sum(rest, first)


class Members:
    """A member's position is one flat, unconstrained vector: its sites, then what it learns.

    The model runs in the mode that it is in, as it does under SVI, and is itself left unchanged.
    """

    def __init__(
        self, model: Model, call: Call, method: str, batching: Batching, state: ModelState | None
    ) -> None:
        potential = Potential(model, call, method, batching, state, needs_latents=False)
        frame = potential.structure.frame(batching.plate)
        is_cut_by_model = potential.structure.draws_own_subsample(batching.plate)
        if frame and frame.full_size != frame.size and not (potential.feed or is_cut_by_model):
            whole = Batching(None, batching.args, batching.plate).always()
            potential = Potential(model, call, method, whole, state, needs_latents=False)
        self.potential, self.frozen = potential, potential.frozen
        self.site_count = potential.layout.size
        supports = self._learned_supports()
        self.learned = {key: self.frozen.tensors[key] for key in supports}
        self.layout = Layout(
            potential.layout.shapes | {key: value.shape for key, value in self.learned.items()},
            potential.layout.supports | supports,
        )
        if not self.layout.size:
            raise ValueError(f"{method} has nothing to fit: no latent site, and no parameter.")
        self.layers = {layer for module in self.frozen.modules for layer in module.modules()}
        self.buffer_keys = sorted(
            {
                self.frozen.key_of[id(buffer)]
                for layer in self.layers
                if layer.training and _may_move_buffers(layer)
                for buffer in layer.buffers(recurse=False)
                if buffer.layout is torch.strided
            }
        )
        self._mapper = Mapper()

    def _learned_supports(self) -> dict[str, Any]:
        store, supports = pyro.get_param_store(), {}
        leaves, declared = dict(store.named_parameters()), store.get_state()["constraints"]
        structure = self.potential.structure
        for name in structure.param_names:
            leaf = leaves.get(name)
            if leaf is None:  # under module_local_params
                value = structure.trace.nodes[name]["value"]
                leaf = value.unconstrained() if hasattr(value, "unconstrained") else value
            if id(leaf) in self.frozen.key_of:
                supports[self.frozen.key_of[id(leaf)]] = constraints.real
            else:
                supports[param_key(name)] = declared[name]
        return supports

    def start(
        self, init: starts.Init, size: int, shares_learned: bool, compile: CompileMode
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Positions and buffers. `init` is as in `Ensemble`."""
        if init is None:
            init = "network" if size == 1 or any(map(_is_pretrained, self.layers)) else "fresh"
        brought: Draws = {}
        if isinstance(init, Posterior):
            brought = self._brought_by(init, size)
            summed = self.potential.structure.summed
            init = {n: v for n, v in only_sites(brought).items() if n not in summed.names}
        named = init if isinstance(init, str) else None
        potential = self.potential
        if not self.site_count:
            starts.check_kind(init)
            free = {}
        elif named == "network" and size == 1:
            free = potential.layout.unconstrain(potential.structure.starts())
            free = {name: value[None] for name, value in free.items()}
            starts.check_starts(potential, potential.layout.flatten(free))
        else:
            free = potential.layout.split(starts.starting_points(potential, init, size, compile))
        for key, value in self.layout.unconstrain(self.learned).items():
            free[key] = value.expand(size, *value.shape)
            if shares_learned and key in brought:
                free |= self.layout.unconstrain({key: brought[key][:1].expand_as(brought[key])})
            if shares_learned:
                continue
            if key in brought:
                free |= self.layout.unconstrain({key: brought[key]})
            elif named == "fresh" and key not in self.layout.bijections:
                free[key] = torch.stack([shuffled(value) for _ in range(size)])
            free[key] = starts.jitter_duplicates(self.layout, key, free[key])
        return self.layout.flatten(free), self.first_buffers(size, brought)

    def first_buffers(self, size: int, brought: Draws) -> tuple[Tensor, ...]:
        return tuple(
            brought[key] if key in brought else torch.stack([self.frozen.tensors[key]] * size)
            for key in self.buffer_keys
        )

    def _brought_by(self, init: Posterior, size: int) -> Draws:
        """Its draws, with whatever it has trained that these members train too."""
        own, keys = self.frozen.tensors, {*self.learned, *self.buffer_keys}
        return {
            name: value.to(own[name], copy=True) if name in own else value
            for name, value in init._member_starts(size, keys).items()
            if name not in own or value.shape[1:] == own[name].shape
        }

    def evaluate(
        self,
        positions: Tensor,
        buffers: Sequence[Tensor],
        batch: Batch,
        shares_batch: bool,
        training: Collection[nn.Module] | None = None,
    ) -> Evaluation:
        def of_member(arguments: Any) -> tuple[Any, ...]:
            position, old, own_batch = arguments
            free = self.layout.split(position)
            own = self.layout.constrain({key: free.pop(key) for key in self.learned})
            own |= {key: value.clone() for key, value in zip(self.buffer_keys, old, strict=True)}
            model = self.frozen.with_own(own, self.layers if training is None else training)
            with sites.recorded_outputs() as outputs:
                terms = self.potential.site_terms(free, batch if shares_batch else own_batch, model)
            return terms, outputs, tuple(own[key].detach() for key in self.buffer_keys)

        mapped = positions, tuple(buffers), () if shares_batch else batch
        return Evaluation(*self._mapper(of_member, mapped))

    def values(self, positions: Tensor, buffers: Sequence[Tensor]) -> Draws:
        values = self.layout.constrain(self.layout.split(positions))
        return values | dict(zip(self.buffer_keys, buffers, strict=True))

    def posterior(self, values: Draws, method: str, source: Source | None = None) -> Posterior:
        return Posterior(self.frozen.model, self.contents(values, method, source))

    def contents(self, values: Draws, method: str, source: Source | None) -> Contents:
        """Of members with these `values`, whose sites come from `source` if one is given."""
        state = {name: value for name, value in values.items() if is_state(name)}
        common = {name for name, value in state.items() if (value == value[0]).all()}
        draws = {name: value[None].clone() for name, value in values.items() if name not in common}
        model, outline = self.frozen.model, self.potential.structure.outline
        first = self.frozen.state_with({name: value[0] for name, value in state.items()})
        source = source or (StoredDraws(draws) if draws else NoSites())
        contents = Contents.of(model, outline, first, source, method)
        return completed(model, contents, self.potential.call, outline.shared_discrete)


def _is_pretrained(layer: nn.Module) -> bool:
    chosen = layer.priors.values() if isinstance(layer, BayesianNet) else ()
    return any(prior.is_trained for prior in chosen)


def _may_move_buffers(layer: nn.Module) -> bool:
    if type(layer).__module__.startswith(("torch.", "pyrobnn.")):
        return bool(getattr(layer, "track_running_stats", False)) or has_power_iteration(layer)
    return depends_on_mode(layer)
