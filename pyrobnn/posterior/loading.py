"""Loading a saved posterior."""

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
    """Load a posterior that `Posterior.save` has written.

    The file holds no code, so you supply the model. Its tensor names, shapes, torch layers, random
    parameters and likelihood are compared with the file. The sites of a hand-written Pyro program
    are checked at the first prediction. A change to your own `forward` code, to a layer's settings
    or to a prior's scale is not detected.

    Args:
        path: The file to read.
        model: The model, built as it was for the fit. It need not have run, and loading does not
            change it. For a `Mixture` of different models, pass a list with each component's model.

    Returns:
        The posterior. A saved `Mixture` is a `Mixture` again.

    Raises:
        FileNotFoundError: If there is no such file.
        ValueError: If the file is incomplete or damaged, holds no posterior, has a newer format, or
            does not match the model.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.randn(40, 3), torch.randn(40)
        >>> ensemble = pyrobnn.Ensemble(pyrobnn.BNN(torch.nn.Linear(3, 1)), 4)
        >>> posterior = ensemble.fit(x[:20], y[:20], num_steps=10, progress=False)
        >>> posterior.save("posterior.safetensors")
        >>> loaded = pyrobnn.load("posterior.safetensors", pyrobnn.BNN(torch.nn.Linear(3, 1)))
        >>> torch.allclose(loaded.predict(x).mean, posterior.predict(x).mean)
        True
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
