"""Predictions of held-out rows together with their targets, a piece at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

from pyrobnn.core.calls import ABSENT, yielding
from pyrobnn.core.data import split_targets
from pyrobnn.posterior import pieces
from pyrobnn.posterior.evaluator import Request
from pyrobnn.posterior.posterior import OPTIONS_OF_PREDICT, Posterior
from pyrobnn.posterior.prediction import Prediction
from pyrobnn.target.loaders import holds_loader


def predictions(
    posterior: Posterior, data: Sequence[Any], targets: pieces.Targets, /, **options: Any
) -> Iterator[tuple[Prediction, Any]]:
    """All at the same draws. `options` are the keyword arguments of `predict`."""
    own = {name: value for name, value in options.items() if name not in OPTIONS_OF_PREDICT}
    ours = {name: value for name, value in options.items() if name in OPTIONS_OF_PREDICT}
    (resample,), own = yielding(posterior.model, own, resample=ours.pop("resample", ABSENT))
    ours |= {"resample": resample} if resample else {}
    seed, asked = ours.pop("seed", None), ours.get("num_samples")
    draws = posterior._total_draws(asked)
    parts = pieces.of(posterior, data, own, Request.of(resample=resample), draws, targets)

    def predicted(piece: pieces.Piece, seed: int | None) -> tuple[Prediction, Any]:
        return posterior.predict(*piece.call.args, **piece.call.kwargs, **ours, seed=seed), piece.y

    return pieces.mapped(predicted, parts, seed)


def scored(
    given: Posterior | Prediction, data: Sequence[Any], caller: str, /, **options: Any
) -> Iterator[tuple[Prediction, Any]]:
    """`data` are the inputs and then the targets, or one `DataLoader`."""
    if not holds_loader(data):
        split_targets(data, caller)
    if isinstance(given, Posterior):
        return predictions(given, data, "apart", **options)
    return iter([(given, pieces.targets_of(data[0]) if holds_loader(data) else data[-1])])
