"""The draws of a run and their statistics, in memory or in a file."""

import os
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pyrobnn.core.snapshot import Names, Resumable
from pyrobnn.kernels.draws import KeptDraws


class Record(Resumable):
    saved: Names = ("stats", "lengths")

    def __init__(self, like: Tensor) -> None:
        self._like, self._capacity = like, 0
        self._draws = like.new_empty(len(like), 0, like.shape[1])
        self.stats: dict[str, Tensor] = {}  # each (chains, capacity)
        self.lengths = [0] * len(like)

    def reserve(self, count: int) -> None:
        """Make room for `count` draws of each chain."""
        self._capacity = count
        self.stats = {name: _lengthened(values, count) for name, values in self.stats.items()}
        self._reserve_positions(count)

    def keep(self, draws: KeptDraws) -> None:
        stop = draws.first + draws.positions.shape[1]
        self._write(draws)
        for name, value in draws.stats.items():
            if name not in self.stats:
                dtype = torch.float64 if type(value) is float else torch.as_tensor(value).dtype
                self.stats[name] = torch.zeros(
                    len(self._like), self._capacity, dtype=dtype, device="cpu"
                )
            self.stats[name][draws.chains, draws.first : stop] = value
        self.lengths[draws.chains] = [stop] * len(draws.positions)

    @property
    def length(self) -> int:
        """The number of draws that every chain has, up to the number asked for."""
        if not min(self.lengths):
            raise RuntimeError("The run stopped before its first draw; last_state has its state.")
        return min(*self.lengths, self._capacity)

    def positions(self) -> Tensor:
        """(chains, draws, size). Later draws do not change it."""
        return self._draws[:, : self.length]

    def statistics(self) -> dict[str, Tensor]:
        return {name: values[:, : self.length] for name, values in self.stats.items()}

    def flush(self) -> None:
        """Make what has been kept survive a crash, where that is possible."""

    def _reserve_positions(self, count: int) -> None:
        self._draws = _lengthened(self._draws, count)

    def _write(self, draws: KeptDraws) -> None:
        stop = draws.first + draws.positions.shape[1]
        self._draws[draws.chains, draws.first : stop] = draws.positions


class FileRecord(Record):
    """Bare numbers in the order (draws, chains, size), so more draws only lengthen the file."""

    saved: Names = ("checksums",)

    def __init__(self, like: Tensor, path: Path) -> None:
        super().__init__(like)
        self._path, self._changed_at = path, 0
        self.checksums = [0] * len(like)  # the CRC-32 of each chain's draws

    def restored(self) -> None:
        chains, row = len(self._like), self._like[0].nbytes
        needed = max(((n - 1) * chains + chain + 1) * row for chain, n in enumerate(self.lengths))
        if needed > (self._path.stat().st_size if self._path.exists() else 0):
            raise ValueError(f"{self._path} is missing or cut short, so the run cannot resume.")
        found = [0] * chains
        content = np.memmap(self._path, mode="r").data if any(self.lengths) else b""
        for chain, length in enumerate(self.lengths):
            for start in range(chain * row, length * chains * row, chains * row):
                found[chain] = zlib.crc32(content[start : start + row], found[chain])
        if any(self.checksums) and found != self.checksums:
            raise ValueError(
                f"{self._path} does not hold the draws that this run wrote: it is damaged, or "
                "from another run. Restore it, or name another folder."
            )
        self.checksums = found

    def positions(self) -> Tensor:
        shape = torch.Size((self.length, *self._like.shape))
        mapped = torch.from_file(str(self._path), False, shape.numel(), dtype=self._like.dtype)
        return mapped.view(shape).transpose(0, 1).to(self._like.device)

    def flush(self) -> None:
        with self._path.open("ab") as file:
            os.fsync(file.fileno())
        self._changed_at = self._path.stat().st_mtime_ns

    def _reserve_positions(self, count: int) -> None:
        if not self._path.exists():  # touching an old file would pass for another run's write
            self._path.touch()
        if self._changed_at not in (0, self._path.stat().st_mtime_ns):
            self.restored()  # another run has written since this one last did

    def _write(self, draws: KeptDraws) -> None:
        numbers = draws.positions.cpu().contiguous().view(torch.uint8).numpy()
        with self._path.open("rb+") as file:
            for draw, of_chains in enumerate(numbers.swapaxes(0, 1), draws.first):
                row = draw * len(self._like) + (draws.chains.start or 0)
                file.seek(row * self._like[0].nbytes)
                file.write(of_chains.tobytes())
        sums = map(zlib.crc32, numbers, self.checksums[draws.chains])
        self.checksums[draws.chains] = list(sums)


def _lengthened(values: Tensor, length: int) -> Tensor:
    if values.shape[1] >= length:
        return values
    longer = values.new_zeros(len(values), length, *values.shape[2:])
    longer[:, : values.shape[1]] = values
    return longer
