"""From a file to a fitted estimator."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pyrobnn.core.randomness import seeded
from pyrobnn.estimators import files, networks
from pyrobnn.estimators.classifier import BNNClassifier
from pyrobnn.estimators.regressor import BNNRegressor
from pyrobnn.estimators.table_network import Basis, TableNetwork
from pyrobnn.posterior import loading, storage
from pyrobnn.posterior.sources import ungrouped

_ESTIMATORS = {"classifier": BNNClassifier, "regressor": BNNRegressor}
_DTYPES = {str(own).removeprefix("torch."): own for own in (torch.float32, torch.float64)}


def load(path: str | os.PathLike[str], **code: Any) -> Any:
    """Read the `BNNRegressor` or `BNNClassifier` that `save` wrote. No code in the file is run.

    Args:
        path: The file.
        **code: Those of `network`, `prior` and `method` that were your own objects or functions,
            which a file cannot hold. The defaults need none.

    Returns:
        The fitted estimator.

    Raises:
        ValueError: If the file is damaged or newer than this release, or `code` is incomplete.
    """

    def build(header: Any, tensors: Mapping[str, Tensor]) -> Any:
        if sorted(code) != sorted(header["code"]):
            raise ValueError(
                f"{path} cannot hold code, so load needs the keywords {header['code']} as they "
                f"were in fit, and no others; got {sorted(code)}."
            )
        options = {name: files.unpacked(value) for name, value in header["options"].items()}
        own = _ESTIMATORS[header["estimator"]](**options, **code)
        for name in files.FITTED:
            if name in header["fitted"]:
                setattr(own, name, files.unpacked(header["fitted"][name]))
        own._encoder = encoder = files.encoder_from(header["encoder"], tensors)
        own.column_kinds_ = dict(zip(encoder.names, encoder.kinds, strict=True))
        own._dtype = _DTYPES.get(header["dtype"], torch.float32)
        likelihood, outputs = own._likelihood("width" in header["network"])
        with seeded(0):
            net = _network(own, header["network"], tensors, outputs)
        model = networks.model_of(net, own.prior, likelihood).double()
        described = storage.Described(ungrouped(tensors, "posterior"), header["posterior"])
        own.posterior_ = loading.rebuilt(described, model)
        # A fit that goes on from here copies this model, and needs its settings too.
        for name, buffer in model.likelihood.named_buffers("likelihood"):
            buffer.copy_(described.tensors[f"module0/{name}"])
        return own

    return storage.read_file(path, files.FORMAT, files.FORMAT_VERSION, build)


def _network(own: Any, shape: Any, tensors: Mapping[str, Tensor], outputs: int) -> nn.Module:
    if "width" in shape:
        return TableNetwork(Basis(**ungrouped(tensors, "basis")), shape["width"], outputs)
    numbers = torch.from_numpy(np.zeros((1, len(own._encoder.sources))))
    inputs = own._encoder.features(numbers).shape[1]
    network = own.network if shape["hidden"] is None else shape["hidden"]
    return networks.build(network, inputs, outputs, shape["relevance"])
