"""What the library's guides share: parameters of their own, and a way to a `Posterior`."""

import copy
import io
import pickle
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from pyro.distributions import Normal, StudentT
from pyro.distributions.util import detach
from pyro.infer import ELBO, TraceEnum_ELBO
from pyro.infer.autoguide import AutoGuide
from torch import Tensor, nn

from pyrobnn.core import checks
from pyrobnn.core.calls import Call, Model, declared_targets
from pyrobnn.core.data import map_arrays
from pyrobnn.core.devices import without_autocast
from pyrobnn.core.randomness import forked_random_state
from pyrobnn.core.threads import exclusive
from pyrobnn.guides import placeholder
from pyrobnn.posterior import Posterior
from pyrobnn.posterior.sources import Source
from pyrobnn.primitives import sites
from pyrobnn.primitives.ownership import owned_param, take_loaded
from pyrobnn.primitives.sites import Site
from pyrobnn.target.initial_values import Start, default_start, fresh_start
from pyrobnn.target.inputs import as_call, made_up
from pyrobnn.target.loaders import holds_loader
from pyrobnn.target.structure import (
    Outline,
    Structure,
    convert,
    data_format,
    inspect_model,
    prepare,
)

HAS_FIXED_PRIOR = "pyrobnn_has_fixed_prior"  # in the `infer` dict of a prototype's `PyroSample`
_MOST_STORED = 2**27  # numbers in a posterior, unless more draws are asked for
_FIRST_NOISE = 0.2  # from a larger start, a fit explains all the data as noise and stays there


class Guide(AutoGuide):
    """A guide that never shares parameters with another, whatever Pyro's param store holds."""

    unguided: tuple[str, ...] = ()  # the latent sites that the loss must sum out
    _annotated: Collection[str] = ()  # those of them that Pyro would enumerate
    _loaded_inputs: Any = None  # as in `Outline`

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
        placeholder.add_to(self)

    def __getstate__(self) -> dict[str, Any]:
        """Pyro's own takes the model away from the live guide."""
        state: dict[str, Any] = dict(self.__dict__) | {"master": None, "plates": {}}
        for parameter in self.parameters():
            vars(parameter).pop("unconstrained", None)  # the param store's weak reference
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_model": state.get("_model") or (None,)})

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A model that cannot be pickled, such as a local function, is left behind."""
        make, arguments, state, *rest = super().__reduce_ex__(protocol)
        if not _is_picklable(self.model, self):
            state["_model"] = (None,)
        return make, arguments, state, *rest

    def __deepcopy__(self, memo: dict[int, Any]) -> "Guide":
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    @exclusive
    def posterior(self, *data: Any, **kwargs: Any) -> Posterior:
        """Return the posterior that the guide describes at present.

        The result is a snapshot of the guide and its model, which further training does not change.

        Args:
            *data: The model's arguments on some training rows, such as `x, y`. They are usually not
                needed. Pass them if the model has several targets, or if the guide has not run yet,
                as after loading the `state_dict()` of the guide of a hand-written program.
            **kwargs: The model's keyword arguments, and `num_samples`, the number of draws to keep
                where the posterior consists of stored draws. By default that is 1,000. Beyond about
                134,000 latent numbers it is fewer, down to 32.

        Returns:
            A `Posterior`, which predicts and can be saved.

        Raises:
            ValueError: If the guide has never run and no data are given, or if it was pickled
                without its model.
        """
        whole = self if self.master is None else self.master()
        if whole is None or not vars(whole)["_model"] or whole.model is None:
            raise ValueError(
                "This guide has lost its model, which could not be copied or pickled with it. Use "
                "Posterior.from_guide(model, guide)."
            )
        if self.prototype_trace is None:
            self._setup_from(data, {k: v for k, v in kwargs.items() if k != "num_samples"})
        if hasattr(whole, "source_for"):  # its draws are stored
            size = sum(site["value"].numel() for site in self._latents.values()) or 1
            kwargs.setdefault("num_samples", min(max(_MOST_STORED // size, 32), 1000))
        return Posterior.from_guide(whole.model, whole, *data, **kwargs)

    def _setup_from(self, data: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if holds_loader(data):
            Call.of_batch(self.model, next(iter(data[0])), kwargs)(self._setup_prototype)
        elif data or kwargs:
            self._setup_prototype(*data, **kwargs)
        elif self._loaded_inputs and declared_targets(self.model):
            with forked_random_state():
                as_call(self.model, made_up(self._loaded_inputs))(self._setup_prototype)

    def draw_source(self) -> Source:
        """Coherent draws of all sites, as a snapshot."""
        raise TypeError(f"{type(self).__name__} must define draw_source().")

    def network_scale_rate(self, name: str) -> float | None:
        """The default learning rate of a parameter that sets the spread of a network's weights.

        It is low: scales that grow before the means have found a mode switch most hidden units
        off for good.
        """
        return None

    def notice(self, call: Call, read: Callable[[str], Tensor] | None = None) -> None:
        """Hear of some training rows, outside any compiled step. `read` gives the parameters."""

    @property
    def listens(self) -> bool:
        """Whether `notice` does anything."""
        return type(self).notice is not Guide.notice

    def _notice_if_eager(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.prototype_trace is not None and torch.is_grad_enabled() and checks.are_immediate():
            call = Call.padded(self.model, args, kwargs)
            self.notice(convert(self.model, call, data_format(self.model, call)))

    def check_sites(self, structure: Structure) -> None:
        structure.require_continuous(type(self).__name__)

    def initialise(self, structure: Structure) -> None:
        """Create the parameters, with `add_parameter`, once the model's sites are known."""

    def leave_out(self, names: Collection[str]) -> None:
        """Stop guiding these missing values, which nothing reads; the loss then sums them out."""
        self.unguided = tuple({*self.unguided, *names})
        self._latents = {n: site for n, site in self._latents.items() if n not in names}
        self._prototype_frames = _frames(self._latents)

    def add_parameter(self, name: str, value: Tensor) -> None:
        loaded = self._parameters.get(_key(name))
        if loaded is not None and loaded.shape != value.shape:
            raise ValueError(
                f"The loaded parameter {name!r} has shape {tuple(loaded.shape)}, but this model "
                f"needs {tuple(value.shape)}."
            )
        if loaded is None:
            self._parameters[_key(name)] = nn.Parameter(value.detach().clone().contiguous())
        else:  # an optimiser may hold it
            loaded.data = loaded.data.to(value).contiguous()

    def parameter(self, name: str) -> Tensor:
        """The parameter's value, announced to Pyro so that SVI trains it."""
        return owned_param(self, name, self.stored_parameter(name))

    def stored_parameter(self, name: str) -> Tensor:
        value = self._parameters[_key(name)]
        assert value is not None
        return value

    def _named_parameters(self) -> dict[str, Any]:
        return {key.replace("/", "."): value for key, value in self._parameters.items()}

    def latent_sites(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Site, Any]]:
        """Each latent site of the model, in its order, with a context that enters its plates."""
        if self.prototype_trace is None:
            self._setup_prototype(*args, **kwargs)
        if self.unguided and not sites.in_own_loss.get():
            self._refuse_stock_loss()
        take_loaded(self, self._named_parameters)
        plates = self._create_plates(*args, **kwargs)
        for name, site in self._latents.items():
            yield name, site, _entered([plates[frame.name] for frame in site["cond_indep_stack"]])

    def _refuse_stock_loss(self) -> None:
        """It would draw the sites that this guide leaves out from their prior, and only warn."""
        callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
        loss = next((caller for caller in callers if isinstance(caller, ELBO)), None)
        if loss is None or type(loss).__module__.startswith("pyrobnn."):
            return
        summed = self._annotated if isinstance(loss, TraceEnum_ELBO) else ()
        if left := [name for name in self.unguided if name not in summed]:
            raise ValueError(
                f"The guide leaves {left} to be summed out, and {type(loss).__name__} cannot do "
                "that. Use pyrobnn.ELBO, or TraceEnum_ELBO with config_enumerate(model)."
            )

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        # Lightning may first run it to validate: in inference mode, and perhaps autocasting.
        with torch.inference_mode(False), without_autocast():
            self._inspect(*map_arrays(_ordinary, (args, kwargs), ""))

    def _inspect(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        call = prepare(self.model, Call.padded(self.model, args, kwargs))
        structure = inspect_model(self.model, call, self._start)
        self.check_sites(structure)
        found, unread = structure.samples, structure.summed.unread
        guided = {*structure.latents, *(n for n in unread if self._can_impute(n, structure))}
        trace = structure.trace.copy()
        for node in [node for node in trace.nodes if node not in guided]:
            trace.remove_node(node)
        frames = _frames(trace.nodes)
        for frame in frames.values():
            self._check_plate(frame, structure)
        for name, site in trace.nodes.items():
            prior = site["fn"]
            hints = {sites.IS_READ: name not in unread} if sites.observed_half(name, found) else {}
            if site["infer"].get(sites.IS_PYRO_SAMPLE):
                hints[HAS_FIXED_PRIOR] = not prior.log_prob(site["value"].detach()).requires_grad
            site.update(fn=detach(prior), value=site["value"].detach(), infer=site["infer"] | hints)
        if self.master is not None:
            self.master()._check_prototype(trace)
        self._latents = dict(trace.nodes)
        if self._start in (default_start, fresh_start):
            _start_noise_from_misfit(self._latents, structure.observed)
        with torch.no_grad(), placeholder.replaced_in(self):
            self.initialise(structure)
        self._prototype_frames, self.outline = frames, structure.outline
        self.unguided = tuple(name for name in structure.summed.names if name not in guided)
        self._annotated = [n for n in self.unguided if found[n]["infer"].get("enumerate")]
        self.prototype_trace = trace

    def _can_impute(self, name: str, structure: Structure) -> bool:
        """Missing values that nothing reads are guided too, where each keeps its place."""
        site = structure.samples[name]
        is_discrete = site["fn"].support.is_discrete or structure.summed.discrete
        is_in_place = all(self._knows_rows(f, structure) for f in site["cond_indep_stack"])
        return is_in_place and not is_discrete and name not in self.unguided

    def _knows_rows(self, frame: Any, structure: Structure) -> bool:
        whole = self if self.master is None else self.master()
        is_whole = frame.full_size == frame.size or structure.draws_own_subsample(frame.name)
        return bool(frame.vectorized and (is_whole or whole.create_plates is not None))

    def _check_plate(self, frame: Any, structure: Structure) -> None:
        if not frame.vectorized:
            raise ValueError(
                f"{type(self).__name__} needs `with pyro.plate({frame.name!r}, ...)`, not a loop."
            )
        if not self._knows_rows(frame, structure):
            raise ValueError(
                f"The plate {frame.name!r} holds latent sites and is given a subsample, so the "
                "guide must know the same indices: pass create_plates."
            )

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        # A guide that has not run yet has no parameters to load into.
        own = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        with placeholder.replaced_in(self):
            if self.prototype_trace is None:
                for key, value in own.items():
                    self._parameters.setdefault(key, nn.Parameter(value.clone()))
                self._loaded_inputs = args[0].get("inputs")
            super()._load_from_state_dict(state_dict, prefix, *args)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.pop(prefix + placeholder.NAME, None)
        # With these, a guide that is loaded gives its posterior without seeing any data.
        metadata = getattr(destination, "_metadata", {}).get(prefix[:-1], {})
        metadata["inputs"] = self.outline.inputs if self.outline else self._loaded_inputs


def _ordinary(value: Any, _: str) -> Any:
    return value.clone() if isinstance(value, Tensor) and value.is_inference() else value


def _start_noise_from_misfit(latents: Mapping[str, Site], observed: Mapping[str, Site]) -> None:
    """A `BNN`'s noise starts at a share of each output's first misfit, whatever its units."""
    site, target = latents.get("likelihood.scale"), observed.get("y")
    if site is None or target is None or sites.START not in site["infer"]:
        return
    predicted, scale = sites.base_distribution(target["fn"]), site["value"]
    if type(predicted) in (Normal, StudentT) and predicted.loc.shape == target["value"].shape:
        misfit = (predicted.loc.detach() - target["value"]).abs().reshape(-1, *scale.shape)
        start = _FIRST_NOISE * misfit.nanmedian(0).values
        site["value"] = torch.where((start > 0) & start.isfinite(), start, scale).to(scale)


def _frames(latents: Mapping[str, Site]) -> dict[str, Any]:
    return {frame.name: frame for site in latents.values() for frame in site["cond_indep_stack"]}


def _is_picklable(model: Model, guide: Guide) -> bool:
    class Trial(pickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            return 0 if value is guide or isinstance(value, Tensor) else None

    try:
        Trial(io.BytesIO()).dump(model)
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError):
        return False
    return True


def _key(name: str) -> str:
    return name.replace(".", "/")  # torch reads a dot as a submodule


@contextmanager
def _entered(plates: list[Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for plate in plates:
            stack.enter_context(plate)
        yield
