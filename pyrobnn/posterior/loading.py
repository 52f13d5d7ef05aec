"""From a file and a model to a posterior."""

import os
from collections.abc import Sequence
from typing import Any

from pyrobnn.core.calls import Model
from pyrobnn.core.data import TensorFormat
from pyrobnn.core.threads import exclusive
from pyrobnn.engine.reachable import reachable_modules
from pyrobnn.posterior import storage
from pyrobnn.posterior.methods.laplace import LaplacePosterior
from pyrobnn.posterior.mixture import Mixture
from pyrobnn.posterior.posterior import Posterior


@exclusive
def load(path: str | os.PathLike[str], model: Model | Sequence[Any]) -> Posterior:
    """Read a saved posterior. `model` is built as before, and need not have run.

    A `Mixture` of several models needs a list, with the model of each component.
    """

    def build(header: Any, tensors: Any) -> Posterior:
        try:
            return rebuilt(storage.Described(tensors, header), model)
        except ValueError as error:
            raise ValueError(f"Cannot load {path}. {error}") from None

    return storage.read_file(path, storage.FORMAT, storage.FORMAT_VERSION, build)


def rebuilt(described: storage.Described, model: Any) -> Posterior:
    mixture, is_list = storage.components(described), isinstance(model, list | tuple)
    if mixture is None:
        if is_list:
            raise ValueError("It holds one posterior, which needs one model, not a list.")
        # An estimator's default model knows the one that it had in earlier releases.
        model = model.as_saved_in(described) if hasattr(model, "as_saved_in") else model
        tensor_format = TensorFormat.of_modules(reachable_modules(model).values())
        contents = storage.assemble(described.header, described.tensors, tensor_format)
        return (LaplacePosterior if contents.method == "laplace" else Posterior)(model, contents)
    parts, weights = mixture
    models = model if is_list else [model] * len(parts)
    advice = f"It is a mixture of {len(parts)}: pass a list with the model of each component."
    if len(models) != len(parts):
        raise ValueError(advice)
    try:
        return Mixture(map(rebuilt, parts, models), weights)
    except ValueError as error:
        raise ValueError(f"{error} {advice}") from None
