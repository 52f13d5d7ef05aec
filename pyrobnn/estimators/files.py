"""Writing an estimator's file, and what reading it shares. See docs/reference/file-formats.md."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pyrobnn.estimators import networks
from pyrobnn.estimators.columns import Encoder
from pyrobnn.estimators.features import Features
from pyrobnn.estimators.table_network import TableNetwork
from pyrobnn.estimators.text import Topics
from pyrobnn.estimators.typed_cells import Notation
from pyrobnn.posterior import storage
from pyrobnn.posterior.sources import grouped, ungrouped

FORMAT, FORMAT_VERSION = "pyrobnn.estimator", 1
FITTED = (
    *("n_features_in_", "feature_names_in_", "_seed", "_target_names"),
    *("classes_", "_sizes", "y_centre_", "y_spread_", "_floors", "noise_"),
)


def write(path: str | os.PathLike[str], estimator: Any) -> None:
    options, code = {}, []
    for name, value in estimator.get_params(deep=False).items():
        is_state = isinstance(value, np.random.RandomState)
        try:
            options[name] = packed(estimator._seed if is_state else value)
        except TypeError:
            code.append(name)
    posterior, net = estimator.posterior_._described(), estimator.posterior_.model.net.module
    encoder, tensors = _described(estimator._encoder)
    header = {
        "estimator": "classifier" if hasattr(estimator, "classes_") else "regressor",
        "options": options,
        "code": code,
        "fitted": {n: packed(getattr(estimator, n)) for n in FITTED if hasattr(estimator, n)},
        "encoder": encoder,
        "network": _shape_of(net, estimator.network),
        "dtype": str(estimator._dtype).removeprefix("torch."),
        "posterior": posterior.header,
    }
    tensors["posterior"] = dict(posterior.tensors)
    if isinstance(net, TableNetwork):
        tensors["basis"] = {name: own.clone() for name, own in net.basis._asdict().items()}
    storage.write_file(path, FORMAT, FORMAT_VERSION, grouped(tensors), header)


def _shape_of(net: nn.Module, given: Any) -> dict[str, Any]:
    """What the defaults chose, since a later release may choose otherwise."""
    if isinstance(net, TableNetwork):
        return {"width": net.width}
    layers = [own.out_features for own in net.children() if isinstance(own, nn.Linear)]
    hidden = layers[:-1] if given is None else None
    return {"hidden": hidden, "relevance": networks.has_relevance(net)}


def _described(encoder: Encoder) -> tuple[Any, dict[str, dict[str, Tensor]]]:
    formats = {n: tuple(f) if isinstance(f, Notation) else f for n, f in encoder.formats.items()}
    plain = {
        "names": encoder.names,
        "kinds": encoder.kinds,
        "formats": formats,
        "known": [sorted(own) for own in encoder.known],
        "had_gaps": encoder.had_gaps,
        "codes": encoder.codes,
    }
    tensors = {"features": encoder.features._asdict()}
    for place, topics in encoder.topics.items():
        tensors[f"topics{place}"] = {n: torch.tensor(own) for n, own in topics._asdict().items()}
    return {name: packed(value) for name, value in plain.items()}, tensors


def encoder_from(header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Encoder:
    encoder = object.__new__(Encoder)
    for name in ("names", "kinds", "formats", "known", "had_gaps", "codes"):
        setattr(encoder, name, unpacked(header[name]))
    formats = encoder.formats.items()
    encoder.formats = {n: Notation(*own) if isinstance(own, tuple) else own for n, own in formats}
    encoder.known = [set(own) for own in encoder.known]
    encoder.features = Features(**ungrouped(tensors, "features"))
    encoder.topics = {
        place: Topics(**{n: own.numpy() for n, own in ungrouped(tensors, f"topics{place}").items()})
        for place, kind in enumerate(encoder.kinds)
        if kind == "text"
    }
    return encoder


def packed(value: Any) -> Any:
    """As JSON, which by itself would lose tuples, arrays and keys that are not text."""
    if isinstance(value, np.ndarray):
        cells = value.view(np.int64) if value.dtype.kind in "mM" else value
        return {"array": packed(cells.tolist()), "dtype": value.dtype.str}
    if isinstance(value, tuple):
        return {"tuple": packed(list(value))}
    if isinstance(value, Mapping):
        return {"dict": packed([[*pair] for pair in value.items()])}
    if isinstance(value, list):
        return [*map(packed, value)]
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, str | int | float | None):
        raise TypeError(
            f"Cannot save {value!r}: labels and names of columns must be text or numbers. Convert "
            "them before fit, or use pickle."
        )
    return value


def unpacked(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(unpacked, value)]
    if not isinstance(value, dict):
        return value
    if "array" in value:
        return np.array(unpacked(value["array"]), value["dtype"])
    return tuple(unpacked(value["tuple"])) if "tuple" in value else dict(unpacked(value["dict"]))
