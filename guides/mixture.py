"""An equal mixture of guides, each in a mode of its own.

The loss is the mean of the components' losses. Where those are negative ELBOs, the mean ELBO is at
most the ELBO of the mixture, and at most log(size) below it; so it bounds the log evidence too.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoGuide
from pyro.poutine.guide import GuideMessenger
from torch import Tensor

from pyrobnn.core import checks
from pyrobnn.core.calls import Call, Model
from pyrobnn.core.threads import exclusive
from pyrobnn.engine.batching import Mapper, PerMemberNoise, select
from pyrobnn.engine.reachable import reachable_modules
from pyrobnn.errors import warn
from pyrobnn.guides.base import Guide
from pyrobnn.guides.factorised import add_to_loss, parallel_draws
from pyrobnn.guides.global_inducing import AutoGlobalInducing
from pyrobnn.posterior import Posterior
from pyrobnn.posterior.methods.from_guides import guide_source
from pyrobnn.posterior.sources import Source, mixture_of
from pyrobnn.primitives import sites
from pyrobnn.primitives.ownership import take_loaded
from pyrobnn.target.initial_values import default_start, fresh_start
from pyrobnn.target.loaders import holds_loader
from pyrobnn.target.structure import Structure

Tensors = Mapping[str, Tensor]


class AutoMixture(Guide):
    """An equally weighted mixture of guides, which can cover several modes of the posterior.

    The components start at different weights, and so usually end in different modes. The loss is
    the mean of their losses. If each of those is minus an ELBO, then minus the loss is a lower
    bound on the log evidence, and at most log(`size`) below the ELBO of the mixture. With
    `pyrobnn.ELBO` a step updates all components at once, whereas Pyro's own losses update one at
    random.

    Args:
        model: The model to fit: a `BNN`, or any Pyro program. Its learned parameters are shared by
            all components.
        component: A function that makes one autoguide from the model: a guide class, Pyro's
            included, or a `functools.partial` of one that sets its other arguments. The default is
            `AutoGlobalInducing`. Give Pyro's guides a random `init_loc_fn`, such as
            `init_to_median`.
        size: The number of components, by default 8. With the guides of `pyrobnn.guides`, the first
            starts at the network's weights, and the others at shuffled and enlarged copies of them.

    Attributes:
        size: The number of components.

    Raises:
        TypeError: If `component` does not make an autoguide, or makes a mixture or one of Pyro's
            messenger guides.
        ValueError: If `size` is below 1. The first run raises it if the model has a layer that is
            updating running statistics, such as batch normalisation in training mode.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.randn(20, 3), torch.randn(20)
        >>> model = pyrobnn.BNN(pyrobnn.models.MLP(3, [4], 1))
        >>> guide = pyrobnn.guides.AutoMixture(model, pyrobnn.guides.AutoMeanField, size=2)
        >>> history = pyrobnn.SVI(model, guide).fit(x, y, num_steps=3, progress=False)
        >>> guide.posterior().predict(x[:2], num_samples=10).mean.shape
        torch.Size([2])
    """

    def __init__(
        self, model: Model, component: Callable[[Model], Any] = AutoGlobalInducing, size: int = 8
    ) -> None:
        if isinstance(component, AutoGuide) or not callable(component):
            raise TypeError(
                "component must make a guide from the model: pass a class, such as AutoMeanField, "
                f"or a functools.partial of one; got {type(component).__name__}."
            )
        first = component(model)
        if not isinstance(first, AutoGuide) or isinstance(first, GuideMessenger | AutoMixture):
            raise TypeError(
                "component must make an autoguide that is not itself a mixture or a messenger; it "
                f"made a {type(first).__name__}."
            )
        super().__init__(model, getattr(first, "_start", None), first.create_plates)
        self.size = checks.count("size", size)
        # One guide stands for each in turn. Inside a tuple, its parameters are not registered.
        self._guides: tuple[Any, ...] = (first, *(component(model) for _ in range(size - 1)))
        self._mapper, self._is_pinned = Mapper(), False

    def check_sites(self, structure: Structure) -> None:
        super().check_sites(structure)
        for module in reachable_modules(self.model).values():
            for name, layer in module.named_modules():
                if layer.training and getattr(layer, "running_mean", None) is not None:
                    raise ValueError(
                        f"The components of AutoMixture would share the running statistics of "
                        f"{name!r} ({type(layer).__name__}), which suit none of them. Use "
                        "GroupNorm, put a pretrained layer in eval() mode, or use pyrobnn.Ensemble."
                    )

    def initialise(self, structure: Structure) -> None:
        tables = []
        for index, guide in enumerate(self._guides):
            if isinstance(guide, Guide):
                guide.leave_out(self.unguided)
                if index and guide._start is default_start:
                    guide._start = fresh_start
            with poutine.block():
                structure.call(guide.forward)
            tables.append({n.replace("/", "."): p for n, p in guide.named_parameters()})
        are_alike = all(table[n].equal(tables[0][n]) for table in tables for n in table)
        if are_alike and self.size > 1 and not isinstance(self._guides[0], Guide):
            warn(
                "The mixture's components start at one point, and may end in one mode. Give them "
                "a random start: functools.partial(AutoNormal, init_loc_fn=init_to_median)."
            )
        for name in tables[0]:
            self.add_parameter(name, torch.stack([table[name] for table in tables]))
        self._guides = self._guides[:1]
        self._names = {n.replace("/", "."): n for n, _ in self._guides[0].named_parameters()}

    def network_scale_rate(self, name: str) -> float | None:
        guide = self._guides[0]
        return guide.network_scale_rate(name) if isinstance(guide, Guide) else None

    def notice(self, call: Call, read: Callable[[str], Tensor] | None = None) -> None:
        if self.prototype_trace is not None and isinstance(self._guides[0], Guide):
            self._guides[0].notice(call, self.stored_parameter)

    def leave_out(self, names: Collection[str]) -> None:
        super().leave_out(names)
        if self.prototype_trace is not None and isinstance(self._guides[0], Guide):
            self._guides[0].leave_out(names)

    def _stacked(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Tensor]:
        if self.prototype_trace is None:
            self._setup_prototype(*args, **kwargs)
        take_loaded(self, self._named_parameters)
        self._notice_if_eager(args, kwargs)
        return {name: self.parameter(name) for name in self._names}

    @contextmanager
    def _pinned(self, parameters: Tensors) -> Iterator[Any]:
        """The one guide, with the parameters of some component."""
        guide = self._guides[0]
        guide.master = self.master  # a list of guides makes the plates for all its parts
        with ExitStack() as stack:
            for name, value in parameters.items():
                path, _, key = self._names[name].rpartition(".")
                table = vars(guide.get_submodule(path))["_parameters"]
                stack.callback(table.__setitem__, key, table[key])
                table[key] = value
            stack.callback(setattr, self, "_is_pinned", False)
            self._is_pinned = True
            yield guide

    def over_components(self, function: Callable[[Tensor], Any], rows: Tensor, call: Call) -> Any:
        """Map `function` over `rows`, one for each component, which this guide then stands for."""

        def of_component(pair: tuple[Tensors, Tensor]) -> Any:
            with self._pinned(pair[0]):
                return function(pair[1])

        return self._mapper(of_component, (self._stacked(call.args, call.kwargs), rows))

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """A draw from a component that is chosen at random."""
        values: dict[str, Tensor]
        if self._is_pinned:
            values = self._guides[0].forward(*args, **kwargs)
            return values
        stacked = self._stacked(args, kwargs)
        if not torch.is_grad_enabled():
            if hasattr(self._guides[0], "see_training_data") and not sites.in_own_loss.get():
                warn("Called directly, these components give their modes. Use guide.posterior().")
            if parallel_draws():
                return self._each_from_its_own(stacked, Call(args, kwargs, ()))
        choice = torch.randint(self.size, (1,))
        with self._pinned({name: value[choice][0] for name, value in stacked.items()}) as guide:
            values = guide.forward(*args, **kwargs)
        return values

    def _each_from_its_own(self, stacked: Tensors, call: Call) -> dict[str, Tensor]:
        """Many draws at once, as `Predictive(parallel=True)` asks for."""
        shape = parallel_draws()
        factors: dict[str, bool] = {}  # whether each site of a component is one
        with poutine.trace() as subsamples:
            latents = list(self.latent_sites(*call.args, **call.kwargs))

        def draw(choice: Tensor) -> tuple[dict[str, Tensor], Tensor]:
            chosen = {name: value[choice[None]][0] for name, value in stacked.items()}
            with (
                self._pinned(chosen) as guide,
                PerMemberNoise(choice),
                poutine.block(),
                poutine.trace() as tracer,
                poutine.replay(trace=subsamples.trace),
            ):
                call(guide.forward)
            found = dict(sites.sample_sites(tracer.trace))
            log_density = torch.stack([*map(sites.log_density, found.values())]).sum()
            factors.update((name, site["is_observed"]) for name, site in found.items())
            return {n: s["value"] for n, s in found.items() if not s["is_observed"]}, log_density

        values, log_density = Mapper()(draw, torch.randint(self.size, (math.prod(shape),)))
        add_to_loss("mixture_log_density", log_density.reshape(shape))
        # `Predictive` looks for every site that it has seen in a single draw.
        for name in (name for name in factors if name not in self._latents):
            if factors[name]:
                add_to_loss(name, log_density.new_zeros(shape))
            else:
                value = values.pop(name).unflatten(0, shape)
                point = dist.Delta(value, event_dim=value.dim() - len(shape))
                pyro.sample(name, point, infer={"is_auxiliary": True})
        for name, site, plates in latents:
            own, event = values[name].shape[1:], site["fn"].event_shape
            batch = torch.broadcast_shapes(shape, own[: len(own) - len(event)])
            with plates:
                point = dist.Delta(values[name].reshape(batch + event), event_dim=len(event))
                values[name] = pyro.sample(name, point)
        return dict(values)

    def median(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Return the `median` of the first component.

        A point between the modes of several components would be a poor network.

        Args:
            *args: The model's arguments, which are needed only if the guide has not run yet.
            **kwargs: The model's keyword arguments.

        Returns:
            A dict from each site's name to a tensor of the site's shape.
        """
        stacked = self._stacked(args, kwargs)
        with self._pinned({name: value[0].detach() for name, value in stacked.items()}) as guide:
            values: dict[str, Tensor] = guide.median(*args, **kwargs)
        return values

    @exclusive
    def posterior(self, *data: Any, **kwargs: Any) -> Posterior:
        """Return the posterior of the whole mixture, as a snapshot that training does not change.

        Args:
            *data: The model's arguments on the training data, as arrays. They are needed if a
                component needs them, as `AutoHetSNGP` does, or if the guide has not run yet.
            **kwargs: The model's keyword arguments, and `num_samples`, the number of draws to keep
                where the posterior consists of stored draws. By default that is 1,000. Beyond about
                134,000 latent numbers it is fewer, down to 32.

        Returns:
            A `Posterior`, in which all components have the same weight.

        Raises:
            TypeError: If `data` is a `DataLoader`.
        """
        if holds_loader(data):
            raise TypeError("A mixture's posterior takes the training data as arrays, or no data.")
        return super().posterior(*data, **kwargs)

    def source_for(self, call: Call, count: int) -> Source:
        sources, stacked = [], self._stacked(call.args, call.kwargs)
        for index in range(self.size):
            with self._pinned(select({n: v.detach() for n, v in stacked.items()}, index)) as guide:
                sources.append(guide_source(guide, call, math.ceil(count / self.size)))
        return mixture_of(sources)
