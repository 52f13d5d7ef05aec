"""Several posteriors combined into one, with equal, given or fitted weights."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyrobnn import diagnostics
from pyrobnn.core import checks
from pyrobnn.core.calls import Model
from pyrobnn.core.data import join, split_targets
from pyrobnn.core.randomness import seeded
from pyrobnn.posterior import shares, stacking, storage
from pyrobnn.posterior.export import Export, pooled
from pyrobnn.posterior.held_out import scored
from pyrobnn.posterior.posterior import DRAWS_TO_EXPORT, DRAWS_TO_PREDICT, Posterior
from pyrobnn.posterior.prediction import Prediction
from pyrobnn.posterior.report import ExportOptions
from pyrobnn.target.frozen import ModelState
from pyrobnn.target.loaders import holds_loader

Posteriors = Iterable[Posterior] | Mapping[str, Posterior]

_SEED_GAP = 2_654_435_761  # far from any multiple of 2**32, since torch reads only 32 bits


class Mixture(Posterior):
    """A weighted mixture of posteriors, which is itself a `Posterior`.

    The components may come from different methods and different models, provided that they predict
    the same target. Use `Mixture.stacked` to choose the weights from data.

    `predict` mixes the components' predictions exactly. `sample`, `log_likelihood` and `to_arviz`
    take from each component a number of draws in proportion to its weight, so that all the draws
    count equally. `sample`, `mean` and `stddev` need components with the same latent sites.

    Args:
        posteriors: A list of posteriors, or a dict from a name to a posterior.
        weights: One non-negative number for each posterior. If `posteriors` is a dict, this may be
            a dict with the same keys. The weights are scaled to sum to 1. By default they are
            equal.

    Attributes:
        components: The list of posteriors.
        weights: Their weights, with shape (components,), in float64.
        model: The model of the first component.

    Raises:
        TypeError: If `posteriors` is empty, or holds anything but posteriors.
        ValueError: If the weights do not match the posteriors, one is negative, or all are zero.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.randn(20, 3), torch.randn(20)
        >>> models = [pyrobnn.BNN(pyrobnn.models.MLP(3, widths, 1)) for widths in ([], [4])]
        >>> fits = [pyrobnn.Ensemble(m, 1).fit(x, y, num_steps=5, progress=False) for m in models]
        >>> pyrobnn.Mixture(fits, weights=[3, 1]).predict(x).weights.tolist()
        [0.75, 0.25]
    """

    def __init__(self, posteriors: Posteriors, weights: Any = None) -> None:
        self.components = _checked(posteriors)
        if isinstance(weights, Mapping):
            if not isinstance(posteriors, Mapping) or weights.keys() != posteriors.keys():
                raise ValueError(
                    f"Weights by name, {list(weights)}, need posteriors of those names."
                )
            weights = [weights[name] for name in posteriors]
        self.weights = shares.normalised(weights, len(self.components))
        self.model = self.components[0].model

    @classmethod
    def stacked(
        cls,
        posteriors: Posteriors,
        *data: Any,
        leave_one_out: bool = False,
        seed: int | None = None,
        **kwargs: Any,
    ) -> "Mixture":
        """Choose the weights that give the best log-likelihood on held-out rows.

        This is stacking (Yao et al. 2018). A component that helps to explain no row gets the weight
        zero, and is not run in later predictions.

        Args:
            posteriors: A list of posteriors, or a dict from a name to a posterior.
            *data: The inputs and then the targets of held-out rows, or one `DataLoader`. If targets
                are masked, censored or soft, pass all the model's arguments. Such targets count as
                they do in `log_likelihood`.
            leave_one_out: If True, `data` are the training rows, and Pareto-smoothed importance
                sampling estimates how well each row would be predicted by a fit without it. The
                estimate favours components that are narrower than the true posterior. It therefore
                warns of components that are not MCMC or given draws, and of a high Pareto k. The
                default is False.
            seed: A non-negative integer that makes the result repeatable. With None, the default,
                torch's global generator is used.
            **kwargs: The options of `Posterior.predict` (`num_samples`, `site`, `resample`,
                `chunk_size` and `compile`), and the model's keyword arguments.

        Returns:
            The mixture with the best weights.

        Raises:
            ValueError: If the components predict different kinds of target, or none gives some row
                a finite log density. With `leave_one_out`, also if a component is an ensemble, SWAG
                or a point estimate, or lacks 30 distinct draws of equal weight.
        """
        components = _checked(posteriors)
        if not holds_loader(data):
            split_targets(data, "Mixture.stacked")
        is_plain = all(part._leaves()[0]._is_plain(data, kwargs) for part in components)
        densities, first = [], None
        for index, part in enumerate(components):
            if is_plain:
                found: list[Tensor] = []
                for prediction, y in scored(part, data, "Mixture.stacked", seed=seed, **kwargs):
                    if not found:
                        first = first or prediction
                        first._require_alike(prediction, any_rows=True)
                    found.append(prediction._draw_log_probs(y))
                terms, shares_of_draws = torch.cat(found, 1), prediction.weights
            else:
                terms = stacking.by_row(part.log_likelihood(*data, seed=seed, **kwargs))
                shares_of_draws = shares.normalised(None, len(terms))
            if leave_one_out:
                stacking.check_methods({leaf.method for leaf in part._leaves()}, index)
                densities.append(stacking.leave_one_out(terms, shares_of_draws, index))
            else:
                densities.append((terms + shares_of_draws.log().to(terms)[:, None]).logsumexp(0))
        return cls(components, stacking.best_weights(densities))

    def __repr__(self) -> str:
        pairs = zip(self.weights.tolist(), self.components, strict=True)
        return f"Mixture({', '.join(f'{weight:.3g} of {part!r}' for weight, part in pairs)})"

    @property
    def method(self) -> str:
        return "mixture"

    def sample(self, n: int, *, seed: int | None = None) -> dict[str, Tensor]:
        """Draw values of the latent sites, from each component in proportion to its weight.

        Args:
            n: The number of draws.
            seed: A non-negative integer that makes the result repeatable. With None, the default,
                torch's global generator is used.

        Returns:
            A dict from the name of each latent site to a tensor of shape (n, ...), in random order.

        Raises:
            ValueError: If the components have different latent sites.
        """
        self._require_same_sites()
        with seeded(seed):
            allotted = self._allotted(checks.count("n", n))
            parts = [dict(sorted(part.sample(count).items())) for part, count in allotted]
            draws, order = join(torch.cat, parts), torch.randperm(n)
        return {name: value[order] for name, value in draws.items()}

    def predict(self, *inputs: Any, seed: int | None = None, **kwargs: Any) -> Prediction:
        """Predict with each component that has a positive weight, and mix the predictions.

        Args:
            *inputs: The model's arguments without the targets, or one `DataLoader`.
            seed: A non-negative integer that makes the result repeatable. With None, the default,
                torch's global generator is used.
            **kwargs: The options of `Posterior.predict` (`num_samples`, `site`, `resample`,
                `chunk_size` and `compile`), and the model's keyword arguments. `num_samples` counts
                the draws of each component.

        Returns:
            A `Prediction`, whose `weights` holds the weight of each draw in its `means`.

        Raises:
            ValueError: If the components predict different shapes or kinds of target.
        """
        weights, parts = zip(*self._in_use(), strict=True)
        pairs = zip(parts, self._seeds(seed), strict=True)
        found = [part.predict(*inputs, seed=own, **kwargs) for part, own in pairs]
        return Prediction.mixture(found, weights)

    def _seeds(self, seed: int | None) -> list[Any]:
        """One for each component. Those that draw from distributions must not share one."""
        leaves = [part._leaves() for _, part in self._in_use()]
        if seed is None:
            return [None] * len(leaves)
        counts = (sum(leaf._source.size is None for leaf in own) for own in leaves[:-1])
        first = checks.count("seed", seed, minimum=0)
        return [first + _SEED_GAP * count for count in accumulate(counts, initial=0)]

    def _seeded_leaves(self, seed: int) -> list[tuple[Posterior, int]]:
        pairs = zip(self._in_use(), self._seeds(seed), strict=True)
        return [leaf for (_, part), own in pairs for leaf in part._seeded_leaves(own)]

    def _draw_weights(self, counts: Iterator[int]) -> Tensor:
        return torch.cat([share * part._draw_weights(counts) for share, part in self._in_use()])

    def log_likelihood(
        self, *data: Any, num_samples: int | None = None, seed: int | None = None, **kwargs: Any
    ) -> dict[str, Tensor]:
        """Compute each row's log-likelihood under draws that are shared out by weight.

        Args:
            *data: The model's arguments, targets included, or one `DataLoader`.
            num_samples: How many draws to use over all the components. The default is 500.
            seed: A non-negative integer that makes the result repeatable. With None, the default,
                torch's global generator is used.
            **kwargs: `resample`, which names latent sites to draw afresh from their prior, and the
                model's keyword arguments.

        Returns:
            A dict from the name of each observed site to a tensor of shape (draws, rows).

        Raises:
            ValueError: If the targets are missing, or have different names in the components.
        """
        parts = []
        with seeded(seed):
            for part, count in self._allotted(self._count(num_samples, DRAWS_TO_PREDICT)):
                found = sorted(part.log_likelihood(*data, num_samples=count, **kwargs).items())
                parts.append({n: v[shares.spread_over(len(v), count)] for n, v in found})
        _require_same_targets(parts)
        terms: dict[str, Tensor] = join(torch.cat, parts)
        return terms

    def diagnose(
        self, *data: Any, num_samples: int | None = None, seed: int | None = None, **kwargs: Any
    ) -> diagnostics.Diagnosis:
        """Diagnose each component that has a positive weight.

        Args:
            *data: The training data: the model's arguments, targets included, or one `DataLoader`.
            num_samples: How many draws to use of each component. The default is all its stored
                draws, or 1,000 from a distribution.
            seed: A non-negative integer that makes the result repeatable. With None, the default,
                torch's global generator is used.
            **kwargs: The model's keyword arguments.

        Returns:
            A `Diagnosis` in which each finding's name starts with the position of its component, as
            in `diagnosis["0: R-hat"]`.
        """
        options = {"num_samples": num_samples, "seed": seed, **kwargs}
        return diagnostics.Diagnosis.of_parts(
            {
                str(index): part.diagnose(*data, **options)
                for index, part in enumerate(self.components)
                if self.weights[index]
            }
        )

    @cached_property
    def _moments(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        self._require_same_sites()
        parts = list(self._in_use())
        means: dict[str, Any] = {n: sum(w * p.mean[n] for w, p in parts) for n in parts[0][1].mean}
        return means, {
            name: sum(w * (p.stddev[name] ** 2 + (p.mean[name] - mean) ** 2) for w, p in parts)
            ** 0.5
            for name, mean in means.items()
        }

    def _exported(self, data: Any, kwargs: Any, options: ExportOptions) -> Export:
        totals = self._count(options.num_samples, DRAWS_TO_EXPORT), options.prior_count
        counts, prior_counts = (shares.allot(self.weights, total) for total in totals)
        parts = [
            (
                part._exported(
                    data, kwargs, options._replace(num_samples=own, prior_count=from_prior)
                ),
                own,
            )
            for part, own, from_prior in zip(self.components, counts, prior_counts, strict=True)
            if own
        ]
        _require_same_targets([export.groups["posterior_predictive"] for export, _ in parts])
        picks = [shares.spread_over(export.draws, own).numpy() for export, own in parts]
        labels = np.repeat(np.arange(len(counts)), counts)
        return pooled([export for export, _ in parts], picks, labels)

    def _count(self, requested: int | None, default: int) -> int:
        return default if requested is None else checks.count("num_samples", requested)

    def _temperatures(self) -> set[float]:
        return {value for part in self.components for value in part._temperatures()}

    def _tempered(self, temperature: float, inputs: Any, kwargs: dict[str, Any]) -> "Mixture":
        parts = [part._tempered(temperature, inputs, kwargs) for part in self.components]
        return Mixture(parts, self.weights)

    def _described(self) -> storage.Described:
        parts = [part._described() for part in self.components]
        return storage.describe_mixture(parts, self.weights.tolist())

    def _state_for(self, model: Model) -> ModelState | None:
        return self._heaviest()._state_for(model)

    def _chain_starts(self, count: int) -> dict[str, Tensor]:
        if any(part._frozen.trained for part in self._leaves()):
            return self._heaviest()._chain_starts(count)
        return self.sample(count)

    def _member_starts(self, count: int, keys: Collection[str]) -> dict[str, Tensor]:
        self._require_same_sites()
        parts = [dict(sorted(p._member_starts(n, keys).items())) for p, n in self._allotted(count)]
        starts: dict[str, Tensor] = join(torch.cat, parts)
        return starts

    def _leaves(self) -> list[Posterior]:
        return [leaf for _, part in self._in_use() for leaf in part._leaves()]

    def _heaviest(self) -> Posterior:
        return max(self._in_use(), key=lambda pair: pair[0])[1]

    def _single(self, purpose: str) -> Posterior:
        raise TypeError(
            f"{purpose} needs one posterior, not a Mixture; pass one of its components."
        )

    def _in_use(self) -> Iterator[tuple[float, Posterior]]:
        return (
            pair for pair in zip(self.weights.tolist(), self.components, strict=True) if pair[0]
        )

    def _allotted(self, count: int) -> list[tuple[Posterior, int]]:
        pairs = zip(self.components, shares.allot(self.weights, count), strict=True)
        return [pair for pair in pairs if pair[1]]

    def _require_same_sites(self) -> None:
        first, *rest = ({n: tuple(v.shape) for n, v in p.mean.items()} for _, p in self._in_use())
        for other in rest:
            if other != first:
                raise ValueError(
                    f"The components have different latent sites ({first} and {other}), so the "
                    "mixture has none of its own. It still predicts; for sites, use .components."
                )


def _checked(posteriors: Any) -> list[Posterior]:
    parts = posteriors.values() if isinstance(posteriors, Mapping) else posteriors
    parts = list(parts) if isinstance(parts, Iterable) else []
    if not parts or not all(isinstance(part, Posterior) for part in parts):
        raise TypeError(
            "A mixture needs a list of posteriors, such as [guide.posterior(), mcmc.posterior()]; "
            f"got {[type(part).__name__ for part in parts] or type(posteriors).__name__}."
        )
    return parts


def _require_same_targets(tables: list[Any]) -> None:
    if any(table.keys() != tables[0].keys() for table in tables):
        raise ValueError(
            f"The components observe different sites, {[list(table) for table in tables]}. Give "
            "the target one name in all the models."
        )
