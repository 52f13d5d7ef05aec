"""What kind of thing each parameter of a network is, and the table that lists them."""

import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from torch import Tensor, nn

from pyrobnn.priors import Parameter

_NORMALISATIONS = (
    nn.BatchNorm1d,
    nn.BatchNorm2d,
    nn.BatchNorm3d,
    nn.SyncBatchNorm,
    nn.InstanceNorm1d,
    nn.InstanceNorm2d,
    nn.InstanceNorm3d,
    nn.GroupNorm,
    nn.LayerNorm,
    nn.RMSNorm,
)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class Head(nn.Linear):
    """The output layer of an `SNGP`."""

    def __init__(self, inputs: int, outputs: int, of_random_features: bool) -> None:
        super().__init__(inputs, outputs, bias=not of_random_features)
        self.of_random_features = of_random_features


def aliases(net: nn.Module) -> dict[str, list[str]]:
    """All the names of each distinct parameter, by the first of them."""
    names: dict[int, list[str]] = {}
    for name, parameter in net.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
    return {group[0]: group for group in names.values()}


def describe(net: nn.Module, name: str, site: str, value: Tensor) -> Parameter:
    path, _, leaf = name.rpartition(".")
    layer = net.get_submodule(path)
    # Libraries write their own normalisation layers, and name them so.
    normalises = isinstance(layer, _NORMALISATIONS) or type(layer).__name__.endswith("Norm")
    if normalises and leaf == "weight":
        return Parameter(name, site, value, "gain", 1)
    if value.dim() < 2 or leaf == "bias" or leaf.startswith("bias_"):
        return Parameter(name, site, value, "bias", 1)
    if isinstance(layer, Head) and layer.of_random_features:
        return Parameter(name, site, value, "coefficient", value.shape[1])
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        return Parameter(name, site, value, "embedding", 1, input_axis=0)
    if isinstance(layer, _TRANSPOSED):
        fan_in = layer.in_channels // layer.groups * math.prod(layer.kernel_size)
        return Parameter(name, site, value, "weight", fan_in, input_axis=0, is_filter=True)
    fan_in, is_filter = max(math.prod(value.shape[1:]), 1), isinstance(layer, _CONVOLUTIONS)
    return Parameter(name, site, value, "weight", fan_in, is_filter=is_filter)


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


class Row(NamedTuple):
    name: str
    shape: tuple[int, ...]
    role: Literal["random", "learned", "frozen"]
    prior: str


class Summary(tuple[Row, ...]):
    """Rows of name, shape, role and prior, which print as a table."""

    __slots__ = ()

    def __new__(cls, rows: Iterable[Row]) -> "Summary":
        return super().__new__(cls, rows)

    def __repr__(self) -> str:
        lines = table([Row._fields, *([str(cell) for cell in row] for row in self)])
        totals = dict.fromkeys(("random", "learned", "frozen"), 0)
        for row in self:
            totals[row.role] += math.prod(row.shape)
        return "\n".join([lines, ", ".join(f"{n:,} {role}" for role, n in totals.items())])
