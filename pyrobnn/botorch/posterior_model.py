"""Any posterior as a BoTorch model."""

from functools import cached_property
from typing import Any

import torch
from botorch.acquisition.objective import PosteriorTransform, ScalarizedPosteriorTransform
from botorch.models.model import Model
from torch import Size, Tensor, nn

from pyrobnn.botorch.draws import FunctionDraws
from pyrobnn.core import checks, data
from pyrobnn.core.devices import widest
from pyrobnn.evaluation.calibration import require_posterior
from pyrobnn.posterior import Posterior, Prediction, shares
from pyrobnn.posterior.evaluator import Request
from pyrobnn.posterior.module import FixedDraws
from pyrobnn.posterior.pieces import common_seed
from pyrobnn.target.inputs import made_up

_DRAWN_ROWS = 2**16  # draws times rows, in one call of the network
_MOST_REPEATS = 384  # of a few draws with unequal weights, in all


class PosteriorModel(Model):
    """Wrap a posterior that you have fitted, so that BoTorch's acquisition functions can use it.

    Each draw of the posterior becomes one fixed function, so an acquisition function is
    deterministic and differentiable. The outputs are the means of the target, or for a classifier
    the probabilities of the classes. Neither the inputs nor the outputs are scaled.

    Args:
        posterior: The `Posterior` of a model with one input array, of the shape (rows, inputs).
        num_samples: The number of draws, by default 128. A posterior that stores fewer uses all
            that it has.
        seed: Chooses the draws. Models that are used together need different seeds. None, the
            default, takes one from torch's global generator.
        example: Some rows of inputs. They are needed only if the posterior has no record of the
            shape of its input.
        site: The name of the site to optimise, if the model has several targets. None, the
            default, uses the model's only target.

    Attributes:
        posterior_: The wrapped `Posterior`.

    Raises:
        TypeError: If `posterior` is not a `Posterior`.
        ValueError: If the shape of the input is unknown, and `example` is not given.

    Examples:
        >>> import torch, pyrobnn
        >>> from pyrobnn.botorch import PosteriorModel
        >>> x, y = torch.rand(10, 2), torch.randn(10)
        >>> ensemble = pyrobnn.Ensemble(pyrobnn.BNN(torch.nn.Linear(2, 1)), 4)
        >>> model = PosteriorModel(ensemble.fit(x, y, num_steps=5, progress=False))
        >>> model.posterior(torch.rand(3, 2)).mean.shape
        torch.Size([3, 1])
    """

    def __init__(
        self,
        posterior: Posterior,
        num_samples: int = 128,
        seed: int | None = None,
        *,
        example: Any = None,
        site: str | None = None,
    ) -> None:
        super().__init__()
        self.posterior_ = require_posterior(posterior)
        if example is None:
            example = next(iter(made_up(posterior._known_inputs() or {}).values()), None)
        if not data.is_array(example):
            raise ValueError(
                "The posterior does not know of one input of the shape (rows, d). Pass some rows "
                "as example=."
            )
        example = data.as_tensor(example, "example")[:1]
        request = Request.of(num_samples, site)
        self._functions = Functions(posterior, request, common_seed(seed), example)
        self._num_outputs = self._functions(example.reshape(1, -1).double())[0].shape[-1]

    @property
    def num_outputs(self) -> int:
        return self._num_outputs

    @property
    def batch_shape(self) -> Size:
        return Size()

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> FunctionDraws:
        """Evaluate every draw at some points. BoTorch's acquisition functions call this.

        Args:
            X: The points, with the shape (batch..., q, inputs). The q points of a batch are the
                candidates that are considered together.
            output_indices: The positions of the outputs to keep. None, the default, keeps all.
            observation_noise: False, the default, gives the function values alone. True adds
                Gaussian noise with each draw's own variance. A tensor gives the variance, and must
                broadcast to (batch..., q, outputs).
            posterior_transform: A BoTorch transform to apply to each draw, by default none.

        Returns:
            A BoTorch posterior, whose `mean` and `variance` have the shape (batch..., q, outputs).

        Raises:
            ValueError: If `X` has the wrong number of inputs.
            NotImplementedError: If observation noise is combined with a transform other than a
                `ScalarizedPosteriorTransform`.
        """
        values, noise = (
            part.unflatten(1, X.shape[:-1]).to(X.dtype if X.is_floating_point() else part.dtype)
            for part in self._draws_at(X.reshape(-1, X.shape[-1]))
        )
        if output_indices is not None:
            values, noise = values[..., output_indices], noise[..., output_indices]
        if isinstance(observation_noise, Tensor):
            noise = observation_noise.to(values).expand_as(values)
        is_noisy = observation_noise is not False
        if posterior_transform is not None:
            values = posterior_transform.evaluate(values)
            values = values[..., None] if values.dim() < noise.dim() else values
            if isinstance(posterior_transform, ScalarizedPosteriorTransform):
                noise = (noise @ posterior_transform.weights.to(noise).square())[..., None]
            elif is_noisy:
                raise NotImplementedError("Only a scalarised transform takes observation noise.")
        return FunctionDraws(values, noise if is_noisy else None)

    def _draws_at(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Each draw's means and noise variances: (draws, rows, outputs)."""
        return self._functions(points)

    def fantasize(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(
            "Acquisitions that look ahead, such as the knowledge gradient, would need a fit for "
            "each imagined result. Use qLogNoisyExpectedImprovement or qUpperConfidenceBound."
        )


class Functions:
    """The fixed draws of a posterior, as one function of (rows, d) points."""

    def __init__(self, posterior: Posterior, request: Request, seed: int, example: Tensor) -> None:
        self._posterior, self._request, self._example = posterior, request, example
        self._seed = checks.count("seed", seed, minimum=0)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_recorded"}

    @cached_property
    def _recorded(self) -> tuple[nn.Module, Tensor]:
        """The module, and its draws with the repeats that make them count equally."""
        found = []

        def read(prediction: Prediction) -> dict[str, Tensor]:
            found.append(prediction.weights)
            means = prediction.means
            if prediction.is_classification:
                return {"means": means, "noise": means * (1 - means)}
            return {"means": means, "noise": prediction._noise_variances()}

        draws = FixedDraws(self._posterior, self._request, self._seed, read)
        module = draws.module_like(self._example.expand(2, *self._example.shape[1:]))
        weights, device = found[-1].detach().cpu().double(), next(module.buffers()).device
        count = len(weights) if weights.min() == weights.max() else max(len(weights), _MOST_REPEATS)
        index = shares.spread_by_weight(weights, count, 0.5)
        return module.to(widest(device)), index.to(device)

    def __call__(self, points: Tensor) -> tuple[Tensor, Tensor]:
        if points.shape[-1] != (width := self._example.numel()):
            raise ValueError(f"The model takes {width} inputs; X has {points.shape[-1]}.")
        module, index = self._recorded
        places: Any = slice(None)
        if not (points.requires_grad and torch.is_grad_enabled()):
            # Every candidate comes with the same pending and baseline points.
            points, places = points.unique(dim=0, return_inverse=True)
        rows = points.to(index.device).reshape(-1, *self._example.shape[1:])
        parts = [module(part) for part in rows.split(max(_DRAWN_ROWS // len(index), 1))]
        means, noise = (torch.cat([part[name] for part in parts], 1) for name in parts[0])
        return tuple(  # type: ignore[return-value]
            part.reshape(len(part), len(rows), -1)[index].to(points.device)[:, places]
            for part in (means, noise)
        )
