"""Ready-made torch networks. With `num_outputs=None`, each can be the backbone of an `SNGP`."""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from pyrobnn.core import checks

Activation = Callable[[], nn.Module]


class _Stack(nn.Sequential):
    """`num_features` is the width before the output layer."""

    def __init__(self, layers: Iterable[nn.Module], features: int, outputs: int | None) -> None:
        super().__init__(*layers)
        self.num_features = features
        if outputs is not None:
            self.append(nn.Linear(features, checks.count("num_outputs", outputs)))

    def __getitem__(self, index: Any) -> Any:
        return nn.Sequential(*self)[index]  # a slice would call the subclass's constructor


class _Residual(nn.Module):
    def __init__(self, *layers: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.block, self.shortcut = nn.Sequential(*layers), shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.shortcut(x) + self.block(x)
        return total


def _widths(name: str, sizes: int | Sequence[int]) -> list[int]:
    return [
        checks.count(name, size) for size in (sizes if isinstance(sizes, Iterable) else [sizes])
    ]


class MLP(_Stack):
    """A multilayer perceptron: dense layers with an activation function between them.

    It is a plain `torch.nn.Sequential`. Without `residual`, its dense layers are named `0`, `2`
    and so on.

    Args:
        num_inputs: The number of input features. Inputs have the shape (rows, `num_inputs`).
        hidden: The width of each hidden layer, or one number for a single hidden layer.
        num_outputs: The number of outputs. `None` leaves out the output layer, so that the network
            can be the backbone of an `SNGP`.
        activation: A function or class that makes an activation module; by default `nn.ReLU`.
        residual: Whether to use residual connections; by default not. The first layer is then a
            linear embedding, and the output of each later hidden layer is added to its input. If
            their spectral norms are bounded below 1, these layers roughly preserve distances.

    Attributes:
        num_features: The width before the output layer.

    Raises:
        ValueError: If a size is not a positive integer, or if `residual` is set and the hidden
            layers differ in width.

    Examples:
        >>> import torch, pyrobnn
        >>> net = pyrobnn.models.MLP(3, [16, 16], 2, activation=torch.nn.Tanh)
        >>> net(torch.randn(5, 3)).shape
        torch.Size([5, 2])
    """

    def __init__(
        self,
        num_inputs: int,
        hidden: int | Sequence[int],
        num_outputs: int | None,
        *,
        activation: Activation = nn.ReLU,
        residual: bool = False,
    ) -> None:
        sizes = [checks.count("num_inputs", num_inputs), *_widths("hidden", hidden)]
        if residual and len(set(sizes[1:])) != 1:
            raise ValueError(f"A residual MLP needs hidden layers of one width; got {hidden}.")
        layers: list[nn.Module] = []
        for index, shape in enumerate(pairwise(sizes)):
            if not residual:
                layers += [nn.Linear(*shape), activation()]
            else:
                layer = nn.Linear(*shape)
                layers.append(_Residual(layer, activation()) if index else layer)
        super().__init__(layers, sizes[-1], num_outputs)


class EvidentialHead(nn.Linear):
    """The output layer for evidential regression with `likelihoods.Evidential`.

    It is a dense layer with four outputs for each target (Amini et al. 2020).

    Args:
        num_features: The width of the layer's input.
        num_outputs: The number of targets, 1 by default. The output has the shape
            (rows, 4 * `num_outputs`).

    Raises:
        ValueError: If a size is not a positive integer.

    Examples:
        >>> import torch
        >>> from pyrobnn import models
        >>> net = torch.nn.Sequential(models.MLP(2, [16], None), models.EvidentialHead(16))
        >>> net(torch.randn(5, 2)).shape
        torch.Size([5, 4])
    """

    def __init__(self, num_features: int, num_outputs: int = 1) -> None:
        super().__init__(
            checks.count("num_features", num_features), 4 * checks.count("num_outputs", num_outputs)
        )


class LeNet(_Stack):
    """A small convolutional network for square images, such as handwritten digits.

    It has two 5 x 5 convolutions, each followed by pooling, then a hidden dense layer and the
    output layer. Inputs have the shape (rows, `in_channels`, `image_size`, `image_size`).

    Args:
        num_outputs: The number of outputs, 10 by default. `None` leaves out the output layer, so
            that the network can be the backbone of an `SNGP`.
        in_channels: The number of channels of an image, 1 by default.
        image_size: The height and width of an image in pixels: at least 16, and 28 by default.
        channels: The output channels of the two convolutions, (20, 50) by default.
        hidden: The width of the hidden dense layer, 500 by default.
        activation: A function or class that makes an activation module; by default `nn.ReLU`.

    Attributes:
        num_features: The width before the output layer.

    Raises:
        ValueError: If a size is not a positive integer, or `image_size` is below 16.

    Examples:
        >>> import torch, pyrobnn
        >>> net = pyrobnn.models.LeNet(channels=(4, 8), hidden=32)
        >>> net(torch.randn(2, 1, 28, 28)).shape
        torch.Size([2, 10])
    """

    def __init__(
        self,
        num_outputs: int | None = 10,
        *,
        in_channels: int = 1,
        image_size: int = 28,
        channels: tuple[int, int] = (20, 50),
        hidden: int = 500,
        activation: Activation = nn.ReLU,
    ) -> None:
        side = ((checks.count("image_size", image_size, minimum=16) - 4) // 2 - 4) // 2
        first, second = _widths("channels", channels)
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise([checks.count("in_channels", in_channels), first, second]):
            layers += [nn.Conv2d(inputs, outputs, 5), activation(), nn.MaxPool2d(2)]
        dense = nn.Linear(second * side**2, checks.count("hidden", hidden))
        super().__init__([*layers, nn.Flatten(), dense, activation()], hidden, num_outputs)


class ResNet(_Stack):
    """A pre-activation residual network for images (He et al. 2016), by default ResNet-20.

    It uses group normalisation in place of batch normalisation, so that a row's output does not
    depend on the other rows of its batch. A likelihood assumes this independence. Inputs have the
    shape (rows, `in_channels`, height, width).

    Args:
        num_outputs: The number of outputs, 10 by default. `None` leaves out the output layer, so
            that the network can be the backbone of an `SNGP`.
        in_channels: The number of channels of an image, 3 by default.
        channels: The number of channels in each stage, (16, 32, 64) by default. Each stage after
            the first halves the height and the width.
        blocks: The number of residual blocks in each stage, 3 by default.
        activation: A function or class that makes an activation module; by default `nn.ReLU`.

    Attributes:
        num_features: The width before the output layer.

    Raises:
        ValueError: If a size is not a positive integer.

    Examples:
        >>> import torch, pyrobnn
        >>> net = pyrobnn.models.ResNet(5, channels=(4, 8), blocks=1)
        >>> net(torch.randn(2, 3, 8, 8)).shape
        torch.Size([2, 5])
    """

    def __init__(
        self,
        num_outputs: int | None = 10,
        *,
        in_channels: int = 3,
        channels: Sequence[int] = (16, 32, 64),
        blocks: int = 3,
        activation: Activation = nn.ReLU,
    ) -> None:
        def activated(width: int) -> list[nn.Module]:
            return [nn.GroupNorm(1, width), activation()]

        widths = _widths("channels", channels)
        inputs = widths[0]
        layers: list[nn.Module] = [
            nn.Conv2d(checks.count("in_channels", in_channels), inputs, 3, padding=1)
        ]
        for stage, width in enumerate(widths):
            for block in range(checks.count("blocks", blocks)):
                stride = 2 if stage and not block else 1
                layers.append(
                    _Residual(
                        *activated(inputs),
                        nn.Conv2d(inputs, width, 3, stride, padding=1),
                        *activated(width),
                        nn.Conv2d(width, width, 3, padding=1),
                        shortcut=nn.Conv2d(inputs, width, 1, 2) if stride == 2 else None,
                    )
                )
                inputs = width
        pooled = [*activated(inputs), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        super().__init__([*layers, *pooled], inputs, num_outputs)
