"""Plain torch networks of the papers. With `num_outputs=None` each is a backbone for `SNGP`."""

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
    """Dense layers of the `hidden` widths.

    With `residual` the first is a linear embedding, and each later one, of the same width, is
    added to its input. Under a spectral bound below 1 such a network preserves distances.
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
    """The output layer for `likelihoods.Evidential`: four numbers for each target."""

    def __init__(self, num_features: int, num_outputs: int = 1) -> None:
        super().__init__(
            checks.count("num_features", num_features), 4 * checks.count("num_outputs", num_outputs)
        )


class LeNet(_Stack):
    """Two 5 x 5 convolutions with pooling, and one hidden dense layer, for square images."""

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
    """A pre-activation residual network for images (He et al. 2016); the defaults give ResNet-20.

    Each stage has `blocks` blocks of its `channels`, and all but the first halve the image. Group
    normalisation keeps rows independent, as a likelihood needs them to be.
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
