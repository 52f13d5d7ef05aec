"""Each step's noise and batch, drawn a block of steps ahead."""

from typing import Any

from torch import Tensor

from pyrobnn.core.randomness import spawn_generator
from pyrobnn.core.snapshot import Names, Resumable, capture, restore
from pyrobnn.run.method import block_length
from pyrobnn.target.potential import Potential


class RandomInputs(Resumable):
    """A step's inputs are standard normal noise, perhaps a uniform number, and perhaps a batch.

    They depend on the step's number alone, not on how a run is cut into stretches.
    """

    saved: Names = ("_sources", "_block", "_origin")

    def __init__(self, potential: Potential, like: Tensor, uniforms: bool, batches: bool) -> None:
        self._generator = spawn_generator(like.device)
        self._sources = [self._generator, potential.feed]
        self._batches = potential.feed if batches else None
        self._like, self._has_uniforms = like, uniforms
        example = potential.draw_batches((len(like),), self._generator) if batches else ()
        elements = like.numel() + sum(part.numel() for part in example)
        self._length = block_length(elements)
        self._columns = self._empty_columns(example)
        self._block = -1
        self._origin: Any = None  # the sources as they were before this block

    def _empty_columns(self, batch: tuple[Tensor, ...]) -> list[Tensor]:
        uniforms = [self._like[:, 0]] if self._has_uniforms else []
        return [t.new_empty(self._length, *t.shape) for t in (self._like, *uniforms, *batch)]

    def take(self, first: int, most: int) -> list[Tensor]:
        """Each input, stacked for one or more steps from `first` on; valid until the next call."""
        block, offset = divmod(first, self._length)
        if block != self._block:
            self._block, self._origin = block, {"sources": capture(self._sources)}
            self._fill()
        return [column[offset : offset + most] for column in self._columns]

    def restored(self) -> None:
        if self._origin is not None:
            present = capture(self._sources)
            restore(self._sources, self._origin["sources"])
            self._fill()
            restore(self._sources, present)

    def _fill(self) -> None:
        noise, *rest = self._columns
        noise.normal_(generator=self._generator)
        if self._has_uniforms:
            rest.pop(0).uniform_(generator=self._generator)
        if self._batches:
            for column, fresh in zip(
                rest, self._batches.draw(noise.shape[:2], self._generator), strict=True
            ):
                column.copy_(fresh)
