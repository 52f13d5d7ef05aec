"""A Bayesian network as the surrogate of Bayesian optimisation."""

import copy
from typing import Any, Self

import torch
from botorch.models.model import Model
from torch import Tensor

from pyrobnn.botorch.posterior_model import Functions, PosteriorModel
from pyrobnn.botorch.surrogate import Chains, Surrogate
from pyrobnn.core import checks, data
from pyrobnn.core.devices import precise
from pyrobnn.core.randomness import random_integer, seeded
from pyrobnn.errors import NotFittedError
from pyrobnn.posterior.evaluator import Request


class BNNModel(PosteriorModel):
    """A ready-made Bayesian neural network to use as the surrogate in Bayesian optimisation.

    It is a BoTorch model, and takes the place of a Gaussian process. It scales the inputs and the
    targets itself, and predicts in their original units. The function is modelled as a quadratic
    trend plus a small network, and eight chains of MCLMC give 128 draws of it. Call `fit` before
    using it, and `update` after each round of evaluations.

    To keep a model, pickle it. Its `state_dict` is empty.

    Args:
        train_X: The points that have been evaluated, with the shape (rows, inputs), in any units.
        train_Y: Their values, with the shape (rows, objectives) or (rows,). BoTorch maximises.
        train_Yvar: The variance of the noise in each value, with the shape of `train_Y`. None, the
            default, infers one noise level for each objective.
        bounds: The lower and then the upper limits of the search space, with the shape
            (2, inputs). They keep the scaling of the inputs fixed as the data grow. None, the
            default, scales the inputs by the range of the data.
        effort: A factor on the number of the sampler's steps, by default 1.
        seed: Makes the fit and its updates repeatable. None, the default, takes a seed from
            torch's global generator.

    Attributes:
        train_X: All the points so far, with the shape (rows, inputs).
        train_Y: Their values, with the shape (rows, objectives).
        train_Yvar: Their noise variances, with the same shape, or None.
        posterior_: The `Posterior` of the last fit or update, in standardised units.

    Raises:
        ValueError: If the shapes do not agree, a value is NaN or infinite, a variance is negative,
            or a lower bound is above its upper bound.

    Examples:
        >>> import torch
        >>> from pyrobnn.botorch import BNNModel
        >>> X = torch.rand(10, 2, dtype=torch.float64)
        >>> model = BNNModel(X, -(X - 0.3).square().sum(1), bounds=[[0, 0], [1, 1]])
        >>> model.train_Y.shape
        torch.Size([10, 1])
        >>> mean = model.fit().posterior(X).mean  # takes some seconds  # doctest: +SKIP
    """

    def __init__(
        self,
        train_X: Any,
        train_Y: Any,
        train_Yvar: Any = None,
        *,
        bounds: Any = None,
        effort: float = 1.0,
        seed: int | None = None,
    ) -> None:
        Model.__init__(self)
        self.train_X, self.train_Y, self.train_Yvar = _tables(train_X, train_Y, train_Yvar)
        self._num_outputs, self._effort = self.train_Y.shape[1], checks.positive("effort", effort)
        self._bounds = None if bounds is None else _checked_bounds(bounds, self.train_X)
        seed = random_integer(2**62) if seed is None else checks.count("seed", seed, minimum=0)
        self._seed, self._chains = seed, list[Chains]()

    def fit(self) -> Self:
        """Sample the posterior from scratch.

        Returns:
            This model.
        """
        with seeded(self._seed):
            shape = self.train_X.shape[1], self.num_outputs
            chains = Chains(Surrogate(*shape, self.train_Yvar is None), self._effort)
        return self._follow(chains, self.train_X, self.train_Y, self.train_Yvar)

    def update(self, X: Any, Y: Any, Yvar: Any = None) -> Self:
        """Add new evaluations, and continue the chains of the last fit on all the data.

        This is much faster than a new fit. If it fails, the model keeps its data and its draws.

        Args:
            X: The new points only, with the shape (rows, inputs), or (inputs,) for a single point.
            Y: Their values, with the shape (rows, objectives), or (rows,) for one objective.
            Yvar: Their noise variances, with the shape of `Y`. Give them if, and only if, the model
                was built with `train_Yvar`.

        Returns:
            This model.

        Raises:
            ValueError: If the shapes do not match the earlier data, or `Yvar` is wrongly given or
                left out.
            RuntimeError: If `fit` has not been called.
        """
        if (Yvar is None) != (self.train_Yvar is None):
            raise ValueError("Give Yvar if, and only if, the model was built with train_Yvar.")
        if data.as_tensor(X, "X").shape == self.train_X.shape[1:]:  # a single point
            X, Y, Yvar = (
                v if v is None else data.as_tensor(v, "Y").reshape(1, -1) for v in (X, Y, Yvar)
            )
        new, old = _tables(X, Y, Yvar), (self.train_X, self.train_Y, self.train_Yvar)
        if (found := [t.shape[1] for t in new[:2]]) != (wanted := [t.shape[1] for t in old[:2]]):
            raise ValueError(f"X and Y must have {wanted} columns, as at first; they have {found}.")
        x, y, variance = (
            None if a is None else torch.cat([a, b.to(a)]) for a, b in zip(old, new, strict=True)
        )
        return self._follow(self._fitted(), x, y, variance)

    def condition_on_observations(self, X: Any, Y: Any, noise: Any = None) -> "BNNModel":
        """Update a copy of this model with new evaluations, and leave this one unchanged.

        Args:
            X: The new points only, with the shape (rows, inputs), or (inputs,) for a single point.
            Y: Their values, with the shape (rows, objectives), or (rows,) for one objective.
            noise: Their noise variances, with the shape of `Y`. Give them if, and only if, the
                model was built with `train_Yvar`.

        Returns:
            The updated copy.

        Raises:
            ValueError: If the shapes do not match the earlier data, or `noise` is wrongly given or
                left out.
            RuntimeError: If `fit` has not been called.
        """
        return copy.deepcopy(self).update(X, Y, noise)

    def _fitted(self) -> Chains:
        if not self._chains:
            raise NotFittedError("This BNNModel has not been fitted; call fit() first.")
        return self._chains[0]

    def _follow(self, chains: Chains, x: Any, y: Any, variance: Any) -> Self:
        """It changes nothing unless the sampler succeeds."""
        lower, upper = x.aminmax(dim=0) if self._bounds is None else self._bounds
        x_scaling = (lower + upper) / 2, _or_one((upper - lower) / 2)
        y_scaling = y.mean(0), _or_one(y.std(0, correction=0))
        noise = torch.zeros_like(y) if variance is None else variance / y_scaling[1].square()
        scaled = (x - x_scaling[0]) / x_scaling[1], (y - y_scaling[0]) / y_scaling[1], noise
        inputs, *rest = (table.float().cpu() for table in scaled)
        with (
            seeded((self._seed + len(x)) % 2**62),
            torch.inference_mode(False),
            torch.enable_grad(),
        ):
            self.posterior_ = chains.follow(inputs, *rest)
        self._functions = Functions(self.posterior_, Request.of(), 0, inputs[:1])
        self.train_X, self.train_Y, self.train_Yvar, self._chains = x, y, variance, [chains]
        self._x_scaling, self._y_scaling = x_scaling, y_scaling
        return self

    def _draws_at(self, points: Tensor) -> tuple[Tensor, Tensor]:
        self._fitted()
        (centre, reach), (mean, spread) = self._x_scaling, self._y_scaling
        if points.shape[-1] != len(centre):
            raise ValueError(f"The model takes {len(centre)} inputs; X has {points.shape[-1]}.")
        values, noise = self._functions((points.to(centre) - centre) / reach)
        noise = noise * spread.square()
        if self.train_Yvar is not None:
            noise = self.train_Yvar.mean(0).expand_as(noise)  # as in BoTorch's own models
        return (mean + spread * values).to(points.device), noise.to(points.device)


def _tables(x: Any, y: Any, variance: Any) -> Any:
    named = {"X": x, "Y": y} | ({} if variance is None else {"Yvar": variance})
    tables = {}
    for name, given in named.items():
        table = precise(data.as_tensor(given, name).detach()).clone()
        data.check_values(table, name)
        tables[name] = table[:, None] if table.dim() == 1 else table
    shapes = {name: tuple(table.shape) for name, table in tables.items()}
    if {(len(shape), *shape[:1]) for shape in shapes.values()} != {(2, *shapes["X"][:1])}:
        raise ValueError(f"X must be (rows, d), and Y (rows, objectives); got {shapes}.")
    if variance is not None and (shapes["Yvar"] != shapes["Y"] or (tables["Yvar"] < 0).any()):
        raise ValueError(f"Yvar needs a variance, not negative, for each entry of Y; got {shapes}.")
    return tables["X"], tables["Y"], tables.get("Yvar")


def _checked_bounds(given: Any, x: Tensor) -> Tensor:
    bounds = data.as_tensor(given, "bounds").to(x)
    data.check_values(bounds, "bounds")
    if bounds.shape != (2, x.shape[1]) or (bounds[0] > bounds[1]).any():
        raise ValueError(
            f"bounds needs the shape (2, {x.shape[1]}), with the lower ends first; got {given!r}."
        )
    return bounds


def _or_one(spread: Tensor) -> Tensor:
    return spread.where(spread > 0, 1.0)
