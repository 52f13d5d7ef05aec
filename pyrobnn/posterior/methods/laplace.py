"""A Gaussian around a mode, and networks that are linearised there (Immer et al. 2021)."""

from collections.abc import Mapping
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from pyrobnn.core.calls import Call
from pyrobnn.core.data import copies
from pyrobnn.core.threads import exclusive
from pyrobnn.distributions.matrix_normal import noise_like
from pyrobnn.engine.batching import Mapper
from pyrobnn.posterior import pieces
from pyrobnn.posterior.evaluator import Request
from pyrobnn.posterior.posterior import Posterior
from pyrobnn.posterior.sources import Draws, GaussianDraws, Parametric, Product, grouped, ungrouped
from pyrobnn.primitives import sites
from pyrobnn.target.minibatch import Rows
from pyrobnn.target.runs import run_at

_MOST_GRADIENTS = 2**22  # entries, of all the rows of a chunk


class KroneckerDraws(Parametric):
    """`loc` + `outputs` (`scale` ∘ ξ) `inputs`ᵀ, for two orthogonal matrices."""

    kind = "kronecker"

    def __init__(self, name: str, loc: Tensor, outputs: Tensor, inputs: Tensor, scale: Tensor):
        self._name, self._loc = name, loc.detach().clone()
        self._outputs, self._inputs, self._scale = (
            part.detach().to(loc, copy=True) for part in (outputs, inputs, scale)
        )

    def draw(self, count: int, generator: torch.Generator) -> Draws:
        noise = self._scale * noise_like(self._loc, generator)((count, *self._scale.shape))
        deviations = self._outputs @ noise @ self._inputs.T
        return {self._name: self._loc + deviations.reshape(count, *self._loc.shape)}

    def example(self) -> Draws:
        return {self._name: self._loc.clone()}

    def moments(self) -> tuple[Draws, Draws]:
        variance = self._outputs.square() @ self._scale.square() @ self._inputs.square().T
        return self.example(), {self._name: variance.sqrt().reshape(self._loc.shape)}

    def whitened(self, gradients: Draws) -> Tensor:
        """Each row's gradient with respect to ξ."""
        matrices = gradients[self._name].reshape(-1, *self._scale.shape)
        return (self._outputs.T @ matrices @ self._inputs * self._scale).flatten(1)

    def state(self) -> tuple[dict[str, Tensor], Any]:
        names = ("loc", "outputs", "inputs", "scale")
        return {name: getattr(self, f"_{name}") for name in names}, self._name

    @classmethod
    def from_state(cls, tensors: Mapping[str, Tensor], description: Any) -> "KroneckerDraws":
        return cls(description, **tensors)


class LaplaceDraws(Parametric):
    """Gaussian `blocks`, and `constants` for the sites that stay at the mode."""

    kind = "laplace"

    def __init__(self, blocks: Product, constants: Draws, is_linearised: bool) -> None:
        self.gaussian, self.is_linearised = blocks, is_linearised
        self.constants = copies(constants)
        self._centres = blocks.example()

    def handler(self, is_plan: bool) -> Messenger:
        # A plan follows draws through the network, which it cannot do inside a derivative.
        return _AtMode(self.constants, self._centres if self.is_linearised and not is_plan else {})

    def draw(self, count: int, generator: torch.Generator) -> Draws:
        fixed = {name: value.expand(count, *value.shape) for name, value in self.constants.items()}
        return fixed | self.gaussian.draw(count, generator)

    def example(self) -> Draws:
        return copies(self.constants) | self.gaussian.example()

    def moments(self) -> tuple[Draws, Draws]:
        means, deviations = self.gaussian.moments()
        zeros = {name: torch.zeros_like(value) for name, value in self.constants.items()}
        return copies(self.constants) | means, zeros | deviations

    def distribution(self, name: str, earlier: Mapping[str, Tensor]) -> Any:
        return None if name in self.constants else self.gaussian.distribution(name, earlier)

    def state(self) -> tuple[dict[str, Tensor], Any]:
        tensors, blocks = self.gaussian.state()
        description = {"blocks": blocks, "linearised": self.is_linearised}
        return grouped({"blocks": tensors, "constants": self.constants}), description

    @classmethod
    def from_state(cls, tensors: Mapping[str, Tensor], description: Any) -> "LaplaceDraws":
        blocks = Product.from_state(ungrouped(tensors, "blocks"), description["blocks"])
        return cls(blocks, ungrouped(tensors, "constants"), description["linearised"])


class _AtMode(Messenger):
    def __init__(self, constants: Mapping[str, Tensor], centres: Draws) -> None:
        super().__init__()
        self._constants, self._centres = constants, centres

    def _pyro_sample(self, msg: sites.Site) -> None:
        name = msg["name"]
        if name in self._constants:
            msg["value"] = self._constants[name]
        elif name in self._centres:
            msg["infer"] = {**msg["infer"], sites.CENTRE: self._centres[name]}


class LaplacePosterior(Posterior):
    """The `Posterior` that `Laplace.fit` returns, which adds `log_evidence` and `output_moments`.

    `pyrobnn.load` restores both.
    """

    @property
    def log_evidence(self) -> float:
        """The Laplace estimate of log p(targets | inputs), for the whole training set.

        It counts one mode. Compare it only between fits of the same targets with the same kind of
        curvature.
        """
        return float(self._contents.settings["log_evidence"])

    @exclusive
    def output_moments(self, *inputs: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Compute the exact mean and covariance of the linearised network's outputs.

        This takes the whole Jacobian of each row, so it suits small networks and last layers. If an
        input requires gradients, the results carry them.

        Args:
            *inputs: The model's arguments without the targets, or one `DataLoader`.
            **kwargs: The model's keyword arguments.

        Returns:
            The mean, with shape (rows, K) for K outputs, and the covariance, with shape
            (rows, K, K).

        Raises:
            ValueError: If the model does not run exactly one network.
        """
        parts = pieces.of(self, inputs, kwargs, Request(), 0, "unused")
        has_grad = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(has_grad):
            mean, covariance = pieces.joined([self._output_moments(piece.call) for piece in parts])
        return mean, covariance

    def _output_moments(self, call: Call) -> tuple[Tensor, Tensor]:
        source, tensors = self._source, call.flatten().tensors
        keeps_graph = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        options: Any = {
            "retain_graph": True,
            "create_graph": keeps_graph,
            "materialize_grads": True,
        }
        assert isinstance(source, LaplaceDraws)
        plan, rows, mapper = self._evaluator.plan(call), Rows(call), Mapper()
        if len(plan.outputs) != 1:
            raise ValueError(f"output_moments needs one network; got {list(plan.outputs)}.")
        mode, centres = source.example(), source.gaussian.example()
        targets = rows.take(slice(1))
        mode |= self._evaluator.plan(targets).placeholders

        def of_row(arguments: Any) -> Tensor:
            own, index = arguments
            (output,) = run_at(self._frozen, rows.take(index), mode | own)[1].values()
            return output.mean(0).flatten()  # over any views

        means, covariances = [], []
        indices = torch.arange(rows.count, device=self._format.device)
        for chunk in indices.split(max(_MOST_GRADIENTS // source.width, 1)):
            own = {n: v.expand(len(chunk), *v.shape).clone() for n, v in centres.items()}
            with torch.enable_grad():
                leaves = [value.requires_grad_() for value in own.values()]
                outputs = mapper(of_row, (own, chunk[:, None]))
                slopes = (torch.autograd.grad(total, leaves, **options) for total in outputs.sum(0))
                roots = [_whitened(source.gaussian, dict(zip(own, g, strict=True))) for g in slopes]
            root = torch.stack(roots, 1)
            means.append(outputs if keeps_graph else outputs.detach())
            covariances.append(root @ root.mT)
        return torch.cat(means), torch.cat(covariances)


def _whitened(gaussian: Product, gradients: Draws) -> Tensor:
    parts = []
    for block in gaussian.parts:
        if isinstance(block, GaussianDraws):
            flat = block.layout.flatten(gradients)
            parts += [flat * block.scale, flat @ block.factor]
        elif isinstance(block, KroneckerDraws):
            parts.append(block.whitened(gradients))
    return torch.cat(parts, 1)
