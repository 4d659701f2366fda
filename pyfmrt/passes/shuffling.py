"""Random orders of rows: of a block in memory, and of a longer file by way of a temporary one."""

import contextlib
import math
import tempfile
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from pyfmrt.data.blocks import Block
from pyfmrt.errors import InputError
from pyfmrt.passes._batches import arrays_of, batch_of
from pyfmrt.util import files

_PIECES = 256  # of each block. A shuffled block takes one from as many places in the file
_DEVIATIONS = 4.5
_TOLERANCE = 0.03


def shuffled(block: Block, binary: bool, random: np.random.Generator) -> NDArray[np.int64]:
    """With the clicks at even intervals, since a chance run of them would leave the model miscalibrated."""
    assert block.labels is not None
    order = random.permutation(block.batch.rows)
    if not binary:
        return order
    clicked = block.labels[order] > 0
    clicks, places, stratified = int(clicked.sum()), np.zeros(len(order), bool), np.empty_like(order)
    places[(2 * np.arange(clicks) + 1) * len(order) // max(2 * clicks, 1)] = True
    stratified[places], stratified[~places] = order[clicked], order[~clicked]
    return stratified


class OrderTest:
    """Whether a block's mean label has differed from that of the blocks before it, by more than chance."""

    def __init__(self) -> None:
        self.is_ordered = False
        self._rows, self._mean, self._squares = 0, 0.0, 0.0

    def add(self, labels: NDArray[np.float64]) -> None:
        rows, total = len(labels), self._rows + len(labels)
        if not rows:
            return
        gap = float(labels.mean()) - self._mean
        self._squares += float(labels.var()) * rows + gap**2 * self._rows * rows / total
        self._mean += gap * rows / total
        if self._rows:
            variance = self._squares / total
            chance = _DEVIATIONS * math.sqrt(variance * (1 / rows + 1 / self._rows))
            self.is_ordered |= abs(gap) > max(chance, _TOLERANCE * min(abs(self._mean), math.sqrt(variance)))
        self._rows = total


class ShuffleFile:
    """Encoded rows on disk, in a file without a name. Each block that it gives is a sample of them all."""

    def __init__(self) -> None:
        with self._reporting():
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._pieces: list[NDArray[np.int64]] = []  # for each block, where its pieces start, and their rows and entries
        self._weighted = False

    @staticmethod
    def _reporting() -> contextlib.AbstractContextManager[None]:
        cause = f"the rows are in order, and shuffling them needs room in {tempfile.gettempdir()} (TMPDIR)"
        return files.reporting(cause, InputError)

    def write(self, blocks: Iterable[Block], binary: bool, random: np.random.Generator) -> None:
        for block in blocks:
            assert block.labels is not None
            self._weighted, pieces = block.weights is not None, []
            for rows in np.array_split(shuffled(block, binary, random), _PIECES):
                entries, lengths = arrays_of(block.batch, rows)
                pieces.append((self._file.tell(), len(rows), len(entries)))
                with self._reporting():
                    self._file.writelines(part.data for part in (entries, lengths, block.labels[rows]))
                    self._file.write(b"" if block.weights is None else block.weights[rows].data)
            self._pieces.append(np.array(pieces))
            del block
        with self._reporting():
            self._file.flush()

    def _piece(self, start: int, rows: int, size: int) -> list[NDArray[np.uint8]]:
        self._file.seek(start)
        data = np.frombuffer(self._file.read(size + 8 * rows * (2 + self._weighted)), np.uint8)
        return np.split(data, [size, size + 8 * rows, size + 16 * rows])

    def blocks(self, random: np.random.Generator) -> Iterator[Block]:
        count, places = len(self._pieces), random.permutation(_PIECES)
        for done, number in enumerate(random.permutation(count), 1):
            chosen = [self._pieces[(number + i * count // _PIECES) % count][place] for i, place in enumerate(places)]
            with self._reporting():
                entries, lengths, labels, weights = map(
                    np.concatenate, zip(*(self._piece(*piece) for piece in chosen), strict=True)
                )
            batch = batch_of(entries, lengths.view(np.int64))
            del entries
            yield Block(
                batch, labels.view(float), weights.view(float) if self._weighted else None, progress=done / count
            )

    def close(self) -> None:
        with contextlib.suppress(OSError):  # on a full disk, which has been reported
            self._file.close()
