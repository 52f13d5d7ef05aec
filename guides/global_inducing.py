"""Global inducing points (Ober and Aitchison 2021).

Learned pseudo inputs pass through the network as its weights are drawn, layer by layer. Each unit
draws from a Gaussian N(m, diag(s²)), conditioned on pseudo targets for its pre-activations at the
inputs that have reached it. The targets are those of the network of means m, plus learned offsets,
so a layer makes up for the noise of the layers below it. The density of a draw is known exactly,
and the loss is a true bound on the evidence.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyrobnn.core import checks, data
from pyrobnn.core.calls import Call, Model
from pyrobnn.core.randomness import spawn_generator
from pyrobnn.engine.batching import Mapper
from pyrobnn.errors import warn
from pyrobnn.guides.dropout import PointPart
from pyrobnn.guides.factorised import (
    FactorisedGuide,
    Part,
    Read,
    add_to_loss,
    is_free,
    parallel_draws,
)
from pyrobnn.guides.layer_regression import LayerRegression
from pyrobnn.guides.pseudo_inputs import PseudoInputs
from pyrobnn.guides.pseudo_pass import PseudoPass
from pyrobnn.posterior.sources import Parametric, Product, Source, StoredDraws
from pyrobnn.primitives import sites
from pyrobnn.primitives.layer_rules import Layer
from pyrobnn.primitives.sites import Site
from pyrobnn.target.initial_values import Start
from pyrobnn.target.structure import Structure

_POINTS, _MOST_POINTS, _IMAGES = 64, 192, 32
_DRAWS_AT_ONCE = 64


class AutoGlobalInducing(FactorisedGuide):
    """A guide that correlates the weights within each unit, and each layer with those before it.

    It learns pseudo inputs, passes them through the network, and draws each layer from a Bayesian
    linear regression on them (Ober and Aitchison 2021). Minus its loss is a lower bound on the log
    evidence. It covers dense layers and ungrouped convolutions, and other sites get independent
    Gaussians. Its posterior consists of stored draws.

    Args:
        model: The model to fit: a `BNN`, or any Pyro program.
        num_inducing: The number of pseudo inputs. With None it is 32 for a network with
            convolutions. For other networks it is 1.25 times the number of inputs of the last layer
            (counting the bias) if that lies between 64 and 192, and otherwise 64.
        init_scale: The starting standard deviation of every weight, before it is conditioned on the
            pseudo data. With None it is 0.01, or 1% of the root mean square of a weight tensor if
            that is less. The last layer then starts at the scale of its prior, provided that there
            are more pseudo inputs than it has inputs.
        init_loc_fn: A function from a site of the model to its starting value, such as Pyro's
            `init_to_median`. With None, weights start at the network's present values, and other
            sites at a value that is typical of their prior.
        create_plates: A function of the model's arguments that returns its `pyro.plate`s. The guide
            needs it if the model subsamples a plate with latent sites by indices that you pass in.
            With None, the guide builds the plates itself.

    Raises:
        ValueError: If an argument is out of range. The first run raises it if the model has no
            dense or convolutional layer with random weights.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.randn(20, 3), torch.randn(20)
        >>> model = pyrobnn.BNN(pyrobnn.models.MLP(3, [4], 1))
        >>> guide = pyrobnn.guides.AutoGlobalInducing(model, num_inducing=8)
        >>> history = pyrobnn.SVI(model, guide).fit(x, y, num_steps=3, progress=False)
        >>> guide.structure
        {'0.weight': 'per unit', '2.weight': 'per unit'}
    """

    _factor_rate = 0.0007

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
        call, matrices = structure.call, list(self.matrices())
        count = self._count or _usual_count([self._latents[name]["value"] for name in matrices])
        try:
            inputs = PseudoInputs(call, count)
            layers = _survey(self.model, inputs, count, self._latents, matrices)
        except (RuntimeError, IndexError, ValueError):
            # Its rows cannot be taken apart, as the nodes of a graph cannot, so all are used.
            inputs = PseudoInputs(call, None)
            layers = _survey(self.model, inputs, count, self._latents, matrices)
        self._report_unreached([name for name in matrices if name not in layers], bool(layers))
        frame = structure.frame(sites.DATA_PLATE)
        rows = None if self._init_scale else (frame.full_size or frame.size) if frame else count
        self._network = _NetworkPart(self, inputs, count, layers, rows)
        if layers:
            self._latents = _with_layers_together(self._latents, self._network.names)
        super().initialise(structure)

    def _report_unreached(self, names: list[str], has_layers: bool) -> None:
        if not has_layers and self.master is None:
            raise ValueError(
                f"AutoGlobalInducing found no dense or convolutional layer whose weight is one of "
                f"{names}. It follows nn.Linear, nn.Conv1d to nn.Conv3d without groups, and their "
                "forms in torch.nn.functional. Write x @ w.T as F.linear(x, w), or use "
                "AutoMatrixNormal, alone or as the component of an AutoMixture."
            )
        if names := [n for n in names if self._latents[n]["infer"].get(sites.INPUT_AXIS, 1) == 1]:
            warn(
                f"AutoGlobalInducing cannot reach {', '.join(names)}: it follows dense layers and "
                "convolutions without groups. These weights get independent Gaussians."
            )

    def notice(self, call: Call, read: Read | None = None) -> None:
        if self.prototype_trace is not None and self._network.names:
            self._network.inputs.widen(call, read or self.stored_parameter)

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        if all(isinstance(p, torch.nn.Parameter) for p in self._parameters.values()):
            self._notice_if_eager(args, kwargs)  # else they are lent by a mixture
        return super().forward(*args, **kwargs)

    def make_parts(self) -> list[Part]:
        return [self._network] if self._network.names else []

    @property
    def structure(self) -> dict[str, str]:
        """A dict from the name of each layer's weight to `"per unit"` or `"shared"`.

        It says whether each unit of the layer has its own precisions for the pseudo targets. The
        units share them where a draw would otherwise take more than 3 million operations. The guide
        must have run.
        """
        self.require_fitted()
        layers = self._network.layers.items()
        return {name: "shared" if layer.is_shared else "per unit" for name, layer in layers}

    def centre(self, read: Read) -> dict[str, Tensor]:
        """As `median`, but with gradients."""
        free = {name: read(f"loc.{name}") for name in self._layout.shapes}
        return self._layout.constrain(free) | {n: read(f"loc.{n}") for n in self._network.names}

    def draw_source(self) -> Parametric:
        raise TypeError("A draw of AutoGlobalInducing needs its model: use guide.posterior().")

    def source_for(self, call: Call, count: int) -> Source:
        """A draw needs the model, which a saved posterior does not hold, so draws are stored."""
        self.require_fitted()
        with torch.no_grad():
            like, others = self.stored_parameter(f"loc.{next(iter(self._latents))}"), {}
            if self._layout.shapes:
                others = self.gaussian_source().draw(count, spawn_generator(like.device))
            draws = self._network.draw_many(self.stored_parameter, others, count)[0]
        return StoredDraws({n: (others | draws)[n][None] for n in self._latents})


def _usual_count(weights: list[Tensor]) -> int:
    if any(weight.dim() > 2 for weight in weights):
        return _IMAGES
    enough = math.ceil(1.25 * (weights[-1].shape[1] + 1)) if weights else 0
    return enough if _POINTS < enough <= _MOST_POINTS else _POINTS


def _survey(
    model: Model, inputs: PseudoInputs, count: int, latents: Mapping[str, Site], matrices: list[str]
) -> dict[str, LayerRegression]:
    """The layers that the pseudo inputs reach. Only inputs that reach one are learned."""
    values = {name: site["value"] for name, site in latents.items()}
    leaves = {name: value.clone().requires_grad_() for name, value in inputs.starts.items()}
    run, reached = PseudoPass(values, count), []
    layers: dict[str, LayerRegression] = {}

    def visit(layer: Layer, weight: str, bias: str | None) -> Tensor:
        taken = {name for known in layers.values() for name in known.names}
        if weight not in taken and layer.groups == 1:
            fits = bias is not None and bias not in taken and is_free(latents[bias])
            fits = fits and values[bias or ""].shape == values[weight].shape[:1]
            own = {name: values[name] for name in (weight, bias if fits else None) if name}
            layers[weight] = LayerRegression.of(layer, count, own, run.priors)
            reached.append(layer.input.sum())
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
        self,
        guide: AutoGlobalInducing,
        inputs: PseudoInputs,
        count: int,
        layers: dict[str, LayerRegression],
        data_rows: int | None,
    ) -> None:
        self._guide, self.inputs, self._count, self.layers = guide, inputs, count, layers
        own = {name for layer in layers.values() for name in layer.names}
        self.names = tuple(name for name in guide._latents if name in own)
        self._mapper, self._data_rows = Mapper(), data_rows

    def starts(self) -> dict[str, Tensor]:
        latents, starts = self._guide._latents, dict(self.inputs.starts)
        for name, layer in self.layers.items():
            rows = self._data_rows if name == next(reversed(self.layers)) else None
            starts |= layer.starts(self._guide.initial_log_scale(latents[name]), rows)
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
        model, call, count = self._guide.model, self.inputs.call(read), self._count
        centre = self._guide.centre(read)
        targets: dict[str, Tensor] = {}
        draws: dict[str, Tensor] = {}

        def at_centre(layer: Layer, weight: str, bias: str | None) -> Tensor:
            output = layer(layer.input, layer.weight, layer.bias)
            targets.setdefault(weight, output)
            return output

        PseudoPass(centre, count).run(model, call, self.layers, at_centre)
        run, log_densities = PseudoPass({**centre, **others}, count), []

        def drawn(layer: Layer, weight: str, bias: str | None) -> Tensor:
            if weight not in draws:
                misfit = targets[weight] - layer(layer.input, layer.weight, layer.bias)
                values, log_density = self.layers[weight].draw(read, layer, misfit, run.priors)
                draws.update(values)
                log_densities.append(log_density)
            return layer(layer.input, draws[weight], draws.get(bias or "", layer.bias))

        run.run(model, call, self.layers, drawn)
        return draws, sum(log_densities[1:], log_densities[0])

    def draw_many(
        self, read: Read, others: Mapping[str, Tensor], count: int
    ) -> tuple[dict[str, Tensor], Tensor]:
        blocks = []
        for index in torch.arange(count).split(_DRAWS_AT_ONCE):
            given = {name: value[index] for name, value in others.items()}
            blocks.append(self._mapper(lambda pair: self.draw(read, pair[1]), (index, given)))
        draws, log_densities = data.join(torch.cat, blocks)
        return draws, log_densities

    def source(self, read: Read) -> Any:
        """The network of means, which is only the guide's `median`."""
        return Product([PointPart(self._guide._latents[n]).source(read) for n in self.names])
