"""Active learning and Thompson sampling: which rows to label or to try next, for any posterior.

For classes, the information scores are computed from each draw's class probabilities. For real
numbers and counts, they treat the draws' means and the noise as Gaussian. All rows are scored with
the same draws, and a large pool is predicted a part at a time.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.special import entr

from pyrobnn.core import checks
from pyrobnn.core.devices import precise
from pyrobnn.core.memory import require_memory
from pyrobnn.errors import warn
from pyrobnn.evaluation.calibration import require_posterior
from pyrobnn.posterior import Posterior, Prediction, held_out, pieces, shares

__all__ = ["bald", "batch_bald", "epig", "thompson"]

_AT_ONCE = 2**22  # numbers
_MOST_LABELLINGS = 1000
_SATURATED = 0.99


def bald(posterior: Posterior, *pool: Any, **options: Any) -> Tensor:
    """Score each unlabelled row by how much its label would tell about the weights.

    This is BALD (Houlsby et al. 2011). Similar rows get similar scores, so use `batch_bald` to
    choose several rows at once. If a row has several class labels, their scores are added.

    Args:
        posterior: A `Posterior` from any inference method.
        *pool: The model's inputs for the unlabelled rows, or one `DataLoader` that does not
            shuffle.
        **options: The options of `Posterior.predict`: `num_samples`, `seed`, `site`, `resample`,
            `chunk_size` and `compile`. Any other keyword goes to the model.

    Returns:
        The mutual information between each row's label and the weights, in nats, with the shape
        (rows,).

    Raises:
        TypeError: If `posterior` is not a `Posterior`.
        ValueError: If the targets are numbers whose noise variance is not finite and positive.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y, pool = torch.randn(10, 2), torch.randint(2, (10,)), torch.randn(30, 2)
        >>> model = pyrobnn.BNN(torch.nn.Linear(2, 2), likelihood=pyrobnn.likelihoods.Categorical())
        >>> posterior = pyrobnn.Laplace(model).fit(x, y, num_steps=10, progress=False)
        >>> pyrobnn.active.bald(posterior, pool, num_samples=50).shape
        torch.Size([30])
    """

    def information(prediction: Prediction) -> Tensor:
        if prediction.is_classification:
            return _by_row(prediction.epistemic).sum(1)
        return _Gaussians(prediction).gains(None)

    return torch.cat([*map(information, _predictions(posterior, pool, options))])


def batch_bald(posterior: Posterior, *pool: Any, count: int, **options: Any) -> Tensor:
    """Choose several unlabelled rows whose labels together would tell most about the weights.

    This is BatchBALD (Kirsch et al. 2019). The rows are chosen one by one, each for what it adds to
    the earlier ones, so near copies of a chosen row are passed over. Once the chosen rows have more
    than 1,000 possible combinations of labels, it samples 1,000 combinations.

    It keeps the predictions of the whole pool in memory. For classes, it warns if there are too few
    draws to choose `count` rows.

    Args:
        posterior: A `Posterior` that predicts one class label for each row, or numbers.
        *pool: The model's inputs for the unlabelled rows, or one `DataLoader` that does not
            shuffle.
        count: How many rows to choose.
        **options: The options of `Posterior.predict`: `num_samples`, `seed`, `site`, `resample`,
            `chunk_size` and `compile`. Any other keyword goes to the model.

    Returns:
        The positions of the rows in the pool, in the order of their choice, with the shape
        (count,).

    Raises:
        TypeError: If `posterior` is not a `Posterior`.
        ValueError: If the pool has fewer than `count` rows, a row has several class labels, or the
            targets are numbers whose noise variance is not finite and positive.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y, pool = torch.randn(10, 2), torch.randint(2, (10,)), torch.randn(30, 2)
        >>> model = pyrobnn.BNN(torch.nn.Linear(2, 2), likelihood=pyrobnn.likelihoods.Categorical())
        >>> posterior = pyrobnn.Laplace(model).fit(x, y, num_steps=10, progress=False)
        >>> pyrobnn.active.batch_bald(posterior, pool, count=3, num_samples=100).shape
        torch.Size([3])
    """
    checks.count("count", count)
    options["seed"] = pieces.common_seed(options.get("seed"))
    parts: list[Any] = []
    for prediction in _predictions(posterior, pool, options):
        parts.append(_reading(prediction, "batch_bald"))
        if len(parts) == 1:
            size = parts[0].rows[0].nbytes * pieces.count_rows(pool)
            require_memory(size, parts[0].rows.device, "The pool's predictions")
    _require_enough(count, sum(len(part.rows) for part in parts))
    first, generator = parts[0], torch.Generator().manual_seed(options["seed"])
    chosen, known, total = list[int](), None, 0.0
    places = [(part, row) for part in parts for row in range(len(part.rows))]
    for _ in range(count):
        if first.is_saturated(total):
            warn(
                f"The first {len(chosen)} rows tell all the draws apart, so later choices mean "
                "little. Pass a larger num_samples, or choose fewer rows at a time."
            )
            total = -math.inf
        gains = torch.cat([part.gains(known) for part in parts]).cpu()
        gains[chosen] = -math.inf
        chosen.append(int(gains.argmax()))
        total += float(gains[chosen[-1]])
        picked = torch.stack([places[index][0].rows[places[index][1]] for index in chosen])
        known = first.knowledge(picked, generator)
    return torch.tensor(chosen)


def epig(posterior: Posterior, *pool: Any, targets: Any, **options: Any) -> Tensor:
    """Score each unlabelled row by how much its label would tell about the labels of `targets`.

    This is the expected predictive information gain (Bickford Smith et al. 2023). Unlike BALD, it
    gives a low score to an outlier that says nothing about the inputs which you will predict.

    Args:
        posterior: A `Posterior` that predicts one class label for each row, or numbers.
        *pool: The model's inputs for the unlabelled rows, or one `DataLoader` that does not
            shuffle.
        targets: Unlabelled inputs like those that you will predict, as an array, a tuple of the
            model's inputs or a `DataLoader`. A few hundred rows are enough.
        **options: The options of `Posterior.predict`: `num_samples`, `seed`, `site`, `resample`,
            `chunk_size` and `compile`. Any other keyword goes to the model.

    Returns:
        The mutual information between each row's label and a target's label, in nats and averaged
        over the targets, with the shape (rows,).

    Raises:
        TypeError: If `posterior` is not a `Posterior`.
        ValueError: If a row has several class labels, or the labels are numbers whose noise
            variance is not finite and positive.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y, pool = torch.randn(10, 2), torch.randint(2, (10,)), torch.randn(30, 2)
        >>> model = pyrobnn.BNN(torch.nn.Linear(2, 2), likelihood=pyrobnn.likelihoods.Categorical())
        >>> posterior = pyrobnn.Laplace(model).fit(x, y, num_steps=10, progress=False)
        >>> pyrobnn.active.epig(posterior, pool, targets=torch.randn(20, 2), num_samples=50).shape
        torch.Size([30])
    """
    options["seed"] = pieces.common_seed(options.get("seed"))
    inputs = targets if isinstance(targets, tuple) else (targets,)
    found = held_out.predictions(require_posterior(posterior), inputs, "unused", **options)
    wanted = Prediction._of_pieces((part for part, _ in found), pieces.count_rows(inputs))
    aim = _reading(wanted, "epig")
    parts = (_reading(part, "epig") for part in _predictions(posterior, pool, options))
    return torch.cat([part.information_on(aim) for part in parts])


def thompson(
    posterior: Posterior,
    *pool: Any,
    count: int = 1,
    objective: Callable[[Tensor], Tensor] | None = None,
    **options: Any,
) -> Tensor:
    """Choose the candidates to try next, by Thompson sampling.

    Each of `count` draws from the posterior picks the row with its highest value. A single pick
    therefore chooses each row with the posterior probability that it is the best.

    Args:
        posterior: A `Posterior` from any inference method.
        *pool: The model's inputs for the candidates, or one `DataLoader` that does not shuffle.
        count: How many different rows to choose, by default 1. A draw whose best row is already
            chosen picks its next best.
        objective: A function from the draws' predicted means, with the shape (draws, rows, ...),
            to the values to maximise, with the shape (draws, rows). None, the default, maximises
            the mean itself, which must then be one number for each row.
        **options: The options of `Posterior.predict`: `num_samples`, `seed`, `site`, `resample`,
            `chunk_size` and `compile`. Any other keyword goes to the model.
            Here `num_samples` is `count` by default.

    Returns:
        The positions of the chosen rows in the pool, with the shape (count,).

    Raises:
        TypeError: If `posterior` is not a `Posterior`.
        ValueError: If the pool has fewer than `count` rows, or the objective has the wrong shape,
            contains a NaN, or is -inf for too many rows.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.randn(10, 2), torch.randn(10)
        >>> ensemble = pyrobnn.Ensemble(pyrobnn.BNN(torch.nn.Linear(2, 1)), 4)
        >>> posterior = ensemble.fit(x, y, num_steps=5, progress=False)
        >>> pyrobnn.active.thompson(posterior, torch.randn(30, 2), count=2).shape
        torch.Size([2])
    """
    options = {"num_samples": checks.count("count", count), **options}
    options["seed"] = pieces.common_seed(options.get("seed"))
    offset = float(torch.rand((), generator=torch.Generator().manual_seed(options["seed"] + 1)))
    parts = []
    for prediction in _predictions(posterior, pool, options):
        values = (objective or _same)(means := prediction.means.detach())
        if values.shape != means.shape[:2]:
            raise ValueError(
                f"The means have the shape {tuple(means.shape)}; thompson needs one value for each "
                "draw and row. Pass an objective, such as lambda means: means[..., 0]."
            )
        parts.append(values.cpu()[shares.spread_by_weight(prediction.weights, count, offset)])
    values, chosen = torch.cat(parts, 1), list[int]()
    _require_enough(count, values.shape[1])
    for own in values:
        own[chosen] = -math.inf
        if not own.max() > -math.inf:
            raise ValueError(
                f"The objective has a NaN, or is -inf on all but {len(chosen)} row(s)."
            )
        chosen.append(int(own.argmax()))
    return torch.tensor(chosen)


def _same(means: Tensor) -> Tensor:
    return means


def _predictions(posterior: Posterior, pool: Any, options: Any) -> Iterator[Prediction]:
    pieces.warn_if_shuffled(pool)
    found = held_out.predictions(require_posterior(posterior), pool, "unused", **options)
    return (prediction for prediction, _ in found)


def _require_enough(count: int, rows: int) -> None:
    if count > rows:
        raise ValueError(f"count is {count}, but the pool has only {rows} rows.")


def _by_row(values: Tensor, leading: int = 0) -> Tensor:
    return values.reshape(*values.shape[: leading + 1], -1)


def _reading(prediction: Prediction, caller: str) -> Any:
    if not prediction.is_classification:
        return _Gaussians(prediction)
    if prediction._draw_probs.dim() > 3:
        raise ValueError(f"{caller} needs one label for each row; got {prediction!r}. Use bald.")
    return _Classes(prediction)


class _Classes:
    """`rows` has each draw's probabilities: (rows, draws, classes)."""

    def __init__(self, prediction: Prediction) -> None:
        self.rows = prediction._draw_probs.detach().transpose(0, 1)
        self._weights, self._noise = prediction.weights.to(self.rows), prediction.aleatoric.detach()

    def is_saturated(self, information: float) -> bool:
        return information > _SATURATED * float(entr(self._weights).sum()) > 0

    def knowledge(self, labelled: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """The chance of each labelling of these rows, and the draws' weights once it is seen."""
        count, draws, classes = labelled.shape
        probs, weights = labelled.cpu().double(), self._weights.cpu().double()
        is_listed = classes**count <= _MOST_LABELLINGS
        if is_listed:
            labels = torch.cartesian_prod(*[torch.arange(classes)] * count).reshape(-1, count).T
        else:
            source = torch.multinomial(weights, _MOST_LABELLINGS, True, generator=generator)
            chances = probs[:, source].flatten(0, 1)
            labels = torch.multinomial(chances, 1, generator=generator).reshape(count, -1)
        joint = probs.mT.log()[torch.arange(count)[:, None], labels].sum(0) + weights.log()
        mass = joint.logsumexp(1).exp() if is_listed else joint.new_ones(len(joint)) / len(joint)
        after = joint.softmax(1).nan_to_num(1 / draws)
        after = after.where(after > 1e-12, 0.0)  # subnormal products are slow
        return mass.to(self._weights), after.to(self._weights)

    def gains(self, known: tuple[Tensor, Tensor] | None) -> Tensor:
        """The information in each row's label, beyond what is `known`."""
        mass, weights = known or (self._weights.new_ones(1), self._weights[None])
        parts = self.rows.split(max(_AT_ONCE // (len(mass) * self.rows.shape[2]), 1))
        entropies = [
            _entropies(torch.tensordot(p, weights, ([1], [1]))).sum(1) @ mass for p in parts
        ]
        return torch.cat(entropies) - self._noise

    def information_on(self, targets: "_Classes") -> Tensor:
        count, _, classes = targets.rows.shape
        theirs = (self._weights[:, None] * targets.rows).transpose(0, 1).flatten(1)
        parts = self.rows.split(max(_AT_ONCE // (count * classes**2), 1))
        joint = torch.cat([_entropies(part.mT @ theirs).sum((1, 2)) / count for part in parts])
        own, others = (entr(self._weights @ side.rows).sum(1) for side in (self, targets))
        information: Tensor = (own + others.mean() - joint).clamp(min=0)
        return information


def _entropies(probs: Tensor) -> Tensor:
    """As `entr`, which is several times slower."""
    return probs.clamp(min=1e-30).log_().mul_(probs).neg_()


class _Gaussians:
    """`rows` is (rows, draws, outputs): how far each draw's mean is off, in units of the noise.

    They are scaled so that `rows.mT @ rows` is the covariance of the means in those units.
    """

    def __init__(self, prediction: Prediction) -> None:
        means = _by_row(prediction.means.detach(), 1)
        noise = prediction._noise_variances()
        self._dtype = means.dtype  # what a label leaves of a variance may be lost in float32
        means, noise = precise(means), precise(_by_row(noise.detach(), 1))
        weights = prediction.weights.to(means)
        if not (noise.isfinite() & (noise > 0)).all():
            raise ValueError(f"Information needs a finite, positive noise; got {prediction!r}.")
        centre, usual = (torch.tensordot(weights, part, 1) for part in (means, noise))
        self.rows = ((means - centre) * (weights[:, None, None] / usual).sqrt()).transpose(0, 1)
        # A label also tells about the noise, if the draws disagree on that.
        self._on_noise = (usual.log() - torch.tensordot(weights, noise.log(), 1)).sum(1) / 2

    def is_saturated(self, information: float) -> bool:
        return False

    def knowledge(self, labelled: Tensor, generator: torch.Generator) -> Tensor:
        """The directions among the draws that these rows' labels would settle."""
        return _whitened(labelled.transpose(0, 1).flatten(1))

    def gains(self, known: Tensor | None) -> Tensor:
        covariance = self.rows.mT @ self.rows
        if known is not None:
            explained = known.T @ self.rows
            covariance = covariance - explained.mT @ explained
        return (_log_determinant(covariance) / 2 + self._on_noise).to(self._dtype)

    def information_on(self, targets: "_Gaussians") -> Tensor:
        theirs = _whitened(targets.rows)
        size = max(_AT_ONCE // (len(theirs) * theirs.shape[2] ** 2), 1)
        parts = (torch.einsum("nsa,tsb->ntab", p, theirs) for p in _whitened(self.rows).split(size))
        found = [-_log_determinant(-part @ part.mT).mean(1) / 2 for part in parts]
        return torch.cat(found).to(self._dtype)


def _whitened(deviations: Tensor) -> Tensor:
    """In units of the whole predictive spread, noise included."""
    covariance = deviations.mT @ deviations
    root = torch.linalg.cholesky(covariance + torch.eye(covariance.shape[-1]).to(covariance))
    whitened: Tensor = torch.linalg.solve_triangular(root, deviations.mT, upper=False).mT
    return whitened


def _log_determinant(matrices: Tensor) -> Tensor:
    """Of the identity plus each."""
    if matrices.shape[-1] == 1:
        return matrices[..., 0, 0].clamp(min=torch.finfo(matrices.dtype).eps - 1).log1p()
    return (matrices + torch.eye(matrices.shape[-1]).to(matrices)).slogdet()[1]
