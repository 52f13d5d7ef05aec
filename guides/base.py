"""What the library's guides share: parameters of their own, and a way to a `Posterior`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from pyro.infer.autoguide import AutoGuide
from torch import Tensor, nn

from pyrobnn.calls import Call, Model
from pyrobnn.engine.structure import (
    Outline,
    Start,
    Structure,
    default_start,
    inspect_model,
    prepare,
)
from pyrobnn.ownership import owned_param
from pyrobnn.posterior import Posterior
from pyrobnn.posterior.sources import Source
from pyrobnn.sites import Site


class Guide(AutoGuide):
    """A guide that never shares parameters with another, whatever Pyro's param store holds."""

    def __init__(
        self,
        model: Model,
        init_loc_fn: Start | None = None,
        create_plates: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(model, create_plates=create_plates)
        self.outline: Outline | None = None
        self._start = init_loc_fn or default_start
        self._latents: dict[str, Site] = {}

    def posterior(self, *data: Any, **kwargs: Any) -> Posterior:
        """A snapshot of the guide and its model as they are now."""
        whole = self if self.master is None else self.master()
        if self.prototype_trace is None and (data or kwargs):
            self._setup_prototype(*data, **kwargs)
        return Posterior.from_guide(whole.model, whole, *data, **kwargs)

    def draw_source(self) -> Source:
        """Coherent draws of all sites, as a snapshot."""
        raise TypeError(f"{type(self).__name__} must define draw_source().")

    def check_sites(self, structure: Structure) -> None:
        structure.require_continuous(type(self).__name__)

    def initialise(self, structure: Structure) -> None:
        """Create the parameters, with `add_parameter`, once the model's sites are known."""

    def add_parameter(self, name: str, value: Tensor) -> None:
        loaded = self._parameters.get(_key(name))
        if loaded is not None and loaded.shape != value.shape:
            raise ValueError(
                f"The loaded parameter {name!r} has shape {tuple(loaded.shape)}, but this model "
                f"needs {tuple(value.shape)}."
            )
        start = value if loaded is None else loaded.to(value)
        self._parameters[_key(name)] = nn.Parameter(start.detach().clone().contiguous())

    def parameter(self, name: str) -> Tensor:
        """The parameter's value, announced to Pyro so that SVI trains it."""
        return owned_param(self, name, self.stored_parameter(name))

    def stored_parameter(self, name: str) -> Tensor:
        value = self._parameters[_key(name)]
        assert value is not None
        return value

    def latent_sites(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Site, Any]]:
        """Each latent site of the model, in its order, with a context that enters its plates."""
        if self.prototype_trace is None:
            self._setup_prototype(*args, **kwargs)
        plates = self._create_plates(*args, **kwargs)
        for name, site in self._latents.items():
            yield name, site, _entered([plates[frame.name] for frame in site["cond_indep_stack"]])

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        call = prepare(self.model, Call.padded(self.model, args, kwargs))
        structure = inspect_model(self.model, call, self._start)
        self.check_sites(structure)
        frames = {
            f.name: f for site in structure.latents.values() for f in site["cond_indep_stack"]
        }
        for frame in frames.values():
            self._check_plate(frame, structure)
        trace = structure.trace.copy()
        for node in [node for node in trace.nodes if node not in structure.latents]:
            trace.remove_node(node)
        trace.detach_()
        if self.master is not None:
            self.master()._check_prototype(trace)
        self._latents = {node: trace.nodes[node] for node in structure.latents}
        with torch.no_grad():
            self.initialise(structure)
        self._prototype_frames, self.outline = frames, structure.outline
        self.prototype_trace = trace

    def _check_plate(self, frame: Any, structure: Structure) -> None:
        if not frame.vectorized:
            raise ValueError(
                f"{type(self).__name__} needs `with pyro.plate({frame.name!r}, ...)`, not a loop."
            )
        is_cut_by_hand = frame.full_size != frame.size and not structure.draws_own_subsample(
            frame.name
        )
        whole = self if self.master is None else self.master()
        if is_cut_by_hand and whole.create_plates is None:
            raise ValueError(
                f"The plate {frame.name!r} holds latent sites and is given a subsample, so the "
                "guide must know the same indices: pass create_plates."
            )

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        # A guide that has not run yet has no parameters to load into.
        if self.prototype_trace is None:
            for key, value in state_dict.items():
                if key.startswith(prefix):
                    self._parameters[key.removeprefix(prefix)] = nn.Parameter(value.clone())
        super()._load_from_state_dict(state_dict, prefix, *args)


def _key(name: str) -> str:
    return name.replace(".", "/")  # torch reads a dot as a submodule


@contextmanager
def _entered(plates: list[Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for plate in plates:
            stack.enter_context(plate)
        yield
