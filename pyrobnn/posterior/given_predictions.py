"""The forms that `to_arviz(predictions=)` takes."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from pyrobnn.core import data
from pyrobnn.core.calls import Call, Model, positional_parameters
from pyrobnn.posterior.export import Export, to_numpy
from pyrobnn.posterior.prediction import Prediction
from pyrobnn.primitives import sites


def as_inputs(predictions: Any, targets: Collection[str]) -> tuple[Any, ...] | None:
    """The model's arguments, or `None` if the predictions are finished ones, or absent."""
    if isinstance(predictions, bool):
        raise TypeError("predictions must be the new inputs, or a Prediction of them; got a bool.")
    names = {*targets, *map(sites.target_name, targets)} or {"y"}
    are_draws = isinstance(predictions, Mapping) and predictions.keys() <= names
    if predictions is None or isinstance(predictions, Prediction) or are_draws:
        return None
    return predictions if isinstance(predictions, tuple) else (predictions,)


def settings(model: Model, training: Call, given: int) -> dict[str, Any]:
    """The arguments after the first `given` that hold no rows, and so apply to new ones too."""
    arrays = [(n, t) for n, value in training.items() for _, t in data.named_tensors(value, n)]
    rows = next((len(tensor) for _, tensor in arrays if tensor.dim()), None)
    of_rows = {name for name, tensor in arrays if tensor.shape[:1] == (rows,)}
    by_position = [parameter.name for parameter in positional_parameters(model)[:given]]
    return {
        n: v for n, v in training.items() if n not in (*of_rows, *by_position) and n.isidentifier()
    }


def as_group(predictions: Prediction | Mapping[str, Any], export: Export) -> dict[str, np.ndarray]:
    """Finished predictions, by chain if they have a draw for each of the posterior's."""
    targets = export.groups["posterior_predictive"]
    if isinstance(predictions, Prediction):
        if len(targets) != 1:
            raise ValueError(
                f"The model has the targets {list(targets)}. Say which one is predicted: "
                "predictions={name: prediction}."
            )
        predictions = dict.fromkeys(targets, predictions)
    chains, length, *shape = next(iter(targets.values())).shape
    group = {}
    for name, given in predictions.items():
        draws = given.sample() if isinstance(given, Prediction) else given
        array = to_numpy(data.as_tensor(draws, f"predictions[{name!r}]"))
        if array.shape[:2] == (chains, length) and array.ndim > len(shape) + 1:
            group[name] = array
        else:
            count = chains if len(array) == chains * length else 1
            group[name] = array.reshape(count, -1, *array.shape[1:])
    return group
