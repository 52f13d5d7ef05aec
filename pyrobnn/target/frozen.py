"""A model held at one moment: its parameters and buffers copied, its layers in evaluation mode."""

import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import pyro
import torch
from pyro.infer.autoguide import AutoGuide
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn

from pyrobnn.core import checks, shared_weights
from pyrobnn.core.calls import Model
from pyrobnn.core.data import copies
from pyrobnn.core.devices import allowing_gradients
from pyrobnn.engine.reachable import reachable_modules
from pyrobnn.primitives import ownership, sites
from pyrobnn.primitives.sites import Site

_STATE = "state:"


@contextmanager
def evaluating(modules: Iterable[nn.Module], spared: Collection[nn.Module] = ()) -> Iterator[None]:
    """Dropout off and running statistics fixed, so that a row's output is its own."""
    layers = [layer for module in modules for layer in module.modules()]
    training = [
        layer
        for layer in layers
        # A recurrent layer that can stay in training mode keeps the speed of cuDNN.
        if layer.training and not (isinstance(layer, nn.RNNBase) and layer.dropout == 0)
        if layer not in spared
    ]
    for layer in training:
        layer.training = False
    try:
        with allowing_gradients(layers):
            yield
    finally:
        for layer in training:
            layer.training = True


def depends_on_mode(layer: nn.Module) -> bool:
    """Whether training mode may change what the layer computes; a user's own layer may."""
    kind = type(layer)
    has_dropout = "Drop" in kind.__name__ or bool(getattr(layer, "dropout", 0))
    is_known = kind.__module__.startswith(("torch.", "pyro.", "pyrobnn."))
    is_marked = hasattr(layer, "running_mean") or hasattr(layer, "has_training_mode")
    is_marked |= has_power_iteration(layer)
    return has_dropout or is_marked or kind is nn.RReLU or not is_known


def has_power_iteration(layer: nn.Module) -> bool:
    """Whether the layer holds the vectors of one of torch's two `spectral_norm`s."""
    hooks = vars(layer)["_forward_pre_hooks"].values()
    return any(type(part).__name__.lstrip("_") == "SpectralNorm" for part in (layer, *hooks))


@dataclass(frozen=True)
class ModuleState:
    """One outermost module's tensors, and enough about it to recognise it again."""

    path: str
    layers: dict[str, str]
    tensors: dict[str, Tensor]
    shared: tuple[str, ...] = ()  # those of the tensors that belong to the user's network
    checksums: Mapping[str, str] | None = None  # in place of these, in a state from a file

    @classmethod
    def of(cls, path: str, module: nn.Module) -> "ModuleState":
        tensors = {**dict(module.named_parameters()), **dict(module.named_buffers())}
        layers = {name: label for name, layer in module.named_modules() if (label := _label(layer))}
        return cls(path, layers, tensors, tuple(shared_weights.shared_in(module)))

    def copy(self, like: "ModuleState") -> "ModuleState":
        """It shares with `like` the weights which that shares, if they have the same values."""
        shared_weights.require_checksums(like.tensors, self.checksums or {})
        own = self.tensors | {name: like.tensors[name] for name in self.checksums or ()}
        shared = [name for name in like.shared if _is_same(own[name], like.tensors[name])]
        tensors = {name: like.tensors[name].detach() for name in shared}
        for name in own.keys() - shared:
            tensors[name] = _copy_like(own[name].detach(), like.tensors[name])
        return ModuleState(self.path, self.layers, {n: tensors[n] for n in own}, tuple(shared))

    def as_saved(self) -> "ModuleState":
        own = {name: tensor for name, tensor in self.tensors.items() if name not in self.shared}
        sums = shared_weights.checksums({name: self.tensors[name] for name in self.shared})
        return ModuleState(self.path, self.layers, own, (), sums or self.checksums)

    def difference(self, live: "ModuleState") -> str | None:
        ours, theirs = ({n: tuple(t.shape) for n, t in s.tensors.items()} for s in (self, live))
        ours |= {name: theirs.get(name, ()) for name in self.checksums or ()}
        tables: list[tuple[dict[str, Any], dict[str, Any]]] = [
            (ours, theirs),
            (self.layers, live.layers),
        ]
        for saved, present in tables:
            for name in {**present, **saved}:
                if saved.get(name) != present.get(name):
                    return (
                        f"{name or 'the network'!r} is {saved.get(name, 'absent')} in the "
                        f"posterior and {present.get(name, 'absent')} in the model"
                    )
        return None


def _is_same(tensor: Tensor, like: Tensor) -> bool:
    return tensor.data_ptr() == like.data_ptr() or torch.equal(tensor.to(like), like)


def _copy_like(tensor: Tensor, like: Tensor) -> Tensor:
    if tensor.layout is not like.layout:
        is_dense = like.layout is torch.strided
        tensor = tensor.to_dense() if is_dense else tensor.to_sparse(layout=like.layout)
    return tensor.to(like.device, like.dtype, copy=True)


def _label(layer: nn.Module) -> str | None:
    """A name for layers whose classes users cannot rename."""
    kind = type(layer)
    if kind.__module__.startswith("torch.nn.modules.") and not any(layer.children()):
        return kind.__name__
    if kind.__module__.startswith("pyrobnn.") and not kind.__name__.startswith("_"):
        return str(getattr(layer, "saved_label", kind.__name__))
    return None


@dataclass(frozen=True)
class ModelState:
    """All that a model holds besides its latent sites."""

    modules: list[ModuleState]
    params: dict[str, Tensor]  # from `pyro.param`, where no module holds them
    takes_output_as_is: bool = False  # as `sites.output_as_is`

    @classmethod
    def capture(
        cls, model: Model, param_names: Iterable[str] | None, ignored: Iterable[Tensor] = ()
    ) -> "ModelState":
        """Without `param_names`, any entry of the param store may be the model's."""
        modules = [state for state, _ in _module_states(model)]
        held = {id(t) for state in modules for t in state.tensors.values()} | set(map(id, ignored))
        store = pyro.get_param_store()
        leaves = dict(store.named_parameters())
        names = [
            name
            for name in (leaves if param_names is None else param_names)
            if name in leaves and id(leaves[name]) not in held and not ownership.is_owned(name)
        ]
        return cls(modules, {name: store[name] for name in names}, takes_output_as_is(model))


def takes_output_as_is(model: Model) -> bool:
    return any(owner.takes_output_as_is for owner in _output_readers(model))


def keep_output_as_is(model: Model) -> None:
    """For a run that was saved so, and must go on under the same likelihood."""
    for owner in _output_readers(model):
        owner.takes_output_as_is = True


def _output_readers(model: Model) -> list[Any]:
    layers = (layer for module in _model_modules(model).values() for layer in module.modules())
    return [layer for layer in layers if hasattr(type(layer), "takes_output_as_is")]


def _model_modules(model: Model) -> dict[str, nn.Module]:
    modules = reachable_modules(model)
    return {path: m for path, m in modules.items() if not isinstance(m, AutoGuide) or m is model}


def _module_states(model: Model) -> list[tuple[ModuleState, nn.Module]]:
    states = [(ModuleState.of(path, m), m) for path, m in _model_modules(model).items()]
    return [(state, module) for state, module in states if state.tensors]


def is_state(name: str) -> bool:
    """Whether an entry of a draw is a tensor of the model's state, as opposed to a site."""
    return name.startswith(_STATE)


def only_sites(values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: value for name, value in values.items() if not is_state(name)}


def param_key(name: str) -> str:
    return f"{_STATE}param:{name}"


def _module_key(module: ModuleState, name: str) -> str:
    return f"{_STATE}module:{module.path}:{name}"


class FrozenModel:
    """Calls `model` with a private copy of `state` in place of whatever it holds by now.

    `tensors` names all of that copy, and `key_of` finds the name from the `id` of a live tensor.
    """

    def __init__(self, model: Model, state: ModelState) -> None:
        self.model = model
        self.modules = list(_model_modules(model).values())
        self.key_of: dict[int, str] = {}
        self.trained: set[str] = set()  # learned parameters and running statistics
        self._tables: list[tuple[dict[str, Any], dict[str, str]]] = []
        modules, unmatched = [], list(state.modules)
        for live, module in _module_states(model):
            modules.append(_take_match(unmatched, live).copy(like=live))
            self.key_of |= {id(t): _module_key(modules[-1], n) for n, t in live.tensors.items()}
            self.trained |= {
                self.key_of[id(tensor)]
                for name, tensor in live.tensors.items()
                if tensor.requires_grad or name.endswith(("running_mean", "running_var"))
            }
            for layer in module.modules():
                for table in (vars(layer)["_parameters"], vars(layer)["_buffers"]):
                    keys = {k: self.key_of[id(t)] for k, t in table.items() if t is not None}
                    self._tables.append((table, keys))
        if unmatched:
            raise ValueError(
                f"The posterior belongs to another model: it holds a network with "
                f"{list(unmatched[0].tensors)}, which this model lacks."
            )
        self.state = replace(state, modules=modules, params=copies(state.params))
        self.tensors = {_module_key(m, n): t for m in modules for n, t in m.tensors.items()}
        self.tensors |= {param_key(name): value for name, value in self.state.params.items()}
        self.trained |= set(map(param_key, self.state.params))
        self._shared = {_module_key(m, n): m.tensors[n] for m in modules for n in m.shared}
        self._probed = shared_weights.probe(self._shared.values())

    def require_same_base(self) -> None:
        """The weights that it shares with the user's network are no snapshot."""
        if self._shared:
            shared_weights.require_unchanged(self._shared, self._probed)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.with_own({})(*args, **kwargs)

    def with_own(self, own: dict[str, Tensor], training: Collection[nn.Module] = ()) -> Model:
        """The model with `own` for some of its `tensors`, and the layers `training` as they are.

        A buffer of `own` that the model replaces is replaced there.
        """

        def run(*args: Any, **kwargs: Any) -> Any:
            tensors = self.tensors | own
            params = {name: tensors[param_key(name)] for name in self.state.params}
            with ExitStack() as stack:
                stack.enter_context(evaluating(self.modules, training))
                stack.enter_context(
                    checks.assigned(sites.output_as_is, self.state.takes_output_as_is)
                )
                # A PyroModule would otherwise trade tensors with the global store.
                stack.enter_context(pyro.get_param_store().scope())
                stack.enter_context(_FixedParams(params, set(map(id, tensors.values()))))
                for table, keys in self._tables:
                    stack.callback(table.update, dict(table))
                    table.update({slot: tensors[key] for slot, key in keys.items()})
                result = self.model(*args, **kwargs)
                for table, keys in self._tables if training else ():
                    own.update({key: table[slot] for slot, key in keys.items() if key in own})
                return result

        return run

    def state_with(self, own: Mapping[str, Tensor]) -> ModelState:
        tensors = {**self.tensors, **own}
        modules = [
            replace(module, tensors={n: tensors[_module_key(module, n)] for n in module.tensors})
            for module in self.state.modules
        ]
        params = {name: tensors[param_key(name)] for name in self.state.params}
        return replace(self.state, modules=modules, params=params)


def _take_match(candidates: list[ModuleState], live: ModuleState) -> ModuleState:
    ranked = sorted(range(len(candidates)), key=lambda i: candidates[i].path != live.path)
    for index in ranked:
        if candidates[index].difference(live) is None:
            return candidates.pop(index)
    detail = candidates[ranked[0]].difference(live) if ranked else f"it lacks {list(live.tensors)}"
    raise ValueError(f"The posterior belongs to another model: {detail}.")


class _FixedParams(Messenger):
    def __init__(self, values: dict[str, Tensor], held: set[int]) -> None:
        super().__init__()
        self._values, self._held = values, held

    def _pyro_param(self, msg: Site) -> None:
        name = msg["name"]
        if name in self._values:
            value: Any = self._values[name]
            if msg["cond_indep_stack"]:  # a plate asks for this as it cuts the parameter
                value = value.view_as(value)
                value.unconstrained = weakref.ref(value)
            msg["value"] = value
        elif name not in pyro.get_param_store() and id(msg["args"][-1]) not in self._held:
            raise ValueError(
                f"The model reads the parameter {name!r}, which the posterior does not hold. "
                "It belongs to another model, or was made before this one was fitted."
            )
